"""Notice what the script changes in a dataset after the workers have got their copies of it."""

from collections.abc import Mapping
from typing import Any

from ..parts.memory import Memory
from ..randomness.search import GeneratorSearch, differ

_AT_EACH_BATCH = 128  # objects, the nearest ones
_BYTES_FOR_A_BATCH = 1 << 18
_BYTES_FOR_AN_OBJECT = 1 << 12  # that take as long to compare


class DatasetWatch:
    """A look before each batch finds a change in time. What is too large is compared now and then."""

    def __init__(self, roots: Mapping[str, Any], search: GeneratorSearch) -> None:
        self._search, self._values = search, search.values()
        self._memory = Memory(roots, thorough=True)
        hidden = self._memory.hidden + _BYTES_FOR_AN_OBJECT * max(len(self._memory) - _AT_EACH_BATCH, 0)
        self._has_hidden, self._period = bool(hidden), hidden // _BYTES_FOR_A_BATCH + 1
        self._looks = 0
        self.late: str | None = None  # a change that batches may have missed before it was found

    def change(self, *, thorough: bool) -> str | None:
        """What has changed, as far as it is found now."""
        self._looks += 1
        if changes := self._memory.changed(thorough=False, among=slice(_AT_EACH_BATCH)):
            return changes[0].path
        if differ(self._values, self._search.values()):
            return "something that its dataset or collate_fn reads"
        if thorough or not self._looks % max(self._period, 16):
            self.look_closely()
        return self.late

    def look_closely(self) -> None:
        if self._has_hidden and not self.late and (changes := self._memory.changed()):
            in_time = self._memory.changed(thorough=False, among=slice(_AT_EACH_BATCH))
            self.late = None if in_time else changes[0].path
