"""The memory that dumps and loads need, and how their time grows. Linux only.

python benchmarks/snapshots_scaling.py [--gigabytes N] [--rounds N] [--folder DIR]

The machine needs memory and disk for the largest state, 8 GB by default.
"""

import argparse
import shutil
import tempfile
from pathlib import Path

import torch
from timing import duration, in_turns, peak, seconds

import reprostate as rs

MB = 10**6
TENSOR = 4 * MB  # float32 elements


def memory(path):
    with rs.State(0) as state:
        # Half of the bytes are in one transposed tensor, which cannot be written as it lies in memory.
        tensors = [torch.ones(TENSOR) for _ in range(38)] + [torch.ones(38_000, 4000).t()]
        size = sum(tensor.nbytes for tensor in state.register("tensors", tensors))
        key = bytes(32)
        works = {
            "blocking dump": (lambda: state.dump(path, link=False), 0),
            "load": (lambda: state.load(path), 0),
            "encrypted dump": (lambda: state.dump(path, key=key), 0),
            "encrypted load": (lambda: state.load(path, key=key), 0),
            "background dump": (lambda: (state.dump(path, background=True), state.wait()), size),
        }
        print(f"Peak memory beyond a state of {size // MB} MB")
        for name, (work, copy) in works.items():
            used, limit = peak(work), copy + 256 * MB
            print(
                f"  {name} {used / MB:.0f} MB; target {limit // MB} MB {'met' if used <= limit else 'MISSED'}"
            )


def growth(title, unit, tensors, counts, path, rounds):
    """The time for each `unit` with the first `counts` of the tensors. Linear growth keeps it level."""
    with rs.State(0) as state:

        def contender(count, loading):
            def run():
                state.register("tensors", tensors[:count], replace=True)
                if loading:
                    return seconds(lambda: state.load(path / str(count)))
                shutil.rmtree(path / str(count), ignore_errors=True)
                return seconds(lambda: state.dump(path / str(count), link=False))

            return run

        print(title)
        for name, loading in (("dump", False), ("load", True)):
            times = in_turns({count: contender(count, loading) for count in counts}, rounds)
            small, large = (times[count] / count for count in counts)
            cells = ", ".join(f"{unit(count)} {duration(times[count])}" for count in counts)
            print(f"  {name}: {cells}; {large / small:.2f}x the time for each tensor", flush=True)
    shutil.rmtree(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=8)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", help="on the disk to measure; by default the temporary directory")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        path = Path(folder) / "ckpt"
        memory(path)
        large = [torch.full((TENSOR,), float(n)) for n in range(round(args.gigabytes * 1000 / 16))]
        counts = len(large) // 8, len(large)
        growth("Large states", lambda n: f"{n * 0.016:.1f} GB take", large, counts, path, args.rounds)


if __name__ == "__main__":
    main()
