"""An unregistered generator is seeded at each step, and a global caches constant masks.

Expected: identical
"""

import argparse

import torch
import torch.nn.functional as F
from torch import nn

import reprostate as rs

parser = argparse.ArgumentParser()
parser.add_argument("--out", required=True)
out = parser.parse_args().out

state = rs.State(seed=19)
model = state.register("model", nn.Linear(8, 8))
opt = state.register("opt", torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9))
noise = torch.Generator()
masks = {}
if rs.is_snapshot(out):
    state.load(out)

for step in range(state.steps_done, 30):
    with state.step():
        noise.manual_seed(1000 + step)
        length = 2 + step % 4
        if length not in masks:
            masks[length] = torch.ones(length, length).tril()
        x = torch.randn(length, 8, generator=noise)
        opt.param_groups[0]["lr"] = 0.05 * min(1.0, (step + 1) / 10)
        opt.zero_grad()
        F.mse_loss(model(masks[length] @ x), x).backward()
        opt.step()
    if state.steps_done % 7 == 0:
        state.dump(out)
