"""The switches of TorchScript and Inductor that decide a run's bits."""

import sys
from typing import Any

import torch


def set_script_optimizer(enabled: bool) -> bool:
    """Returns what it was."""
    before = torch._C._get_graph_executor_optimize()
    torch._C._set_graph_executor_optimize(enabled)
    return before


def inductor_config() -> Any:
    """None until something has imported Inductor, which takes a second."""
    return sys.modules.get("torch._inductor.config")
