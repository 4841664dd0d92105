"""`ModelCheckpoint` and `ckpt_path`. To resume in mid-epoch, Lightning asks for a loader with a state."""

import contextlib

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from situations import EPOCH, SEED
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

with contextlib.suppress(ImportError):
    import s3fs  # noqa: F401 (where it is installed, Lightning would import it in every run)


class Task(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, batch):
        return self.model(**batch)["loss"]

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def checkpoint_options(situation):
    if situation.saves_between_epochs:
        return {"every_n_epochs": situation.save_after // EPOCH}
    # It counts updates, so it never saves amid an accumulation.
    return {"every_n_train_steps": situation.save_after // situation.accumulate}


def fit(situation, folder, task, loader, callbacks):
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=situation.epochs,
        accumulate_grad_batches=situation.accumulate,
        deterministic=True,
        callbacks=callbacks,
        default_root_dir=folder,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(task, loader, ckpt_path=next(folder.glob("last.ckpt"), None))
    return task.model


def train(situation, folder):
    lightning.seed_everything(SEED, workers=True)
    task = Task(situation.model())
    checkpoint = ModelCheckpoint(folder, "last", **checkpoint_options(situation))
    loader_class = DataLoader if situation.saves_between_epochs else StatefulDataLoader
    loader = loader_class(situation.dataset(stateful=True), **situation.loader_options)
    return fit(situation, folder, task, loader, [checkpoint])


RECIPES = {"ckpt_path": train}
