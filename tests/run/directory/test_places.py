import pytest
import torch

import reprostate as rs
from tests.processes import Died, in_child
from tests.run.training import Crash, crash, kill, train


def script(directory, end, at=None):
    """Takes a second batch ahead of some steps. Returns the places that it saw, and those on record."""
    taken = {}
    with rs.State(7) as state:
        loader = state.register("train", rs.DataLoader(torch.arange(20), 4, shuffle=True))
        batches = loader.forever()

        def take():
            next(batches)
            taken.setdefault(state.steps_done, []).append((loader.epoch, loader.position - 1))

        with rs.Run(directory, every_steps=4) as run:
            while not run.should_stop and state.steps_done < 13:
                with state.step():
                    take()
                    if state.steps_done == at:
                        end()
                if state.steps_done % 4 < 2:
                    take()
    return taken, {step: rs.batch_places(directory, step)["train"] for step in range(13)}


def test_a_steps_places_are_on_record_whatever_kills_came_between(tmp_path):
    taken, found = script(tmp_path / "straight", None)
    assert found == {step: taken[step] for step in range(13)}
    with pytest.raises(Died):
        in_child(script, tmp_path / "run", kill, at=6)
    with open(tmp_path / "run/places.jsonl", "a") as file:
        file.write('\n{"loader": "tr')
    with pytest.raises(Crash):
        script(tmp_path / "run", crash, at=10)
    assert script(tmp_path / "run", None)[1] == found


def test_the_step_that_failed_is_on_record_and_a_later_one_is_not(tmp_path):
    with pytest.raises(Crash):
        train(tmp_path, {11: crash}, every_steps=None)
    assert rs.batch_places(tmp_path, 10) == {"train": [(1, 4)]}
    assert len((tmp_path / "places.jsonl").read_text().strip().splitlines()) == 3
    with pytest.raises(rs.UsageError, match="no record of a batch in step 11"):
        rs.batch_places(tmp_path, 11)
