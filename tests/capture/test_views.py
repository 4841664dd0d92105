"""A view that training made still shares its base's memory after a load."""

import numpy as np
import pytest
import torch
from torch import nn

import reprostate as rs
from tests.resuming import assert_exact

pytestmark = pytest.mark.filterwarnings("error::reprostate.errors.ReprostateWarning")


class Store:
    def __init__(self):
        self.array, self.tensor, self.views = np.zeros((4, 3), order="F"), torch.zeros(4, 3), []
        self.records = np.zeros(3, [("flag", "u1"), ("value", "f8")])


@pytest.mark.parametrize("first_write", [0, 3], ids=["changed base", "base as set up"])
def test_views_of_all_kinds(first_write):
    def script(register):
        store, layer, clock = register("store", Store()), register("layer", nn.Linear(3, 2)), [0]
        register("clock", clock)

        def step():
            if not store.views:
                made = torch.zeros(5)
                store.views = [store.array[1], store.array[::-1, 2], store.array[:], store.records["value"]]
                store.views += [torch.from_numpy(store.array), store.tensor.numpy()[2], store.tensor[1:, 1]]
                store.views += [store.tensor.view(torch.int16)[3], layer.weight.data[1], made[1:], made]
            for view in store.views if clock[0] >= first_write else ():
                view += 1
            clock[0] += 1
            return store.array, store.tensor, store.records["value"], store.views, layer

        return step

    assert_exact(script, forget="clock" if first_write else "store")


def test_views_into_and_out_of_a_long_sequence():
    def script(register):
        rows, held = register("rows", []), register("held", {})

        def step():
            if not rows:
                held["table"] = np.zeros((1100, 2))
                rows.extend((row, torch.zeros(2)) for row in held["table"])
                held["part"] = rows[7][1][1:]
            held["table"] += 1
            held["part"] += 1
            return rows[7], rows[-1]

        return step

    assert_exact(script, forget="rows", stops=(1, 2, 3))


def test_a_view_is_a_copy_if_its_base_is_not_as_it_was(tmp_path):
    with rs.State(7) as state:
        base, held = state.register("base", torch.zeros(3)), state.register("held", {})
        with state.step():
            held["view"] = base[1:]
        state.dump(tmp_path / "snapshot")
        base += 1
        state.load(tmp_path / "snapshot", only=["held"])
    assert (base.tolist(), held["view"].tolist()) == ([1, 1, 1], [0, 0])


def test_parameters_that_training_moved_into_a_vector():
    def script(register):
        layer, held = register("layer", nn.Linear(3, 2)), register("held", {})

        def step():
            if not held:
                held["vector"] = torch.randn(8)
                nn.utils.vector_to_parameters(held["vector"], layer.parameters())
            held["vector"] *= 0.5
            return layer

        return step

    assert_exact(script, forget="held")


class Filled:
    def __init__(self, tensor):
        self.tensor = tensor

    def state_dict(self):
        return {"head": self.tensor[:2]}

    def load_state_dict(self, saved):
        self.tensor.zero_()[:2] = saved["head"]


def test_a_loader_is_given_no_view_of_live_memory(tmp_path):
    with rs.State(7) as state:
        tensor = state.register("tensor", torch.tensor([1, 2, 0]))
        state.register("filled", Filled(tensor))
        state.dump(tmp_path)
        state.load(tmp_path)
    assert tensor.tolist() == [1, 2, 0]
