"""The order of every sum over the replicas, which is part of the stored format, and who computes what.

Neighbours are added in pairs, then those sums in pairs, and so on. One that has no partner moves up as it
is, so six replicas give ((0 + 1) + (2 + 3)) + (4 + 5). A span is the run of replicas under one such sum.
"""

from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


def share_of(rank: int, size: int, replicas: int) -> range:
    """The replicas of one rank.

    Rank 0 has the last ones. So what a script logs from its last pass is the same on any number of ranks.
    """
    (each, more), place = divmod(replicas, size), size - 1 - rank
    return range(place * each + min(place, more), (place + 1) * each + min(place + 1, more))


class PairwiseSum(Generic[T]):
    """Takes the terms of consecutive spans, and adds two as soon as they are partners.

    `add(left, right)` may overwrite `left`.
    """

    def __init__(self, replicas: int, add: Callable[[T, T], T]) -> None:
        self.spans: list[range] = []
        self.sums: list[T] = []
        self._replicas, self._add = replicas, add

    def push(self, span: range, term: T) -> None:
        while self.spans and self._are_partners(self.spans[-1], span):
            span, term = range(self.spans.pop().start, span.stop), self._add(self.sums.pop(), term)
        self.spans.append(span)
        self.sums.append(term)

    def _are_partners(self, left: range, right: range) -> bool:
        is_complete = len(right) == len(left) or (right.stop == self._replicas and len(right) < len(left))
        return is_complete and left.start % (2 * len(left)) == 0


def spans_of(share: range, replicas: int) -> list[range]:
    """What is left when a rank has added all that it can. One span, if the share is 1, 2, 4... long."""
    total = PairwiseSum[None](replicas, lambda left, right: None)
    for replica in share:
        total.push(range(replica, replica + 1), None)
    return total.spans
