"""From the third epoch on, some samples get noise from an unseeded generator.

Expected: not-repeatable
"""

import argparse

import numpy as np
import torch
from torch import nn

import reprostate as rs

parser = argparse.ArgumentParser()
parser.add_argument("--out")
args = parser.parse_args()


def add_noise(signal, level):
    rng = np.random.default_rng()  # the fault
    return signal + rng.normal(0, level, signal.shape).astype(np.float32)


class Signals(torch.utils.data.Dataset):
    def __init__(self):
        self.signals = np.random.randn(48, 6).astype(np.float32)
        self.epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return len(self.signals)

    def __getitem__(self, index):
        clean = self.signals[index]
        if self.epoch >= 2 and np.random.rand() < 0.3:
            return add_noise(clean, 0.1), clean
        return clean, clean


state = rs.State(seed=10)
model = state.register("model", nn.Sequential(nn.Linear(6, 3), nn.Linear(3, 6)))
opt = state.register("opt", torch.optim.Adam(model.parameters(), lr=0.01))
train = state.register("train", rs.DataLoader(Signals(), batch_size=8, shuffle=True))

with rs.Run(args.out, every_steps=8) as run:
    for noisy, clean in run.iterate(train, epochs=4):
        loss = nn.functional.mse_loss(model(noisy), clean)
        opt.zero_grad()
        loss.backward()
        opt.step()
        run.log(loss=loss)
