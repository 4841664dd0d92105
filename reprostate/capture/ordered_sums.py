"""A DDP hook whose bits do not depend on DDP's buckets.

An all-reduce adds the ranks' values in an order that depends on an element's place in its bucket, and
DDP lays its buckets out anew after each process's first step. From three ranks up, that makes the first
step after a resume differ. Here every element is summed in rank order, wherever it sits: rank r sums the
r-th slice of every rank's bucket, and all gather the sums. That is an all-reduce's traffic.
"""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from ..ranks import all_gather_into


class _BucketSum:
    """Creating one starts sending the slices. The last rank's slice takes the elements that are left over."""

    def __init__(self, gradients: Tensor, group: dist.ProcessGroup) -> None:
        self._gradients, self._group = gradients, group
        self.result: Future[Tensor] = Future(devices=None if gradients.is_cpu else [gradients.device])
        size = group.size()
        self._width, rest = divmod(len(gradients), size)
        widths = [self._width] * (size - 1) + [self._width + rest]
        self._own = gradients.split(widths)[group.rank()]
        self._received = gradients.new_empty(size, len(self._own))
        self._sending = dist.all_to_all_single(
            self._received.view(-1), gradients, [len(self._own)] * size, widths, group=group, async_op=True
        )

    def finish(self) -> None:
        """Add up this rank's slice where it lies in the bucket, and start gathering the others'."""
        self._sending.wait()
        first, second, *others = self._received
        torch.add(first, second, out=self._own)
        for other in others:
            self._own.add_(other)
        gradients, group, result = self._gradients, self._group, self.result
        last, even, works = group.size() - 1, self._width * group.size(), []
        if even < len(gradients):
            works.append(dist.broadcast(gradients[even:], dist.get_global_rank(group, last), group, True))
        if even:
            works.append(all_gather_into(gradients[:even], self._own[: self._width], group))

        def deliver(done: Future[object]) -> None:
            try:
                done.value()
                for work in works[:-1]:
                    work.wait()
            except RuntimeError as error:
                result.set_exception(error)  # type: ignore[arg-type]
            else:
                result.set_result(gradients)

        works[-1].get_future().add_done_callback(deliver)


class OrderedSums:
    """The hook's state for one module.

    A bucket is finished when the next one is ready, so its slices travel while the backward pass goes on,
    and only one bucket at a time needs memory to receive in. Every collective starts on the backward pass's
    thread, so all ranks start them in one order.
    """

    def __init__(self, ddp: DistributedDataParallel) -> None:
        self._group = ddp.process_group
        # With this option DDP may leave out the last bucket, so nothing can be left for its turn.
        self._may_defer = not getattr(ddp, "skip_all_reduce_unused_params", False)
        self._pending: _BucketSum | None = None

    def mean(self, gradients: Tensor, is_last: bool) -> Future[Tensor]:
        if self._pending:
            self._pending.finish()
            self._pending = None
        size = self._group.size()
        gradients.div_(size)
        if size <= 2 or gradients.is_sparse or not len(gradients):  # the order of two terms does not matter
            work = dist.all_reduce(gradients, group=self._group, async_op=True)
            return work.get_future().then(lambda future: future.value()[0])  # type: ignore[no-any-return]
        total = _BucketSum(gradients, self._group)
        if self._may_defer and not is_last:
            self._pending = total
        else:
            total.finish()
        return total.result.then(Future.value)  # which raises an error in the form that DDP can report


def sum_in_rank_order(
    sums: OrderedSums,
    bucket: dist.GradBucket,  # type: ignore[name-defined]
) -> torch.futures.Future[Tensor]:
    return sums.mean(bucket.buffer(), bucket.is_last())
