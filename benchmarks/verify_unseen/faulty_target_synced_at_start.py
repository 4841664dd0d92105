"""The first sync of a target network comes after the load.

Expected: resume-diverges
"""

import argparse
import copy

import torch
from torch import nn

import reprostate as rs

parser = argparse.ArgumentParser()
parser.add_argument("--out")
args = parser.parse_args()

state = rs.State(seed=8)
online = state.register("online", nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)))
target = state.register("target", copy.deepcopy(online).requires_grad_(False))
opt = state.register("opt", torch.optim.RMSprop(online.parameters(), lr=0.005))

with rs.Run(args.out, every_steps=6) as run:
    target.load_state_dict(online.state_dict())  # the fault
    for step in run.iterate(steps=30):
        now, action = torch.randn(8, 4), torch.randint(2, (8, 1))
        following = now + 0.1 * torch.randn(8, 4)
        wanted = now[:, 0] + 0.9 * target(following).amax(1)
        loss = nn.functional.smooth_l1_loss(online(now).gather(1, action).squeeze(1), wanted)
        opt.zero_grad()
        loss.backward()
        opt.step()
        if (step + 1) % 4 == 0:
            target.load_state_dict(online.state_dict())
        run.log(loss=loss)
