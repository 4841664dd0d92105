"""A DTensor that is one rank's own, such as its term of a gradient that the ranks have yet to add up."""

from functools import cache
from typing import Any

from ...internals import dtensor
from ...snapshot.tree import Tagged
from ..location import Location
from ..walks import Adapter, Build, Capture, Restore, unsupported


def capture_unreduced(capture: Capture, tensor: Any, place: Location) -> Tagged:
    """It comes back on the mesh of its parameter, so it has to be a gradient or an optimizer's state."""
    placements = dtensor.describe_placements(tensor)
    if placements is None or place.top or not (place.internal or place.path[-1] == "grad"):
        raise unsupported(place, f"a DTensor placed as {tensor.placements}", "Keep its full_tensor().")
    form = {"shape": tuple(tensor.shape), "placements": placements, "seat": _seat(tensor.device_mesh)}
    return Tagged("unreduced", capture.tree(dtensor.local(tensor).detach(), place), form)


def _plan(restore: Restore, saved: Tagged, live: Any, place: Location) -> Build:
    like: Any = place.like
    if not dtensor.is_sharded(like) or _seat(like.device_mesh) != saved.extra["seat"]:
        if restore.resharded and place.path[-1] == "grad":
            return lambda: None  # as all gradients that were not reduced, it belongs to the old ranks
        return restore.misfit(place, "saved as one rank's term of a sum, which needs the same mesh")
    part = restore.plan(saved.value, None, place._replace(like=None))
    placements = dtensor.placements_from(saved.extra["placements"])
    return cache(lambda: dtensor.from_local(part(), like.device_mesh, placements, saved.extra["shape"]))


def _seat(mesh: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    return tuple(mesh.shape), tuple(mesh.get_coordinate() or ())


def _accepts(value: object) -> bool:
    return dtensor.is_sharded(value) and not dtensor.is_block(value)


UNREDUCED = Adapter("unreduced", _accepts, capture_unreduced, _plan, creates=True)
