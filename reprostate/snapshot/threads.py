"""Spread work that releases the GIL (hashing, copying, file I/O) over a few threads."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

IO_THREADS = 8  # mostly waiting: enough to keep a disk's queue full


def cpu_threads() -> int:
    """By the CPUs that this process may use now. On a cluster's node that is a small part of them."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(8, allowed or 1)


def in_parallel(work: Callable[[T], R], items: Sequence[T], threads: int) -> list[R]:
    """`work` on every item. The first error stops the rest, and no thread outlives the call.

    Not an executor: those take no work once the interpreter exits, which is when a last dump runs.
    """
    results: dict[int, R] = {}
    errors: list[BaseException] = []
    numbers = iter(range(len(items)))

    def take() -> None:
        try:
            for number in numbers:
                if errors:
                    return
                results[number] = work(items[number])
        except BaseException as error:
            errors.append(error)

    helpers = []
    with contextlib.suppress(RuntimeError):  # no more threads are to be had: this one does the rest
        for _ in range(min(threads, len(items)) - 1):
            helper = threading.Thread(target=take, name="reprostate-io")
            helper.start()
            helpers.append(helper)
    take()
    for helper in helpers:
        while helper.is_alive():
            try:
                helper.join()
            except BaseException as interrupt:
                errors.append(interrupt)
    if errors:
        try:
            raise errors[0]
        finally:
            errors.clear()  # or the traceback would hold itself, and the frames' tensors, in a cycle
    return [results[number] for number in range(len(items))]


def batches(items: Iterable[T], size: Callable[[T], int], limit: int) -> Iterator[list[T]]:
    """Cut `items` into runs of at most `limit` bytes. A larger item is a run by itself."""
    batch: list[T] = []
    total = 0
    for item in items:
        nbytes = size(item)
        if batch and total + nbytes > limit:
            yield batch
            batch, total = [], 0
        batch.append(item)
        total += nbytes
    if batch:
        yield batch
