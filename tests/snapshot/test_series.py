import shutil

import pytest
import torch

import reprostate as rs
from tests.processes import on_ranks
from tests.run.training import count


def loaded_step(path):
    with rs.State(7) as state:
        state.register("total", torch.zeros(4))
        state.load(path)
        return state.steps_done


def test_a_run_and_its_mirror_stand_for_their_newest_snapshot(tmp_path, place):
    count(tmp_path / "run", 10, every_steps=1)
    count(tmp_path / "run", 11, keep=rs.KeepLast(2), mirror=place)
    (tmp_path / "run/snapshot/11").mkdir()  # as a killed dump leaves it
    for path in (tmp_path / "run", place):
        assert (rs.is_snapshot(path), rs.Snapshot(path).steps_done, loaded_step(path)) == (True, 11, 11)


def test_ranks_load_a_run_directory(tmp_path):
    assert on_ranks(2, lambda: (count(tmp_path, 2), loaded_step(tmp_path))[1]) == [2, 2]


def test_a_dump_into_the_run_directory_itself_comes_first(tmp_path):
    count(tmp_path, 3)
    rs.State(7).dump(tmp_path)
    assert rs.Snapshot(tmp_path).steps_done == 0


def test_a_run_that_has_lost_snapshots_does_not_start_over_unawares(tmp_path):
    count(tmp_path / "young", 0)
    assert not rs.is_snapshot(tmp_path / "young")
    count(tmp_path / "run", 2, every_steps=1)
    shutil.rmtree(tmp_path / "run/snapshot/1")
    with pytest.warns(rs.InexactResumeWarning, match="which is gone"):
        assert loaded_step(tmp_path / "run") == 1
    shutil.rmtree(tmp_path / "run/snapshot/0")
    assert rs.is_snapshot(tmp_path / "run")
    with pytest.raises(rs.ReprostateError, match="latest"):
        loaded_step(tmp_path / "run")
