"""What a loader saves or brings back by itself, and nothing else must therefore save."""

from collections.abc import Iterator, Mapping
from typing import Any

from ...introspect import instance_dict
from ...seeds import GENERATORS
from .states import is_saved_attribute, is_stateful

WHOLE = ""


class ReplayedParts:
    """The parts of a sampler or stream, whose data and iterators come back when its lap is replayed."""

    def __init__(self, among: Mapping[str, Any]) -> None:
        self._parts = {id(part): part for part in among.values()}
        held = ((value, part) for part in among.values() for value in (instance_dict(part) or {}).values())
        self._values = {id(value): value for value, part in held if _comes_back(value, part)}

    def covers(self, owner: Any, name: str) -> bool:
        if id(owner) not in self._parts:
            return name == WHOLE and id(owner) in self._values
        if name == WHOLE:
            return is_stateful(owner)
        return _comes_back((instance_dict(owner) or {}).get(name), owner)


def _comes_back(value: Any, part: Any) -> bool:
    return isinstance(value, (Iterator, *GENERATORS)) or is_saved_attribute(value, part)
