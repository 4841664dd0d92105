"""Launch a script in folders of its own, and leave no process or file behind."""

import os
import re
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Protocol

import psutil

from ..protocol import HELD, PROGRESS, TAKEN, VARIABLE, LaunchPlan
from .traces import Conditions, Launch, read_records, traces_of

_BOOT = str(Path(__file__).parent.with_name("boot"))
_TAIL_LINES, _TAIL_BYTES, _LINE_LENGTH = 20, 1 << 16, 500
# torch puts the rank before each line.
_TRACEBACK = re.compile(r"^(\[rank\d+\]: |)Traceback \(most.*\n(?:\1 .*\n)+\1\w.*", re.MULTILINE)


class Process(Protocol):
    """It leads a process group."""

    @property
    def pid(self) -> int: ...

    def poll(self) -> int | None: ...


class ProgressListener:
    """Hears how far the launches have come."""

    def begin(self, number: int, why: str) -> None:
        """A launch begins."""

    def reach(self, place: str) -> None:
        """It has come to a place such as "step 12"."""


# Starts the script, given its conditions, variables to add, and the file for its output.
Starter = Callable[[Conditions, Mapping[str, str], Path], Process]


def command_starter(command: Sequence[str]) -> Starter:
    def start(conditions: Conditions, variables: Mapping[str, str], output: Path) -> Process:
        path = os.pathsep.join(filter(None, (_BOOT, os.environ.get("PYTHONPATH"))))
        environment = {**os.environ, **variables, "PYTHONPATH": path, "PYTHONUNBUFFERED": "1"}
        environment.pop(TAKEN, None)
        words = [it.replace("{ranks}", str(conditions.ranks or "{ranks}")) for it in command]
        with open(output, "ab") as file:
            return subprocess.Popen(
                [word.replace("{dir}", conditions.directory) for word in words],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )

    return start


class Launcher:
    """A temporary folder with the launches of one script."""

    def __init__(self, start: Starter, timeout: float, progress: ProgressListener | None = None) -> None:
        self._start, self._timeout, self._progress = start, timeout, progress or ProgressListener()
        self._scratch = tempfile.TemporaryDirectory(prefix="verify-", ignore_cleanup_errors=True)
        self._root, self._count = Path(self._scratch.name).resolve(), 0
        self._running: Process | None = None
        (self._root / "tmp").mkdir()

    def __enter__(self) -> "Launcher":
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            self._kill()  # an interrupt may have come in the middle of a start, or of a kill
        finally:
            self._scratch.cleanup()

    def conditions(self, directory: str | None = None, ranks: int | None = None) -> Conditions:
        """New ones for the next launch; a restart keeps its directory."""
        return Conditions(self._count + 1, directory or str(self._root / f"run{self._count}"), ranks)

    def save(self, launch: Launch) -> Path:
        """Keep the directory as this launch left it."""
        return _copy(launch.conditions.directory, launch.folder / "left")

    def launch(
        self, why: str, plan: LaunchPlan, conditions: Conditions, contents: Path | None = None
    ) -> Launch:
        """Start with an empty directory, or with saved contents."""
        self._count += 1
        self._progress.begin(self._count, why)
        folder, directory = self._root / str(self._count), conditions.directory
        folder.mkdir()
        shutil.rmtree(directory, ignore_errors=True)
        _copy(contents, Path(directory)) if contents else os.makedirs(directory, exist_ok=True)
        replace(plan, directory=directory, supervisor=os.getpid()).write(folder)
        if plan.lines is not None:
            (folder / "from-the-first-line").touch()
        variables = {
            VARIABLE: str(folder),
            "PYTHONHASHSEED": str(conditions.hash_seed),
            "TMPDIR": str(self._root / "tmp"),  # a process that is killed removes nothing
        }
        began = time.time()
        trouble = self._supervise(folder, conditions, variables)
        seconds, processes = time.time() - began, read_records(folder)
        said = {it["kind"]: it["text"] for records in processes.values() for it in records if "text" in it}
        trouble = said.get("refused") or trouble or said.get("crash")
        if trouble:  # where a crash left the state says nothing of the training
            processes = {pid: [it for it in some if it["kind"] != "end"] for pid, some in processes.items()}
        ranks = traces_of(processes)
        for trace in () if trouble else ranks:
            trace.close()
        startup = ranks[0].start["time"] - began if ranks and ranks[0].start else seconds
        return Launch(folder, conditions, ranks, seconds, startup, trouble, _tail(folder / "output"))

    def _supervise(self, folder: Path, conditions: Conditions, variables: Mapping[str, str]) -> str | None:
        deadline = time.monotonic() + self._timeout
        (folder / "output").touch()
        try:
            process = self._running = self._start(conditions, variables, folder / "output")
        except OSError as error:
            return f"could not be started: {error}"
        try:
            while (status := process.poll()) is None:
                held = [int(file.stem.rpartition("-")[2]) for file in folder.glob(f"*{HELD}")]
                if held and len(held) >= min(held):
                    return None
                if time.monotonic() > deadline:
                    return f"did not end within the time limit of {self._timeout:g} s"
                with suppress(OSError):
                    self._progress.reach((folder / PROGRESS).read_text())
                time.sleep(0.025)
        finally:
            self._kill()
        if status < 0:
            return f"was ended by signal {-status} ({signal.strsignal(-status)})"
        return f"exited with status {status}" if status else None

    def _kill(self) -> None:
        while (victims := self._processes()) or (self._running and self._running.poll() is None):
            for end in (psutil.Process.suspend, psutil.Process.kill):  # so that none sees another die
                for victim in victims:
                    with suppress(psutil.Error):
                        end(victim)
            for _ in range(20):  # a look at all the machine's processes costs more than this wait
                time.sleep(0.005)
                if not self._running or self._running.poll() is not None:
                    break
        self._running = None

    def _processes(self) -> set[psutil.Process]:
        """torchrun's workers and daemons leave the process group, but they keep the launch's variable."""
        found = set()
        for pid in psutil.pids():
            with suppress(psutil.Error, OSError):
                other = psutil.Process(pid)
                in_group = self._running and self._running.pid in (pid, os.getpgid(pid))
                ours = in_group or Path(other.environ().get(VARIABLE, "")).parent == self._root
                if ours and other.status() != psutil.STATUS_ZOMBIE:
                    found.update([other, *other.children(recursive=True)])
        return found


def _copy(source: str | Path, target: Path) -> Path:
    def link_or_copy(old: str, new: str) -> None:
        with suppress(OSError):
            if old.endswith(".safetensors"):  # large, and never written in place
                return os.link(old, new)
        if os.path.isfile(old):  # not a socket or a pipe
            shutil.copy2(old, new)
        return None

    os.makedirs(source, exist_ok=True)
    return shutil.copytree(source, target, symlinks=True, copy_function=link_or_copy, dirs_exist_ok=True)


def _tail(file: Path) -> str:
    """With the end of the first traceback before it, since a launcher's own report pushes that out."""
    with open(file, "rb") as output:
        output.seek(max(file.stat().st_size - _TAIL_BYTES, 0))
        lines = [line[:_LINE_LENGTH] for line in output.read().decode(errors="replace").splitlines()]
    earlier, tail = lines[:-_TAIL_LINES], lines[-_TAIL_LINES:]
    if first := _TRACEBACK.search("\n".join(earlier)):
        tail = [*first[0].splitlines()[-_TAIL_LINES // 4 :], "...", *tail]
    return "\n".join(tail)
