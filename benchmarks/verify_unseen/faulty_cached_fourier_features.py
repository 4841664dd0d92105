"""Random features are drawn at their first use and cached, so a restart draws new ones.

Expected: resume-diverges frequencies
"""

import argparse
import functools

import torch
from torch import nn

import reprostate as rs

parser = argparse.ArgumentParser()
parser.add_argument("--out")
args = parser.parse_args()


@functools.cache
def frequencies(width):
    return 3 * torch.randn(2, width)  # the fault


def encode(points):
    angles = points @ frequencies(4)
    return torch.cat([angles.sin(), angles.cos()], dim=1)


state = rs.State(seed=9)
field = state.register("field", nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 1)))
opt = state.register("opt", torch.optim.Adam(field.parameters(), lr=0.01))
if rs.is_snapshot(args.out):
    state.load(args.out)

while state.steps_done < 28:
    with state.step():
        points = torch.rand(16, 2)
        opt.zero_grad()
        (field(encode(points)) - points.norm(dim=1, keepdim=True)).square().mean().backward()
        opt.step()
    if state.steps_done % 7 == 0:
        state.dump(args.out)
