"""What `inspect`, `diff` and `plot` tell of whole runs."""

import math
import re
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

import reprostate as rs
from reprostate.cli.plotting import draw, read_runs
from tests.cli.helpers import cli, cli_json


def train(directory, steps, lr=0.5, more=lambda step: {}, **options):
    with rs.State(0) as state:
        weight = state.register("weight", torch.ones(1, requires_grad=True))
        optimizer = state.register("opt", torch.optim.SGD([weight], lr))
        config = {"opt": {"lr": lr}}
        with rs.Run(directory, config=config, allow_changes=["opt.lr"], every_steps=2, **options) as run:
            for step in run.iterate(steps=steps):
                run.log(loss=weight, **more(step))
                weight.grad = torch.ones(1)
                optimizer.step()
                run.log(loss=weight.sum())
                if step == 1:
                    run.log(stream="test", score=3)


def test_inspect_shows_lineage_changes_and_latest_metrics():
    train("a", 6)
    cli("rewind", "a", "--step", 4)
    train("b", 6, parent="a")
    train("c", 8, parent="b")
    train("c", 10, lr=0.25)
    run = cli_json("inspect", "c")["run"]
    assert [(Path(it["run"]).name, it["step"]) for it in run["parents"]] == [("b", 6), ("a", 4)]
    assert run["metrics"] == {"loss": {"step": 9, "value": -3.5}, "test/score": {"step": 1, "value": 3}}
    lines = (
        r"forked +at step 4 +from \S+/a/snapshot/1\n +forked +at step 6",
        "8 to 10 +finished +untested",
        r"start 1 +opt.lr: 0.5 is now 0.25",
        "loss +-3.5 +at step 9",
    )
    assert re.search(".*".join(lines), cli("inspect", "c"), re.S)
    assert re.search("rewound +to step 4 .* aside/0", cli("inspect", "a"))
    Path("b").rename("moved")
    assert len(cli_json("inspect", "c")["run"]["parents"]) == 1


def test_diff_gives_the_config_of_the_snapshots_and_where_the_metrics_part():
    train("a", 8, more=lambda step: {"nan": math.nan, "gone": 1})
    train("b", 4, more=lambda step: {"nan": math.nan})
    assert "agree, up to step 3" in cli("diff", "a", "b", status=1)
    train("b", 8, lr=0.25, more=lambda step: {"nan": math.nan})
    facts = cli_json("diff", "a", "b", status=1)
    assert facts["config"] == [{"path": "opt.lr", "text": "0.5 -> 0.25"}]
    assert facts["metrics"]["partings"] == [{"step": 4, "metric": "loss", "a": -1.5, "b": -1.25}]
    text = cli("diff", "a", "b", status=1)
    assert re.search("loss +from step 4 +-1.5 -> -1.25\n +gone +only in A.*part at step 4", text, re.S)
    earlier = cli_json("diff", "a/snapshot/1", "b/snapshot/1")
    assert (earlier["config"], earlier["metrics"]) == ([], None)


def test_metrics_do_not_decide_the_status():
    for name, seconds in ("a", 1), ("b", 2):
        train(name, 2, more=lambda step, seconds=seconds: {"seconds": seconds})
    assert "part at step 0" in cli("diff", "a", "b")


def test_resumes_forks_and_lost_values_are_drawn_where_they_are():
    for steps in 4, 8, 8:
        train("a", steps, more=lambda step: {"odd": math.nan if step == 5 else step})
    train("b", 8, lr=0.25, parent="a/snapshot/0")
    figure = draw(read_runs([str(Path(it).absolute()) for it in "ab"]), ["loss", "odd"], log=False)
    loss, odd = ([(it.get_linestyle(), list(it.get_xdata())) for it in axes.lines] for axes in figure.axes)
    assert loss == [("-", [*range(8)]), (":", [4, 4]), ("-", [*range(2, 8)]), ("--", [2, 2])]
    assert list(figure.axes[0].lines[2].get_ydata()) == [-0.25 * it for it in range(1, 7)]
    assert ("None", [5]) in odd
    assert [it.get_text() for it in figure.legends[0].get_texts()] == [
        "a",
        "b",
        "resume",
        "fork",
        "NaN or infinity",
    ]


def test_plot_writes_a_png_or_an_svg_in_which_names_stay_text():
    train("_$a$", 4, more=lambda step: {"$\\x{ <é>$": 10**400, "words": "no number"})
    assert "Drew 3 metrics of 1 run" in cli("plot", "_$a$/", "--log", "--out", "~/new/m.SVG")
    assert {"_$a$", "$\\x{ <é>$", "test/score"} <= {it.text for it in ElementTree.parse("new/m.SVG").iter()}
    assert "Drew 1 metric" in cli("plot", "_$a$", "--metric", "test/*")
    assert Path("metrics.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("a --out train.py", ".png or .svg"),
        ("a --metric los", "There are: loss"),
        ("a", "Choose with --metric"),
        ("a b", "no run at"),
    ],
)
def test_plot_names_a_mistake(words, cause):
    train("a", 1, more=lambda step: {f"m{it}": it for it in range(30)})
    assert cause in cli("plot", *words.split(), status=2)
    assert [it.name for it in Path().iterdir()] == ["a"]


def test_plot_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "reprostate[plot]" in cli("plot", "a", status=2)
