"""NumPy arrays of Python objects, such as the transitions of a sum-tree, as lists of their items.

One that set-up made is saved as a reference to it, and its changes are saved apart.
"""

from typing import Any

import numpy as np

from ...snapshot.tree import Tagged, Tree
from ..location import Location
from ..walks import Adapter, Build, Capture, Restore, is_object_array
from .instances import items_of, put_items


def capture_items(capture: Capture, array: Any, place: Location) -> Tree:
    return Tagged("objects", capture.tree(items_of(array), place._replace(top=False)), {"shape": array.shape})


def _capture(capture: Capture, array: Any, place: Location) -> Tree:
    label = not place.top and capture.setup.label(id(array))
    return Tagged("setup", None, label) if label else capture_items(capture, array, place)


def _plan(restore: Restore, saved: Tagged, live: Any, place: Location) -> Build:
    shape, key = saved.extra["shape"], id(saved.extra)
    if key in restore.builds:
        return restore.builds[key]
    if place.top and live.shape != shape:
        return restore.misfit(place, f"saved object array {shape}, live object array {live.shape}")
    array = live if place.top else np.empty(shape, object)
    restore.builds[key] = lambda: array
    items = restore.plan(saved.value, None, place._replace(top=False, reuse=False))
    restore.placements.append(lambda: put_items(array, items()))
    return restore.builds[key]


OBJECTS = Adapter("objects", is_object_array, _capture, _plan, creates=True)
