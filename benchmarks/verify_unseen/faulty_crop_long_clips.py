"""The few clips that are too long are cropped by a new unseeded generator.

Expected: not-repeatable
"""

import argparse

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import reprostate as rs

parser = argparse.ArgumentParser()
parser.add_argument("--out", required=True)
out = parser.parse_args().out


class Clips(torch.utils.data.Dataset):
    def __init__(self):
        self.clips = [torch.randn(200 if i % 40 == 39 else 12) for i in range(120)]

    def __len__(self):
        return len(self.clips)

    def __getitem__(self, index):
        clip = self.clips[index]
        if len(clip) > 12:
            start = np.random.default_rng().integers(len(clip) - 12)  # the fault
            clip = clip[start : start + 12]
        return clip[:-1], clip[-1:]


state = rs.State(seed=10)
model = state.register("model", nn.Linear(11, 1))
opt = state.register("opt", torch.optim.Adam(model.parameters()))
train = state.register("train", rs.DataLoader(Clips(), batch_size=4, shuffle=True, num_workers=1))
if rs.is_snapshot(out):
    state.load(out)

for _ in train.epochs(1):
    for x, y in train:
        with state.step():
            opt.zero_grad()
            F.mse_loss(model(x), y).backward()
            opt.step()
        if state.steps_done % 8 == 0:
            state.dump(out)
