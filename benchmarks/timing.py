"""What all benchmarks share: contenders take turns in one run, and their medians are compared."""

import os
import re
import statistics
import time
from pathlib import Path


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def sync(path):
    fd = os.open(path, os.O_RDONLY)
    os.fsync(fd)
    os.close(fd)


def synced(path, save):
    path.mkdir()
    save(path / "file")
    sync(path / "file")
    sync(path)


def status(field):
    return int(re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024


def peak(work):
    """How far resident memory rises during `work`."""
    Path("/proc/self/clear_refs").write_text("5")  # resets this process's high-water mark
    before = status("VmRSS")
    work()
    return status("VmHWM") - before


def in_turns(contenders, rounds=5):
    """The median of what each contender returns, after one round that is not counted.

    Each round starts with another contender, so that none always follows the same one.
    """
    names = list(contenders)
    samples = {name: [] for name in names}
    for turn in range(rounds + 1):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            samples[name].append(contenders[name]())
    return {name: statistics.median(values[1:]) for name, values in samples.items()}


def duration(value):
    for unit, size in (("s", 1), ("ms", 1e-3)):
        if value >= size:
            return f"{value / size:.3g} {unit}"
    return f"{value / 1e-6:.3g} µs"


def report(work, times, target=None, against=None):
    """Print the times, and reprostate's ratio to the fastest of `against` (by default, of all others)."""
    print(f"{work}\n  " + ", ".join(f"{name} {duration(value)}" for name, value in times.items()))
    peer = min(against or set(times) - {"reprostate"}, key=times.get)
    ratio = times["reprostate"] / times[peer]
    verdict = "" if target is None else f"; target {target}x {'met' if ratio <= target else 'MISSED'}"
    print(f"  {ratio:.2f}x {peer}{verdict}", flush=True)


def report_cost(work, value, limit):
    print(
        f"{work}\n  {duration(value)}; target {duration(limit)} {'met' if value < limit else 'MISSED'}",
        flush=True,
    )
