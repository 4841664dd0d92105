"""Run directories and snapshots that people have copied."""

import os
import shutil

import pytest

import reprostate as rs
from tests.cli.helpers import cli
from tests.run.training import count, rows, snapshots, train

pytestmark = pytest.mark.filterwarnings("error")


def test_a_run_that_went_through_a_zip_archive_gets_its_links_again(tmp_path):
    options = {"each": lambda run, step: run.save(score=step), "keep": rs.KeepBest(1, "min")}
    count(tmp_path / "a", 2, **options)
    shutil.unpack_archive(shutil.make_archive(tmp_path / "a", "zip", tmp_path / "a"), tmp_path / "b")
    assert count(tmp_path / "b", 3, **options) == [2]
    assert os.readlink(tmp_path / "b/best") == "snapshot/0"


def test_training_a_copy_made_of_hard_links_leaves_the_original_alone(tmp_path):
    train(tmp_path / "a", steps=2)
    before = {path: path.read_bytes() for path in (tmp_path / "a").rglob("*") if path.is_file()}
    shutil.copytree(tmp_path / "a", tmp_path / "b", symlinks=True, copy_function=os.link)
    train(tmp_path / "b", steps=4)
    assert {path: path.read_bytes() for path in before} == before
    assert [rs.batch_places(tmp_path / "b", step) for step in (1, 3)] == [
        {"train": [(0, it)]} for it in (1, 3)
    ]


def test_an_old_snapshot_under_a_high_number_is_not_taken_for_the_newest(tmp_path):
    count(tmp_path, 3, every_steps=1)
    shutil.copytree(tmp_path / "snapshot/0", tmp_path / "snapshot/1000")
    with pytest.raises(rs.UsageError, match="a name that is no number"):
        count(tmp_path, 4, keep=rs.KeepLast(1))
    assert snapshots(tmp_path) == {0: 1, 1: 2, 2: 3, 1000: 1}
    (tmp_path / "snapshot/1000").rename(tmp_path / "snapshot/step 1")
    assert count(tmp_path, 4, keep=rs.KeepLast(1)) == [3]


def test_in_a_copy_that_followed_the_links_best_still_names_the_runs_snapshot(tmp_path):
    options = {
        "each": lambda run, step: (run.log(x=step), run.save(score=step)),
        "keep": rs.KeepBest(1, "min"),
    }
    count(tmp_path / "a", 3, **options)
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    assert count(tmp_path / "fork", 3, parent=tmp_path / "b/best", **options) == [1, 2]
    assert rows(tmp_path / "fork") == rows(tmp_path / "a")
    assert "from step 1." in cli("rewind", tmp_path / "b/best")
    assert count(tmp_path / "b", 3, **options) == [1, 2]
