"""What every integration demands of a script, with the line to type if it is missing."""

from typing import Any, cast

from .. import live
from ..data import DataLoader
from ..engine import Engine
from ..errors import UsageError


def require_engine(where: str) -> Engine:
    """`where` completes the advice, as in "before the model is built"."""
    if (engine := live.engine()) is None:
        raise UsageError(
            f"There is no State, so nothing could be resumed exactly. Add this line {where}:\n"
            "  rs.State(seed=7)  # after `import reprostate as rs`; any int or str is a seed"
        )
    return engine


def require_loader(loader: object, what: str) -> DataLoader[Any]:
    """`what` names the loader, as in "The training loader"."""
    kind = type(loader)  # not `__class__`, by which a wrapper may pass for the loader in it
    if not issubclass(kind, DataLoader):
        raise UsageError(
            f"{what} is a {kind.__module__}.{kind.__qualname__}, whose batches a resumed run cannot repeat. "
            "Use reprostate's, which takes the arguments of torch's:\n"
            "  rs.DataLoader(dataset, batch_size, ...)"
        )
    return cast(DataLoader[Any], loader)
