"""Pruning adds a gradient hook at one step, and a later restart does not add it again.

Expected: resume-diverges mask
"""

import argparse

import torch
from torch import nn

import reprostate as rs

parser = argparse.ArgumentParser()
parser.add_argument("--out")
args = parser.parse_args()


def prune(weight):
    mask = weight.abs() > weight.abs().median()
    weight.data.mul_(mask)
    weight.register_hook(lambda grad: grad * mask)  # the fault


state = rs.State(seed=12)
data = torch.utils.data.TensorDataset(torch.randn(64, 6), torch.randn(64, 1))
model = state.register("model", nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 1)))
opt = state.register("opt", torch.optim.SGD(model.parameters(), lr=0.05))
train = state.register("train", rs.DataLoader(data, batch_size=8, shuffle=True))

with rs.Run(args.out, every_steps=10) as run:
    for x, y in run.iterate(train, steps=36):
        if state.steps_done == 15:
            prune(model[0].weight)
        loss = nn.functional.mse_loss(model(x), y)
        opt.zero_grad()
        loss.backward()
        opt.step()
        run.log(loss=loss)
