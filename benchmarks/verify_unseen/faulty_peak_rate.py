"""The peak rate is read from the optimizer after the load, when it may have decayed.

Expected: resume-diverges peak
"""

import argparse

import torch
import torch.nn.functional as F
from torch import nn

import reprostate as rs

parser = argparse.ArgumentParser()
parser.add_argument("--out", required=True)
out = parser.parse_args().out


def fit(state, model, opt, steps):
    peak = opt.param_groups[0]["lr"]  # the fault
    while state.steps_done < steps:
        with state.step():
            for group in opt.param_groups:
                group["lr"] = peak * min(1.0, (steps - state.steps_done) / 16)
            x = torch.randn(16, 4)
            opt.zero_grad()
            F.mse_loss(model(x), x[:, :1].sin()).backward()
            opt.step()
        if state.steps_done % 7 == 0:
            state.dump(out)


state = rs.State(seed=5)
model = state.register("model", nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 1)))
opt = state.register("opt", torch.optim.AdamW(model.parameters(), lr=0.01))
if rs.is_snapshot(out):
    state.load(out)
fit(state, model, opt, steps=36)
