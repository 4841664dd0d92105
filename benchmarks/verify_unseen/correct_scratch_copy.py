"""An unregistered copy of the model is overwritten before each evaluation.

Expected: identical
"""

import argparse
import copy

import torch
import torch.nn.functional as F
from torch import nn

import reprostate as rs

parser = argparse.ArgumentParser()
parser.add_argument("--out", required=True)
out = parser.parse_args().out

state = rs.State(seed=18)
model = state.register("model", nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.1), nn.Linear(8, 1)))
opt = state.register("opt", torch.optim.Adam(model.parameters(), lr=0.01))
rounded = copy.deepcopy(model).eval()
held = torch.randn(16, 4)

with rs.Run(out, every_steps=8) as run:
    for step in run.iterate(steps=32):
        x = torch.randn(8, 4)
        opt.zero_grad()
        F.mse_loss(model(x), x[:, :1]).backward()
        opt.step()
        if step % 5 == 4:
            rounded.load_state_dict({k: (v * 16).round() / 16 for k, v in model.state_dict().items()})
            with torch.no_grad():
                run.log(rounded_error=F.mse_loss(rounded(held), held[:, :1]))
