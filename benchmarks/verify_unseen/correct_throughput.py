"""The script logs its speed, and has a random name and a window of losses that it only prints.

Expected: identical
"""

import argparse
import collections
import time
import uuid

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import reprostate as rs

parser = argparse.ArgumentParser()
parser.add_argument("--out", required=True)
out = parser.parse_args().out

state = rs.State(seed=17)
name = uuid.uuid4().hex[:6]
data = TensorDataset(torch.randn(56, 5), torch.randn(56, 1))
model = state.register("model", nn.Sequential(nn.Dropout(0.1), nn.Linear(5, 1)))
opt = state.register("opt", torch.optim.AdamW(model.parameters()))
train = state.register("train", rs.DataLoader(data, batch_size=8, shuffle=True))
recent = collections.deque(maxlen=10)

with rs.Run(out, every_steps=8) as run:
    for x, y in run.iterate(train, steps=30):
        began = time.perf_counter()
        loss = F.mse_loss(model(x), y)
        opt.zero_grad()
        loss.backward()
        opt.step()
        recent.append(loss.item())
        seconds = time.perf_counter() - began
        run.log(loss=loss, rate=len(x) / seconds, seconds=round(seconds, 1))
        print(name, np.mean(recent))
