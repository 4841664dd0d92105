"""Check reprostate on a GPU, in under ten minutes, and print one table to paste into a report.

It runs the tests marked `cuda`, kills and resumes three trainings, and times dumps and loads beside DCP.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch
from gpu_training import MODELS

import reprostate as rs

HERE = Path(__file__).resolve().parent
LIMIT = 570  # seconds for all of it
FAILED = "FAILED"


class Failure(Exception):
    pass


class Checks:
    """Each check returns its rows of the table, and does its work in new processes."""

    def __init__(self, device, folder):
        self.device, self.folder, self.began = device, folder, time.monotonic()

    def python(self, *arguments, expected=0, **variables):
        """Returns the last line that it printed."""
        command, left = [sys.executable, *map(str, arguments)], self.began + LIMIT - time.monotonic()
        # To files: a pipe would stay open for as long as any process that a killed one leaves behind.
        with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
            try:
                code = subprocess.call(
                    command, stdout=out, stderr=err, cwd=HERE.parent, env=os.environ | variables, timeout=left
                )
            except subprocess.TimeoutExpired:
                raise Failure("out of time") from None
            out.seek(0), err.seek(0)
            printed, errors = out.read().strip(), err.read().strip()
        if code != expected:
            print(f"{' '.join(command)}\n{printed}\n{errors}\n", file=sys.stderr)
            raise Failure((printed or errors).rpartition("\n")[2][:160] or f"exit status {code}")
        return printed.rpartition("\n")[2]

    def tests(self, title):
        files = [it for it in sorted(HERE.parent.glob("tests/**/test_*.py")) if "mark.cuda" in it.read_text()]
        summary = self.python("-m", "pytest", "-q", "--color=no", "-m", "cuda", *files)
        if self.device == "cuda" and "passed" not in summary:
            raise Failure(summary)
        return [(title, summary)]

    def resume(self, model, title):
        """The run that never stops and the one that resumes each compile their own kernels."""
        folder = self.folder / model.replace(" ", "-")
        folder.mkdir()

        def start(role, run, cache, expected=0):
            arguments = self.device, model, role, folder / run, folder / f"{role}.bits"
            cache = {"TORCHINDUCTOR_CACHE_DIR": str(folder / cache)}
            self.python(HERE / "gpu_training.py", *arguments, expected=expected, **cache)
            return None if expected else arguments[-1].read_bytes()

        straight = start("straight", "unused", "first-cache")
        start("killed", "run", "first-cache", expected=-signal.SIGKILL)
        shutil.copytree(folder / "run", folder / "copy", symlinks=True)
        if start("resumed", "run", "second-cache") != straight:
            raise Failure("the resumed run has other bits")
        if start("control", "copy", "second-cache") == straight:
            raise Failure("the control has the same bits without its optimizer's state")
        return [(title, f"all {len(straight):,} bytes equal; the control differs")]

    def speed(self, title):
        return json.loads(self.python(HERE / "gpu_speed.py", self.device, self.folder))


def rows_of(title, check):
    print(f"{title} ...", file=sys.stderr, flush=True)
    try:
        return check(title)
    except Failure as failure:
        return [(title, f"{FAILED}: {failure}")]


def machine(device):
    versions = f"reprostate {rs.__version__}, torch {torch.__version__}, Python {sys.version.split()[0]}"
    if device == "cpu":
        return [("Device", "CPU: a rehearsal, which says nothing about CUDA"), ("Versions", versions)]
    cuda = f"CUDA {torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}"
    return [("Device", torch.cuda.get_device_name()), ("Versions", f"{versions}, {cuda}")]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, at tiny sizes")
    parser.add_argument("--serial", action="store_true", help="one training at a time")
    parser.add_argument("--folder", help="on the disk to measure; by default the temporary directory")
    args = parser.parse_args()
    if not (args.rehearse or torch.cuda.is_available()):
        sys.exit(
            f"Nothing was checked: torch {torch.__version__} in {sys.executable} finds no CUDA GPU.\n"
            "To try this program itself on the CPU, run: make gpu GPU_OPTIONS=--rehearse"
        )
    device = "cpu" if args.rehearse else "cuda"
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        checks = Checks(device, Path(folder).resolve())
        rows = rows_of("Tests marked `cuda`", checks.tests) + rows_of("Speed", checks.speed)
        with ThreadPoolExecutor(1 if args.serial else len(MODELS)) as pool:
            jobs = [
                pool.submit(rows_of, f"Kill and resume, {it}", partial(checks.resume, it)) for it in MODELS
            ]
        rows += [row for job in jobs for row in job.result()]
    rows = [*machine(device), *rows, ("Time taken", f"{time.monotonic() - checks.began:.0f} s")]
    print("\n| Check | Result |\n|---|---|")
    for title, result in rows:
        print(f"| {title} | {result.replace('|', '/')} |")
    sys.exit(any(result.startswith(FAILED) for _, result in rows))


if __name__ == "__main__":
    main()
