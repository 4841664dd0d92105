"""The dump, load and pause of snapshots.py, with the state on a device. Prints its rows for gpu.py."""

import argparse
import json
import time
import warnings
from pathlib import Path

import torch
from snapshots import Bench, background_writers, evict
from timing import duration, in_turns

CONTENDERS = "reprostate", "DCP"


def rows(folder, device):
    on_gpu = device == "cuda"
    bench = Bench(folder, 4, device, 1024) if on_gpu else Bench(folder, 1, device, 32)
    settle = torch.get_device_module(device).synchronize

    def timed(work, path):
        """Also returns the result."""
        settle()
        start = time.perf_counter()
        result = work(path)
        settle()
        return time.perf_counter() - start, result

    def dump(name):
        return timed(bench.writers[name], bench.fresh(name))[0]

    def load(name):
        evict(folder / name)
        return timed(bench.readers[name], folder / name)[0]

    def pause(name):
        paused, wait = timed(background_writers(bench)[name], bench.fresh(name))
        wait()
        return paused

    for title, work in (
        ("Durable dump", dump),
        ("Load, cold cache", load),
        ("Pause of a background dump", pause),
    ):
        contenders = {name: lambda name=name, work=work: work(name) for name in CONTENDERS}
        ours, theirs = in_turns(contenders, 3 if on_gpu else 1).values()
        size = f"{bench.nbytes / 1e6:,.1f} MB"
        yield f"{title}, {size}", f"{duration(ours)}; DCP {duration(theirs)}; ratio {ours / theirs:.2f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=["cuda", "cpu"])
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()
    warnings.filterwarnings("ignore", module="torch.distributed")
    print(json.dumps(list(rows(args.folder, args.device))))


if __name__ == "__main__":
    main()
