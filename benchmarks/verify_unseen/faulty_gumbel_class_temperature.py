"""An annealed temperature is a class attribute.

Expected: resume-diverges temperature
"""

import argparse

import torch
from torch import nn

import reprostate as rs

parser = argparse.ArgumentParser()
parser.add_argument("--out")
args = parser.parse_args()


class GumbelGate(nn.Module):
    temperature = 2.0

    def __init__(self, width):
        super().__init__()
        self.logits = nn.Parameter(torch.zeros(width, 2))

    @classmethod
    def anneal(cls):
        cls.temperature = max(0.5, cls.temperature * 0.97)

    def forward(self, x):
        return x * nn.functional.gumbel_softmax(self.logits, tau=self.temperature)[:, 0]


state = rs.State(seed=2)
inputs, targets = torch.randn(64, 5), torch.randn(64, 1)
net = state.register(
    "net", nn.Sequential(GumbelGate(5), nn.Linear(5, 8), nn.ReLU(), GumbelGate(8), nn.Linear(8, 1))
)
opt = state.register("opt", torch.optim.SGD(net.parameters(), lr=0.05, momentum=0.9))
if rs.is_snapshot(args.out):
    state.load(args.out)

while state.steps_done < 30:
    with state.step():
        rows = torch.randint(64, (8,))
        opt.zero_grad()
        nn.functional.mse_loss(net(inputs[rows]), targets[rows]).backward()
        opt.step()
        GumbelGate.anneal()
    if state.steps_done % 10 == 0:
        state.dump(args.out)
