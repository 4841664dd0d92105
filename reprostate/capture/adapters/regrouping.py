"""Fit an optimizer's saved tree to a live one that trains other parameters, or groups them otherwise."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ...snapshot.tree import Tagged
from ..walks import KEPT

Shapes = Mapping[str, tuple[int, ...] | None]


def differing_parameters(saved: Tagged, groups: Sequence[Sequence[str]], shapes: Shapes) -> list[str]:
    """Those that are new, gone, in another shape, or among other parameters than before."""
    was, origins = _groups(saved), origins_of(saved, groups)
    now = {name: origins[index] for index, group in enumerate(groups) for name in group}
    before = {name: index for index, group in enumerate(was) for name in group}
    return [
        name
        for name in before | now
        if before.get(name, -1) != now.get(name, -1) or not _fits(saved, name, shapes)
    ]


def origins_of(saved: Tagged, groups: Sequence[Sequence[str]]) -> list[int | None]:
    """For each live group, the saved one with which it shares the most parameters."""
    was = [set(group) for group in _groups(saved)]
    shared = [[len(names.intersection(group)) for names in was] for group in groups]
    return [counts.index(max(counts)) if any(counts) else None for counts in shared]


def regrouped(
    saved: Tagged, groups: Sequence[Sequence[str]], shapes: Shapes, options: Sequence[Mapping[str, Any]]
) -> Tagged:
    """A parameter keeps its state if it has kept its name and shape. A new group keeps its `options`."""
    names, numbers = list(saved.extra["shapes"]), {name: number for number, name in enumerate(shapes)}
    state = {
        numbers[names[key]] if type(key) is int else key: tree
        for key, tree in saved.value["state"].items()
        if type(key) is not int or _fits(saved, names[key], shapes)
    }
    trees = [
        (dict.fromkeys(live, KEPT) if origin is None else saved.value["param_groups"][origin])
        | {"params": [numbers[name] for name in group]}
        for group, live, origin in zip(groups, options, origins_of(saved, groups), strict=True)
    ]
    loose = {name: it for name, it in saved.extra["loose"].items() if _fits(saved, name, shapes)}
    extra = {key: it for key, it in saved.extra.items() if key != "more"} | {
        "shapes": dict(shapes),
        "loose": loose,
    }
    return replace(saved, value={"state": state, "param_groups": trees}, extra=extra)


def _groups(saved: Tagged) -> list[list[str]]:
    names = list(saved.extra["shapes"])
    return [[names[number] for number in group["params"]] for group in saved.value["param_groups"]]


def _fits(saved: Tagged, name: str, shapes: Shapes) -> bool:
    both = saved.extra["shapes"].get(name, -1), shapes.get(name, -2)
    return name in shapes and name in saved.extra["shapes"] and (None in both or both[0] == both[1])
