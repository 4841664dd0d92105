"""Pseudo-labels have a file of their own. A kill at step 13 leaves it newer than the snapshot.

Expected: resume-diverges pseudo
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from torch import nn

import reprostate as rs

parser = argparse.ArgumentParser()
parser.add_argument("--out")
args = parser.parse_args()

out = Path(args.out)
out.mkdir(parents=True, exist_ok=True)
label_file = out / "pseudo_labels.npy"

state = rs.State(seed=15)
unlabelled = torch.randn(64, 4)
model = state.register("model", nn.Sequential(nn.Dropout(0.2), nn.Linear(4, 3)))
opt = state.register("opt", torch.optim.Adam(model.parameters(), lr=0.05))
if rs.is_snapshot(out / "ckpt"):
    state.load(out / "ckpt")
pseudo = torch.from_numpy(np.load(label_file)) if label_file.exists() else unlabelled[:, :3].softmax(1)

while state.steps_done < 40:
    with state.step():
        rows = torch.randint(64, (8,))
        opt.zero_grad()
        nn.functional.cross_entropy(model(unlabelled[rows]), pseudo[rows]).backward()
        opt.step()
    if state.steps_done % 6 == 0:
        with torch.no_grad():
            pseudo = (2 * model.eval()(unlabelled)).softmax(1)
        model.train()
        np.save(label_file, pseudo.numpy())  # the fault
    if state.steps_done % 10 == 0:
        state.dump(out / "ckpt")
