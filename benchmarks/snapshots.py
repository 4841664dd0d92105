"""Dumps and loads of a transformer with AdamW state, beside the peers and the machine's own limit.

python benchmarks/snapshots.py [--layers N] [--rounds N] [--folder DIR] [WORK ...]

Every writer syncs what it wrote. Only reprostate checks what it reads.
"""

import argparse
import mmap
import os
import shutil
import tempfile
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from timing import duration, in_turns, report, seconds, sync, synced

import reprostate as rs

PEERS = ["torch.save", "safetensors", "DCP"]
BLOCK, THREADS = 4 << 20, 8
KEY = bytes(32)


class Bench:
    def __init__(self, folder, layers, device="cpu", width=1024):
        self.folder, self.state = folder, rs.State(0)
        blocks = [
            torch.nn.TransformerEncoderLayer(width, 16, 4 * width, batch_first=True) for _ in range(layers)
        ]
        self.model = self.state.register("model", torch.nn.Sequential(*blocks).to(device))
        optimizer = self.state.register("opt", torch.optim.AdamW(self.model.parameters()))
        for parameter in self.model.parameters():
            parameter.grad = torch.randn_like(parameter)
        optimizer.step()
        optimizer.zero_grad()
        # The peers get one flat dict of the live tensors, made beforehand: their best case.
        self.tensors = {}
        for name, parameter in self.model.named_parameters():
            self.tensors[name] = parameter.detach()
            self.tensors |= {f"{name}.{key}": value for key, value in optimizer.state[parameter].items()}
        self.nbytes = sum(tensor.nbytes for tensor in self.tensors.values())
        self.writers = {
            "reprostate": self.state.dump,
            "torch.save": lambda path: synced(path, lambda file: torch.save(self.tensors, file)),
            "safetensors": lambda path: synced(path, lambda file: save_file(self.tensors, file)),
            "DCP": lambda path: dcp.save(self.tensors, storage_writer=dcp_writer(path)),
            "raw": lambda path: raw_io(path, self.nbytes, write=True),
        }
        self.readers = {
            "reprostate": self.state.load,
            "torch.save": lambda path: self.copy_in(torch.load(path / "file", mmap=True)),
            "safetensors": lambda path: self.copy_in(load_file(path / "file")),
            "DCP": lambda path: dcp.load(self.tensors, checkpoint_id=path),
            "raw": lambda path: raw_io(path, self.nbytes, write=False),
        }

    def copy_in(self, saved):
        for name, tensor in self.tensors.items():
            tensor.copy_(saved[name])

    def fresh(self, name, tensors=None):
        """An empty place, and a change to every value, as a step of training makes."""
        for tensor in self.tensors.values() if tensors is None else tensors:
            tensor += 1
        shutil.rmtree(self.folder / name, ignore_errors=True)
        sync(self.folder)
        return self.folder / name

    def timed(self, name, write):
        def contender():
            path = self.fresh(name)
            return seconds(lambda: write(path))

        return contender


def dcp_writer(path):
    return dcp.FileSystemWriter(path, thread_count=torch.get_num_threads(), sync_files=True)


def raw_io(path, nbytes, write):
    """Direct I/O from one buffer on each of several threads: no copy, no checksum, no format."""
    path.mkdir(exist_ok=True)
    noise = os.urandom(1 << 16) * (BLOCK >> 16)

    def work(number):
        buffer = mmap.mmap(-1, BLOCK)
        buffer[:] = noise
        fd = os.open(path / str(number), os.O_RDWR | os.O_CREAT | getattr(os, "O_DIRECT", 0))
        for _ in range(number, nbytes // BLOCK, THREADS):
            (os.writev if write else os.readv)(fd, [buffer])
        os.fsync(fd)
        os.close(fd)

    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(work, range(THREADS)))


