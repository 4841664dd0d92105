"""Call `set_epoch` on the samplers and datasets that have it."""

from functools import partial
from typing import Any

from torch.utils.data import Sampler

from ...introspect import instance_dict
from ..parts.finding import dataset_parts
from ..parts.probes import SequenceProbes
from ..parts.states import PartStates
from ..randomness.seeder import Seeder

_told_by: dict[int, object] = {}  # by a dataset's id, since two loaders may share one


def listeners(path: str, target: Any) -> dict[str, Any]:
    """The outermost objects that have `set_epoch`, looking through wrappers such as Subset, by path."""
    if callable(getattr(target, "set_epoch", None)):
        return {path: target}
    attributes = getattr(target, "__dict__", {})
    inner = {f".{name}": attributes[name] for name in ("sampler", "batch_sampler") if name in attributes}
    if not inner and not isinstance(target, Sampler) and not path.startswith("sampler"):
        datasets = attributes.get("datasets")
        if "dataset" in attributes:
            inner = {".dataset": attributes["dataset"]}
        elif isinstance(datasets, list | tuple | dict):
            items = datasets.values() if isinstance(datasets, dict) else datasets
            inner = {f".datasets[{place}]": item for place, item in enumerate(items)}
    found = {id(x): (p, x) for step, part in inner.items() for p, x in listeners(path + step, part).items()}
    return dict(found.values())


def set_epoch(path: str, target: Any, epoch: int) -> None:
    for listener in listeners(path, target).values():
        listener.set_epoch(epoch)


class EpochSetter:
    """Keeps a map-style dataset in the right epoch.

    `set_epoch` may build on its last call, by shuffling a list in place for one. So the attributes
    that it changes are saved as they were before the call, and a resumed run calls it on those.
    """

    def __init__(self, dataset: Any, password: str) -> None:
        self._dataset, self._password = dataset, password
        self._listeners = listeners("dataset", dataset)
        self._lap: int | None = None  # of the last call
        self._before: dict[str, Any] = {}
        self._after: dict[str, Any] = {}
        self._token = object()
        self._told: set[tuple[int, str]] = set()

    def enter(self, lap: int, seeder: Seeder) -> None:
        if lap == self._lap and all(_told_by.get(id(x)) is self._token for x in self._listeners.values()):
            return
        if self._listeners:
            self._tell(lap, seeder)
        self._lap = lap

    def state(self, lap: int) -> dict[str, Any]:
        """The attributes on which `set_epoch(lap)` is to be called."""
        return self._before if lap == self._lap else self._after

    def load(self, saved: dict[str, Any], lap: int) -> None:
        self._lap, self._before, self._after, self._token = lap, saved, saved, object()

    def speaks_for(self, owner: Any, name: str) -> bool:
        return (id(owner), name) in self._told

    def _tell(self, lap: int, seeder: Seeder) -> None:
        known, parts = self.state(lap), dataset_parts(self._listeners)
        if known:
            PartStates(parts, attributes_only=True).update(known)
        states, probes = PartStates(parts, attributes_only=True), SequenceProbes(parts)
        before = {id(part): dict(instance_dict(part) or {}) for part in parts.values()}
        seeder.run(f"{self._password} Epoch: {lap}", partial(set_epoch, "dataset", self._dataset, lap))
        self._told |= {
            (id(part), name)
            for part in parts.values()
            for name, value in (instance_dict(part) or {}).items()
            if before[id(part)].get(name, before) is not value
        }
        seeder.note(
            f"set_epoch changes {path} in place, which is too large to save or is not plain data; "
            "have it build a new one from the original"
            for path in probes.changed_in_place()
            if path not in states.original
        )
        # An attribute that merely holds the epoch's number has no past.
        changed = {k: v for k, v in states.get().items() if not (k.endswith("epoch") and type(v) is int)}
        self._before = known | {key: states.original[key] for key in changed if key in states.original}
        self._after = known | changed
        _told_by.update(dict.fromkeys(map(id, self._listeners.values()), self._token))
