"""What both integrations do as training starts: refuse what cannot be exact, and register the rest."""

from collections.abc import Mapping
from typing import Any

from accelerate import Accelerator, DistributedType
from accelerate.optimizer import AcceleratedOptimizer

from ...engine import Engine
from ...errors import UnsupportedStateError
from ...frameworks import Roster

_NAMES = {DistributedType.DEEPSPEED: "DeepSpeed", DistributedType.MEGATRON_LM: "Megatron-LM"}
_SUPPORTED = (DistributedType.NO, DistributedType.MULTI_CPU, DistributedType.MULTI_GPU)


def require_supported(accelerator: Accelerator, engine: Engine) -> None:
    kind, parallelism = accelerator.distributed_type, accelerator.parallelism_config
    refuse({_NAMES.get(kind, kind.value): kind not in _SUPPORTED})
    refuse(
        {
            "parallelism_config": parallelism and parallelism.total_size > parallelism.dp_replicate_size,
            "State(replicas=...)": engine.layout.replicas,
            "State(data_parallel=...)": engine.layout.group,
            "fp8": accelerator.mixed_precision == "fp8",
            "split_batches": accelerator.split_batches,
            "save_on_each_node": accelerator.project_configuration.save_on_each_node,
        }
    )


def refuse(features: Mapping[str, object]) -> None:
    """Raise if any of the features, which are given by name, is in use."""
    if used := [name for name, is_used in features.items() if is_used]:
        raise UnsupportedStateError(
            f"reprostate cannot resume exactly with {' or '.join(used)}. Turn that off, or train without "
            "this integration. It supports one process, and DDP on a file system that all processes share."
        )


def add_optimizer(roster: Roster, prepared: Any, scaler: object) -> Any:
    """Registers and returns the optimizer inside accelerate's."""
    if scaler is not None:
        roster.add("scaler", scaler)
    while isinstance(prepared, AcceleratedOptimizer):
        prepared = prepared.optimizer
    return roster.add("optimizer", prepared, skip=["step"])  # accelerate rebinds it around a scaler's step
