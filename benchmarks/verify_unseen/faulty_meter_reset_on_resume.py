"""A registered meter is reset again by a restart in mid-epoch. Only the log differs.

Expected: resume-diverges
"""

import argparse

import torch
from torch import nn

import reprostate as rs

parser = argparse.ArgumentParser()
parser.add_argument("--out")
args = parser.parse_args()


class Accuracy:
    def __init__(self):
        self.reset()

    def reset(self):
        self.right = self.seen = 0

    def update(self, logits, labels):
        self.right += (logits.argmax(1) == labels).sum().item()
        self.seen += len(labels)


state = rs.State(seed=16)
data = torch.utils.data.TensorDataset(torch.randn(56, 4), torch.randint(3, (56,)))
model = state.register("model", nn.Linear(4, 3))
opt = state.register("opt", torch.optim.SGD(model.parameters(), lr=0.1))
train = state.register("train", rs.DataLoader(data, batch_size=7, shuffle=True))
accuracy = state.register("accuracy", Accuracy())

with rs.Run(args.out, every_steps=12) as run:
    for _ in train.epochs(5):
        accuracy.reset()  # the fault
        for x, y in run.iterate(train):
            logits = model(x)
            opt.zero_grad()
            nn.functional.cross_entropy(logits, y).backward()
            opt.step()
            accuracy.update(logits, y)
            run.log(accuracy=accuracy.right / accuracy.seen)
