"""The weights of the tasks are kept in a file of the script's own, which runs ahead of the snapshot.

Expected: resume-diverges task_weights weights.json
"""

import argparse
import json
import os

import torch
from torch import nn

import reprostate as rs

parser = argparse.ArgumentParser()
parser.add_argument("--out", required=True)
out = parser.parse_args().out

state = rs.State(seed=13)
model = state.register("model", nn.Linear(4, 2))
opt = state.register("opt", torch.optim.Adam(model.parameters(), lr=0.02))
os.makedirs(out, exist_ok=True)
task_weights = [0.5, 0.5]
if rs.is_snapshot(f"{out}/ckpt"):
    state.load(f"{out}/ckpt")
    with open(f"{out}/weights.json") as file:
        task_weights = json.load(file)

while state.steps_done < 32:
    with state.step():
        x = torch.randn(16, 4)
        losses = (model(x) - x[:, :2] * torch.tensor([1.0, 3.0])).square().mean(0)
        opt.zero_grad()
        (losses * torch.tensor(task_weights)).sum().backward()
        opt.step()
    if state.steps_done % 4 == 0:
        task_weights = (losses / losses.sum()).tolist()
        with open(f"{out}/weights.json", "w") as file:
            json.dump(task_weights, file)
    if state.steps_done % 8 == 0:
        state.dump(f"{out}/ckpt")
