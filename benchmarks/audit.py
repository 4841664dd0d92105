"""What the audit adds to training, with a dump every 100 steps of a 1 GB state: python benchmarks/audit.py

Whole runs differ by more than the audit costs, so its time is taken directly, between two observers. Only the
steps at which it reads the state do real work, and 100 times their median stands for the training time.
"""

import statistics
import time

import torch
from timing import duration, seconds
from torch import nn

import reprostate as rs
from reprostate.observers import Observer, subscribed

EVERY, DUMPS = 100, 3


class Stopwatch(Observer):
    def __init__(self):
        self.moments = []

    def after_step(self, engine, dump=None):
        self.moments.append(time.perf_counter())

    after_dump = after_step


def main():
    state = rs.State(0)
    model = nn.Sequential(*(nn.TransformerEncoderLayer(768, 12, 3072) for _ in range(12)))
    optimizer = state.register("optimizer", torch.optim.AdamW(state.register("model", model).parameters()))
    tokens = torch.randn(32, 1, 768)  # few, so that the step is as short as one of this model can be

    def learn():
        model(tokens).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    learn()
    before, after, steps = Stopwatch(), Stopwatch(), []
    with subscribed(before), rs.Run(every_steps=EVERY, keep=rs.KeepLast(1)) as run, subscribed(after):
        for step in run.iterate(steps=EVERY * (DUMPS + 1)):
            if step >= EVERY and (step % EVERY + 1).bit_count() == 1:
                steps.append(seconds(learn))
    audit = (sum(after.moments) - sum(before.moments)) / DUMPS
    share = audit / (EVERY * statistics.median(steps))
    size = 3 * sum(parameter.nbytes for parameter in model.parameters())
    print(f"the audit of {size / 1e9:.2f} GB, with a dump every {EVERY} steps")
    print(f"  {duration(audit)} for each dump; a step takes {duration(statistics.median(steps))}")
    print(f"  {share:.3%} of training time; target 0.5% {'met' if share < 0.005 else 'MISSED'}")


if __name__ == "__main__":
    main()
