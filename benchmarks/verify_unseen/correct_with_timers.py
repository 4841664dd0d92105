"""Timers, a name from the clock and a history that is only printed.

Expected: identical
"""

import argparse
import os
import time

import torch
from torch import nn

import reprostate as rs

parser = argparse.ArgumentParser()
parser.add_argument("--out")
args = parser.parse_args()

name = f"run-{os.getpid()}-{time.time_ns()}"
state = rs.State(seed=18)
data = torch.utils.data.TensorDataset(torch.randn(48, 4), torch.randn(48, 1))
model = state.register("model", nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.1), nn.Linear(8, 1)))
opt = state.register("opt", torch.optim.AdamW(model.parameters()))
train = state.register("train", rs.DataLoader(data, batch_size=8, shuffle=True))
history = []

with rs.Run(args.out, every_steps=8) as run:
    began = time.perf_counter()
    for x, y in run.iterate(train, steps=30):
        tick = time.perf_counter()
        loss = nn.functional.mse_loss(model(x), y)
        opt.zero_grad()
        loss.backward()
        opt.step()
        history.append(loss.item())
        state.info["seconds"] = state.info.get("seconds", 0.0) + time.perf_counter() - tick
        run.log(loss=loss, samples_per_second=len(x) / (time.perf_counter() - tick))
        run.log(minutes=round((time.perf_counter() - began) / 60))
        print(name, sum(history[-5:]) / len(history[-5:]))
