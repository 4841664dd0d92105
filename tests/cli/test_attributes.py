"""Ordinary attributes, references and columns, as the commands and `Snapshot` give them."""

import datetime
import re
from collections import deque
from decimal import Decimal
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.optim import lr_scheduler

import reprostate as rs
from tests.cli.helpers import cli, cli_json

DAY = datetime.date(2020, 1, 2)


class Meter:
    def __init__(self, count=0):
        self.count, self.seen, self.sums = count, [], torch.zeros(2)


class Log(list):
    pass


def dump(path, change):
    """A snapshot after one step, in which `change` is all that happens."""
    with rs.State(0) as state:
        model = nn.Sequential(nn.Linear(2, 2), nn.Dropout())
        model.meters = [Meter(), Meter()]
        objects = {
            "model": model,
            "meter": Meter(),
            "table": {"meter": Meter()},
            "log": Log(),
            "rows": deque(),
        }
        for name, obj in objects.items():
            state.register(name, obj)
        state.info["meter"] = Meter()
        with state.step():
            change(SimpleNamespace(**objects, info=state.info))
        state.dump(path)


def noted(note):
    log = Log([1])
    log.note = note
    return log


CHANGES = [
    ("model.1.p", lambda it, n: setattr(it.model[1], "p", n / 8), "as set up -> 0.125", "0.125 -> 0.25"),
    ("meter.count", lambda it, n: setattr(it.meter, "count", n), "as set up -> 1", "1 -> 2"),
    ("meter.seen", lambda it, n: it.meter.seen.append(n), "as set up -> [1]", "1 -> 2"),
    ("meter.sums", lambda it, n: it.meter.sums.add_(n), "float32 tensor (2,)", "2 of 2 values, by up to 1"),
    (
        "meter.count",
        lambda it, n: delattr(it.meter, "count") if n == 1 else None,
        "-> deleted",
        "deleted -> as",
    ),
    ("meter.new", lambda it, n: setattr(it.meter, "new", Meter(n)), "-> a new Meter", "1 -> 2"),
    ("meter.new", lambda it, n: setattr(it.meter, "new", noted(n)), "-> a new Log", "1 -> 2"),
    ("meter.day", lambda it, n: setattr(it.meter, "day", DAY.replace(day=n)), "date 2020-01-01", "01-02"),
    ("log", lambda it, n: it.log.append(n), "as set up -> [1]", "1 -> 2"),
    ("table['meter'].count", lambda it, n: setattr(it.table["meter"], "count", n), "-> 1", "1 -> 2"),
    ("state.info['meter'].count", lambda it, n: setattr(it.info["meter"], "count", n), "-> 1", "1 -> 2"),
    (
        "model.now",
        lambda it, n: setattr(it.model, "now", it.model.meters[n - 1]),
        "-> the object model.meters[0]",
        "the object model.meters[0] -> the object model.meters[1]",
    ),
    (
        "meter.last",
        lambda it, n: setattr(it.meter, "last", id(it.model if n == 1 else it.log)),
        "-> id(model)",
        "id(model) -> id(log)",
    ),
    (
        "model.1",
        lambda it, n: it.model.__setitem__(1, nn.Dropout(n / 8)),
        "-> a new Dropout",
        "0.125 -> 0.25",
    ),
    (
        "meter.seen",
        lambda it, n: it.meter.seen.extend([(0, DAY)] * 2000 + [(n, DAY)]),
        "-> list of 2,001 items",
        "1 -> 2",
    ),
]


@pytest.mark.parametrize(("path", "change", "first", "second"), CHANGES, ids=[it[0] for it in CHANGES])
def test_each_change_is_shown_under_its_object(path, change, first, second):
    dump("0", lambda it: None)
    for name, number in ("1", 1), ("again", 1), ("2", 2):
        dump(name, lambda it, number=number: change(it, number))
    cli("diff", "1", "again")
    for pair, text in ("01", first), ("12", second):
        (found,) = cli_json("diff", *pair, status=1)["state"]
        assert found["path"].startswith(path) and text in found["text"], found
    attributes = cli_json("inspect", "1")["snapshot"]["attributes"]
    assert [list(it) for it in attributes.values()] == [[path]]
    assert f"changed\n  {path}  " in cli("inspect", "1")


def test_the_record_of_set_up_is_no_state():
    for path in "ab":
        with rs.State(0) as state:
            table = state.register("table", {"count": ord(path)})
            with state.step():
                table["count"] = 1
            state.dump(path)
    cli("diff", "a", "b")


