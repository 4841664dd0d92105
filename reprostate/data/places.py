"""Where a Python object keeps others: items, attributes, slots, closures, the globals that it reads."""

import dis
import functools
import gc
import inspect
import operator
import os
import sys
import sysconfig
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any

from ..live import Facade, engine
from ..seeds import GENERATORS

LONG = 64  # a container with more items is taken for samples, unless a probe shows otherwise
CONTAINERS = (dict, list, tuple, deque, set, frozenset)
_STDLIB = sysconfig.get_path("stdlib") + os.sep
_CACHED = type(functools.cache(len))

Edges = Iterator[tuple[str, Any]]
Places = Iterator[tuple[Iterable[Any] | None, Edges]]


def places(value: Any, is_worth_it: Callable[[Any], bool]) -> Places:
    """Where an object keeps others: a live view, if they can change, and a step to each.

    `is_worth_it` decides about the items of a long container.
    """
    kind = type(value)
    if is_state(value):
        yield from _state_places()
        return
    if kind is FunctionType:
        yield from _function_places(value)
    elif issubclass(kind, type):
        yield from _class_places(value)
        return
    elif issubclass(kind, ModuleType):
        return  # reached through the names that a function uses
    elif kind is _CACHED:
        yield _live(functools.partial(_cached, value))
    elif issubclass(kind, CONTAINERS):
        items = dict.values(value) if issubclass(kind, dict) else value
        if len(items) <= LONG or is_worth_it(items):
            yield items, items_of(value)
        if kind in CONTAINERS:
            return
    elif kind in (MethodType, BuiltinMethodType, MethodWrapperType) or hasattr(kind, "func_code"):
        yield None, ((f".{name}", getattr(value, name, None)) for name in ("__self__", "__func__"))
        return
    yield from _instance_places(value)


def is_state(value: Any) -> bool:
    """Whether this is `rs.State` or its instance, which this layer does not import."""
    kind = value if type(value) is type else type(value)
    return issubclass(kind, Facade)


def _state_places() -> Places:
    """Only its named streams: the rest is the whole run, and a path must not depend on its layout."""
    if running := engine():
        named = running.streams.by_name
        yield named.values(), ((f".generator{key}", generator) for key, generator in named.items())


def _is_source(value: Any) -> bool:
    return issubclass(type(value), GENERATORS) or is_state(value)


class _View:
    """The current values of places that have no view of their own."""

    def __init__(self, values: Callable[[], Iterator[Any]]) -> None:
        self._values = values

    def __iter__(self) -> Iterator[Any]:
        return self._values()


def _live(edges: Callable[[], Edges]) -> tuple[Iterable[Any], Edges]:
    return _View(lambda: map(operator.itemgetter(1), edges())), edges()


def items_of(container: Any) -> Edges:
    if isinstance(container, dict):
        for place, (key, item) in enumerate(list(dict.items(container))):
            yield (
                f"[{key!r}]"
                if type(key) in (str, int, tuple) and " at 0x" not in repr(key)
                else f"[#{place}]",
                item,
            )
    elif isinstance(container, set | frozenset):  # whose order differs from process to process
        yield from ((f"{{{type(item).__name__}}}", item) for item in container)
    else:
        yield from ((f"[{place}]", item) for place, item in enumerate(container))


def _cached(function: Any) -> Edges:
    """The generators among the results that `functools.cache` holds, unless it holds samples."""
    held = gc.get_referents(function) if function.cache_info().currsize <= LONG else []
    results = chain(held, *(table.values() for table in held if type(table) is dict))
    generators = (result for result in results if issubclass(type(result), GENERATORS))
    return ((f"({place})", generator) for place, generator in enumerate(generators))


def _instance_places(value: Any) -> Places:
    kind = type(value)
    try:
        base: Any = threading.local if issubclass(kind, threading.local) else object
        attributes = base.__getattribute__(value, "__dict__")
    except AttributeError:
        attributes = None
    if type(attributes) is dict and (attributes or kind is not FunctionType):
        yield attributes.values(), ((f".{name}", child) for name, child in list(attributes.items()))
    if kind is FunctionType:
        return
    if slots := _slots(kind):  # type: ignore[arg-type]
        view, edges = _live(lambda: ((f".{slot.__name__}", _read(slot.__get__, value)) for slot in slots))
        yield view if hasattr(kind, "__slots__") else None, edges
    yield None, iter([(".__class__", kind)])


@functools.lru_cache(maxsize=1024)
def _slots(kind: type) -> list[MemberDescriptorType]:
    """`__slots__`, and the like of a built-in type: a partial's arguments, a property's getter."""
    members = (member for base in kind.__mro__ for member in vars(base).values())
    return [m for m in members if type(m) is MemberDescriptorType and m.__name__ != "__dict__"]


def is_own_class(kind: type) -> bool:
    """Whether the user wrote it, and no library."""
    return not _is_library(getattr(sys.modules.get(kind.__module__), "__file__", _STDLIB), kind.__module__)


def _class_places(kind: type) -> Places:
    for base in kind.__mro__:
        members = vars(base)
        if not is_own_class(base):
            yield None, ((f".{name}", m) for name, m in members.items() if issubclass(type(m), GENERATORS))
        else:
            later = [(f".{name}", member) for name, member in members.items() if name != "__init__"]
            yield members.values(), iter(later)


def _function_places(function: FunctionType) -> Places:
    code = function.__code__
    yield None, iter([(".__defaults__", function.__defaults__), (".__kwdefaults__", function.__kwdefaults__)])
    cells = [(f".{n}", c) for n, c in zip(code.co_freevars, function.__closure__ or (), strict=True)]
    if cells:
        yield _live(lambda: ((step, _read(getattr, cell, "cell_contents")) for step, cell in cells))
    loaded, names = _names(code)
    spaces = [("", function.__globals__, _is_library(code.co_filename, function.__module__))]
    for prefix, space, library in spaces:  # grows by the modules that the function names
        used = [name for name in (names if prefix else loaded) if name in space]
        for name in used:
            module = space[name]
            if type(module) is ModuleType and not any(vars(module) is known for _, known, _ in spaces[1:]):
                file = vars(module).get("__file__") or _STDLIB
                spaces.append((f"{prefix}.{name}", vars(module), _is_library(file, module.__name__)))
        if library:  # its own functions lead to all of it, and a copy of them all would be walked
            yield None, ((f"{prefix}.{n}", space[n]) for n in used if _is_source(space[n]))
        elif used:
            view = _View(functools.partial(map, space.get, used))
            yield view, ((f"{prefix}.{name}", space[name]) for name in used)


@functools.lru_cache(maxsize=4096)
def _names(code: CodeType) -> tuple[list[str], list[str]]:
    """The globals that the code reads, and all its names, which include those of attributes."""
    loaded = [i.argval for i in dis.get_instructions(code) if i.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
    names = list(code.co_names)
    for more_loaded, more in map(_names, filter(inspect.iscode, code.co_consts)):
        loaded, names = loaded + more_loaded, names + more
    return list(dict.fromkeys(loaded)), list(dict.fromkeys(names))


def _is_library(file: str | None, module: str | None) -> bool:
    if module in ("__main__", "__mp_main__") or not file:
        return False
    if str(module).partition(".")[0] == "reprostate":  # wherever it is installed
        return True
    return file.startswith((_STDLIB, "<frozen")) or "site-packages" in file or "dist-packages" in file


def _read(get: Callable[..., Any], *args: Any) -> Any:
    try:
        return get(*args)
    except (AttributeError, ValueError):  # an empty slot or cell
        return None
