"""What the simulation takes on trust, for a real GPU to confirm."""

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset, default_collate

import reprostate as rs
from tests.data.runs import registered, take
from tests.resuming import bits

pytestmark = pytest.mark.cuda


def test_cuda_streams_continue_after_a_load(tmp_path):
    def draws():
        named = state.generator("noise", "cuda")
        return bits([torch.rand(3, device="cuda"), torch.rand(3, device="cuda", generator=named)])

    state = rs.State(7)
    torch.rand(3, device="cuda")
    state.dump(tmp_path)
    expected = draws()
    assert draws() != expected
    state.load(tmp_path)
    assert draws() == expected


def test_the_cuda_stream_equals_naukas():
    utils = pytest.importorskip("nauka.utils")
    rs.State(7)
    first = torch.rand(3, device="cuda")
    utils.torch.cuda.manual_seed("Seed: 7 Init")
    assert bits(torch.rand(3, device="cuda")) == bits(first)


def test_batches_arrive_whole_while_the_gpu_lags_behind():
    rows = torch.arange(64.0).repeat_interleave(1 << 16).view(64, -1)
    busy, seen = torch.ones(4096, 4096, device="cuda"), []
    for (batch,) in registered(
        TensorDataset(rows), 2, collate_fn=default_collate, device="cuda", num_workers=2
    ):
        torch.mm(busy, busy)
        seen.append(batch.clone())
    assert torch.equal(torch.cat(seen).cpu(), rows)


def test_seeding_a_batch_leaves_cudnns_rnn_dropout_alone():
    lstm, x = nn.LSTM(4, 4, num_layers=2, dropout=0.5).cuda(), torch.ones(8, 2, 4, device="cuda")
    loader = registered(range(9), device="cuda", batch_transform=lambda _: torch.rand(1, device="cuda"))

    def outputs(batches):
        torch.cuda.manual_seed(1)
        first = lstm(x)[0]
        take(loader, batches)
        return bits([first, lstm(x)[0]])

    assert outputs(1) == outputs(0)


def test_a_cuda_graph_sees_the_scale_that_was_loaded(tmp_path):
    state = rs.State(7)
    scaler = state.register("scaler", torch.GradScaler("cuda", init_scale=8))
    one, graph = torch.ones((), device="cuda"), torch.cuda.CUDAGraph()
    scaler.scale(one)
    state.dump(tmp_path)
    scaler.update(2.0)
    with torch.cuda.graph(graph):
        scaled = scaler.scale(one)
    state.load(tmp_path)
    graph.replay()
    assert scaled.item() == 8
