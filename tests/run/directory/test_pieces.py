import contextlib
import random
import shutil

import pytest

from reprostate.run.directory import pieces
from reprostate.run.directory.rows import read_rows
from tests.run.training import count, rows


def test_a_copy_is_the_old_or_the_new_whatever_changes_and_fails(tmp_path, monkeypatch):
    def sometimes(real):
        def call(*args):
            if draw.random() < 0.1:
                raise ConnectionError
            real(*args)

        return call

    draw, data, copy = random.Random(1), b"first", pieces.GrowingCopy(str(tmp_path), "file")
    copy.update(held := data)
    for name in ("write_bytes", "_remove_pieces"):
        monkeypatch.setattr(pieces, name, sometimes(getattr(pieces, name)))
    for _ in range(300):
        data = data[: draw.randrange(len(data))] if draw.random() < 0.1 else data
        data += draw.randbytes(draw.randrange(1, 40))
        expected = [held, data]
        with contextlib.suppress(ConnectionError):
            copy.update(data)
            expected = [data]
        held = pieces.read_whole(str(tmp_path), "file")
        assert held in expected


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_mirror_is_sent_the_new_rows_and_resumes_from_its_pieces(tmp_path, monkeypatch):
    def each(run, step):
        run.log(x=step)
        if step == 31:  # the machine is lost here
            shutil.copytree(tmp_path / "mirror", tmp_path / "left")
            shutil.copytree(tmp_path / "mirror", tmp_path / "downloaded")

    sent, write = [], pieces.write_bytes
    monkeypatch.setattr(pieces, "write_bytes", lambda *args: (sent.append(len(args[2])), write(*args)))
    count(tmp_path / "old", 32, each, mirror=tmp_path / "mirror", every_steps=1)
    assert sum(sent) < 5 * (tmp_path / "old/metrics.jsonl").stat().st_size  # whole files would make it 16
    assert 0 < len(list(tmp_path.glob("left/*.piece"))) < 6
    assert read_rows(tmp_path / "left") == rows(tmp_path / "old")[:31]
    assert count(tmp_path / "new", 32, lambda run, step: run.log(x=step), mirror=tmp_path / "left") == [31]
    assert count(tmp_path / "downloaded", 32, lambda run, step: run.log(x=step)) == [31]
    for folder in ("mirror", "left", "new", "downloaded"):
        assert rows(tmp_path / folder) == rows(tmp_path / "old")
        assert not list(tmp_path.glob(f"{folder}/*.piece"))
