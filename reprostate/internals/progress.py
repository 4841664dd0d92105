"""What torch's objects keep in private about how far they have come, which `verify` compares."""

from typing import Any

from torch import nn
from torch.utils.data import DataLoader

from .data import is_stock_iterator

# A scheduler that was built with `last_epoch=` differs in these, and gives the same rates.
SCHEDULER_BOOKKEEPING = ("_step_count", "_last_lr")
MODULE_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"}


def batches_given(value: Any) -> int | None:
    """By an iterator over a stock DataLoader. None for any other value."""
    return value._num_yielded if is_stock_iterator(value) else None


def iterates_over(value: Any, loader: DataLoader[Any]) -> bool:
    return is_stock_iterator(value) and value._index_sampler is loader._index_sampler


def forward_hooks(module: nn.Module) -> dict[str, list[Any]]:
    """By the name of the attribute that holds them."""
    return {name: list(vars(module)[name].values()) for name in ("_forward_hooks", "_forward_pre_hooks")}
