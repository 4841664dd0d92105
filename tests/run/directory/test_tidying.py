"""Snapshots and links after people and their tools have been at them."""

import errno
import json
import os
import shutil

import pytest

import reprostate as rs
from tests.run.training import count, damage

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def go(directory, steps, keep=None):
    """A snapshot for each step, of which the first is the best."""
    return count(directory, steps, lambda run, step: run.save(step), keep=keep or rs.KeepLast(2))


def listing(folder):
    return sorted(os.listdir(folder))


def refuse(patch, name, number, where=""):
    def call(path, *args, real=getattr(os, name), **options):  # noqa: B008
        if where in str(path):
            raise OSError(number, os.strerror(number))
        return real(path, *args, **options)

    patch.setattr(os, name, call)


def test_a_snapshot_that_was_moved_away_and_linked_back_is_left_alone(tmp_path):
    go(run := tmp_path / "run", 2)
    (run / "snapshot/0").rename(tmp_path / "archive")
    (run / "snapshot/0").symlink_to(tmp_path / "archive")
    before = listing(tmp_path / "archive")
    assert go(run, 4) == [2, 3]
    assert listing(tmp_path / "archive") == before
    (tmp_path / "archive").rename(tmp_path / "unmounted")
    assert go(run, 5) == [4]
    assert listing(run / "snapshot") == ["0", "3", "4", "latest"]


def test_a_newest_snapshot_that_is_out_of_reach_is_not_passed_over(tmp_path):
    go(tmp_path, 2)
    shutil.rmtree(tmp_path / "snapshot/1")
    (tmp_path / "snapshot/1").symlink_to("/unmounted")
    (tmp_path / "snapshot/latest").unlink()
    with pytest.raises(rs.StorageError, match="/unmounted"):
        go(tmp_path, 3)


def test_a_read_only_snapshot_is_kept_and_can_be_resumed_from(tmp_path):
    go(tmp_path, 1)
    (tmp_path / "snapshot/0").chmod(0o555)
    before = (tmp_path / "snapshot/0").stat().st_mtime_ns
    assert go(tmp_path, 4) == [1, 2, 3]
    assert (tmp_path / "snapshot/0").stat().st_mtime_ns == before


def test_a_snapshot_that_cannot_be_deleted_costs_one_warning(tmp_path, monkeypatch):
    go(tmp_path, 1)
    refuse(monkeypatch, "unlink", errno.EPERM, "snapshot/0/")
    with pytest.warns(RuntimeWarning, match="Cannot delete.*snapshot/0") as caught:
        assert go(tmp_path, 6) == [1, 2, 3, 4, 5]
    assert (len(caught), listing(tmp_path / "snapshot")) == (1, ["0", "4", "5", "latest"])


def test_a_damaged_snapshot_that_cannot_be_moved_keeps_its_number(tmp_path, monkeypatch):
    go(tmp_path, 2)
    damage(tmp_path / "snapshot/1")
    refuse(monkeypatch, "rename", errno.EACCES)
    with pytest.warns(rs.InexactResumeWarning), pytest.warns(RuntimeWarning, match="Cannot set aside"):
        assert go(tmp_path, 2) == [1]
    assert listing(tmp_path / "snapshot") == ["0", "1", "2", "latest"]


def test_pruning_clears_a_file_managers_notes_and_spares_the_users_files(tmp_path):
    go(tmp_path, 3, rs.KeepLast(3))
    for name in ("0/.DS_Store", "1/notes.txt", "2/.nfs0001"):
        (tmp_path / "snapshot" / name).touch()
    go(tmp_path, 5)
    assert listing(tmp_path / "snapshot") == ["1", "2", "3", "4", "latest"]
    (tmp_path / "snapshot/2/.nfs0001").unlink()  # as NFS does when the file's reader closes it
    go(tmp_path, 6)
    assert listing(tmp_path / "snapshot") == ["1", "4", "5", "latest"]
    assert listing(tmp_path / "snapshot/1") == ["notes.txt"]


@pytest.mark.parametrize("form", ["followed", "as text", "dropped"])
def test_a_copy_without_links_gets_them_back_and_leaves_no_litter(tmp_path, form):
    go(tmp_path / "a", 3, keep := rs.KeepBest())
    shutil.copytree(tmp_path / "a", copy := tmp_path / "b")
    for name in ("best", "snapshot/latest") * (form != "followed"):
        shutil.rmtree(copy / name)
        if form == "as text":
            (copy / name).write_text(os.readlink(tmp_path / "a" / name))
    assert go(copy, 4, keep) == [3]
    assert (os.readlink(copy / "best"), os.readlink(copy / "snapshot/latest")) == ("snapshot/0", "3")
    assert (listing(copy), listing(copy / "snapshot")) == (listing(tmp_path / "a"), ["0", "3", "latest"])


def test_a_copy_of_the_latest_snapshot_alone_is_resumed_from(tmp_path):
    go(tmp_path / "a", 3)
    shutil.copytree(tmp_path / "a/snapshot/latest", tmp_path / "b/snapshot/latest")
    assert go(tmp_path / "b", 4) == [3]


def test_a_folder_of_the_users_that_is_named_best_stays(tmp_path):
    (tmp_path / "best").mkdir()
    (tmp_path / "best/model.pt").touch()
    go(tmp_path, 1)
    with pytest.warns(RuntimeWarning, match="did not write") as caught:
        go(tmp_path, 4, rs.KeepBest())
    assert (len(caught), listing(tmp_path / "best")) == (1, ["model.pt"])


@pytest.mark.parametrize("number", [errno.ENOTSUP, errno.EPERM, errno.EIO])
def test_without_links_small_files_name_the_snapshots(tmp_path, monkeypatch, number):
    refuse(monkeypatch, "symlink", number)
    refuse(monkeypatch, "link", number)
    assert [go(tmp_path, steps, rs.KeepBest()) for steps in (2, 4)] == [[0, 1], [2, 3]]
    assert [(tmp_path / it).read_text() for it in ("best", "snapshot/latest")] == ["snapshot/0\n", "3\n"]
    for lost in ("0", "3"):
        shutil.rmtree(tmp_path / "snapshot" / lost)
    with pytest.raises(rs.SnapshotNotFoundError, match="start over"):
        go(tmp_path, 4)


@pytest.mark.parametrize("change", [{"score": "0.5"}, {"score": 10**400}, {"step": []}, {"stopped": "false"}])
def test_a_label_with_a_wrong_value_gives_way_to_the_header(tmp_path, change):
    go(tmp_path, 2)
    for label in tmp_path.glob("snapshot/?/run.json"):
        label.write_text(json.dumps(json.loads(label.read_text()) | change))
    with pytest.warns(RuntimeWarning, match="run.json' is damaged"):
        assert go(tmp_path, 4, rs.KeepBest()) == [2, 3]
    assert listing(tmp_path / "snapshot") == ["0", "3", "latest"]


@pytest.mark.parametrize("text", ["{}", '{"seed": "x"}', "[" * 100_000], ids=["empty", "text", "deep"])
def test_a_seed_file_without_a_seed_is_not_replaced(tmp_path, text):
    (tmp_path / "seed.json").write_text(text)
    with pytest.raises(rs.CorruptSnapshotError, match="Mend it"):
        rs.recorded_seed(tmp_path)
