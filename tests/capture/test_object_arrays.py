"""NumPy arrays of Python objects, wherever they are held."""

import numpy as np
import pytest

import reprostate as rs
from tests.resuming import assert_exact, reloaded

pytestmark = pytest.mark.filterwarnings("error::reprostate.errors.ReprostateWarning")


class SumTree:
    def __init__(self, capacity):
        self.data, self.written = np.zeros(capacity, dtype=object), 0


@pytest.mark.parametrize("capacity", [8, 1100])
def test_a_sum_tree_resumes(capacity):
    def script(register):
        tree, alone = register("tree", SumTree(capacity)), register("whole", np.full((2, 2), None))
        inside = np.array([[], None], object)
        held = register("held", {"inside": inside})

        def step():
            tree.data[tree.written] = alone[0, 1] = np.random.rand(2), [tree.written]
            tree.data[0][1].append(tree.written)
            inside[0].append(tree.written)
            held["alone"] = held.get("alone", alone)
            held["batch"] = np.concatenate([held.get("batch", tree.data[:0]), tree.data[[0]]])
            tree.written += 1
            return [it.tolist() for it in (tree.data[:8], alone, *held.values())], held["alone"] is alone

        return step

    assert_exact(script, forget="tree")


def test_another_capacity_is_refused(tmp_path):
    with pytest.raises(rs.MismatchError, match=r"saved object array \(2,\), live object array \(3,\)"):
        reloaded(tmp_path / "snapshot", {"data": np.zeros(2, object)}, {"data": np.zeros(3, object)})
