"""Carry out a plan in the process that trains, and record what happens."""

import json
import os
import sys
import threading
import time
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

import psutil

from ... import live, ranks
from ...engine import Engine
from ...snapshot import PathLike, is_url, normalise
from ..protocol import HELD, TAKEN, UNITS, Line, Plan, moment
from .census import carry, census, keep
from .lines import Tracer
from .observe import final_trees, is_between_epochs, observe
from .source import callers_site

# Observing may take this long, plus this share of the run; beyond that, positions are passed over.
_FREE_SECONDS, _SHARE = 2.0, 0.15


class Watch:
    def __init__(self, folder: Path) -> None:
        self.folder, self.plan = folder, Plan.read(folder)
        self.extra: dict[str, Any] = {}  # values that no frame of the script's holds
        self.unit = self.plan.unit or UNITS[0]
        self.counts = {"dump": 0, "update": 0}
        self._process: int | None = None
        self._rank, self._world, self._forks = 0, 1, 0
        self._name = ""  # of this process among the forks of the one that trains
        self._observed = None if self.plan.observe is None else set(self.plan.observe)
        self._began, self._spent = time.perf_counter(), 0.0
        self._start: int | None = None  # where training began or went on
        self._left: int | None = None
        self._dumped: int | None = None
        self._until = self.plan.until
        self._kill: int | None = None  # the dump that the kill will follow
        self._ended = False
        self._trained: weakref.ref[Engine] | None = None
        self._tracer: Tracer | None = None
        if self.plan.lines is not None:
            self._follow(everything=True)
            os.register_at_fork(before=self._count_fork, after_in_child=self._rename)

    def active(self) -> bool:
        """The first process to use its State is the script. Its workers and subprocesses are left alone."""
        if self._process is None and self.plan.program in (None, sys.argv[0]):
            self._process, self._rank, self._world = os.getpid(), ranks.rank(), ranks.world_size()
            os.environ[TAKEN] = "1"
            self.record("hello", rank=self._rank, program=sys.argv[0])
            earlier = getattr(sys, "last_value", None)
            threading._register_atexit(self._leave, earlier)  # type: ignore[attr-defined]  # in a fork too
        return self._process == os.getpid() and not self._ended

    def record(self, kind: str, **fields: Any) -> None:
        with open(self.folder / f"{os.getpid()}.jsonl", "a") as file:
            file.write(json.dumps({"kind": kind, "time": time.time(), **fields}) + "\n")

    def position(self, engine: Engine) -> int:
        if self.unit != "step":
            return self.counts[self.unit]
        return engine.clock.steps_done + (
            0 if engine.clock.steps_per_interval else engine.clock.intervals_done
        )

    def counts_in(self, unit: str) -> bool:
        """The first launch moves on to a better unit when it meets one."""
        if self.plan.unit is None and UNITS.index(unit) > UNITS.index(self.unit):
            self.unit, self._start, self._left, self._dumped = unit, None, None, None
        return unit == self.unit

    def leaving(self, engine: Engine) -> None:
        """Training is about to go on from the present position."""
        at, plan = self.position(engine), self.plan
        if self.unit == "step":  # a second State would count the same positions again
            self._trained = self._trained or weakref.ref(engine)
            if self._trained() is not engine:
                self._refuse("trains with a second State", "; verify one stage or fold at a time")
        if at == self._left:
            return
        self._left = at
        if self.unit == "step":
            self._pass(at)
        self._stop_if_due(engine, at)
        if self._start is None:
            self._start = at
            self.record("start", **self._place(engine))
        if at == plan.focus and plan.donor:
            paths = plan.carry.get(str(self._rank), ())
            carry(engine, self.extra, Path(plan.donor) / f"{self._rank}.kept", paths)
        elif at == plan.focus:
            keep(engine, self.extra, self.folder / f"{self._rank}.kept")
        self._census(engine, moment("leaving", at), at == self._start)

    def reached(self, engine: Engine, trees: Mapping[str, Any] | None = None) -> None:
        at = self.position(engine)
        if self.unit != "step":
            self._pass(at - 1)
        if self._start is None:
            self._start = at - 1
            self.record("start", **self._place(engine) | {"at": at - 1, "step": at - 1})
        self._observe(engine, "reached", trees, urgent=self._dumped == at - 1)
        last = at == self.plan.last or self._is_due(at)
        self._census(engine, moment("reaching", at), last or at == self._start + 1)
        if self.unit == "update":
            self._stop_if_due(engine, at - 1)

    def dumping(self, engine: Engine, path: PathLike) -> None:
        self.require_inside(path, "dumps to")
        self.counts["dump"] += 1
        if self._is_due(at := self.position(engine)):
            self._stop(engine, "killed")
        self._census(engine, moment("before", at))

    def dumped(self, engine: Engine, trees: Mapping[str, Any] | None) -> None:
        at, plan = self.position(engine), self.plan
        self._census(engine, moment("after", at))
        if self.unit == "dump":
            self.reached(engine, trees)
        self._observe(engine, "dump", trees, urgent=True, site=callers_site(), edge=is_between_epochs(engine))
        earlier, self._dumped = self._dumped, at
        if self._kill is None and plan.kill is not None and at >= plan.kill and at > (self._start or 0):
            self._kill = at
        past = plan.cut is not None and self._place(engine)["step"] >= plan.cut
        can_resume = earlier not in (None, 0, at)
        if past and can_resume and self._until is None:
            self._until = at
        self._rest(engine)

    def loaded(self, engine: Engine, whole: bool) -> None:
        self.record("load", whole=whole, site=callers_site(), **self._place(engine))
        if whole:
            self._left = None
            self._rest(engine)

    def require_inside(self, path: PathLike, verb: str) -> None:
        """The script's real run directory is never written to."""
        text = normalise(path)
        if is_url(text) or not Path(text).resolve().is_relative_to(Path(self.plan.directory).resolve()):
            self._refuse(f"ignores {{dir}}: it {verb} {text!r}", ", and was stopped before it wrote there")

    def exit(self) -> None:
        if self._process == os.getpid() and not self._ended and (engine := live.engine()):
            if self._kill is not None and self.position(engine) == self.plan.last:
                self._stop(engine, "killed")
            self._end(engine, "exit")

    def _leave(self, earlier: BaseException | None) -> None:
        """A shell's pipe hides the exit status, so an exception that nobody caught is recorded."""
        self.exit()
        if self._process == os.getpid() and (error := getattr(sys, "last_value", None)) is not earlier:
            self.record("crash", text=f"ended with an uncaught {type(error).__name__}")

    def _refuse(self, deed: str, sequel: str) -> NoReturn:
        site = callers_site()
        self.record("refused", text=deed + (f" at {site}" if site else "") + sequel)
        self._hold(0, 1)

    def _rest(self, engine: Engine) -> None:
        """A dump or a load is over. A script without steps goes on from here."""
        if self.unit != "step":
            self.leaving(engine)
        if self.position(engine) == self.plan.focus and not self._tracer and not self.plan.carry:
            self._follow(everything=False)

    def _pass(self, at: int) -> None:
        """The work that leads on from this position has begun."""
        if self.plan.lines is None:
            self._unfollow()
        elif self._tracer and self.plan.lines - 4 <= at < self.plan.lines:
            self._tracer.period = str(at)

    def _is_due(self, at: int) -> bool:
        return self._kill is not None and at > self._kill

    def _stop_if_due(self, engine: Engine, at: int) -> None:
        if self._is_due(at):
            self._stop(engine, "killed")
        if self._until is not None and at >= self._until:
            self._stop(engine, "cut")

    def _stop(self, engine: Engine, why: str) -> NoReturn:
        engine.wait()  # a kill that tore a background dump would only test an earlier one
        self._end(engine, why)
        self._hold(self._rank, self._world)

    def _end(self, engine: Engine, why: str) -> None:
        self._unfollow()
        marks = None if why == "killed" else observe(engine, final_trees(engine))
        self.record("end", why=why, marks=marks, **self._place(engine))

    def _hold(self, rank: int, world: int) -> NoReturn:
        """Wait for the kill, which comes to all processes at once, so that no launcher restarts this one."""
        self._ended = True
        (self.folder / f"{rank}-of-{world}{HELD}").touch()
        while psutil.pid_exists(self.plan.supervisor):
            time.sleep(0.2)
        os._exit(1)

    def _place(self, engine: Engine) -> dict[str, Any]:
        at = self.position(engine)
        step = (engine.clock.steps_done or engine.clock.intervals_done) if self.unit == "step" else at
        word = "interval" if self.unit == "step" and not engine.clock.steps_done else self.unit
        return {"at": at, "step": step, "unit": self.unit, "word": word}

    def _observe(self, engine: Engine, kind: str, trees: Any, urgent: bool, **fields: Any) -> None:
        place, began = self._place(engine), time.perf_counter()
        if self._observed is None:
            wanted = self._spent < _FREE_SECONDS + (began - self._began) * _SHARE * (1.5 if urgent else 1)
        else:
            wanted = place["at"] in self._observed
        if wanted or kind == "dump":
            marks = observe(engine, trees, only_trees=kind == "dump") if wanted else None
            self.record(kind, marks=marks, **place, **fields)
            self._spent += time.perf_counter() - began

    def _census(self, engine: Engine, name: str, useful: bool = False) -> None:
        """A launch that will be killed, or was, picks its own moments; the one it is compared to is told."""
        if name in self.plan.census or (useful and self.plan.kill is not None):
            self.record("census", moment=name, entries=census(engine, self.extra))

    def _follow(self, everything: bool) -> None:
        self._tracer = Tracer(self._line, everything)
        self._tracer.start()

    def _unfollow(self) -> None:
        tracer, self._tracer = self._tracer, None
        if tracer:
            tracer.stop()

    def _line(self, line: Line) -> None:
        self.record("line", line=line._replace(process=self._name), parent=os.getppid())

    def _count_fork(self) -> None:
        self._forks += 1

    def _rename(self) -> None:
        self._name += f"fork {self._forks} "
