"""A step under State(replicas=) against stock accumulation: python benchmarks/replicas.py [--ranks 1 2]

Each contender takes the same batches through its own copy of one model, and makes an AdamW update.
"""

import argparse
import contextlib
import itertools
import os
import tempfile
import warnings

import torch
import torch._dynamo  # the first optimizer imports it; done here, no rank has to
import torch.distributed as dist
from timing import in_turns, report, seconds
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import reprostate as rs

WIDTH = 256


def model_and_optimizer():
    layers = (nn.TransformerEncoderLayer(WIDTH, 8, 4 * WIDTH, batch_first=True) for _ in range(4))
    model = nn.Sequential(*layers)
    model = DistributedDataParallel(model) if dist.is_initialized() else model
    return model, torch.optim.AdamW(model.parameters())


def with_replicas(state, batches):
    model, optimizer = model_and_optimizer()
    state.register("model", model)
    state.register("optimizer", optimizer)

    def step():
        with state.step():
            optimizer.zero_grad()
            for x in state.accumulate(batches):
                model(x).square().mean().backward()
            optimizer.step()

    return step


def stock(batches, every_round=False):
    """A sum from left to right would need an exchange in every round, so that is a floor for its cost."""
    model, optimizer = model_and_optimizer()

    def step():
        optimizer.zero_grad()
        for number, x in enumerate(batches, 1):
            local = dist.is_initialized() and number < len(batches) and not every_round
            with model.no_sync() if local else contextlib.nullcontext():
                (model(x).square().mean() / len(batches)).backward()
        optimizer.step()

    return step


def slowest(step):
    meet = dist.barrier if dist.is_initialized() else lambda: None

    def timed():
        meet()
        return seconds(lambda: (step(), meet()))

    return timed


def with_peak(build):
    """A contender, and the most megabytes of tensors that it held from its creation through two steps."""
    with torch.profiler.profile(profile_memory=True) as profile:
        step = build()
        step()
        step()
    events = (it for it in profile.profiler.kineto_results.events() if it.name() == "[memory]")
    changes = (event.nbytes() for event in sorted(events, key=lambda it: it.start_ns()))
    return step, max(itertools.accumulate(changes)) / 1e6


def compare(rank, size, each, args):
    with rs.State(7, replicas=size * each) as state:
        batches = [torch.randn(args.tokens // 64, 64, WIDTH) for _ in range(size * each)]
        peer, own = "stock DDP" if size > 1 else "plain accumulation", batches[rank::size]
        steps = {}
        steps["reprostate"], ours = with_peak(lambda: with_replicas(state, batches))
        steps[peer], theirs = with_peak(lambda: stock(own))
        if size > 1 and each > 1:
            steps["an exchange in every round"] = stock(own, every_round=True)
        times = in_turns({name: slowest(step) for name, step in steps.items()}, args.rounds)
        gradients = sum(it.nbytes for it in state.modules["model"].parameters()) / 1e6
    if rank == 0:
        report(f"Ranks: {size}, batches for each: {each}", times, 1.15 if size > 1 else 1.05, [peer])
        print(f"  peak memory {ours:.0f} MB, {peer} {theirs:.0f} MB; the gradients are {gradients:.1f} MB")


def main(rank, size, folder, args):
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", ".* outside state.accumulate")  # the peer's all-reduce, rightly
    if size > 1:
        dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=size)
    for each in args.batches:
        compare(rank, size, each, args)
    if size > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 2, 4], help="for each rank")
    parser.add_argument("--tokens", type=int, default=256, help="in a batch; a multiple of 64")
    parser.add_argument("--rounds", type=int, default=11)
    args = parser.parse_args()
    os.environ["KINETO_LOG_LEVEL"] = "6"  # the profiler would announce every start
    for size in args.ranks:
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.start_processes(main, (size, folder, args), size, start_method="fork")
