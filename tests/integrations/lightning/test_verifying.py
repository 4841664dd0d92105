import sklearn.datasets  # noqa: F401  imported once here, not in each launch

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
