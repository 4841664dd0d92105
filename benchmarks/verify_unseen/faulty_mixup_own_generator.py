"""Mixup has a seeded generator that is not registered.

Expected: resume-diverges rng mixup
"""

import argparse

import numpy as np
import torch
from torch import nn

import reprostate as rs

parser = argparse.ArgumentParser()
parser.add_argument("--out")
args = parser.parse_args()


class Mixup:
    def __init__(self, alpha, seed):
        self.alpha = alpha
        self.rng = np.random.RandomState(seed)

    def __call__(self, x, y):
        share = self.rng.beta(self.alpha, self.alpha)
        return share * x + (1 - share) * x.flip(0), share * y + (1 - share) * y.flip(0)


state = rs.State(seed=13)
data = torch.utils.data.TensorDataset(torch.randn(48, 5), torch.eye(3)[torch.randint(3, (48,))])
model = state.register("model", nn.Linear(5, 3))
opt = state.register("opt", torch.optim.AdamW(model.parameters(), lr=0.01))
train = state.register("train", rs.DataLoader(data, batch_size=8, shuffle=True))
mixup = Mixup(alpha=0.4, seed=13)

with rs.Run(args.out, every_steps=8) as run:
    for batch in run.iterate(train, epochs=4):
        x, y = mixup(*batch)
        loss = nn.functional.cross_entropy(model(x), y)
        opt.zero_grad()
        loss.backward()
        opt.step()
        run.log(loss=loss)
