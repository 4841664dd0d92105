"""What exactness adds to a step of Lightning's: python benchmarks/lightning_step.py"""

import logging
import statistics
import tempfile
import time
import warnings
from contextlib import nullcontext
from functools import partial
from itertools import pairwise

import lightning as L
import torch
from timing import in_turns, report
from torch import nn

import reprostate as rs
from reprostate.integrations.lightning import Exact, ModelCheckpoint


def transformer():
    layer = nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
    return nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)


class Task(L.LightningModule):
    def __init__(self, network, starts):
        super().__init__()
        self.network, self.note = network(), starts.append

    def training_step(self, batch):
        self.note(time.perf_counter())
        loss = (self.network(batch) - batch).square().mean()
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def step(exact, deterministic, network, data):
    """The median time from one batch to the next, loading and hooks included. Nothing is saved."""
    starts = []
    saver = ModelCheckpoint if exact else L.pytorch.callbacks.ModelCheckpoint
    loader = rs.DataLoader if exact else torch.utils.data.DataLoader
    with tempfile.TemporaryDirectory() as folder, rs.State(7) if exact else nullcontext():
        callbacks = [saver(folder, every_n_train_steps=10**6), *([Exact()] if exact else [])]
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = L.Trainer(
            accelerator="cpu", max_epochs=1, callbacks=callbacks, deterministic=deterministic, **quiet
        )
        trainer.fit(Task(network, starts), loader(data, 16, shuffle=True))
    return statistics.median(end - start for start, end in pairwise(starts))


def compare(work, network, data, target=None):
    """A State turns on torch's deterministic mode, which has a cost of its own."""
    sides = {
        "reprostate": (True, True),
        "Lightning": (False, False),
        "deterministic Lightning": (False, True),
    }
    times = in_turns({name: partial(step, *side, network, data) for name, side in sides.items()}, rounds=15)
    for peer in list(sides)[1:]:
        report(work, {name: times[name] for name in ("reprostate", peer)}, target)


if __name__ == "__main__":
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    compare("a transformer of 2 layers, 16 x 32 tokens", transformer, torch.randn(16 * 10, 32, 128), 1.02)
    compare("one linear layer, which leaves only the overhead", partial(nn.Linear, 8, 8), torch.randn(800, 8))
