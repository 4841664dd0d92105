"""The scheduler steps after the dump, so a resume skips one of its steps.

Expected: resume-diverges schedule
"""

import argparse

import torch
import torch.nn.functional as F
from torch import nn

import reprostate as rs

parser = argparse.ArgumentParser()
parser.add_argument("--out", required=True)
out = parser.parse_args().out

state = rs.State(seed=6)
model = state.register("model", nn.Linear(4, 2))
opt = state.register("opt", torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9))
schedule = state.register("schedule", torch.optim.lr_scheduler.MultiStepLR(opt, [26], gamma=0.1))
if rs.is_snapshot(out):
    state.load(out)

for step in range(state.steps_done, 36):
    with state.step():
        x = torch.randn(8, 4)
        opt.zero_grad()
        F.mse_loss(model(x), x[:, :2].abs()).backward()
        opt.step()
    if (step + 1) % 8 == 0:
        state.dump(out)
    schedule.step()  # the fault
