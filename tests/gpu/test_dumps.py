import pytest
import torch

import reprostate as rs
from tests.gpu import scenes
from tests.gpu.simulated import on_gpus, simulated
from tests.processes import on_ranks


def test_a_background_dump_goes_on_without_pinned_memory_and_asks_once(tmp_path):
    def dump(cuda):
        scenes.background_dump(cuda, tmp_path)
        rs.State().dump(tmp_path / "again", background=True)
        rs.State().wait()
        return cuda.refusals, scenes.saved_values(tmp_path / "again")

    assert on_gpus(dump, pinnable=1 << 20) == (1, [[11], [11]])


def test_pinned_memory_is_used_again_and_given_back(tmp_path):
    def dump(cuda):
        scenes.background_dump(cuda, tmp_path)
        first = dict(cuda.regions)
        rs.State().dump(tmp_path / "again", background=True)
        assert cuda.regions == first and len(first) == 1
        rs.State.reset()
        assert not cuda.regions

    on_gpus(dump)


@pytest.mark.parametrize("background", [False, True])
def test_a_dump_fetches_each_byte_once(tmp_path, background):
    def dump(cuda):
        state = rs.State(7)
        tensors = [torch.zeros(size, device="cuda") for size in (100_000, *range(10_000, 10_010))]
        state.register("tensors", tensors)
        for _ in range(2):
            before = cuda.bytes_to_host
            for tensor in tensors:
                tensor.add_(1)
            state.dump(tmp_path, background=background)
            state.wait()
            assert 1 <= (cuda.bytes_to_host - before) / sum(it.nbytes for it in tensors) < 1.01

    on_gpus(dump)


def test_ranks_with_equal_tensors_each_pin_only_the_share_that_they_write(tmp_path):
    def dump(cuda):
        state = rs.State(7)
        for number in range(4):
            state.register(f"t{number}", torch.full([100_000], float(number), device=f"cuda:{state.rank}"))
        state.dump(tmp_path, background=True)
        state.wait()
        return sum(cuda.regions.values()) / 1.6e6

    def rank():
        with simulated() as cuda:
            return dump(cuda)

    assert on_ranks(2, rank) == pytest.approx([0.5, 0.5], abs=0.03)
    assert [rs.Snapshot(tmp_path).read(f"t{it}").unique().item() for it in range(4)] == [0, 1, 2, 3]
