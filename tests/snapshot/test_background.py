import errno
import subprocess
import sys
import threading

import pytest

from reprostate.errors import StorageError
from reprostate.snapshot import Snapshot, Writer, is_snapshot
from tests.processes import Child, in_child
from tests.snapshot.faults import held_back
from tests.snapshot.helpers import bits, contents, dump, noise, version, version_at


def test_a_background_dump_holds_the_values_of_the_moment_of_the_call(tmp_path):
    def state():
        return [noise(3), noise(300, 300), noise(30, 20).t(), noise(7).numpy()]

    live, writer = state(), Writer()
    with held_back() as go:
        writer.write(tmp_path, contents(it=live), background=True)
        for leaf in live:
            leaf[:] = 0
        assert not is_snapshot(tmp_path)
        go()
        writer.wait()
    assert bits(Snapshot(tmp_path).read("it")) == bits(state())


def test_staging_memory_is_used_again_and_follows_the_size(tmp_path):
    writer, memories = Writer(), []
    for number, size in enumerate([1000, 1000, 1 << 20, 10]):
        writer.write(tmp_path, contents(**version(number, size)), background=True)
        writer.wait()
        assert version_at(tmp_path) == number
        memories.append(writer._staging._memory)
    assert memories[0] is memories[1] and len(memories[3]) < 1 << 20 < len(memories[2])


@pytest.mark.parametrize("claim", ["wait", "close", "write"])
def test_a_background_error_is_raised_once_by_the_next_call(tmp_path, claim):
    (tmp_path / "file").touch()
    writer = Writer()
    writer.write(tmp_path / "file/ckpt", contents(**version(1)), background=True, then=pytest.fail)
    with pytest.raises(StorageError, match="file/ckpt") as caught:
        dump(tmp_path, writer=writer, **version(2)) if claim == "write" else getattr(writer, claim)()
    assert caught.value.errno == errno.ENOTDIR
    assert version_at(dump(tmp_path, writer=writer, **version(3))) == 3


def test_then_runs_on_the_writing_thread_once_the_snapshot_is_there(tmp_path):
    def then():
        raise KeyError(version_at(tmp_path), threading.current_thread().name)

    writer = Writer()
    writer.write(tmp_path, contents(**version(1)), background=True, then=then)
    with pytest.raises(KeyError, match="1, 'reprostate-dump'"):
        writer.wait()


def test_a_forked_child_neither_waits_for_a_dump_nor_disturbs_its_copy(tmp_path):
    writer = Writer()

    def child():
        writer.write("memory://child", contents(**version(2)), background=True)
        writer.close()
        return version_at("memory://child")

    with held_back() as go:
        writer.write(tmp_path, contents(**version(1)), background=True)
        assert Child(child).result(timeout=20) == 2
        go()
        writer.wait()
    assert version_at(tmp_path) == 1


def test_a_multiprocessing_child_finishes_its_dump_or_fails(tmp_path):
    def leave(path):
        Writer().write(path, contents(**version(1)), background=True)

    in_child(leave, tmp_path)
    assert version_at(tmp_path) == 1
    child = Child(leave, tmp_path / "manifest.msgpack/ckpt")
    child.result()
    assert child.process.exitcode == 1


SCRIPT = """
import atexit, sys, time, torch
from reprostate.snapshot import Contents, Writer

atexit.register(print, "other exit hooks ran")
contents = Contents({}, {"it": torch.ones(3)}, {})
Writer().write(sys.argv[1], contents, background=True, then=lambda: time.sleep(0.2) or print("durable"))
Writer().write(sys.argv[0] + "/ckpt", contents, background=True)
"""


def test_interpreter_exit_waits_reports_a_failure_and_exits_non_zero(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(SCRIPT)
    result = subprocess.run([sys.executable, script, tmp_path / "ckpt"], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (1, "durable\nother exit hooks ran\n")
    assert "background dump failed" in result.stderr and "train.py/ckpt" in result.stderr
    assert Snapshot(tmp_path / "ckpt").read("it").tolist() == [1, 1, 1]
