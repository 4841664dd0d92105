"""One call of `trainer.fit`: what it registers, how it is dumped, and how it is loaded."""

from collections.abc import Sequence
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer, callbacks
from lightning.pytorch.callbacks.early_stopping import EarlyStoppingReason
from lightning.pytorch.loggers import Logger

from ...capture import leave_alone
from ...data import DataLoader, is_epoch_used_up, registered_name
from ...engine import Engine
from ...errors import warn
from ...frameworks import KEY, dump_inside, load_inside, tensors_in
from ...internals import lightning as loops
from ...introspect import fingerprint
from .files import WholeCheckpointIO
from .refusals import check_training_loader, refuse

_PREFIX = "fit_"  # of the registered names, which leaves the usual ones to the script
_PLACE = f"{KEY}_fit"  # the entry for what a resume must know before it can load
_NO_PART_OF_TRAINING = (callbacks.Checkpoint, callbacks.ModelSummary, callbacks.ProgressBar, callbacks.Timer)


class Fit:
    def __init__(self, trainer: Any, module: LightningModule, engine: Engine, skip: Sequence[str]) -> None:
        self.trainer, self.module, self.engine, self._skip = trainer, module, engine, skip
        self.loader: Any = None
        self.has_begun = self.was_cut_short = self.is_over = False
        self._checkpoint: dict[str, Any] | None = None  # until it is loaded
        self._loop: loops.SavedLoop | None = None
        io = trainer.strategy.checkpoint_io
        self._io = trainer.strategy.checkpoint_io = (
            io if isinstance(io, WholeCheckpointIO) else WholeCheckpointIO(io)
        )
        for name in [name for name in engine.registry.objects if name.startswith(_PREFIX)]:
            engine.registry.remove(name)  # an earlier fit's
        leave_alone(Trainer, Logger, *_NO_PART_OF_TRAINING)
        loops.call_before_restoring(trainer, self._end_setup)

    def _end_setup(self) -> None:
        """The last moment at which a first start and a resume have the same objects."""
        self.engine.end_setup()
        self._register("module", self.module, skip=[*loops.BOOKKEEPING, *self._skip])
        trainer = self.trainer
        owners = {"data": trainer.datamodule} if trainer.datamodule else {}
        for callback in filter(_is_scripts, trainer.callbacks):
            name = type(callback).__name__
            owners[f"{name}{sum(type(it).__name__ == name for it in owners.values()) or ''}"] = callback
        for name, owner in owners.items():
            self._register(name, owner, skip=self._skip, by_attributes=True)

    def take_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """The load itself waits until the loader exists and `on_train_start` can spoil nothing."""
        if "loops" in checkpoint:
            checkpoint["loops"]["fit_loop"]["state_dict"].pop("combined_loader", None)
        self._checkpoint = checkpoint
        if KEY in checkpoint:
            self._loop = loops.SavedLoop(self.trainer, checkpoint)

    def start_fit(self) -> None:
        """Lightning has not yet loaded the optimizers, so their settings are still the script's."""
        if self.trainer.model is not self.module:
            self._register("wrapper", self.trainer.model, skip=["*"])
        for number, optimizer in enumerate(self.trainer.optimizers):
            self._register(f"optimizer{number or ''}", optimizer)
        for number, config in enumerate(self.trainer.lr_scheduler_configs):
            self._register(f"schedule{number or ''}", config.scheduler)
        if scaler := getattr(self.trainer.precision_plugin, "scaler", None):
            self._register("scaler", scaler)
        if self._loop:
            self._loop.at_fit_start()

    def start_training(self) -> None:
        self.attach_loader()
        if self._loop and self._checkpoint:
            place = self._checkpoint[_PLACE]
            self.trainer.should_stop |= place["stopped_early"]
            self.was_cut_short, self.is_over = place["was_cut_short"], place["is_over"]
            self._loop.at_train_start(self.was_cut_short)
            if place["was_told_to_stop"] and not self.trainer.should_stop:
                warn(
                    "trainer.should_stop was set when this checkpoint was written, so its run ended there. "
                    "Training goes on. To keep a run ended, stop it with EarlyStopping or max_steps."
                )

    def begin(self) -> None:
        """Load. Due at the first hook after `on_train_start`, whichever that is."""
        if self.has_begun:
            return
        self.has_begun, self.is_over = True, False
        self._register("logged", loops.LoggedValues(self.trainer))
        self.engine.registry.settle()
        checkpoint, self._checkpoint = self._checkpoint, None
        if checkpoint is None:
            return
        load = load_inside(str(self.trainer.ckpt_path), checkpoint)
        if not (load and self._loop):
            self.engine.clock.take_over(self.trainer.fit_loop.total_batch_idx + 1)
            return
        self.engine.clock.go_on()  # hooks may draw before the next step, as they did in the first run
        self.trainer.accumulate_grad_batches = load.notes["accumulate_grad_batches"]
        self._loop.after_load()
        if self.trainer.is_global_zero and load.notes["next_batch"] not in (None, self._next_batch()):
            warn(
                "train_dataloader() gave other data than it did for this epoch before the resume. Let it "
                "depend on trainer.current_epoch alone, and draw from a generator that is seeded with that."
            )

    def attach_loader(self) -> None:
        """Register the training loader, if it is a new one."""
        loader: Any = self.trainer.train_dataloader
        if loader is self.loader:
            return
        check_training_loader(loader)
        if registered_name(loader) is None:
            length = _length(loader)
            self._register("train", loader).epoch = self.trainer.current_epoch
            if _length(loader) != length:
                remedy = "leave it on, or pass shard=(trainer.global_rank, trainer.world_size) to the loader"
                raise refuse("use_distributed_sampler=False", remedy)
        self.loader = loader
        loops.read_no_batch_ahead(self.trainer)

    def dump(self, checkpoint: dict[str, Any]) -> None:
        trainer = self.trainer
        frozen = [parameter for parameter in self.module.parameters() if not parameter.requires_grad]
        addresses = {parameter.data_ptr() for parameter in frozen if not parameter.is_sparse}
        self._io.needed = [it for it in tensors_in(checkpoint) if it.data_ptr() not in addresses]
        # GradientAccumulationScheduler sets it only when an epoch starts.
        notes = {"accumulate_grad_batches": trainer.accumulate_grad_batches, "next_batch": self._next_batch()}
        folder = getattr(trainer.checkpoint_callback, "dirpath", None) or trainer.default_root_dir
        dump_inside(folder, checkpoint, notes, supplied=frozen)
        reasons = {
            getattr(callback, "stopping_reason", None) for callback in trainer.early_stopping_callbacks
        }
        checkpoint[_PLACE] = {
            "stopped_early": trainer.should_stop and bool(reasons - {EarlyStoppingReason.NOT_STOPPED}),
            "was_told_to_stop": trainer.should_stop,
            "was_cut_short": self.was_cut_short,
            "is_over": self.is_over,
        }

    def _next_batch(self) -> int | None:
        """A loader that is built for each epoch is built again by a resume, and must come out the same."""
        is_rebuilt = self.trainer.reload_dataloaders_every_n_epochs and self.loader.position
        return fingerprint(self.loader.peek()) if is_rebuilt and not is_epoch_used_up(self.loader) else None

    def _register(self, name: str, obj: Any, **options: Any) -> Any:
        with self.engine.streams.preserved():
            self.engine.registry.add(_PREFIX + name, obj, True, **options)
        return obj


def _is_scripts(callback: Callback) -> bool:
    """Lightning saves the state of its own callbacks."""
    package = type(callback).__module__.partition(".")[0]
    return package not in ("lightning", "reprostate") and not isinstance(callback, _NO_PART_OF_TRAINING)


def _length(loader: DataLoader[Any]) -> int | None:
    try:
        return len(loader)
    except TypeError:
        return None
