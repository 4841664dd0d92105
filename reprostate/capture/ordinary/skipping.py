"""The `skip=` of `register`: paths such as "encoder.timer", in which `*` stands for any text."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from ...errors import UsageError
from ...internals.modules import buffers_of, parameters_of, submodules
from ..location import Location
from ..walks import Capture


def as_paths(skip: Iterable[str]) -> tuple[str, ...]:
    patterns = tuple(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else (skip,)
    if not all(isinstance(it, str) and it for it in patterns):
        raise UsageError(f'skip is a list of paths, such as ["cache", "encoder.timer"], not {skip!r:.80}.')
    return tuple(map(str, patterns))


def as_patterns(capture: Capture, name: str, skip: Iterable[str]) -> tuple[str, ...]:
    """Raises for what is no path, and for a part that would be saved all the same."""
    root, paths = capture.objects[name], as_paths(skip)
    kind = getattr(capture.adapter_for(root), "kind", None)
    if paths and kind in ("object", "foreign", "tensor", "generator", "scaler"):
        raise UsageError(f"{name} is not saved by its attributes, so none can be skipped. Leave out skip=.")
    if paths and (saved := [it for it in _saved_anyway(root, kind) if it in paths]):
        raise UsageError(
            f"{name}.{saved[0]} is no attribute but a part that is always saved. Take it out of skip=."
        )
    return paths


def _saved_anyway(root: Any, kind: str | None) -> list[str]:
    if isinstance(root, nn.Module):
        tables = (
            (prefix, table(part))
            for prefix, part in submodules(root)
            for table in (parameters_of, buffers_of)
        )
        return [prefix + key for prefix, table in tables for key, _ in table.items()]
    return list(map(str, root)) if kind == "container" and isinstance(root, dict) else []


def is_skipped(skip: Iterable[str], keys: Iterable[Any]) -> bool:
    path = ".".join(map(str, keys))
    return any(path == pattern or fnmatchcase(path, pattern) for pattern in skip)


def skip_advice(places: list[Location], call: str | None) -> str:
    """The end of a sentence, for places that all end in the same attribute. `call` is that of `add`."""
    paths = [".".join(map(str, place.path[1:])) for place in places]
    if len(paths) > 3:
        paths = [*(it for it in paths if "." not in it), f"*.{places[0].path[-1]}"]
    name = places[0].path[0]
    if call:
        return "write\n  " + call.format(f"skip={[f'{name}.{it}' for it in paths]!r}")
    return f"pass skip={paths!r} where {name!r} is registered."
