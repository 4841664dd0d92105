import itertools
import os
import shutil

import pytest

import reprostate as rs
from reprostate.run import is_run, list_snapshots, newest_snapshot, read_config, read_starts
from tests.processes import Died, in_child
from tests.run.training import count, damage, kill, rows, snapshots, starts, train


@pytest.mark.parametrize(
    "harm",
    [damage, shutil.rmtree, lambda path: (path / "manifest.msgpack").unlink()],
    ids=["bit", "all", "manifest"],
)
def test_a_harmed_newest_snapshot_gives_a_warning_and_the_one_before(tmp_path, harm):
    train(tmp_path / "run", steps=8, keep=rs.KeepLast(2))
    harm(tmp_path / "run/snapshot/1")
    with pytest.warns(rs.InexactResumeWarning, match="goes on from"):
        assert train(tmp_path / "run") == train(tmp_path / "straight")
    assert rows(tmp_path / "run") == rows(tmp_path / "straight")
    assert snapshots(tmp_path / "run") == snapshots(tmp_path / "straight")
    assert len(list(tmp_path.glob("run/damaged/1.*"))) == (harm is not shutil.rmtree)


@pytest.mark.parametrize(
    ("harm", "error"), [(damage, rs.CorruptSnapshotError), (shutil.rmtree, rs.SnapshotNotFoundError)]
)
def test_a_run_with_no_whole_snapshot_raises_and_loses_nothing(tmp_path, harm, error):
    train(tmp_path, steps=4)
    harm(tmp_path / "snapshot/0")
    for _ in range(2):
        with pytest.raises(error, match="start over"):
            train(tmp_path)
    assert len(rows(tmp_path)) == 4


def test_a_run_whose_snapshots_were_all_removed_warns_that_it_starts_over(tmp_path):
    count(tmp_path, 2, lambda run, step: run.log(loss=0.5))
    shutil.rmtree(tmp_path / "snapshot")
    with pytest.warns(rs.InexactResumeWarning, match="starts over"):
        assert count(tmp_path, 2) == [0, 1]
    assert len(rows(next(tmp_path.glob("damaged/metrics.*")))) == 2


def test_a_damaged_label_is_not_passed_over_in_silence(tmp_path):
    count(tmp_path, 2)
    (tmp_path / "snapshot/0/run.json").write_text("")
    with pytest.warns(RuntimeWarning, match="run.json' is damaged"):
        assert count(tmp_path, 3) == [2]


def test_a_dump_into_the_runs_own_directory_does_not_end_it(tmp_path):
    count(tmp_path, 2)
    with rs.State(7) as state:
        state.dump(tmp_path)
    assert count(tmp_path, 3) == [2]


def test_a_resume_leaves_a_copy_of_the_metrics_alone(tmp_path):
    count(tmp_path, 2, lambda run, step: run.log(loss=0.5))
    shutil.copy(tmp_path / "metrics.jsonl", tmp_path / "metrics.backup.jsonl")
    count(tmp_path, 3)
    assert len(rows(tmp_path, "metrics.backup.jsonl")) == 2


def test_loading_an_earlier_snapshot_after_the_loop_does_not_shorten_the_record(tmp_path):
    with rs.State(7) as state, rs.Run(tmp_path, every_steps=1) as run:
        list(run.iterate(steps=3))
        state.load(tmp_path / "snapshot/0")
    assert starts(tmp_path)[0]["last_step"] == 3


def test_a_wrong_key_or_model_is_not_taken_for_damage(tmp_path):
    count(tmp_path, 2, key=bytes(32), every_steps=1)
    with pytest.raises(rs.WrongKeyError):
        count(tmp_path, 4)
    with pytest.raises(rs.MismatchError):
        train(tmp_path, key=bytes(32))
    assert count(tmp_path, 4, key=bytes(32)) == [2, 3]


@pytest.mark.parametrize("links", [True, False])
def test_a_copy_of_a_run_resumes(tmp_path, links):
    count(tmp_path / "a", 2, lambda run, step: run.save(step), keep=rs.KeepBest())
    shutil.copytree(tmp_path / "a", tmp_path / "b", symlinks=links)
    assert count(tmp_path / "b", 3, keep=rs.KeepBest()) == [2]
    assert os.readlink(tmp_path / "b/snapshot/latest") == "2"


def test_a_snapshot_is_not_taken_for_a_run_directory(tmp_path):
    with rs.State(7) as state:
        state.dump(tmp_path)
    with pytest.raises(rs.UsageError, match="is a snapshot"):
        count(tmp_path, 1)


def test_a_kill_at_any_rename_or_removal_loses_nothing(tmp_path):
    def logged(directory):
        each = lambda run, step: (run.log(x=step), run.save(score=step))  # noqa: E731
        count(directory, 3, each, keep=rs.KeepBest(1))
        return rs.Snapshot(directory / "snapshot/latest").read("total").tolist(), rows(directory)

    def dying(directory, calls):
        counter = itertools.count()
        for name in ("replace", "unlink", "rmdir"):
            real = getattr(os, name)
            setattr(os, name, lambda *args, real=real: kill() if next(counter) == calls else real(*args))
        logged(directory)

    straight = logged(tmp_path / "straight")
    for calls in itertools.count():
        try:
            in_child(dying, tmp_path / str(calls), calls)
            break
        except Died:
            assert logged(tmp_path / str(calls)) == straight
            assert os.readlink(tmp_path / f"{calls}/snapshot/latest") == "2"
            assert sorted(os.listdir(tmp_path / f"{calls}/snapshot")) == ["0", "2", "latest"]
    assert calls > 25


@pytest.mark.filterwarnings("ignore:.*is damaged")
def test_a_run_is_read_without_its_state_lock_or_key(tmp_path):
    def look(run, step):
        run.save(score=step or None)
        if step == 2:
            assert [entry[2:4] for entry in list_snapshots(tmp_path)] == [(1, None), (2, 1.0)]

    assert not is_run(tmp_path) and not is_run(tmp_path / "nowhere")
    count(tmp_path, 3, look, config={"lr": 1}, key=bytes(32))
    assert is_run(tmp_path) and not is_run(tmp_path / "snapshot/0")
    assert newest_snapshot(tmp_path) == str(tmp_path / "snapshot/2")
    assert read_config(tmp_path) == {"lr": 1}
    assert [start["last_step"] for start in read_starts(tmp_path)] == [3]
    (tmp_path / "snapshot/2/run.json").write_text("{")
    assert list_snapshots(tmp_path)[2][2:4] == (None, None)
    assert list_snapshots(tmp_path, bytes(32))[2][2:4] == (3, 2.0)
