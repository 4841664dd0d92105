"""What both integrations do as training starts: refuse what cannot be exact, and register the rest."""

from typing import Any

from accelerate import Accelerator, DistributedType
from accelerate.optimizer import AcceleratedOptimizer

from ...frameworks import Roster, refusal

_NAMES = {DistributedType.DEEPSPEED: "DeepSpeed", DistributedType.MEGATRON_LM: "Megatron-LM"}
_SUPPORTED = (DistributedType.NO, DistributedType.MULTI_CPU, DistributedType.MULTI_GPU)
_REMEDY = "turn that off. One process is supported, and DDP on a file system that all processes share"


def require_supported(accelerator: Accelerator, **more: object) -> None:
    """`more` has the caller's own features to refuse, by name, and whether each is in use."""
    kind, parallelism = accelerator.distributed_type, accelerator.parallelism_config
    if kind not in _SUPPORTED:
        raise refusal(_NAMES.get(kind, kind.value), _REMEDY)
    features = more | {
        "parallelism_config": parallelism and parallelism.total_size > parallelism.dp_replicate_size,
        "fp8": accelerator.mixed_precision == "fp8",
        "split_batches": accelerator.split_batches,
        "save_on_each_node": accelerator.project_configuration.save_on_each_node,
    }
    if used := [name for name, is_used in features.items() if is_used]:
        raise refusal(" and ".join(used), _REMEDY)


def add_optimizer(roster: Roster, prepared: Any, scaler: object) -> Any:
    """Registers and returns the optimizer inside accelerate's."""
    if scaler is not None:
        roster.add("scaler", scaler)
    # accelerate rebinds `step` around a scaler's step.
    return roster.add("optimizer", unwrapped(prepared), skip=["step"])


def unwrapped(optimizer: Any) -> Any:
    while isinstance(optimizer, AcceleratedOptimizer):
        optimizer = optimizer.optimizer
    return optimizer
