"""Everything that the script can reach, under paths that are the same in another process."""

import operator
import sys
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from types import FrameType, FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import nn

from ...capture import is_atom
from ...engine import Engine
from ..protocol import STREAMS
from .marks import CODE, SEQUENCES, attributes, is_machinery, kind_of
from .source import is_users, is_users_class, short, stack, users_frames, users_modules

Put = Callable[[str, Any], object]

_MOST_NODES, _MOST_ITEMS, _MOST_VISITS, _DEEPEST = 30_000, 128, 4, 12
_MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"training", "_forward_hooks", "_forward_pre_hooks"}
_SETTINGS: dict[str, tuple[Callable[[], Any], Callable[[Any], object]]] = {
    "torch.get_default_dtype()": (torch.get_default_dtype, torch.set_default_dtype),
    "torch.get_num_threads()": (torch.get_num_threads, torch.set_num_threads),
    "torch.is_grad_enabled()": (torch.is_grad_enabled, torch.set_grad_enabled),
    "torch.backends.mkldnn.enabled": (
        lambda: torch.backends.mkldnn.enabled,
        partial(setattr, torch.backends.mkldnn, "enabled"),
    ),
    "torch.get_float32_matmul_precision()": (
        torch.get_float32_matmul_precision,
        torch.set_float32_matmul_precision,
    ),
}


class Node(NamedTuple):
    path: str  # the parent's path, a tab, and the key
    label: str
    where: str
    value: Any
    put: Put | None  # sets one of the parent's keys, even one that it lacks
    owner: str | None = None
    foreign: bool = False


class Scope(NamedTuple):
    """The values that something holds by name."""

    values: dict[str, Any]
    put: Put | None
    label: Callable[[str], str] = str
    where: str | None = None


def reach(engine: Engine, extra: dict[str, Any]) -> tuple[list[Node], dict[str, Put | None]]:
    """Nearest first; and by path, how to set what each holds."""
    registered = engine.registry.everything
    owners = {id(obj): name for name, obj in registered.items()}
    nodes = [Node(f"registered\t{name}", name, "", obj, None, name) for name, obj in registered.items()]
    nodes.append(Node(STREAMS, STREAMS, "", engine.streams, None))
    puts: dict[str, Put | None] = {}
    visits = Counter(dict.fromkeys(owners, _MOST_VISITS - 1))
    above: dict[str, tuple[int, ...]] = {}

    def add(parent: Node, scope: Scope, foreign: bool) -> None:
        puts[parent.path] = scope.put
        is_torchs = bool(kind_of(parent.value)) and not is_users_class(type(parent.value))
        for key, value in scope.values.items():
            if not key.startswith("__") and not isinstance(value, ModuleType) and id(value) not in owners:
                path, where = f"{parent.path}\t{key}", scope.where or parent.where
                above[path] = (*above.get(parent.path, ()), id(parent.value))
                theirs = foreign or (is_torchs and key.startswith("_") and is_atom(value))
                nodes.append(Node(path, scope.label(key), where, value, scope.put, parent.owner, theirs))

    for path, scope in _roots(extra):
        add(Node(path, "", "", None, None), scope, False)
    for node in nodes:  # which grows
        value, ancestors = node.value, above.get(node.path, ())
        if len(nodes) > _MOST_NODES:
            break
        if is_atom(value) or id(value) in ancestors or len(ancestors) > _DEEPEST:
            continue
        visits[id(value)] += 1
        if visits[id(value)] <= _MOST_VISITS:
            with suppress(Exception):  # a proxy may raise at any touch
                if inner := _inside(node):
                    add(node, inner, node.foreign or _is_foreign(value))
    return nodes, puts


def is_data(value: object, depth: int = 4) -> bool:
    """It has no parts with a life of their own, so it is one suspect."""
    if is_atom(value) or kind_of(value) == "tensor":
        return True
    if isinstance(value, (dict, set, frozenset, *SEQUENCES)):
        items = value.values() if isinstance(value, dict) else value
        return len(value) > _MOST_ITEMS or (depth > 0 and all(is_data(item, depth - 1) for item in items))
    return False


def is_record(value: object) -> bool:
    """A dict that is used like an object, whose entries are suspects one by one. A state_dict is not."""
    if not (isinstance(value, dict) and len(value) <= 32 and all(type(key) is str for key in value)):
        return False
    return any(kind_of(item) != "tensor" for item in value.values())


