"""Words are numbered in the order of a set.

Expected: not-repeatable vocab
"""

import argparse

import torch
from torch import nn

import reprostate as rs

parser = argparse.ArgumentParser()
parser.add_argument("--out")
args = parser.parse_args()

TEXT = "the cat sat on a mat while the dog ran to a park and the bird flew over the old red barn at dawn"

state = rs.State(seed=4)
words = TEXT.split()
vocab = {word: index for index, word in enumerate(set(words))}  # the fault
tokens = torch.tensor([vocab[word] for word in words])
pairs = torch.utils.data.TensorDataset(tokens[:-1], tokens[1:])
model = state.register("model", nn.Sequential(nn.Embedding(len(vocab), 6), nn.Linear(6, len(vocab))))
opt = state.register("opt", torch.optim.AdamW(model.parameters(), lr=0.01))
train = state.register("train", rs.DataLoader(pairs, batch_size=4, shuffle=True))

with rs.Run(args.out, every_steps=8) as run:
    for word, following in run.iterate(train, steps=24):
        loss = nn.functional.cross_entropy(model(word), following)
        opt.zero_grad()
        loss.backward()
        opt.step()
        run.log(loss=loss)
