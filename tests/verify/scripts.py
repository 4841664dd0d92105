"""Small scripts, verified in forks of the warm test process, which spares each launch its imports."""

import importlib.util
import multiprocessing
import os
import runpy
import sys
import textwrap
from functools import partial
from pathlib import Path

import numpy as np
import torch

from reprostate.verify import Launcher, examine
from reprostate.verify.launching.functions import function_starter

ROOT = Path(__file__).parents[2]
_spec = importlib.util.spec_from_file_location("benchmark", ROOT / "benchmarks/verify.py")
benchmark = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(benchmark)

SET_UP = """
import os, sys, time
import torch
import reprostate as rs

out = sys.argv[1]
state = rs.State(1)
weight = state.register("weight", torch.zeros(4))
"""
LOOP = """
if rs.is_snapshot(out):
    state.load(out)
while state.steps_done < 8:
    with state.step():
        weight += torch.randn(4)
        STEP
    if state.steps_done % 3 == 0:
        state.dump(out)
"""


def write(*parts, step="pass"):
    """`train.py`, in the working directory."""
    script = Path("train.py").absolute()
    script.write_text("".join(map(textwrap.dedent, (SET_UP, *parts))).replace("STEP", step))
    return script


def site(script, text):
    return f"{script.name}:{1 + [text in line for line in script.read_text().splitlines()].index(True)}"


def in_forks(script, steps=None, timeout=120, before=(), ranks=None):
    """The script's last argument is its directory, and `before` are the others."""
    run = partial(_on_ranks, ranks, script, before) if ranks else partial(_run, script, before)
    with Launcher(function_starter(run), timeout) as launcher:
        return examine(launcher, steps)


def _on_ranks(size, script, before, directory):
    """Stands in for torchrun."""

    def join(rank):
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
        _run(script, before, directory)

    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(store.port), WORLD_SIZE=str(size))
    os.environ.update(TORCHELASTIC_USE_AGENT_STORE="True", TORCHELASTIC_RESTART_COUNT="0")
    ranks = [multiprocessing.get_context("fork").Process(target=join, args=(it,)) for it in range(size)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    sys.exit(any(process.exitcode for process in ranks))


def _run(script, before, directory):
    torch.seed()  # as in a new process
    np.random.seed()
    sys.argv = [str(script), *before, directory]
    sys.path.insert(0, str(script.parent))
    runpy.run_path(str(script), run_name="__main__")
