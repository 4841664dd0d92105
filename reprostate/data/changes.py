"""Load a place that was saved by a loader with other settings."""

from typing import Any

from .cursor import Cursor, EpochCount
from .engine import EXTRAS, LoaderEngine

_KEEP_THE_ORDER = {"batch_size", "drop_last", "batches_per_epoch"}
_NAMES = {"dataset_length": "length", "batch_size": "batch size"}


def load_changed(engine: LoaderEngine, saved: dict[str, Any]) -> list[str]:
    """Returns a line for each setting that differs."""
    differences = engine.differences(saved)
    settings = {key: new for key, (_, new) in differences.items()}
    if not differences:
        engine.load(saved)
        return []
    if settings.keys() <= _KEEP_THE_ORDER and None not in differences.get("batch_size", ()):
        outcome = _go_on(engine, saved, settings)
    else:
        outcome = _start_anew(engine, saved)
    return [
        f"{_NAMES.get(key, key)} {old!r} -> {new!r}; {outcome}" for key, (old, new) in differences.items()
    ]


def _go_on(engine: LoaderEngine, saved: dict[str, Any], settings: dict[str, Any]) -> str:
    source, size = engine.current().source, settings.pop("batch_size", None)
    if size is None:
        engine.load(saved | settings)
    else:
        extras = saved.get(EXTRAS, {})
        engine.go_to(
            source.as_if_ramped(saved | settings, extras.get("first_batch_size", saved["batch_size"]))
        )
        engine.spec.batch_sampler.batch_size = size
    source.count_from_here()
    return "it goes on with the samples that the epoch has not yet given"


def _start_anew(engine: LoaderEngine, saved: dict[str, Any]) -> str:
    """What the sampler or `set_epoch` remembered may fit only the old data, so set-up's values hold."""
    epoch, lap = saved["epoch"] + bool(saved["position"]), saved["lap"] + bool(saved["taken"])
    blank = Cursor(engine.spec, EpochCount()).source.state()
    engine.load(engine.settings() | blank | {"epoch": epoch, "position": 0, "lap": lap})
    engine.current().source.count_from_here()
    remembered = saved.get("dataset") or (saved.get("sampler") or {}).get("now")
    return f"it starts epoch {epoch}" + ", with its sampler and dataset as set up" * bool(remembered)
