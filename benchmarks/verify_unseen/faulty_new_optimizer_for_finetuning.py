"""A new optimizer takes the name of the registered one for the second phase.

Expected: resume-diverges opt
"""

import argparse

import torch
from torch import nn

import reprostate as rs

parser = argparse.ArgumentParser()
parser.add_argument("--out")
args = parser.parse_args()

state = rs.State(seed=17)
data = torch.utils.data.TensorDataset(torch.randn(64, 4), torch.randn(64, 1))
model = state.register("model", nn.Sequential(nn.Linear(4, 6), nn.GELU(), nn.Linear(6, 1)))
opt = state.register("opt", torch.optim.Adam(model[2].parameters(), lr=0.02))
train = state.register("train", rs.DataLoader(data, batch_size=8, shuffle=True))
if rs.is_snapshot(args.out):
    state.load(args.out)

batches = train.forever()
for step in range(state.steps_done, 36):
    with state.step():
        if step == 18:
            opt = torch.optim.Adam(model.parameters(), lr=0.002)  # the fault
        x, y = next(batches)
        model.zero_grad()
        nn.functional.mse_loss(model(x), y).backward()
        opt.step()
    if state.steps_done % 8 == 0:
        state.dump(args.out)