def evict(path):
    for file in path.iterdir():
        with open(file, "rb") as handle:
            os.posix_fadvise(handle.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def dump(bench, rounds):
    times = in_turns({name: bench.timed(name, write) for name, write in bench.writers.items()}, rounds)
    report("Durable dump", times, 1.1, ["raw"])
    report("The same, beside the fastest peer", times, 1.0, PEERS)


def encrypted(bench, rounds):
    writers = {"reprostate": lambda path: bench.state.dump(path, key=KEY), "plain": bench.state.dump}
    report(
        "Encrypted dump", in_turns({name: bench.timed(name, w) for name, w in writers.items()}, rounds), 1.5
    )


def load(bench, rounds):
    for name, write in bench.writers.items():
        write(bench.fresh(name))

    def contender(name, cold):
        def run():
            path = bench.folder / name
            evict(path) if cold else [file.read_bytes() for file in path.iterdir() if file.stat().st_size]
            return seconds(lambda: bench.readers[name](path))

        return run

    cold = in_turns({name: contender(name, True) for name in bench.readers}, rounds)
    if 1.15 * cold["raw"] > 0.8 * min(cold[peer] for peer in PEERS):
        report("Load into live tensors, cold cache (the disk allows no less)", cold, 1.15, ["raw"])
        report("The same, beside the fastest peer", cold, None, PEERS)
    else:
        report("Load into live tensors, cold cache", cold, 0.8, PEERS)
    warm = in_turns({name: contender(name, False) for name in ["reprostate", *PEERS]}, rounds)
    report("Load into live tensors, warm cache", warm, 1.7)


def background_writers(bench):
    """Each starts a dump and returns a function that waits for it."""

    def ours(path):
        bench.state.dump(path, background=True)
        return bench.state.wait

    def theirs(path):
        return dcp.async_save(bench.tensors, storage_writer=dcp_writer(path)).result

    return {"reprostate": ours, "DCP": theirs}


def pause(bench, rounds):
    def contender(name, start):
        def run():
            path, before = bench.fresh(name), time.perf_counter()
            wait = start(path)
            paused = time.perf_counter() - before
            wait()
            return paused

        return run

    copies = [torch.zeros_like(tensor) for tensor in bench.tensors.values()]
    contenders = {name: contender(name, start) for name, start in background_writers(bench).items()}
    contenders["raw copy"] = lambda: seconds(
        lambda: list(map(torch.Tensor.copy_, copies, bench.tensors.values()))
    )
    times = in_turns(contenders, rounds)
    report("Pause of a background dump", times, 1.0, ["DCP"])
    report("The same, beside a copy into memory that is already mapped", times, 1.25, ["raw copy"])


def lost(bench, rounds):
    """The same training steps with and without a background dump. They use every core, and outlast it."""
    net = torch.nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
    batch = torch.randn(8, 64, 256)

    def train(steps):
        for _ in range(steps):
            net(batch).sum().backward()

    starters = background_writers(bench)
    slowest = max(bench.timed(name, lambda path, s=start: s(path)())() for name, start in starters.items())
    train(5)
    steps = round(1.5 * slowest / (seconds(lambda: train(10)) / 10))

    def with_dump(start):
        def work(path):
            wait = start(path)
            train(steps)
            wait()

        return work

    starters["no dump"] = lambda path: lambda: None
    times = in_turns({name: bench.timed(name, with_dump(start)) for name, start in starters.items()}, rounds)
    straight = times.pop("no dump")
    work = f"Training time lost per background dump ({steps} steps take {duration(straight)} without one)"
    report(work, {name: value - straight for name, value in times.items()}, 0.7)


def frozen(bench, rounds):
    """Only the model's last tensors and their moments change between dumps."""
    changing, total = [], 0
    for tensor in reversed(bench.tensors.values()):
        if total < 0.04 * bench.nbytes:
            changing.append(tensor)
            total += tensor.nbytes

    def ours():
        bench.fresh("nothing", changing)
        return seconds(lambda: bench.state.dump(bench.folder / "frozen"))

    def theirs():
        path = bench.fresh("safetensors", changing)
        return seconds(lambda: bench.writers["safetensors"](path))

    ours()
    times = in_turns({"reprostate": ours, "safetensors": theirs}, rounds)
    report(f"Dump after {total / bench.nbytes:.1%} of the bytes changed", times, 0.15)


def main():
    works = {work.__name__: work for work in (dump, encrypted, load, pause, lost, frozen)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "works", nargs="*", metavar="WORK", help=f"some of {', '.join(works)}; by default all"
    )
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", help="on the disk to measure; by default the temporary directory")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", module="torch.distributed")
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        bench = Bench(Path(folder), args.layers)
        large = sum(tensor.ndim > 0 for tensor in bench.tensors.values())
        print(f"{bench.nbytes / 1e9:.2f} GB in {large} tensors, {torch.get_num_threads()} torch threads")
        for name in args.works or works:
            works[name](bench, args.rounds)


if __name__ == "__main__":
    main()