def _roots(extra: dict[str, Any]) -> Iterator[tuple[str, Scope]]:
    frames, seen = users_frames(), Counter[str]()
    for frame in reversed(frames):
        if frame.f_locals is not frame.f_globals:
            scope = _frame(frame)
            seen[str(scope.where)] += 1
            yield f"{scope.where} {seen[str(scope.where)]}", scope
    running = {id(frame.f_globals): frame.f_globals for frame in reversed(frames)}
    for names in {**running, **{id(vars(it)): vars(it) for it in users_modules()}}.values():
        module, where = names.get("__name__", ""), short(names.get("__file__") or "<string>")
        prefix = "" if id(names) in running else f"{module.rpartition('.')[2]}."
        yield f"module {module}", Scope(dict(names), names.__setitem__, partial(operator.add, prefix), where)
    # In `Training().run()`, only a library's frame holds the script's object.
    methods = (it for it in stack() if it.f_code.co_varnames[:1] == ("self",) and it not in frames)
    held = (frame.f_locals.get("self") for frame in methods)
    selves = {type(it).__name__: it for it in held if is_users_class(type(it))}
    yield "methods", Scope(selves, None, lambda name: f"{name}()")
    yield "given", Scope(extra, None)
    settings = {name: get() for name, (get, _) in _SETTINGS.items()}
    yield (
        "settings",
        Scope(settings, lambda name, value: _SETTINGS[name][1](value), where="a setting of torch"),
    )


def _frame(frame: FrameType) -> Scope:
    def put(name: str, value: Any) -> None:
        frame.f_locals[name] = value
        if sys.version_info < (3, 13):  # where `f_locals` is a copy
            import ctypes

            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))

    where = f"{short(frame.f_code.co_filename)}, in {frame.f_code.co_name}"
    return Scope(dict(frame.f_locals), put, where=where)


def _inside(node: Node) -> Scope | None:
    value, label = node.value, node.label
    if isinstance(value, FunctionType):
        return _function(value, label)
    if isinstance(value, MethodType):
        return Scope({"self": value.__self__}, None, lambda _: f"{label}.__self__")
    if isinstance(value, partial):
        return Scope(
            {"func": value.func, "args": value.args, "keywords": value.keywords}, None, _dotted(label)
        )
    if isinstance(value, GeneratorType):
        mine = value.gi_frame and is_users(value.gi_code.co_filename) and not value.gi_running
        return _frame(value.gi_frame)._replace(label=_dotted(label)) if mine and value.gi_frame else None
    if isinstance(value, type):
        if not is_users_class(value):
            return None
        held = {key: it for key, it in vars(value).items() if not key.startswith("_abc")}
        return Scope(held, partial(setattr, value), _dotted(value.__name__))
    if isinstance(value, (dict, *SEQUENCES)):
        if is_data(value) and not is_record(value):
            return None
        pairs = value.items() if isinstance(value, dict) else enumerate(value)
        keys = {repr(key) if is_atom(key) else f"#{index}": key for index, (key, _) in enumerate(pairs)}
        put = None if isinstance(value, tuple) else lambda key, item: operator.setitem(value, keys[key], item)
        return Scope({text: value[key] for text, key in keys.items()}, put, lambda key: f"{label}[{key}]")
    if isinstance(value, CODE) or kind_of(value) in ("tensor", "generator"):
        return None
    held = attributes(value)
    if is_machinery(value):
        held = {
            key: it
            for key, it in held.items()
            if key in ("dataset", "sampler", "collate_fn", "_batch_transform")
        }
    elif isinstance(value, nn.Module):
        held = {**{key: it for key, it in held.items() if key not in _MODULE_INTERNALS}, **value._modules}
        held |= {key: list(held[key].values()) for key in ("_forward_hooks", "_forward_pre_hooks")}
    elif kind_of(value) == "optimizer":
        held = {key: it for key, it in held.items() if key not in ("state", "param_groups")}
    where = f"an attribute of {type(value).__name__}"
    return Scope(held, partial(object.__setattr__, value), _dotted(label), where)


def _function(function: FunctionType, label: str) -> Scope | None:
    """Its closure, its mutable defaults and its attributes."""
    code = function.__code__
    if not is_users(code.co_filename):
        return Scope({"wrapped": vars(function).get("__wrapped__")}, None, lambda _: label)
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    named = dict(
        zip(
            reversed(code.co_varnames[: code.co_argcount]),
            reversed(function.__defaults__ or ()),
            strict=False,
        )
    )
    named |= function.__kwdefaults__ or {}
    for name, cell in cells.items():
        with suppress(ValueError):  # not assigned yet
            named[name] = cell.cell_contents

    def put(name: str, value: Any) -> None:
        setattr(cells[name], "cell_contents", value) if name in cells else setattr(function, name, value)

    where = f"{short(code.co_filename)}, kept by {code.co_name}"
    return Scope({**vars(function), **named}, put, _dotted(label), where)


def _dotted(label: str) -> Callable[[str], str]:
    return lambda key: f"{label}.{key}"


def _is_foreign(value: object) -> bool:
    if isinstance(value, (dict, list, tuple, deque, *CODE)) or is_users_class(type(value)):
        return False
    homes = ("builtins", "functools", "types", "argparse", "torch", "reprostate")
    return type(value).__module__.partition(".")[0] not in homes
