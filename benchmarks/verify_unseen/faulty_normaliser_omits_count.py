"""A normaliser's state_dict leaves out its count.

Expected: resume-diverges count
"""

import argparse

import torch
from torch import nn

import reprostate as rs

parser = argparse.ArgumentParser()
parser.add_argument("--out")
args = parser.parse_args()


class Normaliser:
    def __init__(self, width):
        self.mean, self.var, self.count = torch.zeros(width), torch.ones(width), 0

    def __call__(self, x):
        self.count += len(x)
        share = len(x) / self.count
        self.mean = self.mean.lerp(x.mean(0), share)
        self.var = self.var.lerp(x.var(0), share)
        return (x - self.mean) / (self.var + 1e-8).sqrt()

    def state_dict(self):
        return {"mean": self.mean, "var": self.var}

    def load_state_dict(self, saved):
        self.mean, self.var = saved["mean"], saved["var"]


state = rs.State(seed=14)
value = state.register("value", nn.Linear(3, 1))
opt = state.register("opt", torch.optim.Adam(value.parameters(), lr=0.01))
normalise = state.register("normalise", Normaliser(3))
if rs.is_snapshot(args.out):
    state.load(args.out)

while state.steps_done < 24:
    with state.step():
        observations = 5 + 2 * torch.randn(8, 3)
        opt.zero_grad()
        (value(normalise(observations)) - observations[:, :1].cos()).square().mean().backward()
        opt.step()
    if state.steps_done % 8 == 0:
        state.dump(args.out)
