"""Dumps and loads of many small things, beside torch.save with fsync and torch.load. Linux only.

python benchmarks/snapshots_small.py [--rows N] [--rounds N] [--folder DIR] [WORK ...]

Training fills each buffer after set-up, and each load goes into a State whose buffer is empty.
"""

import argparse
import gc
import multiprocessing
import random
import shutil
import tempfile
from collections import deque, namedtuple
from pathlib import Path

import numpy as np
import torch
from timing import duration, in_turns, peak, report, seconds, synced

import reprostate as rs

Transition = namedtuple("Transition", "obs action reward next_obs")


class Replay:
    def __init__(self, capacity):
        self.rows = deque(maxlen=capacity)


def number_rows(count):
    draw = random.Random(0).random
    return ((draw(), at % 4, draw(), draw(), at % 200 == 0) for at in range(count))


def array_rows(count):
    draw = np.random.default_rng(0).random
    return ((draw(4, "f4"), at % 4, draw(), draw(4, "f4"), at % 200 == 0) for at in range(count))


def tensor_rows(count):
    """Each row's `obs` is the last one's `next_obs`."""
    obs = torch.rand(1, 4)
    for at in range(count):
        row = Transition(obs, at % 4, None if at % 9 else 0.5, obs := torch.rand(1, 4))
        yield row


def dict_rows(count):
    return (
        dict(zip(("obs", "action", "reward", "next_obs", "done"), row, strict=True))
        for row in array_rows(count)
    )


class Buffer:
    """A deque that is registered itself, or as an `attribute` of a plain object."""

    def __init__(self, folder, make_rows, count, attribute=False):
        self.folder, self.count, self.attribute = folder, count, attribute
        self.rows = deque(make_rows(count), count)

    def register(self, state):
        owner = Replay(self.count)
        state.register("buffer", owner if self.attribute else owner.rows)
        return owner.rows

    def dump(self, measure):
        shutil.rmtree(self.folder / "ours", ignore_errors=True)
        with rs.State(0) as state:
            rows = self.register(state)
            with state.step():
                rows.extend(self.rows)
            return measure(lambda: state.dump(self.folder / "ours"))

    def load(self, measure):
        with rs.State(0) as state:
            rows = self.register(state)
            result = measure(lambda: state.load(self.folder / "ours"))
        assert len(rows) == self.count
        return result

    def save(self, measure):
        shutil.rmtree(self.folder / "theirs", ignore_errors=True)
        return measure(lambda: synced(self.folder / "theirs", lambda file: torch.save(self.rows, file)))

    def unpickle(self, measure):
        kept = []  # or freeing the rows would be timed too
        return measure(lambda: kept.append(torch.load(self.folder / "theirs/file", weights_only=False)))

    def pairs(self):
        return {
            "dump": {"reprostate": self.dump, "torch.save": self.save},
            "load": {"reprostate": self.load, "torch.load": self.unpickle},
        }

    def compare(self, what, rounds, target):
        for work, pair in self.pairs().items():
            times = in_turns({name: lambda run=run: run(timed) for name, run in pair.items()}, rounds)
            report(f"{what}, {self.count:,} rows: {work}", times, target)


def timed(work):
    """With the collection that the work has made due, which a paused collector would only put off."""
    gc.collect()
    return seconds(lambda: (work(), gc.collect(0)))


def numbers(folder, count, rounds):
    for attribute, what in enumerate(["Tuples of numbers", "The same in a plain object's attribute"]):
        Buffer(folder, number_rows, count, attribute).compare(what, rounds, 3)


def memory(folder, count, rounds):
    """Each in a process of its own, so that none finds memory that another has freed."""
    buffer, context = Buffer(folder, number_rows, count), multiprocessing.get_context("fork")

    def in_child(run):
        here, there = context.Pipe()
        process = context.Process(target=lambda: there.send(run(peak)))
        process.start()
        process.join()
        assert not process.exitcode
        return here.recv()

    Buffer(folder, number_rows, 2000).dump(seconds)  # imports and caches, which are not the buffer's
    for work, pair in buffer.pairs().items():
        (_, ours), (peer, theirs) = ((name, in_child(run) / 1e6) for name, run in pair.items())
        verdict = "met" if ours <= 3 * theirs else "MISSED"
        print(f"Tuples of numbers, {count:,} rows: peak memory of a {work}")
        print(f"  reprostate {ours:.0f} MB, {peer} {theirs:.0f} MB")
        print(f"  {ours / theirs:.2f}x {peer}; target 3x {verdict}")


def million(folder, count, rounds):
    costs = {}
    for size in (count, 10 * count):
        buffer = Buffer(folder, number_rows, size)
        works = {"dump": lambda it=buffer: it.dump(timed), "load": lambda it=buffer: it.load(timed)}
        costs[size] = {name: in_turns({name: work}, rounds)[name] for name, work in works.items()}
    report_growth("Tuples of numbers", "row", costs)


def arrays(folder, count, rounds):
    Buffer(folder, array_rows, count).compare("Tuples with two small arrays", rounds, 1.5)


def others(folder, count, rounds):
    Buffer(folder, dict_rows, count // 5).compare("Dicts with two small arrays", rounds, None)
    Buffer(folder, tensor_rows, count // 5).compare("Named tuples that share small tensors", rounds, None)


def tensors(folder, count, rounds):
    """A module with that many parameters, ten in each of its layers."""
    costs = {}
    for size in (3 * count // 100, 3 * count // 10):
        layers = (torch.nn.ParameterList(torch.randn(256) for _ in range(10)) for _ in range(size // 10))
        model = torch.nn.ModuleList(
            torch.nn.ModuleList(next(layers) for _ in range(10)) for _ in range(size // 100)
        )
        path = folder / str(size)
        with rs.State(0) as state:
            state.register("model", model)
            state.dump(path / "ours")
            torch.save(model.state_dict(), path / "theirs")
            contenders = {
                "reprostate": lambda path=path, state=state: state.load(path / "ours"),
                "torch.load": lambda path=path, model=model: model.load_state_dict(
                    torch.load(path / "theirs")
                ),
            }
            times = in_turns(
                {name: lambda work=work: timed(work) for name, work in contenders.items()}, rounds
            )
        report(f"Load of {size:,} small tensors into a module", times, 1.0)
        costs[size] = {"load": times["reprostate"]}
    report_growth("Small tensors", "tensor", costs)


def report_growth(what, unit, costs):
    (few, short), (many, long) = costs.items()
    for work in short:
        ratio = long[work] / many / (short[work] / few)
        print(f"{what}: growth of a {work}")
        print(f"  {few:,} take {duration(short[work])}, {many:,} take {duration(long[work])}")
        print(f"  {ratio:.2f}x the time for each {unit}", flush=True)


def main():
    works = {work.__name__: work for work in (memory, numbers, million, arrays, others, tensors)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "works", nargs="*", metavar="WORK", help=f"some of {', '.join(works)}; by default all"
    )
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", help="on the disk to measure; by default the temporary directory")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        for name in args.works or works:
            works[name](Path(folder), args.rows, args.rounds)


if __name__ == "__main__":
    main()
