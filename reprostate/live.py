"""The engine of the one live `State`, kept where every layer can reach it."""

from typing import TYPE_CHECKING

from .errors import UsageError

if TYPE_CHECKING:
    from .engine import Engine

_engine: "Engine | None" = None


class Facade:
    """The base of `State`, by which the layers below it recognise one."""


def engine() -> "Engine | None":
    return _engine


def require_engine() -> "Engine":
    if _engine is None:
        raise UsageError(
            "There is no State yet. Create it with rs.State(seed), where the seed is an int or a str; "
            "rs.recorded_seed(directory) draws one and keeps it."
        )
    return _engine


def set_engine(new: "Engine | None") -> None:
    global _engine
    _engine = new


def current_seed() -> int | str | None:
    return None if _engine is None else _engine.clock.seed
