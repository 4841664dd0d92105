import runpy
import sys

import sklearn.datasets  # noqa: F401  imported once here, not in each launch
import torch

from tests.processes import in_child
from tests.resuming import bits
from tests.verify.scripts import ROOT, in_forks

EXAMPLE = ROOT / "examples/lightning_digits.py"


def test_the_example_passes_verify():
    report = in_forks(EXAMPLE, before=["--epochs", "2", "--out"])
    assert report.verdict == "identical", str(report)


def test_verify_names_a_global_that_a_module_depends_on(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE.parent)
    script = tmp_path / "train.py"
    forgetful = "        global seen\n        seen += 1\n        return loss / seen\n"
    source = EXAMPLE.read_text().replace("        return loss\n", forgetful)
    script.write_text(source.replace("rs.State(", "seen = 0\nrs.State("))
    report = in_forks(script, before=["--epochs", "1", "--out"])
    assert (report.verdict, report.culprits[0]) == ("resume-diverges", "seen"), str(report)


def test_the_example_resumes_on_two_processes_that_lightning_starts(tmp_path, monkeypatch):
    def start():
        sys.argv = [str(EXAMPLE), "--epochs", "2", "--devices", "2", "--out", str(tmp_path)]
        trainer = runpy.run_path(str(EXAMPLE), run_name="__main__")["trainer"]
        assert len(trainer.strategy.launcher.procs) == 1
        return trainer.ckpt_path, bits([trainer.lightning_module, trainer.callback_metrics])

    monkeypatch.syspath_prepend(EXAMPLE.parent)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    _, expected = in_child(start)
    assert torch.load(tmp_path / "last.ckpt")["global_step"] == 20  # in the second epoch
    assert in_child(start) == (str(tmp_path / "last.ckpt"), expected)
