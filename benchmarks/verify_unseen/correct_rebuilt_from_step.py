"""A frozen teacher, a pure cache, and a generator and a rate that are set from the step.

Expected: identical
"""

import argparse
import functools
import math

import torch
from torch import nn

import reprostate as rs

parser = argparse.ArgumentParser()
parser.add_argument("--out")
args = parser.parse_args()


@functools.cache
def positions(length):
    return torch.linspace(0, 1, length).sin()


state = rs.State(seed=19)
teacher = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Linear(6, 2)).eval().requires_grad_(False)
student = state.register("student", nn.Linear(6, 2))
opt = state.register("opt", torch.optim.Adam(student.parameters()))
generator = torch.Generator()
if rs.is_snapshot(args.out):
    state.load(args.out)

for step in range(state.steps_done, 32):
    with state.step():
        for group in opt.param_groups:
            group["lr"] = 0.01 * min((step + 1) / 5, math.cos(step / 32))
        generator.manual_seed(1000 + step)
        x = torch.randn(8, 6, generator=generator) + positions(6)
        opt.zero_grad()
        nn.functional.mse_loss(student(x), teacher(x)).backward()
        opt.step()
    if state.steps_done % 9 == 0:
        state.dump(args.out)
