"""The schedule steps after the dump, which matters only where the two periods meet.

Expected: resume-diverges
"""

import argparse

import torch
from torch import nn

import reprostate as rs

parser = argparse.ArgumentParser()
parser.add_argument("--out")
args = parser.parse_args()

state = rs.State(seed=6)
data = torch.utils.data.TensorDataset(torch.randn(64, 4), torch.randint(3, (64,)))
model = state.register("model", nn.Linear(4, 3))
opt = state.register("opt", torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9))
schedule = state.register("schedule", torch.optim.lr_scheduler.ExponentialLR(opt, 0.7))
train = state.register("train", rs.DataLoader(data, batch_size=8, shuffle=True))
if rs.is_snapshot(args.out):
    state.load(args.out)

batches = train.forever()
while state.steps_done < 35:
    with state.step():
        x, y = next(batches)
        opt.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        opt.step()
    if state.steps_done % 5 == 0:
        state.dump(args.out)
    if state.steps_done % 4 == 0:
        schedule.step()  # the fault
