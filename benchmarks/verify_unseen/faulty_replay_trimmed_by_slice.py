"""Once the replay buffer is full, a slice takes the name of the registered list.

Expected: resume-diverges replay
"""

import argparse
import random

import torch
from torch import nn

import reprostate as rs

parser = argparse.ArgumentParser()
parser.add_argument("--out")
args = parser.parse_args()

CAPACITY = 20

state = rs.State(seed=5)
critic = state.register("critic", nn.Sequential(nn.Linear(3, 8), nn.ReLU(), nn.Linear(8, 1)))
opt = state.register("opt", torch.optim.Adam(critic.parameters(), lr=0.01))
replay = state.register("replay", [])
if rs.is_snapshot(args.out):
    state.load(args.out)

for step in range(state.steps_done, 36):
    with state.step():
        observation = torch.randn(3)
        replay.append((observation, observation.sum().sin()))
        if len(replay) > CAPACITY:
            replay = replay[-CAPACITY:]  # the fault
        batch = random.choices(replay, k=4)
        observations, rewards = (torch.stack(column) for column in zip(*batch, strict=True))
        opt.zero_grad()
        nn.functional.mse_loss(critic(observations).squeeze(1), rewards).backward()
        opt.step()
    if (step + 1) % 9 == 0:
        state.dump(args.out)
