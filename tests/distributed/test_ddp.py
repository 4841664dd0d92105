import contextlib
import os
import random
import signal
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel as DDP

import reprostate as rs
from tests.distributed.training import assert_exact_on, net, outcomes
from tests.processes import on_ranks
from tests.resuming import bits


def data_parallel(accumulate=1, evaluate=False, **options):
    def script(register):
        state, model = rs.State(), register("model", DDP(net(), **options))
        optimizer = register("opt", optim.AdamW(model.parameters()))
        batches = register("train", rs.DataLoader(torch.randn(50, 8), batch_size=4, shuffle=True)).forever()

        def step():
            x, update = next(batches), (state.steps_done + 1) % accumulate == 0
            with contextlib.nullcontext() if update else model.no_sync():
                model(x).square().mean().backward()
            if update:
                optimizer.step()
                optimizer.zero_grad()
            if evaluate:
                with state.isolated("eval"), torch.no_grad():
                    model.eval()(x)
                    model.train()(x)
            return {"weights": list(model.parameters()), "model": model, "x": x, "draw": torch.rand(1)}

        return step

    return script


@pytest.mark.parametrize("size", [2, 3, 4])
def test_ranks_resume_exactly_and_share_weights_but_neither_data_nor_draws(size):
    seen = assert_exact_on(size, data_parallel(), "opt")
    for steps in zip(*seen, strict=True):
        distinct = {key: len({str(step[key]) for step in steps}) for key in ("weights", "x", "draw")}
        assert distinct == {"weights": 1, "x": size, "draw": size}


@pytest.mark.parametrize(
    "options",
    [{"accumulate": 3}, {"accumulate": 3, "gradient_as_bucket_view": True}, {"evaluate": True}],
    ids=" ".join,
)
def test_accumulation_and_evaluation_resume_exactly(options):
    assert_exact_on(3, data_parallel(**options), "opt", stops=(4, 9))


class Branches(nn.ModuleList):
    def forward(self, x, branch):
        return self[branch](x)


def test_a_gradient_from_before_the_dump_is_reduced_though_its_branch_is_not_used_after():
    def script(register):
        model = DDP(Branches([net(), net()]), find_unused_parameters=True)
        register("nets", {"main": model})  # and a wrapper inside a container is pinned too
        optimizer = register("opt", optim.AdamW(model.parameters()))

        def step():
            branch = rs.State().steps_done % 2
            with contextlib.nullcontext() if branch else model.no_sync():
                model(torch.randn(4, 8), branch).square().mean().backward()
            if branch:
                optimizer.step()
                optimizer.zero_grad()
            return list(model.parameters())

        return step

    assert_exact_on(3, script, "opt", stops=(3, 4, 6))


@pytest.mark.filterwarnings("ignore:model is registered with pin_reduction=False")
def test_without_the_pinned_reduction_three_ranks_drift():
    expected, seen = outcomes(3, data_parallel(), (3, 6), pin_reduction=False)
    assert seen != expected


def test_the_pinned_reduction_averages_dense_and_sparse_gradients():
    def gradients():
        state = rs.State(7)
        model = nn.Sequential(nn.Embedding(5, 8, sparse=True), nn.Linear(8, 1))
        x = torch.tensor([state.rank])
        own = [it.to_dense() for it in torch.autograd.grad(model(x).sum(), list(model.parameters()))]
        state.register("model", DDP(model))(x).sum().backward()
        return own, [parameter.grad.to_dense() for parameter in model.parameters()]

    own, reduced = zip(*on_ranks(3, gradients), strict=True)
    torch.testing.assert_close(reduced[2], [sum(parts) / 3 for parts in zip(*own, strict=True)])


def test_each_way_to_lose_the_pinned_reduction_gets_a_warning(tmp_path):
    def register():
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            with rs.State(7, pin_reduction=False) as state:
                state.register("off", DDP(net()))
            state, hooked, forgotten = rs.State(7), DDP(net()), DDP(net())
            hooked.register_comm_hook(None, allreduce_hook)
            state.register("hooked", nn.ModuleDict({"inner": hooked}))
            state.register("twice", state.register("pinned", DDP(net())))
            state.register("bare", forgotten.module)
            hidden = DDP(net())
            state.register("own", SimpleNamespace(state_dict=hidden.state_dict, load_state_dict=print))
            state.dump(tmp_path)
        return [str(it.message).split(",")[0] for it in seen if it.category is rs.InexactResumeWarning]

    assert sorted(on_ranks(2, register)[1]) == [
        "bare is trained through a DDP wrapper that is not registered",
        "hooked.inner keeps its own communication hook",
        "off is registered with pin_reduction=False",
        "own is trained through a DDP wrapper that is not registered",
    ]


def test_a_distributed_sampler_resumes_in_its_own_epoch():
    def script(register):
        data = torch.arange(12)
        sampler = torch.utils.data.DistributedSampler(data)
        batches = register("train", rs.DataLoader(data, batch_size=2, sampler=sampler, shard=False)).forever()
        return lambda: next(batches).tolist()

    seen = assert_exact_on(3, script, "train", stops=(3, 5, 8))
    assert sorted(row for steps in seen for batch in steps[4:6] for row in batch) == list(range(12))


