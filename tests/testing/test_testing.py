import os
import random
import subprocess
import sys

import pytest
import torch
from torch import nn

import reprostate as rs
from reprostate.testing import assert_loader_resumable, assert_resumable


def training(state, forget=()):
    def register(name, obj):
        return obj if name in forget else state.register(name, obj)

    model = register("model", nn.Sequential(nn.Linear(4, 4), nn.Dropout()))
    optimizer = register("optimizer", torch.optim.Adam(model.parameters()))
    batches = register("train", rs.DataLoader(torch.randn(6, 4), batch_size=2, shuffle=True)).forever()

    def step():
        optimizer.zero_grad()
        model(next(batches)).square().sum().backward()
        optimizer.step()

    return step


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return {"x": torch.randn(2) + random.random(), "name": f"sample {index}"}


class Counting(Noisy):
    served = 0

    def __getitem__(self, index):
        Counting.served += 1
        return f"sample {index + self.served}"


def test_a_step_whose_state_is_registered_passes_and_leaves_the_callers_state_alone(fresh_state):
    before = torch.get_rng_state()
    assert_resumable(training, steps=4, steps_per_interval=3)
    assert rs.State() is fresh_state and torch.equal(torch.get_rng_state(), before)


def test_a_forgotten_optimizer_fails_with_the_explanation():
    with pytest.raises(AssertionError) as error:
        assert_resumable(lambda state: training(state, forget=["optimizer"]), steps=4)
    assert str(error.value).startswith("resume-diverges: killed after step 1, differs at step 2 in model")
    assert 'fix: state.register("optimizer", optimizer)' in str(error.value)


def test_a_fault_at_a_single_position_is_found():
    def build(state):
        weight, boost = state.register("weight", torch.zeros(1)), 0

        def step():
            nonlocal boost
            weight.add_(boost)
            boost = int(state.steps_done == 6)

        return step

    with pytest.raises(AssertionError, match=r"killed after step 7, .*\n.*boost` .* was 1 at the dump"):
        assert_resumable(build, steps=9)


def test_a_step_that_raises_fails_with_its_error():
    with pytest.raises(AssertionError, match=r"(?s)^inconclusive.*ZeroDivisionError"):
        assert_resumable(lambda state: lambda: 1 / 0)


@pytest.mark.parametrize(
    ("leave", "words"), [(sys.exit, r"ended early by SystemExit\(0\)"), (os._exit, "left after 3 of 6 steps")]
)
def test_a_step_that_leaves_with_status_0_fails(leave, words):
    def build(state):
        weight = state.register("weight", torch.zeros(1))
        return lambda: leave(0) if state.steps_done == 3 else weight.add_(1)

    with pytest.raises(AssertionError, match=words):
        assert_resumable(build)


def test_a_step_that_registers_nothing_fails():
    with pytest.raises(AssertionError, match="nothing that is registered ever changes"):
        assert_resumable(lambda state: lambda: None)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_loader_with_random_samples_passes(workers):
    assert_loader_resumable(lambda: rs.DataLoader(Noisy(), batch_size=2, shuffle=True, num_workers=workers))


def test_a_dataset_with_a_memory_on_its_class_fails_and_that_is_named():
    with pytest.raises(AssertionError, match=r"killed after step 1, .*\n.*`\S*Counting\.served`"):
        assert_loader_resumable(lambda: rs.DataLoader(Counting(), batch_size=2))


@pytest.mark.parametrize(
    ("check", "built", "words"),
    [
        (assert_resumable, None, "must return a function"),
        (assert_loader_resumable, [1, 2], "must return an rs.DataLoader"),
    ],
)
def test_a_build_that_returns_the_wrong_thing_is_told(check, built, words):
    with pytest.raises(AssertionError, match=words):
        check(lambda *_: built)


def test_too_short_a_check_is_refused():
    with pytest.raises(rs.UsageError, match="steps is at least 2"):
        assert_resumable(training, steps=1)
    with pytest.raises(rs.UsageError, match="epochs is at least 1"):
        assert_loader_resumable(list, epochs=0)


def test_the_fixture_needs_no_set_up_and_is_fresh_even_after_a_failure(tmp_path):
    (tmp_path / "test_mine.py").write_text("""
import sys

def test_torch_is_not_imported_for_nothing():
    assert "torch" not in sys.modules

def test_fails(fresh_state):
    fresh_state.register("name", [])
    raise ValueError

def test_the_name_is_free(fresh_state):
    fresh_state.register("name", [])
    assert fresh_state.seed == 0

def test_nothing_is_left():
    import reprostate, torch
    assert not torch.are_deterministic_algorithms_enabled()
    reprostate.State(5)
""")
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q"], cwd=tmp_path, capture_output=True, text=True
    )
    assert "1 failed, 3 passed" in done.stdout and "test_fails - ValueError" in done.stdout, done.stdout
