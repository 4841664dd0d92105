"""Snapshots and mirrors on SeaweedFS, through a relay that counts the bytes and can cut the line."""

import contextlib
import os
import select
import socket
import socketserver
import threading
import warnings
from urllib.parse import urlsplit

import pytest
import torch

import reprostate as rs
from reprostate.run import list_snapshots
from reprostate.run.directory.rows import read_rows
from tests.processes import Died, in_child
from tests.run.training import kill, rows, train

MIB = 1 << 20


class Relay(socketserver.ThreadingTCPServer):
    """Stands between this process and S3. Once `sent` passes `limit`, nothing gets through."""

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), None)
        self.sent, self.limit, self._port = 0, float("inf"), urlsplit(os.environ["AWS_ENDPOINT_URL"]).port
        os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{self.server_address[1]}"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def finish_request(self, client, address):
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self._port)) as server:
            while True:
                source = select.select([client, server], [], [])[0][0]
                data = source.recv(MIB)
                self.sent += len(data) * (source is client)
                if not data or self.sent > self.limit:
                    return
                (server if source is client else client).sendall(data)


def bits(tensor):
    return tensor.numpy().tobytes()


@pytest.mark.parametrize("key", [None, bytes(32)], ids=["plain", "encrypted"])
def test_a_snapshot_is_replaced_and_loaded_by_another_process(url, key):
    def script():
        with rs.State(7) as state:
            big = state.register("big", torch.zeros(5 * MIB))  # an upload in three parts
            if rs.is_snapshot(url):
                state.load(url, key=key)
            loaded = bits(big)
            with state.step():
                big += torch.rand_like(big)
            state.dump(url, key=key, background=True)
            state.wait()
            return loaded, bits(big)

    first, second, third = (in_child(script) for _ in range(3))
    assert first[0] != first[1] == second[0] != second[1] == third[0]


@pytest.mark.parametrize("background", [False, True])
def test_a_run_that_is_killed_twice_resumes_each_time_on_an_empty_disk(tmp_path, url, background):
    options = {"mirror": url, "keep": rs.KeepLast(2), "background": background, "every_steps": 2}
    for machine, step in (("a", 6), ("b", 12)):
        with pytest.raises(Died):
            in_child(train, tmp_path / machine, {step: kill}, **options)
    assert in_child(train, tmp_path / "c", dict.fromkeys(range(9), kill), **options) == train(
        tmp_path / "straight"
    )
    assert rows(tmp_path / "c") == in_child(read_rows, url) == rows(tmp_path / "straight")
    assert [entry.step for entry in in_child(list_snapshots, url)] == [12, 14]


def fine_tune(directory, steps, each=lambda step: None, frozen=0, **options):
    with rs.State(7) as state:
        state.register("backbone", torch.rand(frozen // 4))
        head = state.register("head", torch.zeros(1000 if frozen else 5 * MIB))
        with rs.Run(directory, every_steps=1, keep=rs.KeepLast(1), **options) as run:
            for step in run.iterate(steps=steps):
                head += torch.rand_like(head)
                run.log(x=head[0])
                each(step)
        return state.digest()


@pytest.mark.parametrize("then", ["the line comes back", "the machine is lost"])
def test_an_outage_in_mid_upload_leaves_the_last_snapshot_whole(tmp_path, url, then):
    def script():
        def each(step):
            relay.limit = relay.sent + 12 * MIB if step == 1 else float("inf")
            if step == 2:
                assert [
                    "tries again" in str(it.message) for it in caught if it.category is RuntimeWarning
                ] == [True]
                assert [entry.step for entry in list_snapshots(url)] == [1]
                if then == "the machine is lost":
                    kill()

        relay = Relay()
        with warnings.catch_warnings(record=True) as caught:
            return fine_tune(tmp_path / "a", 3, each, mirror=url)

    with pytest.raises(Died) if then == "the machine is lost" else contextlib.nullcontext():
        in_child(script)
    assert [entry.step for entry in in_child(list_snapshots, url)] == [1 if "lost" in then else 3]
    assert in_child(fine_tune, tmp_path / "b", 4, mirror=url) == fine_tune(tmp_path / "straight", 4)
    assert rows(tmp_path / "b") == rows(tmp_path / "straight")


def test_a_frozen_backbone_is_sent_once_in_all_starts(tmp_path, url):
    def script(machine, steps):
        relay = Relay()
        return fine_tune(tmp_path / machine, steps, frozen=32 * MIB, mirror=url), relay.sent

    (_, first), (digest, second) = in_child(script, "a", 4), in_child(script, "b", 8)
    print(f"MiB sent: {first / MIB:.1f} by the first machine, {second / MIB:.1f} by the second")
    assert 32 * MIB < first < 34 * MIB
    assert second < 2 * MIB
    assert digest == in_child(script, "c", 8)[0] == fine_tune(tmp_path / "straight", 8, frozen=32 * MIB)
