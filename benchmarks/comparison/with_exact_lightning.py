"""The script of with_lightning.py, with reprostate's callbacks and loader."""

import warnings

from situations import SEED
from with_lightning import Task, checkpoint_options, fit

import reprostate as rs
from reprostate.integrations.lightning import Exact, ModelCheckpoint


def train(situation, folder):
    warnings.simplefilter("error", rs.InexactResumeWarning)
    rs.State(SEED)
    task = Task(situation.model())
    callbacks = [Exact(), ModelCheckpoint(folder, "last", **checkpoint_options(situation))]
    loader = rs.DataLoader(situation.dataset(), **situation.loader_options)
    return fit(situation, folder, task, loader, callbacks)


RECIPES = {"Exact": train}
