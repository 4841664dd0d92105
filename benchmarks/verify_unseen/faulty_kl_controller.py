"""An adaptive weight of the KL term lives in a closure.

Expected: resume-diverges beta
"""

import argparse

import torch
from torch import nn

import reprostate as rs

parser = argparse.ArgumentParser()
parser.add_argument("--out")
args = parser.parse_args()


def make_controller(target):
    beta = 0.1

    def update(kl):
        nonlocal beta
        beta *= 1.2 if kl > target else 0.9
        return beta

    return update


state = rs.State(seed=1)
data = torch.randn(96, 6)
encoder = state.register("encoder", nn.Linear(6, 4))
decoder = state.register("decoder", nn.Linear(2, 6))
opt = state.register("opt", torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], lr=0.01))
train = state.register("train", rs.DataLoader(data, batch_size=16, shuffle=True))
kl_weight = make_controller(target=0.15)

with rs.Run(args.out, every_steps=8) as run:
    for x in run.iterate(train, steps=32):
        mean, log_var = encoder(x).chunk(2, dim=1)
        z = mean + torch.randn_like(mean) * (0.5 * log_var).exp()
        kl = 0.5 * (mean.square() + log_var.exp() - 1 - log_var).mean()
        loss = (decoder(z) - x).square().mean() + kl_weight(kl.item()) * kl
        opt.zero_grad()
        loss.backward()
        opt.step()
        run.log(loss=loss, kl=kl)
