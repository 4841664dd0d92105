"""A check of shapes after the load moves BatchNorm's statistics.

Expected: resume-diverges
"""

import argparse

import torch
from torch import nn

import reprostate as rs

parser = argparse.ArgumentParser()
parser.add_argument("--out")
args = parser.parse_args()

state = rs.State(seed=11)
data = torch.utils.data.TensorDataset(torch.randn(40, 1, 4, 4), torch.randint(2, (40,)))
model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.ReLU(), nn.Flatten(), nn.Linear(8, 2))
opt = torch.optim.SGD(model.parameters(), lr=0.05)
train = rs.DataLoader(data, batch_size=5, shuffle=True)
state.register_all(model=model, opt=opt, train=train)
if rs.is_snapshot(args.out):
    state.load(args.out)

with torch.no_grad():
    print("output shape", model(torch.zeros(2, 1, 4, 4)).shape)  # the fault

for _ in train.epochs(4):
    for images, labels in train:
        with state.step():
            opt.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            opt.step()
        if state.steps_done % 10 == 0:
            state.dump(args.out)
