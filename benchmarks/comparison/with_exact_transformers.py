"""The script of with_transformers.py, with reprostate's `Trainer`."""

import warnings

from situations import SEED
from with_transformers import arguments

import reprostate as rs
from reprostate.integrations.transformers import Trainer


def train(situation, folder):
    warnings.simplefilter("error", rs.InexactResumeWarning)
    rs.State(SEED)
    model = situation.model()
    trainer = Trainer(model, arguments(situation, folder), train_dataset=situation.dataset())
    trainer.train(resume_from_checkpoint=True)
    return model


RECIPES = {"Trainer": train}
