"""accelerate, with `attach`. The dataset needs no state of its own, unless it is a stream."""

import warnings

import torch
from accelerate import Accelerator
from situations import SEED

import reprostate as rs
from reprostate.integrations.accelerate import attach


def train(situation, folder):
    warnings.simplefilter("error", rs.InexactResumeWarning)
    state = rs.State(SEED)
    accelerator = attach(Accelerator(cpu=True, gradient_accumulation_steps=situation.accumulate))
    model, path = situation.model(), folder / "last"
    loader = rs.DataLoader(situation.dataset(), **situation.loader_options)
    model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader)
    state.info["done"] = 0
    if path.exists():
        accelerator.load_state(path)

    while loader.epoch < situation.epochs:
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch)["loss"])
                optimizer.step()
                optimizer.zero_grad()
            state.info["done"] += 1
            if state.info["done"] == situation.save_after and not situation.saves_between_epochs:
                accelerator.save_state(path)
        if state.info["done"] == situation.save_after:
            accelerator.save_state(path)
    return model


RECIPES = {"attach": train}
