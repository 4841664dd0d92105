"""What a Trainer may be set up with that no resume could repeat."""

import inspect
from typing import Any

from lightning.pytorch import LightningModule, Trainer, callbacks, strategies
from lightning.pytorch.utilities import CombinedLoader

from ...frameworks import refusal, require_loader
from ...internals.lightning import trains_in_children, validates_by_time

_STRATEGIES = (strategies.SingleDeviceStrategy, strategies.DDPStrategy)
_CALLBACKS = {
    callbacks.StochasticWeightAveraging: "it replaces the schedulers in mid-run. Use WeightAveraging",
    callbacks.ModelPruning: "it replaces parameters in mid-run. Prune before the fit",
    callbacks.LearningRateFinder: "it trains and rewinds. Find the rate with a Trainer that has no Exact",
    callbacks.BatchSizeFinder: "it trains and rewinds. Find the size with a Trainer that has no Exact",
}


def check_trainer(trainer: Any, module: LightningModule) -> None:
    strategy = trainer.strategy
    if not isinstance(strategy, _STRATEGIES) or isinstance(strategy, strategies.DeepSpeedStrategy):
        raise refusal(type(strategy).__name__, 'use one device, or strategy="ddp"')
    if trains_in_children(trainer):
        raise refusal("ddp_spawn, ddp_fork or ddp_notebook", 'the State stays behind. Pass strategy="ddp"')
    if validates_by_time(trainer):
        raise refusal("a val_check_interval in time", "it depends on the clock. Give it in batches")
    for callback in trainer.callbacks:
        for kind, why in _CALLBACKS.items():
            if isinstance(callback, kind):
                raise refusal(type(callback).__name__, why)
    if trainer.reload_dataloaders_every_n_epochs > 1:
        raise refusal("reload_dataloaders_every_n_epochs above 1", "Lightning counts anew. Pass 0 or 1")
    if "dataloader_iter" in inspect.signature(module.training_step).parameters:
        raise refusal("training_step(dataloader_iter)", "it may hold batches back. Take `batch` instead")


def check_training_loader(loader: object) -> None:
    if isinstance(loader, list | tuple | dict):
        raise refusal("several training loaders", "join their datasets in one rs.DataLoader")
    require_loader(loader, "The training loader")


def check_validation_loaders(trainer: Trainer) -> None:
    """torch's loader draws from the training run's streams, and with persistent workers only at times."""
    if trainer.val_dataloaders is not None:
        for loader in CombinedLoader(trainer.val_dataloaders).flattened:
            require_loader(loader, "The validation loader")
