"""Trackers import their libraries when a run starts, but one that is missing is reported at once."""

from importlib.util import find_spec

from ..errors import UsageError


def require(extra: str) -> None:
    if find_spec(extra) is None:
        raise UsageError(f"This tracker needs {extra}: pip install 'reprostate[{extra}]'")
