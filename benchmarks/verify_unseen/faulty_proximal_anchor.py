"""The weights that the penalty pulls towards are copied after the load; they are renewed at every second
dump.

Expected: resume-diverges anchor
"""

import argparse

import torch
import torch.nn.functional as F
from torch import nn

import reprostate as rs

parser = argparse.ArgumentParser()
parser.add_argument("--out", required=True)
out = parser.parse_args().out

state = rs.State(seed=3)
model = state.register("model", nn.Sequential(nn.Linear(5, 8), nn.ReLU(), nn.Linear(8, 1)))
opt = state.register("opt", torch.optim.SGD(model.parameters(), lr=0.05))
if rs.is_snapshot(out):
    state.load(out)
anchor = [p.detach().clone() for p in model.parameters()]

while state.steps_done < 36:
    with state.step():
        x = torch.randn(16, 5)
        pull = sum((p - a).square().sum() for p, a in zip(model.parameters(), anchor, strict=True))
        opt.zero_grad()
        (F.mse_loss(model(x), x.sum(1, keepdim=True)) + 0.1 * pull).backward()
        opt.step()
    if state.steps_done % 12 == 0:
        anchor = [p.detach().clone() for p in model.parameters()]
    if state.steps_done % 6 == 0:
        state.dump(out)
