import inspect
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Shard, _random, distribute_tensor

from reprostate.internals import distributed, dtensor, fsdp
from tests.processes import on_ranks


def test_ddp_zero_and_the_world_give_what_is_asked_of_them():
    def check():
        assert distributed.world_timeout() == timedelta(seconds=77)
        ignored, before = dist.new_group(), distributed.collectives_started([])
        start = time.time_ns()
        for group in (None, ignored):
            dist.all_reduce(torch.ones(1), group=group)
        assert distributed.collective_names(start, [ignored]) == {"all_reduce"}
        assert not distributed.collective_names(start, [ignored, dist.group.WORLD])
        assert not distributed.collective_names(time.time_ns(), [])
        assert (
            distributed.collectives_started([])
            == before + 2
            == distributed.collectives_started([ignored]) + 1
        )
        layer = nn.Linear(1, 1)
        layer.idle = nn.Parameter(torch.ones(1))
        ddp = nn.parallel.DistributedDataParallel(layer, find_unused_parameters=True)
        assert not distributed.has_communication_hook(ddp)
        ddp.register_comm_hook(None, allreduce_hook)
        assert distributed.has_communication_hook(ddp)
        layer.idle.grad = torch.tensor([float(dist.get_rank())])
        distributed.announce_gradients(ddp)
        ddp(torch.ones(1)).backward()
        assert layer.idle.grad.item() == 0.5
        assert not distributed.overlaps_with_ddp(ZeroRedundancyOptimizer(layer.parameters(), torch.optim.SGD))
        assert distributed.reduces_what_trains(ddp)
        layer.bias.requires_grad = False
        assert not distributed.reduces_what_trains(ddp)

    on_ranks(2, check, timeout=77)


def test_a_sharded_module_shows_its_blocks_and_pending_gradients_and_can_be_copied():
    def check():
        model = fully_shard(nn.Linear(2, 4), mesh=init_device_mesh("cpu", (2,)))
        weight = model.weight
        assert fsdp.is_fsdp(model) and not fsdp.is_flat_fsdp(model)
        assert dtensor.is_sharded(weight) and dtensor.is_block(weight)
        assert dtensor.offset_of(weight) == (2 * dist.get_rank(), 0) and dtensor.local(weight).shape == (2, 2)
        assert dtensor.local(dtensor.empty_like(weight, (4,), torch.int8)).shape == (2,)
        with torch.no_grad():
            expected = model(torch.ones(2))
            assert torch.equal(fsdp.copy_sharded(model, {})(torch.ones(2)), expected)
            model(torch.ones(2))
        fsdp.reshard(model)
        assert model.weight is weight
        model.set_requires_gradient_sync(False)
        model(torch.ones(2)).sum().backward()
        (group,) = fsdp.fsdp_groups(model)
        assert fsdp.pending_gradients(group)[2].tolist() == [1] * 4
        fsdp.set_pending_gradients(group, [None] * 3)
        assert fsdp.pending_gradients(group) == [None] * 3

    on_ranks(2, check)


def test_blocks_under_fsdp_over_tensor_parallelism_are_found_however_uneven():
    def check():
        mesh = init_device_mesh("cpu", (3, 2), mesh_dim_names=("dp", "tp"))
        for rows in (1, 5, 7, 12):
            whole, layer = torch.arange(rows * 2.0).view(rows, 2), nn.Module()
            layer.weight = nn.Parameter(distribute_tensor(whole, mesh["tp"], [Shard(0)]))
            weight = fully_shard(layer, mesh=mesh["dp"]).weight
            own, (start, _) = dtensor.local(weight), dtensor.offset_of(weight)
            assert (
                dtensor.is_block(weight)
                and own.flatten().tolist() == whole[start:][: len(own)].flatten().tolist()
            )
            assert len(dtensor.local(dtensor.empty_like(weight, (rows, 1), torch.int8))) == len(own)
            (form,) = fsdp.unsharded_forms(*fsdp.fsdp_groups(layer)).values()
            assert (form.shape, form.device_mesh, form.is_meta) == (whole.shape, mesh["tp"], True)

    on_ranks(6, check)


def test_dtensor_draws_from_the_devices_generator_and_can_be_told_not_to_broadcast_it():
    assert "run_state_sync" in inspect.signature(_random.OffsetBasedRNGTracker).parameters
    assert _random._rng_tracker is None and not dtensor.keeps_own_generator()
    assert not hasattr(_random.OffsetBasedRNGTracker, "rng_states")
