import json
import shutil
from pathlib import Path

import pytest

import reprostate as rs
from tests.continuing import killed_run
from tests.continuing.script import run
from tests.processes import in_child

FORMATS = sorted(Path(__file__).parent.glob("format-*"))


@pytest.mark.parametrize("folder", FORMATS, ids=lambda folder: folder.name)
@pytest.mark.filterwarnings("ignore:The bits may differ from here on")
def test_a_stored_run_continues_to_known_values_streams_and_batches(folder):
    assert in_child(run, load=folder / "snapshot") == json.loads((folder / "expected.json").read_text())


@pytest.mark.parametrize("folder", FORMATS, ids=lambda folder: folder.name)
@pytest.mark.filterwarnings("ignore:The bits may differ from here on")
def test_a_killed_runs_directory_continues_to_the_rows_of_one_that_never_stopped(folder, tmp_path):
    directory = shutil.copytree(folder / "run", tmp_path / "run", symlinks=True)
    assert rs.Snapshot(directory).steps_done == 4
    continued = in_child(killed_run.run, directory, int(folder.name.removeprefix("format-")))
    assert continued == json.loads((folder / "expected-run.json").read_text())
    assert json.loads(max(directory.glob("starts/*.json")).read_text())["first_step"] == 4


def test_a_new_run_draws_what_the_stored_one_did():
    assert in_child(run)["then"] == json.loads((FORMATS[0] / "expected.json").read_text())["then"]
