"""An object of set-up stays one object, wherever training or the script holds it."""

import random

import numpy as np
import pytest
import torch
from torch import nn

import reprostate as rs
from tests.resuming import assert_exact

pytestmark = pytest.mark.filterwarnings("error::reprostate.errors.ReprostateWarning")


class Thing:
    def __init__(self, **attributes):
        vars(self).update(attributes)


@pytest.mark.parametrize("copies", [1, 1100], ids=["short", "long"])
def test_a_container_holds_parts_of_another_object(copies):
    def script(register):
        owner = Thing(goal=[0], array=np.zeros(2), tensor=torch.zeros(2), steps=0)
        owner, rows = register("owner", owner), register("rows", [])

        def step():
            if not rows:
                rows.extend((owner.goal, owner.array, owner.tensor, at) for at in range(copies))
            owner.steps += 1
            if owner.steps > 2:  # so the first dump finds them as set-up left them
                owner.goal[0] += 1
                owner.array += 1
                owner.tensor += 1
            return rows[-1], rows[-1][0] is owner.goal

        return step

    assert_exact(script, forget="owner")


def test_a_container_holds_a_generator_and_a_submodule():
    def script(register):
        owner = register("owner", Thing(dice=random.Random(1), model=nn.Sequential(nn.Linear(1, 1))))
        held = register("held", {})

        def step():
            dice, layer = held.setdefault("parts", (owner.dice, owner.model[0]))
            held["sum"] = held.get("sum", 0) + dice.random()
            return held["sum"], owner.dice.random(), layer is owner.model[0]

        return step

    assert_exact(script, forget="held")


def test_the_script_holds_one_of_many_objects():
    def script(register):
        world = register("world", Thing(agents=[Thing(at=0) for _ in range(1100)], by={Thing(at=0): 1}))
        player, (key,) = world.agents[5], world.by

        def step():
            player.at, key.at = player.at + 1, key.at + 1
            return world.agents[5].at, key.at

        return step

    assert_exact(script, forget="world", stops=(1, 2))


def test_a_member_of_a_set_warns_unless_it_is_held_elsewhere(tmp_path):
    with rs.State(7) as state:
        listed, stray = state.register("list", [Thing(at=0)])[0], Thing(at=0)
        state.register("world", Thing(agents={listed, stray}))
        listed.at = 1
        state.dump(tmp_path / "snapshot")
        stray.at = 1
        with pytest.warns(rs.ReprostateWarning, match="world.agents has changed.*Keep them in a list"):
            state.dump(tmp_path / "snapshot")


def test_attributes_on_a_loader_and_on_a_buffer():
    def script(register):
        loader = register("loader", rs.DataLoader(torch.arange(8), batch_size=2))
        norm, batches = register("norm", nn.BatchNorm1d(1)), loader.forever()
        loader.scale = norm.running_mean.pointer = 0

        def step():
            loader.scale += 1
            norm.running_mean.pointer += 1
            return next(batches) * loader.scale, norm.running_mean.pointer

        return step

    assert_exact(script, forget="norm")
