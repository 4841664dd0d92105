"""An average of the late weights is not registered. Only one logged metric depends on it.

Expected: resume-diverges swa
"""

import argparse

import torch
from torch import nn

import reprostate as rs

parser = argparse.ArgumentParser()
parser.add_argument("--out")
args = parser.parse_args()

state = rs.State(seed=3)
data = torch.utils.data.TensorDataset(torch.randn(80, 4), torch.randn(80, 1))
val_x, val_y = torch.randn(16, 4), torch.randn(16, 1)
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
swa = torch.optim.swa_utils.AveragedModel(model)
opt = torch.optim.SGD(model.parameters(), lr=0.1)
train = rs.DataLoader(data, batch_size=8, shuffle=True)
state.register_all(model=model, opt=opt, train=train)

with rs.Run(args.out, every_steps=10) as run:
    for x, y in run.iterate(train, steps=40):
        loss = nn.functional.mse_loss(model(x), y)
        opt.zero_grad()
        loss.backward()
        opt.step()
        run.log(loss=loss)
        if state.steps_done >= 24:
            swa.update_parameters(model)
        if state.steps_done == 39:
            with torch.no_grad():
                run.log(swa_error=nn.functional.mse_loss(swa(val_x), val_y))
