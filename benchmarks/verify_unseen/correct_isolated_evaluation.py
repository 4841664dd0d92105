"""A dataset with a cache, and an isolated evaluation on a scratch copy after each dump.

Expected: identical
"""

import argparse
import copy

import torch
from torch import nn

import reprostate as rs

parser = argparse.ArgumentParser()
parser.add_argument("--out")
args = parser.parse_args()


class Cached(torch.utils.data.Dataset):
    def __init__(self):
        self.cache = {}
        self.flipped = {"b", "d"}

    def __len__(self):
        return 48

    def __getitem__(self, index):
        if index not in self.cache:
            self.cache[index] = torch.arange(4.0).add(index).sin()
        x = self.cache[index] + 0.05 * torch.randn(4)
        return x, -x[:1] if "abcd"[index % 4] in self.flipped else x[:1]


def evaluate():
    scratch.load_state_dict(model.state_dict())
    with state.isolated("evaluation"), torch.no_grad():
        x = torch.randn(16, 4)
        print("error", nn.functional.mse_loss(scratch(x), x[:, :1]).item())


state = rs.State(seed=20)
model = state.register("model", nn.Sequential(nn.Linear(4, 6), nn.Dropout(0.2), nn.Linear(6, 1)))
scratch = copy.deepcopy(model).eval()
opt = state.register("opt", torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9))
train = state.register("train", rs.DataLoader(Cached(), batch_size=8, shuffle=True))
if rs.is_snapshot(args.out):
    state.load(args.out)

evaluate()
for _ in train.epochs(6):
    for x, y in train:
        with state.step():
            opt.zero_grad()
            nn.functional.mse_loss(model(x), y).backward()
            opt.step()
        if state.steps_done % 10 == 0:
            state.dump(args.out)
            evaluate()