SCHEDULES = {
    "one cycle": lambda it: lr_scheduler.OneCycleLR(it, 0.1, total_steps=9),
    "lambda": lambda it: lr_scheduler.LambdaLR(it, lambda step: 1 / (1 + step)),
    "cyclic": lambda it: lr_scheduler.CyclicLR(it, 0.01, 0.1),
    "milestones": lambda it: lr_scheduler.MultiStepLR(it, [1, 3]),
    "in turn": lambda it: lr_scheduler.SequentialLR(
        it, [lr_scheduler.LinearLR(it), lr_scheduler.CosineAnnealingLR(it, 9)], [3]
    ),
}


@pytest.mark.parametrize("kind", SCHEDULES)
@pytest.mark.parametrize(
    "holder", [lambda it: it, lambda it: {"rate": it}, Meter], ids=["own", "dict", "plain"]
)
def test_a_resumed_schedule_equals_a_straight_one(kind, holder):
    for path, steps in ("a", 4), ("b", 2), ("b", 4):
        with rs.State(0) as state:
            weight = state.register("weight", torch.ones(1))
            optimizer = state.register("opt", torch.optim.SGD([weight], 0.1))
            state.register("held", holder(schedule := SCHEDULES[kind](optimizer)))
            if rs.is_snapshot(path):
                state.load(path)
            while state.steps_done < steps:
                with state.step():
                    optimizer.step()
                    schedule.step()
            state.dump(path)
    cli("diff", "a", "b")


def test_inspect_counts_changed_tensors_and_names_what_was_not_saved():
    def change(it):
        it.model.meters[0].sums += 1
        it.meter.choose = lambda: 1

    with pytest.warns(rs.ReprostateWarning):
        dump("a", change)
    text = cli("inspect", "a")
    assert re.search("model +module +3 tensors +32 bytes\n +meter +plain .* Meter\n", text)
    assert "not saved\n  meter.choose\n" in text


def test_export_says_what_the_file_lacks():
    def change(it):
        it.model[1].p = 0.25
        it.meter.sums += 1

    dump("a", change)
    assert "does not hold: model.1.p" in cli("export", "a", "model", "out")
    assert set(load_file("out")) == {"0.weight", "0.bias"}
    assert "Set-up supplies" in cli("export", "a", "meter", "out")
    assert {key: it.tolist() for key, it in load_file("out").items()} == {"sums": [1, 1]}


def test_reading_gives_values_for_references_and_literals():
    values = [DAY, datetime.datetime(2020, 1, 2, 3), datetime.timedelta(1, 2), Decimal("0.10")]

    def change(it):
        it.meter.count, it.meter.new, it.info["meter"].count = 2, Meter(3), 4
        del it.meter.seen
        it.log.append(5)
        it.table.update(info=it.info, meter=it.meter, keyed={DAY: 1, it.model: 2, id(it.log): 3})
        it.info.update(values=values, model=it.model, table=it.table, log=it.log)

    dump("a", change)
    info, meter = rs.Snapshot("a").info, rs.Snapshot("a").read("meter")
    assert (info["values"], info["log"], info["meter"]) == (values, [5], {"count": 4})
    assert torch.equal(info["model"]["0.bias"], rs.Snapshot("a").read("model")["0.bias"])
    assert info["table"]["info"] is info
    assert info["table"]["keyed"] == {DAY: 1, "model": 2, "id(log)": 3}
    assert (list(meter), meter["count"], meter["new"]["count"]) == (["count", "new"], 2, 3)
    assert info["table"]["meter"]["count"] == 2


@pytest.mark.parametrize("length", [3, 2000])
def test_rows_read_alike_in_columns_or_not(length):
    def change(it):
        it.table["shared"], it.table["meter"] = (shared := torch.ones(2)), None
        it.rows.extend((row, DAY, shared, SimpleNamespace(x=row)) for row in range(length))

    dump("a", change)
    row, day, shared, record = rs.Snapshot("a").read("rows")[-1]
    assert (row, day, shared.tolist(), record) == (length - 1, DAY, [1, 1], {"x": length - 1})


def test_the_weights_of_an_average_are_no_changed_attributes(tmp_path):
    with rs.State(7) as state:
        model = state.register("model", nn.Linear(2, 2))
        ema = state.register("ema", rs.EMA(model, 0.5))
        with state.step(), torch.no_grad():
            model.weight += 1
            ema.update()
        state.dump(tmp_path)
    assert cli_json("inspect", tmp_path)["snapshot"]["attributes"] == {}
