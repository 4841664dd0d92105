"""Tasks take turns by itertools.cycle, which begins again after a restart.

Expected: resume-diverges tasks
"""

import argparse
import itertools

import torch
from torch import nn

import reprostate as rs

parser = argparse.ArgumentParser()
parser.add_argument("--out")
args = parser.parse_args()

state = rs.State(seed=7)
names = ["depth", "normals", "edges"]
inputs = torch.randn(48, 5)
labels = {name: torch.randn(48, 1) for name in names}
trunk = state.register("trunk", nn.Linear(5, 6))
heads = state.register("heads", nn.ModuleDict({name: nn.Linear(6, 1) for name in names}))
opt = state.register("opt", torch.optim.Adam([*trunk.parameters(), *heads.parameters()], lr=0.01))
tasks = itertools.cycle(names)

with rs.Run(args.out, every_steps=8) as run:
    for _ in run.iterate(steps=32):
        task = next(tasks)
        rows = torch.randint(48, (8,))
        loss = nn.functional.l1_loss(heads[task](trunk(inputs[rows]).relu()), labels[task][rows])
        opt.zero_grad()
        loss.backward()
        opt.step()
        run.log(loss=loss)
