"""Metrics files after people and their editors have been at them."""

import json
import os
import shutil

import pytest

import reprostate as rs
from reprostate.run.directory import metrics, rows
from tests.run.training import Crash, count, crash

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

STRAIGHT = rows.encoded({"step": step, "x": "é"} for step in range(30))
EDITS = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "blank lines": lambda text: text.replace("\n", "\n \n").encode(),
    "a shift by one whole row": lambda text: b"\n" * len(text.splitlines(True)[-1]) + text.encode(),
    "no last newline": lambda text: text.rstrip().encode(),
    "steps as floats": lambda text: text.replace(', "x"', '.0, "x"').encode(),
    "jq -c": lambda text: text.replace(" ", "").replace("\\u00e9", "é").encode(),
}


def logging(crash_at=None, stream=""):
    return lambda run, step: crash() if step == crash_at else run.log(x="é", stream=stream)


def crashed(directory, at, each=logging):
    """Its last snapshot is of step 20."""
    with pytest.raises(Crash):
        count(directory, 30, each(at), every_steps=20)
    return directory / "metrics.jsonl"


@pytest.mark.parametrize("at", [20, 25])
@pytest.mark.parametrize("edit", EDITS)
def test_a_file_that_an_editor_saved_goes_on_as_if_untouched(tmp_path, edit, at):
    path = crashed(tmp_path, at)
    path.write_bytes(EDITS[edit](path.read_text()))
    assert len(rows.read_rows(tmp_path)) == at
    count(tmp_path, 30, logging())
    assert path.read_bytes() == STRAIGHT


@pytest.mark.parametrize("edit", ["utf-16", "no last newline"])
def test_so_does_one_that_is_saved_while_the_run_goes_on(tmp_path, edit):
    def each(run, step):
        run.log(x="é")
        if step == 15:
            path.write_bytes(EDITS[edit](path.read_text()))

    path = tmp_path / "metrics.jsonl"
    count(tmp_path, 30, each, every_steps=10)
    assert path.read_bytes() == STRAIGHT


@pytest.mark.parametrize("form", ["# good run\n{}", "{}# good run\n", "{}# good run", '{}{{"test": 0.9}}\n'])
def test_lines_of_the_users_own_are_kept_in_a_copy(tmp_path, form):
    path = crashed(tmp_path, 25)
    path.write_text(edited := form.format(path.read_text()))
    with pytest.warns(RuntimeWarning, match="no rows of the run"):
        count(tmp_path, 30, logging())
    assert path.read_bytes() == STRAIGHT
    assert [it.read_text() for it in tmp_path.glob("damaged/*/metrics.jsonl")] == [edited]


def test_a_copy_made_of_hard_links_does_not_write_into_the_original(tmp_path):
    before = crashed(tmp_path / "a", 25).read_bytes()
    shutil.copytree(tmp_path / "a", tmp_path / "b", symlinks=True, copy_function=os.link)
    count(tmp_path / "b", 30, logging())
    assert [(tmp_path / it / "metrics.jsonl").read_bytes() for it in "ab"] == [before, STRAIGHT]


@pytest.mark.parametrize("row", [{"accuracy": 0.9}, {"step": 2, "accuracy": 0.9}, {"step": 7}])
def test_a_file_of_the_users_stays_until_the_run_needs_its_name(tmp_path, row):
    count(tmp_path, 2, logging())
    (tmp_path / "metrics.test.jsonl").write_text(text := json.dumps(row) + "\n")
    count(tmp_path, 3, logging())
    assert (tmp_path / "metrics.test.jsonl").read_text() == text
    with pytest.warns(RuntimeWarning, match="needs that name"):
        count(tmp_path, 4, logging(stream="test"))
    assert rows.read_rows(tmp_path, "test") == [{"step": 3, "x": "é"}]
    assert [it.read_text() for it in tmp_path.glob("damaged/*/metrics.test.jsonl")] == [text]


@pytest.mark.parametrize("listed", [True, False], ids=["today", "before files were listed"])
def test_a_stream_that_began_after_the_snapshot_holds_each_step_once(tmp_path, listed):
    def each(crash_at=None):
        return lambda run, step: step >= 22 and logging(crash_at, "late")(run, step)

    crashed(tmp_path, 25, each)
    if not listed:
        (tmp_path / "starts/metrics.txt").unlink()
    count(tmp_path, 30, each())
    assert [row["step"] for row in rows.read_rows(tmp_path, "late")] == list(range(22, 30))
    assert (tmp_path / "damaged").exists() != listed


def test_a_file_system_that_takes_only_whole_files_has_the_same_metrics(tmp_path, monkeypatch):
    def refuse(*args):
        raise PermissionError

    monkeypatch.setattr(os, "truncate", refuse)
    monkeypatch.setattr(metrics, "open", lambda it, mode: refuse() if "a" in mode else open(it, mode), False)  # noqa: SIM115
    path = crashed(tmp_path, 25)
    count(tmp_path, 30, logging(), every_steps=4)
    assert path.read_bytes() == STRAIGHT


def test_a_truncation_that_is_not_carried_out_doubles_no_row(tmp_path, monkeypatch):
    path = crashed(tmp_path, 25)
    monkeypatch.setattr(os, "truncate", lambda *args: None)
    count(tmp_path, 30, logging())
    assert path.read_bytes() == STRAIGHT


def test_lines_are_read_backwards_across_blocks(tmp_path, monkeypatch):
    (tmp_path / "rows").write_bytes(STRAIGHT)
    for block in (1, 7, 28, 29):
        monkeypatch.setattr(rows, "_BLOCK", block)
        assert [row["step"] for row in rows.backwards(tmp_path / "rows", len(STRAIGHT))] == list(range(30))[
            ::-1
        ]


@pytest.mark.parametrize("depth", [None, 150, 400, 100_000])
def test_a_cyclic_or_very_deep_value_is_refused_by_name(tmp_path, depth):
    value = []
    for _ in range(depth or 0):
        value = [value]
    value += [] if depth else [value, value]
    for call in (lambda run, _: run.log(x=value), lambda run, _: run.save_result("x", value)):
        with pytest.raises(rs.UsageError, match="contains itself, or is nested"):
            count(tmp_path, 1, call)
    with pytest.raises(rs.UsageError, match="contains itself, or is nested"):
        rs.Run(tmp_path, config={"x": value})
