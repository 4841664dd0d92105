"""Settings and machines that change how sums are rounded are never changed in silence."""

import warnings

import pytest
import torch

import reprostate as rs
from reprostate.engine import rounding
from tests.processes import in_child

SETTINGS = {
    "matmul precision": lambda: torch.set_float32_matmul_precision("medium"),
    "cudnn.allow_tf32": lambda: setattr(torch.backends.cudnn, "allow_tf32", False),
    "fp32_precision": lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
    "flash attention": lambda: torch.backends.cuda.enable_flash_sdp(False),
    "mkldnn.enabled": lambda: setattr(torch.backends.mkldnn, "enabled", False),
}


def start(path, in_set_up=int, in_training=int):
    """The warnings of a start that takes two steps, and dumps after each."""
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        state = rs.State(1)
        in_set_up()
        if rs.is_snapshot(path):
            state.load(path)
        for _ in range(2):
            with state.step():
                in_training()
            state.dump(path)
    return [(it.category, str(it.message)) for it in seen if issubclass(it.category, rs.ReprostateWarning)]


@pytest.mark.parametrize("name", SETTINGS)
def test_a_setting_is_named_when_it_differs_from_the_stored_runs(name, tmp_path):
    assert in_child(start, tmp_path, SETTINGS[name]) == in_child(start, tmp_path, SETTINGS[name]) == []
    ((category, text),) = in_child(start, tmp_path)
    assert category is rs.InexactResumeWarning and name in text


def test_a_setting_that_training_changes_is_named_at_the_first_dump(tmp_path):
    ((_, text),) = in_child(start, tmp_path, in_training=SETTINGS["matmul precision"])
    assert "matmul precision highest, now medium" in text


def test_benchmarking_that_is_turned_on_after_the_state_is_named_once(tmp_path):
    ((_, text),) = in_child(start, tmp_path, lambda: setattr(torch.backends.cudnn, "benchmark", True))
    assert "cudnn.benchmark = True" in text


def test_another_cpu_model_gets_the_milder_warning(tmp_path, monkeypatch):
    in_child(start, tmp_path)
    monkeypatch.setattr(rounding, "_cpu_model", lambda: "another")
    ((category, text),) = in_child(start, tmp_path)
    assert category is rs.ReprostateWarning and "CPU model" in text


def test_a_dump_warns_once_torch_compile_has_made_sizes_dynamic_by_itself(tmp_path):
    def dump():
        warnings.simplefilter("error")
        state = rs.State(7)
        fixed = torch.compile(lambda x: x + 1, backend="eager", dynamic=False)
        left_to_torch = torch.compile(lambda x: x + 2, backend="eager")
        fixed(torch.ones(2)), fixed(torch.ones(3)), left_to_torch(torch.ones(2))
        state.dump(tmp_path)
        left_to_torch(torch.ones(3))
        with pytest.warns(rs.ReprostateWarning, match="dynamic=False"):
            state.dump(tmp_path)

    in_child(dump)
