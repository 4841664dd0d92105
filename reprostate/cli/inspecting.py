"""`inspect`: gather the facts as JSON values, then print either those or tables made from them."""

import json
import shlex
from typing import Any

from rich.filesize import decimal

from ..run import list_snapshots, read_config, read_starts
from ..snapshot import Reader, Tagged, Tree, stored_in
from .keys import Keys
from .opening import is_sealed, locate, opened
from .text import counted, on_ranks, say, say_json, say_table, shortened
from .values import as_json, brief, is_columns, kind_of

Facts = dict[str, Any]
_HEADER = ("seed", "steps_done", "intervals_done", "steps_per_interval", "environment")


def inspect_path(given: str, keys: Keys, in_json: bool) -> None:
    location = locate(given)
    run = _run_facts(location.path) if location.is_run else None
    snapshot = None
    try:
        if location.is_snapshot or (run and run["snapshots"]):
            with opened(location.snapshot(), keys, plain_too=True) as reader:
                snapshot = _snapshot_facts(reader)
    finally:  # a run's record can be shown even if its newest snapshot does not open
        if in_json and (run or snapshot):
            say_json({"run": run, "snapshot": snapshot})
        elif run:
            _say_run(run)
    if snapshot and not in_json:
        _say_snapshot(snapshot)


def _run_facts(path: str) -> Facts:
    return {
        "path": path,
        "config": read_config(path),
        "snapshots": [entry._asdict() for entry in list_snapshots(path)],
        "starts": read_starts(path),
    }


def _snapshot_facts(reader: Reader) -> Facts:
    ranks = [reader.contents(rank) for rank in range(reader.world_size)]
    trees: dict[str, list[Tree]] = {}
    for contents in ranks:
        for name, tree in contents.objects.items():
            trees.setdefault(name, []).append(tree)
    return {
        "path": reader.path,
        "encrypted": is_sealed(reader.path),
        "world_size": reader.world_size,
        **{name: as_json(reader.header.get(name), set()) for name in _HEADER},
        "objects": {name: _object_facts(reader, copies) for name, copies in trees.items()},
        "loaders": [
            {"name": name, "rank": rank, "epoch": tree.value["epoch"], "position": tree.value["position"]}
            for rank, contents in enumerate(ranks)
            for name, tree in contents.objects.items()
            if kind_of(tree) == "loader"
        ],
        "info": as_json(ranks[0].own.get("info", {}), set()),
    }


def _object_facts(reader: Reader, copies: list[Tree]) -> Facts:
    """Of all ranks together, with what they have in common counted once."""
    others = (leaf for leaf in stored_in(copies[1:]) if not leaf.sharded)
    listings = set(map(reader.listing, (*stored_in(copies[:1]), *others)))
    return {
        "kind": kind_of(copies[0]),
        "about": _about(copies[0]),
        "tensors": len({listing.key for listing in listings}),
        "bytes": sum(listing.nbytes for listing in listings),
    }


def _about(tree: Tree) -> str:
    match tree:
        case Tagged("optimizer" | "partition", _, {"class": name}):
            return str(name)
        case Tagged("scheduler" | "sampler", _, str(name)) | Tagged("record", _, (_, str(name))):
            return name
        case Tagged("ema", _, {"decay": decay, "updates": updates}):
            return f"decay {decay}, {counted(updates, 'update')}"
        case Tagged("module", _, {"grad": gradients}) if gradients:
            return f"with {counted(len(gradients), 'gradient')}"
        case Tagged("tensor", value, _):
            return brief(value)
    return "" if isinstance(tree, Tagged) and not is_columns(tree) else brief(tree)


def _say_run(run: Facts) -> None:
    say(f"Run {run['path']}")
    _say_values("Config", run["config"])
    snapshots = [
        (entry["number"], entry["step"], entry["score"], "stopped the run" if entry["stopped"] else "")
        for entry in run["snapshots"]
    ]
    say_table("Snapshots", [("number", "step", "score"), *snapshots] if snapshots else [("none yet",)])
    if starts := list(map(_start_row, run["starts"])):
        say_table(
            "Starts", [("began (UTC)", "steps", "ended", "audit", "host", "commit", "command"), *starts]
        )
    changes = [
        (f"start {number}", key, value)
        for number, start in enumerate(run["starts"])
        for key, value in start.get("config_changes", {}).items()
    ]
    say_table("Changes to the config", changes)
    say()


def _start_row(start: Facts) -> tuple[object, ...]:
    git, last = start.get("git"), start.get("last_step")
    return (
        str(start.get("began", ""))[:19].replace("T", " "),
        f"{start.get('first_step')} to {'?' if last is None else last}",
        start.get("ended") or "running, or killed",
        _audit(start),
        start.get("host"),
        git and git["commit"][:10] + ("+" if git["dirty"] else ""),
        shortened(shlex.join(start.get("command", ()))),
    )


def _audit(start: Facts) -> str:
    if start.get("audit") != "differs":
        return str(start.get("audit", ""))
    return f"differs at step {start.get('audit_step')} {start.get('audit_detail', '')}".strip()


def _say_snapshot(snapshot: Facts) -> None:
    say(f"Snapshot {snapshot['path']}")
    clock = {name: snapshot[name] for name in (*_HEADER[:-1], "world_size", "encrypted")}
    _say_values("State", clock)
    objects = [
        (name, it["kind"], counted(it["tensors"], "tensor"), decimal(it["bytes"]), it["about"])
        for name, it in snapshot["objects"].items()
    ]
    say_table(f"Objects ({decimal(sum(it['bytes'] for it in snapshot['objects'].values()))})", objects)
    places: dict[tuple[str, str], list[int]] = {}
    for it in snapshot["loaders"]:
        place = f"epoch {it['epoch']}, position {it['position']}"
        places.setdefault((it["name"], place), []).append(it["rank"])
    say_table(
        "Loaders", [(*place, on_ranks(ranks, snapshot["world_size"])) for place, ranks in places.items()]
    )
    _say_values("Info", snapshot["info"])
    _say_values("Environment", snapshot["environment"])


def _say_values(title: str, values: Facts | None) -> None:
    rows = [
        (name, shortened(json.dumps(value, ensure_ascii=False))) for name, value in (values or {}).items()
    ]
    say_table(title, rows)
