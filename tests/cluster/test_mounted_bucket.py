"""A whole run on a bucket that rclone has mounted, where there are no links."""

import contextlib
import os
import secrets
import subprocess

import pytest

import reprostate as rs
from reprostate.run import list_snapshots
from reprostate.run.directory import metrics
from tests.cluster.programs import Server, require, until
from tests.processes import Died, in_child
from tests.run.training import kill, rows, train


def is_uploading(home):
    return any(it.is_file() and '"Dirty": true' in it.read_text() for it in home.glob("cache/vfsMeta/**/*"))


@contextlib.contextmanager
def mounted(prefix, home, cache):
    """As on a new machine: nothing is cached."""
    (folder := home / "mount").mkdir(parents=True)
    remote = f":s3,provider=SeaweedFS,env_auth,endpoint='{os.environ['AWS_ENDPOINT_URL']}':runs/{prefix}"
    command = ["rclone", "mount", remote, folder, f"--config={os.devnull}", f"--cache-dir={home}/cache"]
    with Server([*command, f"--vfs-cache-mode={cache}"], home, folder.is_mount):
        try:
            yield folder
            until(lambda: not is_uploading(home), "the cache to be written back")
        finally:
            subprocess.run(["fusermount3", "-uz", folder], check=False)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("cache", ["off", "writes"])
def test_a_run_is_killed_twice_and_goes_on_through_another_mount(seaweed, tmp_path, monkeypatch, cache):
    require("rclone", "fusermount3")
    if not os.access("/dev/fuse", os.R_OK | os.W_OK):
        pytest.skip("/dev/fuse cannot be opened")
    monkeypatch.setattr(metrics, "_FLUSH_SECONDS", 0)  # so each resume has rows to drop
    prefix, keep = secrets.token_hex(4), rs.KeepLast(1) | rs.KeepBest()
    best = {2: lambda run: (run.save(0.1), run.save_result("note", "é"))}
    for step in (7, 11):
        with mounted(prefix, tmp_path / str(step), cache) as folder, pytest.raises(Died):
            in_child(train, folder / "run", best | {step: kill}, keep=keep)
    with mounted(prefix, tmp_path / "last", cache) as folder:
        with pytest.raises(OSError):
            (folder / "link").symlink_to("run")
        run = folder / "run"
        assert in_child(train, run, dict.fromkeys(range(9), kill), keep=keep) == train(tmp_path / "straight")
    with mounted(prefix, tmp_path / "reader", cache) as folder:
        run = folder / "run"
        assert rows(run) == rows(tmp_path / "straight")
        assert {entry.number: entry.step for entry in list_snapshots(run)} == {0: 2, 4: 14}
        assert {it.parent.name for it in run.glob("snapshot/*/*")} == {"0", "4"}  # empty folders may linger
        assert [(run / name).read_text() for name in ("best", "snapshot/latest")] == ["snapshot/0\n", "4\n"]
        assert (run / "results/note-00000001.txt").read_text() == "é"
