"""The tasks take turns by itertools.cycle, which begins again after a resume.

Expected: resume-diverges turns task
"""

import argparse
import itertools

import torch
import torch.nn.functional as F
from torch import nn

import reprostate as rs

parser = argparse.ArgumentParser()
parser.add_argument("--out", required=True)
out = parser.parse_args().out

state = rs.State(seed=16)
trunk = nn.Linear(4, 8)
heads = nn.ModuleDict({name: nn.Linear(8, 1) for name in ["depth", "edges", "normals"]})
opt = torch.optim.Adam([*trunk.parameters(), *heads.parameters()], lr=0.01)
state.register_all(trunk=trunk, heads=heads, opt=opt)
turns = itertools.cycle(heads)
if rs.is_snapshot(out):
    state.load(out)

while state.steps_done < 32:
    with state.step():
        task = next(turns)  # the fault
        x = torch.randn(8, 4)
        opt.zero_grad()
        F.mse_loss(heads[task](trunk(x).relu()), x[:, :1]).backward()
        opt.step()
    if state.steps_done % 8 == 0:
        state.dump(out)