@pytest.mark.parametrize("options", [{}, {"background": True}, {"key": b"k" * 32}], ids=" ".join)
def test_every_rank_gets_its_own_streams_and_info_back(tmp_path, options):
    def draws():
        return bits([random.random(), np.random.rand(), torch.rand(1, generator=rs.State().generator("g"))])

    def life(first):
        state = rs.State(7)
        built = draws()
        if first:
            with state.step():
                state.info["own"] = torch.rand(1)
            state.dump(tmp_path, **options)
            state.wait()
        else:
            state.load(tmp_path, key=options.get("key"))
        with state.isolated("shared"):
            shared = draws()
        with state.isolated("own", per_rank=True):
            own = draws()
        return built, shared, own, draws(), bits(state.info)

    before = on_ranks(3, life, True)
    assert on_ranks(3, life, False) == before
    assert [len(set(map(str, values))) for values in zip(*before, strict=True)] == [1, 1, 3, 3, 3]


def test_the_bytes_stored_do_not_grow_with_the_ranks(tmp_path):
    def dump(path):
        state = rs.State(7)
        state.register("model", DDP(nn.Sequential(*(nn.Linear(300, 300) for _ in range(8)))))
        state.dump(path)

    sizes = []
    for size in (1, 4):
        on_ranks(size, dump, tmp_path / str(size))
        sizes.append(sum(file.stat().st_size for file in (tmp_path / str(size)).iterdir()))
    assert sizes[1] < 1.05 * sizes[0]


def test_a_dump_on_rank_0_alone_says_so(tmp_path):
    def dump():
        state = rs.State(7)
        if state.rank == 0:
            state.dump(tmp_path)
        dist.barrier()

    error, _ = on_ranks(2, dump, timeout=2, outcomes=True)
    assert isinstance(error, rs.UsageError)
    assert "All ranks must call dump" in str(error)


def test_one_ranks_error_is_raised_on_all_and_changes_nothing(tmp_path):
    def misuse():
        state = rs.State(7)
        log = state.register("log", [])
        state.dump(tmp_path)
        log.append(object() if state.rank == 1 else 1)
        if state.rank == 2:
            state.register("extra", [])
        for kind, call in (
            (rs.UnsupportedStateError, state.dump),
            (rs.MismatchError, state.load),
            (rs.UsageError, lambda path: state.dump(path / str(state.rank))),
        ):
            with pytest.raises(kind):
                call(tmp_path)
        return len(log)

    assert on_ranks(3, misuse) == [1] * 3


def test_a_rank_that_dies_in_a_dump_leaves_the_old_snapshot(tmp_path):
    def die():
        state = rs.State(7)
        own = state.register("own", torch.full((9,), state.rank))
        state.dump(tmp_path)
        own += 10
        if state.rank == 1:
            os.fsync = os.fdatasync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
        state.dump(tmp_path)

    def load():
        state = rs.State(7)
        own = state.register("own", torch.full((9,), -1))
        state.load(tmp_path)
        return own[0].item()

    assert all(isinstance(it, Exception) for it in on_ranks(3, die, timeout=10, outcomes=True))
    assert on_ranks(3, load) == [0, 1, 2]


@pytest.mark.parametrize("options", [{}, {"gradient_as_bucket_view": True}], ids=" ".join)
def test_buckets_of_any_size_are_summed_in_rank_order(options):
    def gradients():
        state = rs.State(7)
        layers = nn.Sequential(*(nn.Linear(*sizes) for sizes in ((8, 61), (61, 9), (9, 1), (1, 1))))
        model = state.register("model", DDP(layers, bucket_cap_mb=1e-6, **options))
        for _ in range(2):  # from the second step on, each parameter has a bucket of its own
            with state.step():
                model.zero_grad()
                x = torch.randn(4, 8)
                model(x).square().sum().backward()
        own = torch.autograd.grad(layers(x).square().sum(), list(layers.parameters()))
        return [it / 3 for it in own], bits([it.grad for it in layers.parameters()])

    own, reduced = zip(*on_ranks(3, gradients), strict=True)
    assert list(reduced) == [bits([a + b + c for a, b, c in zip(*own, strict=True)])] * 3


def test_one_bucket_at_a_time_travels_while_the_backward_pass_goes_on():
    def backward():
        state, events, send = rs.State(7), [], dist.all_to_all_single
        layers = nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in range(3)))
        model = state.register("model", DDP(layers, bucket_cap_mb=1e-6))

        def noted_send(*args, **kwargs):
            events.append("send")
            work = send(*args, **kwargs)
            return SimpleNamespace(wait=lambda: (events.append("wait"), work.wait()))

        dist.all_to_all_single = noted_send
        for parameter in layers.parameters():
            parameter.register_hook(lambda _: events.append("compute"))
        for _ in range(2):
            events.clear()
            model(torch.randn(4, 8)).sum().backward()
        return " ".join(events)

    assert on_ranks(3, backward) == ["compute send compute wait send compute wait send wait"] * 3


def test_a_rank_that_dies_in_the_backward_pass_gives_the_others_an_error():
    def train():
        state = rs.State(7)
        loss = state.register("model", DDP(net()))(torch.randn(4, 8)).sum()
        if state.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        loss.backward()

    first, _, last = on_ranks(3, train, timeout=10, outcomes=True)
    assert isinstance(first, RuntimeError) and isinstance(last, RuntimeError)
