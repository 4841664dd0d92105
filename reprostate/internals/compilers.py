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


def made_dynamic() -> list[str]:
    """The functions that `torch.compile` has compiled anew, for any size, on meeting a second one."""
    if (pgo := sys.modules.get("torch._dynamo.pgo")) is None:
        return []
    return sorted(
        {
            code.name
            for code, state in (pgo._CODE_STATE or {}).items()
            for entry in state.automatic_dynamic.values()
            if isinstance(entry.size, tuple) and any(map(entry.is_size_dynamic, range(len(entry.size))))
        }
    )
