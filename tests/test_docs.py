import os
import re
import subprocess
import sys
import types
from pathlib import Path

import pytest

import reprostate as rs
from tests.processes import in_child
from tests.verify.scripts import in_forks

ROOT = Path(__file__).parent.parent
BLOCKS = {
    page.relative_to(ROOT).as_posix(): re.findall(
        r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S
    )
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
}
_, RESUMABLE, WITH_A_RUN = BLOCKS["docs/index.md"]


def run(title, blocks, folder):
    """As one script that was started in the folder, with no arguments."""
    folder.mkdir(exist_ok=True)
    os.chdir(folder)
    sys.argv = [title]
    script = sys.modules["page"] = types.ModuleType("page")
    for number, block in enumerate(blocks, 1):
        exec(compile(block, f"{title}, block {number}", "exec"), vars(script))
    sys.stdout.flush()


@pytest.mark.parametrize("page", [page for page, blocks in BLOCKS.items() if blocks])
def test_a_pages_code_runs(tmp_path, page):
    in_child(run, page, BLOCKS[page], tmp_path)


def test_the_readmes_example_prints_the_same_when_it_resumes(tmp_path, capfd):
    whole = BLOCKS["README.md"][0]
    for folder, code in (("a", whole), ("b", whole.replace("< 200", "< 70")), ("b", whole)):
        in_child(run, "README.md", [code], tmp_path / folder)
    straight, stopped, resumed = capfd.readouterr().out.split()
    assert straight == resumed != stopped


@pytest.mark.parametrize(
    ("left_out", "verdict"),
    [("", "identical"), ('state.register("schedule", schedule)', "resume-diverges")],
    ids=["whole", "forgetful"],
)
def test_verify_says_of_the_first_pages_script_what_the_page_shows(tmp_path, monkeypatch, left_out, verdict):
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "train.py"
    script.write_text(RESUMABLE.replace(left_out, ""))
    report = in_forks(script, before=["--out"])
    assert report.verdict == verdict, str(report)
    page = (ROOT / "docs/index.md").read_text("utf-8")
    for line in str(report).splitlines():
        assert line.partition(", differs")[0] in page  # which steps get compared depends on the time


def test_the_first_pages_script_trains_the_same_with_a_run(tmp_path, capfd):
    set_up, _ = RESUMABLE.split("if rs.is_snapshot(out):")
    whole = set_up + WITH_A_RUN
    in_child(run, "train.py", [RESUMABLE], tmp_path / "a")
    for code in (whole.replace("< 5", "< 3"), whole):
        in_child(run, "train.py", [code], tmp_path / "b")
    without_a_run, stopped, resumed = capfd.readouterr().out.split()
    assert without_a_run == resumed != stopped


def test_the_manual_builds_and_covers_every_public_name(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "mkdocs", "build", "-q", "--strict", "-d", tmp_path], cwd=ROOT, check=True
    )
    reference = (tmp_path / "api" / "index.html").read_text("utf-8")
    assert [name for name in rs.__all__ if f'id="reprostate.{name}"' not in reference] == []


def test_the_cluster_page_shows_the_batch_file_that_is_tested():
    assert (ROOT / "examples/ddp.sbatch").read_text("utf-8") in (ROOT / "docs/clusters.md").read_text("utf-8")
