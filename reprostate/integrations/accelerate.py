"""Exact resumes for a script that uses accelerate: `attach(accelerator)`."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from pathlib import Path
from typing import Any

from accelerate import Accelerator

from ..capture import leave_alone
from ..errors import SnapshotNotFoundError, UsageError, warn
from ..frameworks import (
    UNFINISHED,
    Roster,
    dump_beside,
    finish_replacing,
    frozen_parameters,
    load_beside,
    replacing_folder,
    require_loader,
    tensors_in_files,
)
from ..observers import observers, subscribe
from ..snapshot import PathLike, normalise
from .huggingface.gradients import SpentGradients
from .huggingface.loaders import for_evaluation
from .huggingface.numbered import newest_checkpoint, numbered
from .huggingface.prepared import Activator, PreparedLoader, is_in_order
from .huggingface.support import add_optimizer, require_supported

__all__ = ["attach", "newest_checkpoint"]


def attach(
    accelerator: Accelerator, *, changed: Sequence[str] | None = None, skip: Sequence[str] = ()
) -> Accelerator:
    """Make `prepare` register what it prepares, and `save_state` and `load_state` carry the State.

    Call it before `prepare`. It returns the same object, whose class is now a subclass of what it was.

    Args:
        accelerator: The script's own.
        changed: What the script has changed on purpose, such as `["optimizer"]`, as for `State.load`.
        skip: Attributes that are not to be saved, such as `["model.cache"]`.

    Raises:
        UsageError: There is no State.
        UnsupportedStateError: The accelerator is set up for something that cannot be exact.
    """
    if not isinstance(accelerator, _Attached):
        roster = Roster("attach(accelerator, {})", changed, skip)
        require_supported(accelerator)
        # accelerate has no hook in `prepare`, and none after a save or a load.
        accelerator.__class__ = _attached(accelerator.__class__)
        leave_alone(Accelerator)
        accelerator.exact = _Record(roster, accelerator.gradient_accumulation_steps)
        if not any(isinstance(it, Activator) for it in observers()):
            subscribe(Activator())
    elif changed or skip:
        raise UsageError("This accelerator is attached already. Give changed= and skip= to the first call.")
    return accelerator


@cache
def _attached(kind: type) -> type:
    return type(kind.__name__, (_Attached, kind), {"__module__": __name__})


class _Record:
    """What has been prepared."""

    def __init__(self, roster: Roster, accumulation: int) -> None:
        self.accumulation = accumulation  # as the accelerator was made; training may change it
        self.roster, self.engine = roster, roster.engine
        self.models: list[Any] = []
        self.loaders: list[PreparedLoader] = []
        self.gradients = SpentGradients()
        self.progress: dict[str, Any] = {"sync_gradients": True, "saves": 0, "spent": []}
        roster.add("accelerator", self.progress)


class _Attached(Accelerator):  # type: ignore[misc]  # accelerate has no annotations
    exact: _Record
    gradient_accumulation_steps: int

    def prepare(self, *args: Any, **kwargs: Any) -> Any:
        prepared = super().prepare(*args, **kwargs)
        if self.exact.gradients.optimizers and not self.exact.loaders:
            for loader in filter(lambda it: hasattr(it, "batch_sampler"), args):
                require_loader(loader, "The training loader")
        return prepared

    def prepare_model(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        model = self.exact.roster.add("model", super().prepare_model(model, *args, **kwargs))
        self.exact.models.append(model)
        return model

    def prepare_optimizer(self, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        prepared = super().prepare_optimizer(optimizer, *args, **kwargs)
        self.exact.gradients.watch(add_optimizer(self.exact.roster, prepared, self.scaler))
        return prepared

    def prepare_scheduler(self, scheduler: Any) -> Any:
        prepared = super().prepare_scheduler(scheduler)
        self.exact.roster.add("scheduler", prepared.scheduler)
        return prepared

    def prepare_data_loader(
        self, data_loader: Any, device_placement: bool | None = None, **kwargs: Any
    ) -> Any:
        if isinstance(data_loader, PreparedLoader):
            return data_loader
        if is_in_order(data_loader):
            return for_evaluation(super().prepare_data_loader(data_loader, device_placement, **kwargs))
        given = require_loader(data_loader, "A loader that shuffles or samples")
        place = self.device_placement if device_placement is None else device_placement
        loader = PreparedLoader.like(given, self.device if place else None)
        self.exact.loaders.append(self.exact.roster.add("loader", loader, instead_of=given))
        return loader

    def skip_first_batches(self, dataloader: Any, num_batches: int = 0) -> Any:
        if isinstance(dataloader, PreparedLoader):
            return dataloader.go_to(num_batches)
        return super().skip_first_batches(dataloader, num_batches)

    def backward(self, loss: Any, **kwargs: Any) -> None:
        active, loaders = self.gradient_state.active_dataloader, self.exact.loaders
        if active is not None and not isinstance(active, PreparedLoader):
            require_loader(active, "The training loader")
        if loaders and all(it.is_waiting for it in loaders) and any(it.position for it in loaders):
            warn(
                "Training went on after load_state without a batch from the prepared loader, so its batches "
                "are not those of a run that never stopped. Loop over that loader itself: it is in place."
            )
        self.exact.gradients.before_backward()
        super().backward(loss, **kwargs)

    def save_state(self, output_dir: PathLike | None = None, *args: Any, **kwargs: Any) -> Path:
        exact = self._require_prepared()
        place: AbstractContextManager[tuple[Path, Path]]
        if self.project_configuration.automatic_checkpoint_naming:
            place = numbered(self.project_configuration)
        elif output_dir is None:
            raise UsageError("save_state needs a folder, unless automatic_checkpoint_naming is on.")
        else:
            place = nullcontext((folder := Path(normalise(output_dir)), folder.parent))
        with place as (folder, workshop):
            for observer in observers():
                observer.before_writing(str(folder), "saves its state in")
            with replacing_folder(folder, workshop) as draft:
                with exact.engine.streams.preserved():  # the script's hooks may draw
                    super().save_state(str(draft), *args, **kwargs)
                self.wait_for_everyone()
                exact.progress.update(
                    sync_gradients=self.sync_gradients,
                    accumulation=(exact.accumulation, int(self.gradient_accumulation_steps)),
                    saves=self.save_iteration,
                    spent=exact.gradients.cleared,
                )
                with exact.gradients.hidden():
                    dump_beside(draft, tensors_in_files(draft), supplied=frozen_parameters(*exact.models))
        return folder

    def load_state(self, input_dir: PathLike | None = None, *args: Any, **kwargs: Any) -> None:
        exact, project = self._require_prepared(), self.project_configuration
        if input_dir is None and project.automatic_checkpoint_naming:
            input_dir = newest_checkpoint(folder := Path(project.project_dir, "checkpoints")) or folder
        if input_dir is None:
            raise UsageError("load_state needs a folder, unless automatic_checkpoint_naming is on.")
        finish_replacing(folder := Path(normalise(input_dir)))
        if folder.name.startswith(UNFINISHED) or not any(folder.glob("random_states_*")):
            raise SnapshotNotFoundError(
                f"{str(folder)!r} is not a whole checkpoint. To resume where there is one, write:\n"
                "  if path := reprostate.integrations.accelerate.newest_checkpoint(folder):\n"
                "      accelerator.load_state(path)"
            )
        exact.engine.end_setup()  # what accelerate loads is not a part of it
        super().load_state(str(folder), *args, **kwargs)
        if load_beside(folder, exact.roster.coverage):
            self.sync_gradients, project.iteration = exact.progress["sync_gradients"], exact.progress["saves"]
            first, latest = exact.progress["accumulation"]
            if self.gradient_accumulation_steps == first:  # or the script has asked for another number
                self.gradient_accumulation_steps = latest
            exact.gradients.cleared = exact.progress["spent"]
            for loader in exact.loaders:
                loader.is_waiting = True

    def _require_prepared(self) -> _Record:
        if not self.exact.models:
            raise UsageError("No model was prepared after attach(accelerator). Call attach before prepare.")
        self.exact.roster.check_skip()
        return self.exact
