"""A training step with and without reprostate, in each framework: python benchmarks/frameworks.py

Each contender trains in a process of its own, since a State changes torch's settings. They take turns
step by step, so that all meet the same load on the machine. One is the framework alone in torch's
deterministic mode, which a State turns on and which has a cost of its own.
"""

import logging
import multiprocessing
import os
import tempfile
import time
import warnings

import lightning as L
import torch
import transformers
from accelerate import Accelerator
from timing import in_turns, report
from transformers import GPT2Config, GPT2LMHeadModel

import reprostate as rs
from reprostate.integrations.accelerate import attach
from reprostate.integrations.lightning import Exact, ModelCheckpoint
from reprostate.integrations.transformers import Trainer

BATCH_SIZE, ROUNDS = 8, 100
MODELS = {  # the width, the layers and the tokens of a sample
    "GPT-2 of 0.4 million parameters": (128, 2, 32),
    "GPT-2 of 3,000 parameters": (8, 1, 4),
}


def model_and_data(width, layers, tokens):
    size = {"n_positions": tokens, "n_embd": width, "n_layer": layers, "n_head": 4}
    config = GPT2Config(vocab_size=256, **size, bos_token_id=0, eos_token_id=0)
    return GPT2LMHeadModel(config), [
        {"input_ids": it, "labels": it} for it in torch.randint(256, (4096, tokens))
    ]


def with_lightning(exact, size, step_ended):
    class Task(L.LightningModule):
        def training_step(self, batch):
            self.log("loss", loss := self.model(**batch).loss)
            return loss

        def on_train_batch_end(self, *args):
            step_ended()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    task = Task()
    task.model, data = model_and_data(*size)
    loader = (rs.DataLoader if exact else torch.utils.data.DataLoader)(data, BATCH_SIZE, shuffle=True)
    with tempfile.TemporaryDirectory() as folder:
        saver = (ModelCheckpoint if exact else L.pytorch.callbacks.ModelCheckpoint)(folder)
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        callbacks = [Exact(), saver] if exact else [saver]
        L.Trainer(accelerator="cpu", max_epochs=1, callbacks=callbacks, **quiet).fit(task, loader)


def with_trainer(exact, size, step_ended):
    class Turns(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            step_ended()

    model, data = model_and_data(*size)
    with tempfile.TemporaryDirectory() as folder:
        options = {"save_strategy": "no", "use_cpu": True, "disable_tqdm": True}
        arguments = transformers.TrainingArguments(folder, per_device_train_batch_size=BATCH_SIZE, **options)
        (Trainer if exact else transformers.Trainer)(model, arguments, None, data, callbacks=[Turns]).train()


def with_accelerate(exact, size, step_ended):
    accelerator = attach(Accelerator(cpu=True)) if exact else Accelerator(cpu=True)
    model, data = model_and_data(*size)
    loader = (rs.DataLoader if exact else torch.utils.data.DataLoader)(data, BATCH_SIZE, shuffle=True)
    model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader)
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch).loss)
            optimizer.step()
            optimizer.zero_grad()
        step_ended()


class Contender:
    """Calling it has its process take one step, and gives the time of that."""

    def __init__(self, train, side, size):
        self._pipe, theirs = multiprocessing.Pipe()
        self._process = multiprocessing.get_context("fork").Process(
            target=_serve, args=(theirs, train, side, size)
        )
        self._process.start()
        theirs.close()
        self._pipe.recv()  # set-up and the first step

    def __call__(self):
        self._pipe.send(True)
        return self._pipe.recv()

    def close(self):
        self._pipe.send(False)
        self._process.join()


def _serve(pipe, train, side, size):
    def step_ended():
        nonlocal began
        pipe.send(time.perf_counter() - began)
        if not pipe.recv():
            raise SystemExit
        began = time.perf_counter()

    began = time.perf_counter()
    if side == "reprostate":
        rs.State(7)
    elif side == "deterministic":
        torch.use_deterministic_algorithms(True)
    train(side == "reprostate", size, step_ended)


def main():
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
    torch.set_num_threads(1)
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    frameworks = {"Lightning": with_lightning, "Trainer": with_trainer, "accelerate": with_accelerate}
    for name, train in frameworks.items():
        for model, size in MODELS.items():
            contenders = {
                side: Contender(train, side, size) for side in (name, "deterministic", "reprostate")
            }
            report(f"A step of {name}, {model}", in_turns(contenders, ROUNDS), target=1.02, against=[name])
            for contender in contenders.values():
                contender.close()


if __name__ == "__main__":
    main()
