"""Read a snapshot whose references lead to a framework's tensors, as if it held those itself."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from ..errors import CorruptSnapshotError, MismatchError, columns
from ..ranks import Team
from ..snapshot import Contents, Listing, Reader, Stored, Tagged, Target, Tree, checksum, stored_in
from .holdings import Holdings, is_plain
from .references import Reference, mapped

_Sources = dict[Stored, torch.Tensor | None]  # None where the target has the saved bits already
_LISTED = 5


class CarriedReader(Reader):
    def __init__(self, path: str, snapshot: Reader, held: Iterable[torch.Tensor]) -> None:
        self.path, self.header, self.world_size = path, snapshot.header, snapshot.world_size
        self.version = snapshot.version
        self._snapshot, self._held = snapshot, Holdings(held)
        self._trees: dict[int, Contents] = {}
        self._references: dict[Stored, tuple[str, Reference]] = {}
        self._checked: _Sources = {}

    def contents(self, rank: int = 0) -> Contents:
        leaves: dict[int, Stored] = {}

        def resolve(leaf: Any, path: str) -> Tree:
            if not isinstance(leaf, Tagged):
                return leaf
            try:
                it = Reference(*leaf.extra)
                stored = leaves.setdefault(it.number, Stored(it.dtype, it.shape, it.strides, it.device))
            except TypeError as error:
                raise CorruptSnapshotError(f"{self.path!r} has a malformed reference at {path}.") from error
            self._references.setdefault(stored, (path, it))
            return stored

        if rank not in self._trees:
            self._trees[rank] = mapped(self._snapshot.contents(rank), resolve)
        return self._trees[rank]

    def listing(self, stored: Stored) -> Listing:
        if stored not in self._references:
            return self._snapshot.listing(stored)
        path, it = self._references[stored]
        nbytes = torch.Size(it.shape).numel() * it.dtype.itemsize
        return Listing(path.partition(".")[2] or path, nbytes, it.checksum.hex())

    def fetch(self, wanted: Mapping[Stored, Target], team: Team) -> None:
        """Each rank has the framework's checkpoint already."""

    def check(
        self,
        what: Iterable[Tree] | Mapping[Stored, Target] | None = None,
        progress: Callable[[int, int], None] | None = None,
    ) -> None:
        if what is None:
            self._snapshot.check(None, progress)
            for rank in range(self.world_size):
                self.contents(rank)
            if lost := [
                p for p, it in self._references.values() if not it.supplied and self._find(it) is None
            ]:
                raise CorruptSnapshotError(self._lacking(lost))
            return
        wanted = what if isinstance(what, Mapping) else dict.fromkeys(stored_in(what), torch.device("cpu"))
        self._snapshot.check(self._own(wanted), progress)
        self._checked = self._sources(wanted)

    def read(self, wanted: Mapping[Stored, Target]) -> dict[Stored, Any]:
        checked, self._checked = self._checked, {}  # good for one reading, which changes the targets
        referred = [stored for stored in wanted if stored in self._references]
        sources = checked if all(stored in checked for stored in referred) else self._sources(wanted)
        results = self._snapshot.read(self._own(wanted))
        for stored in referred:
            target: Any = wanted[stored]
            if isinstance(target, torch.device):
                it = self._references[stored][1]
                target = torch.empty_strided(it.shape, it.strides, dtype=it.dtype, device=target)
            if (source := sources[stored]) is not None:
                target.detach().copy_(source.detach())
            results[stored] = target
        return results

    def close(self) -> None:
        self._snapshot.close()

    def _own(self, wanted: Mapping[Stored, Target]) -> dict[Stored, Target]:
        return {stored: target for stored, target in wanted.items() if stored not in self._references}

    def _find(self, it: Reference) -> torch.Tensor | None:
        return self._held.find(it.dtype, it.shape, it.checksum)

    def _sources(self, wanted: Mapping[Stored, Target]) -> _Sources:
        targets: list[Any] = [target for target in wanted.values() if is_plain(target)]
        live, written = Holdings(targets), {target.untyped_storage().data_ptr() for target in targets}
        sources: _Sources = {}
        lost = []
        for stored, target in wanted.items():
            if stored not in self._references:
                continue
            path, it = self._references[stored]
            if isinstance(target, torch.Tensor) and checksum(target) == it.checksum:
                sources[stored] = None
                continue
            if (source := self._find(it)) is None:
                source = live.find(it.dtype, it.shape, it.checksum)
            if source is None:
                lost.append(path)
            else:  # the reading may overwrite a source that is live memory
                sources[stored] = source.clone() if source.untyped_storage().data_ptr() in written else source
        if lost:
            raise MismatchError(f"{self._lacking(lost)}\nNothing was changed by reprostate.")
        return sources

    def _lacking(self, paths: list[str]) -> str:
        paths = list(dict.fromkeys(paths))
        rows = [(path, "not there, or with other bits") for path in paths[:_LISTED]]
        rows += [("...", f"and {len(paths) - _LISTED} more")] if len(paths) > _LISTED else []
        return (
            f"{self.path!r} no longer has tensors that it was saved with: it was damaged or edited, or the "
            f"script builds other frozen weights.\n{columns(rows)}"
        )
