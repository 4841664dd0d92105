"""Route the calls of reprostate's own classes through a `Watch`, in this process only."""

import os
import secrets
from collections.abc import Callable, Mapping
from contextlib import contextmanager
from functools import cache, wraps
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from ..protocol import TAKEN, VARIABLE

# A launch in an empty folder would draw a seed of its own, and no two could be compared.
_RECORDED_SEED = 1_234_567_890


def attach(module: ModuleType) -> None:
    """`reprostate.state` or `reprostate.run` has just been imported."""
    if TAKEN not in os.environ and VARIABLE in os.environ:
        (_attach_state if module.__name__ == "reprostate.state" else _attach_run)(the_watch())


@cache
def the_watch() -> Any:
    from .watch import Watch  # not before `reprostate.state` is whole

    return Watch(Path(os.environ[VARIABLE]))


def _around(owner: object, name: str) -> Callable[[Callable[..., Any]], None]:
    """The decorated function takes the place of the attribute, and gets the original first."""

    def install(wrapper: Callable[..., Any]) -> None:
        original = getattr(owner, name)
        setattr(owner, name, wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs)))

    return install


def _attach_state(watch: Any) -> None:
    from torch.optim.optimizer import register_optimizer_step_post_hook

    from ... import state as home
    from ...capture import Registry
    from ...snapshot import Snapshot
    from .source import adopt_caller

    State, captured = home.State, dict[str, Any]()

    @_around(home, "set_current_seed")
    def created_or_dropped(original: Any, seed: object) -> None:
        if seed is not None:
            adopt_caller()
        original(seed)

    @_around(State, "_begin_step")
    def begin_step(original: Any, state: Any) -> None:
        if watch.active() and watch.counts_in("step"):
            updates.remove()
            watch.leaving(state)
        original(state)

    @_around(State, "_end_step")
    def end_step(original: Any, state: Any, clean: bool) -> None:
        original(state, clean)
        if clean and watch.active() and watch.counts_in("step"):
            watch.reached(state)

    @_around(State, "interval")
    @contextmanager
    def interval(original: Any, state: Any) -> Any:
        if watched := watch.active() and watch.counts_in("step"):
            updates.remove()
            watch.leaving(state)
        with original(state):
            yield
        if watched:
            watch.reached(state)

    def updated(*_: object) -> None:
        if State._live and watch.active() and watch.counts_in("update"):
            watch.counts["update"] += 1
            watch.reached(State._live)

    updates = register_optimizer_step_post_hook(updated)
    if watch.plan.unit not in (None, "update"):
        updates.remove()

    @_around(Registry, "capture")
    def capture(original: Any, *args: Any, **kwargs: Any) -> Any:
        contents = original(*args, **kwargs)
        captured["trees"] = contents.objects
        return contents

    @_around(State, "_dump")
    def dump(
        original: Any, state: Any, path: Any, notes: Mapping[str, Any] | None = None, **options: Any
    ) -> None:
        def write() -> Any:
            original(state, path, notes={**(notes or {}), VARIABLE: dict(watch.counts)}, **options)
            return captured.pop("trees")

        watch.dump(state, path, write) if watch.active() else write()

    @_around(State, "_load")
    def load(original: Any, state: Any, path: Any, **options: Any) -> Any:
        header, whole = original(state, path, **options), options.get("only") is None
        if watch.active():
            watch.counts.update(header["notes"].get(VARIABLE, {}) if whole else {})
            watch.loaded(state, whole)
        return header

    @_around(Snapshot, "__init__")
    def read(original: Any, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        if State._live and watch.active():
            watch.loaded(State._live, whole=False)

    reset = State.reset

    def last_look() -> None:
        watch.exit()
        reset()

    State.reset = staticmethod(last_look)  # type: ignore[method-assign]


def _attach_run(watch: Any) -> None:
    from ...run import run
    from ...run.directory import mirror, record

    pinned = SimpleNamespace(**{**vars(secrets), "randbits": lambda bits: _RECORDED_SEED})
    record.secrets = pinned  # type: ignore[attr-defined,assignment]

    def local_directory(original: Any, directory: Any) -> Any:
        watch.require_inside(directory, "keeps its run in")
        return original(directory)

    for module in (record, run):
        _around(module, "local_directory")(local_directory)

    @_around(mirror.Mirror, "__init__")
    def mirrored(original: Any, self: Any, directory: Any, url: Any) -> None:
        watch.require_inside(url, "mirrors its run to")
        original(self, directory, url)
