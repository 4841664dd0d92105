"""Pseudo-labels are cached by lru_cache at first use, so a resume makes them with later weights.

Expected: resume-diverges pseudo_label
"""

import argparse
import functools

import torch
import torch.nn.functional as F
from torch import nn

import reprostate as rs

parser = argparse.ArgumentParser()
parser.add_argument("--out", required=True)
out = parser.parse_args().out

state = rs.State(seed=12)
labelled, unlabelled = torch.randn(48, 4), torch.randn(5, 8, 4)
model = state.register("model", nn.Linear(4, 4))
opt = state.register("opt", torch.optim.Adam(model.parameters(), lr=0.03))
train = state.register("train", rs.DataLoader(labelled, batch_size=8, shuffle=True))


@functools.lru_cache(maxsize=64)
def pseudo_label(shard):
    with torch.no_grad():
        return (2 * model(unlabelled[shard])).softmax(1)


with rs.Run(out, every_steps=8) as run:
    for x in run.iterate(train, steps=32):
        loss = F.cross_entropy(model(x), x.argmax(1))
        if state.steps_done >= 10:
            shard = state.steps_done % 5
            loss = loss + 0.5 * F.cross_entropy(model(unlabelled[shard]), pseudo_label(shard))
        opt.zero_grad()
        loss.backward()
        opt.step()
