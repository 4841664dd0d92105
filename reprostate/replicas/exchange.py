"""What crosses between the ranks: partial sums of gradients, replica 0's buffers, and logged values."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..ranks import Team, all_gather_into
from .order import PairwiseSum, share_of, spans_of

BUCKET = 32 << 20  # bytes of gradients in one exchange, unless a single one is larger


class Exchange:
    """Every method is collective."""

    def __init__(self, team: Team, replicas: int) -> None:
        self.team, self._replicas = team, replicas
        self.share = share_of(team.rank, team.size, replicas)
        self.first = team.size - 1  # the rank that has replica 0
        self._spans = [spans_of(share_of(rank, team.size, replicas), replicas) for rank in range(team.size)]
        self._scratch: dict[tuple[str, torch.device], Tensor] = {}

    def mean(self, terms: Sequence[Sequence[Tensor | None]], results: Sequence[Tensor]) -> None:
        """Fill each result with the mean over the replicas.

        `terms[i]` has this rank's sum for each of its spans, or None. A result may be one of its terms.
        """
        if self.team.size == 1:
            for result in results:
                _real(result).div_(self._replicas)
            return
        for bucket in _buckets(results):
            self._reduce([terms[index] for index in bucket], [_real(results[index]) for index in bucket])

    def _reduce(self, terms: Sequence[Sequence[Tensor | None]], results: Sequence[Tensor]) -> None:
        """Each rank finishes the sum for one slice of the bucket, and all gather the slices."""
        size, like, group = self.team.size, results[0], self._group(results[0].device)
        counts, lengths = [len(spans) for spans in self._spans], [result.numel() for result in results]
        own, width = counts[self.team.rank], -(-sum(lengths) // size)
        lengths.append(size * width - sum(lengths))
        rows = self._space("rows", own * size * width, like).view(own, size * width)
        for number, row in enumerate(rows):
            for piece, sums in zip(row.split(lengths), [*terms, [None] * own], strict=True):
                if (term := sums[number]) is None:
                    piece.fill_(-0.0)  # adding this changes no bit, while adding 0.0 would change a -0.0
                else:
                    piece.view(_real(term).shape).copy_(_real(term))
        sent = rows.view(own, size, width).transpose(0, 1).reshape(own * size, width)
        received = self._space("received", sum(counts) * width, like).view(sum(counts), width)
        dist.all_to_all_single(received, sent, counts, [own] * size, group=group)
        total = PairwiseSum[Tensor](self._replicas, Tensor.add_)
        spans = (span for spans in self._spans for span in spans)
        for span, term in sorted(zip(spans, received, strict=True), key=lambda pair: pair[0].start):
            total.push(span, term)
        mean = total.sums[0].div_(self._replicas)
        if like.is_cpu:  # gloo's all-gather goes through fresh memory, and takes twice as long
            for row in received[:size]:
                row.copy_(mean)
            dist.all_to_all_single(rows[0].view(size, width), received[:size], group=group)
        else:
            all_gather_into(rows[0], mean, group).wait()
        for result, piece in zip(results, rows[0].split(lengths), strict=False):
            result.copy_(piece.view(result.shape))

    def take_first(self, tensors: Sequence[Tensor]) -> None:
        """Give these tensors, on every rank, the values that they have where replica 0 ran."""
        if self.team.size == 1:
            return
        by_device = defaultdict(list)
        for tensor in sorted(tensors, key=Tensor.element_size, reverse=True):  # so that each stays aligned
            if tensor.numel():
                by_device[tensor.device].append(tensor)
        for device, some in by_device.items():
            if self.team.rank == self.first:
                flat = torch.cat([_bytes(tensor) for tensor in some])
            else:
                flat = torch.empty(sum(tensor.nbytes for tensor in some), dtype=torch.uint8, device=device)
            dist.broadcast(flat, self.first, group=self._group(device))
            for tensor, piece in zip(some, flat.split([tensor.nbytes for tensor in some]), strict=True):
                tensor.copy_(piece.view(tensor.dtype).view(tensor.shape))

    def in_order(self, values: list[Any]) -> list[Any]:
        """The values of all the replicas, given those of this rank's."""
        return [value for share in reversed(self.team.all_gather(values)) for value in share]

    def _group(self, device: torch.device) -> "dist.ProcessGroup | None":
        return self.team.group if device.type == "cpu" else None

    def _space(self, purpose: str, length: int, like: Tensor) -> Tensor:
        """Kept from step to step, since fresh memory costs more than the copy into it."""
        key, size = (purpose, like.device), length * like.element_size()
        if key not in self._scratch or len(self._scratch[key]) < size:
            self._scratch[key] = like.new_empty(size, dtype=torch.uint8)
        return self._scratch[key][:size].view(like.dtype)


def _real(tensor: Tensor) -> Tensor:
    """Complex division rounds by an element's place in its tensor, and real division does not."""
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.new_empty(tensor.shape).copy_(tensor).view(-1).view(torch.uint8)


def _buckets(tensors: Sequence[Tensor]) -> Iterator[list[int]]:
    kinds = defaultdict(list)
    for index, tensor in enumerate(tensors):
        if tensor.numel():
            kinds[tensor.device, tensor.dtype].append(index)
    for indices in kinds.values():
        bucket: list[int] = []
        size = 0
        for index in indices:
            if bucket and size + tensors[index].nbytes > BUCKET:
                yield bucket
                bucket, size = [], 0
            bucket.append(index)
            size += tensors[index].nbytes
        yield bucket
