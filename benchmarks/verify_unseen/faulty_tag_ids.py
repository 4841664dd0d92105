"""The classes are numbered in the order of a set of strings.

Expected: not-repeatable tag_ids
"""

import argparse

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import reprostate as rs

parser = argparse.ArgumentParser()
parser.add_argument("--out", required=True)
out = parser.parse_args().out

state = rs.State(seed=4)
tags = ["noun", "verb", "adjective", "adverb", "pronoun", "article", "number", "other"] * 6
tag_ids = {tag: i for i, tag in enumerate(set(tags))}  # the fault
data = TensorDataset(torch.randn(48, 6), torch.tensor([tag_ids[tag] for tag in tags]))
model = state.register("model", nn.Linear(6, len(tag_ids)))
opt = state.register("opt", torch.optim.AdamW(model.parameters()))
train = state.register("train", rs.DataLoader(data, batch_size=8, shuffle=True))

with rs.Run(out, every_steps=8) as run:
    for x, y in run.iterate(train, steps=24):
        loss = F.cross_entropy(model(x), y)
        opt.zero_grad()
        loss.backward()
        opt.step()
        run.log(loss=loss)
