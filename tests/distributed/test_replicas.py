import json

import pytest

from tests.distributed.replicated import REPLICAS, STEPS, launch, metrics, train
from tests.processes import Died
from tests.run.training import starts

pytestmark = pytest.mark.filterwarnings("error::reprostate.ReprostateWarning")


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    directory = tmp_path_factory.mktemp("reference")
    ((end, batches),) = launch(1, train, directory)
    return end, batches, metrics(directory)


def test_the_reference_run_spans_epochs_and_survives_an_overflow(reference):
    end, _, logged = reference
    scales = [json.loads(line)["scale"] for line in logged.splitlines()]
    assert len(scales) == STEPS and scales[2] == scales[1] / 2
    assert end["plain"][1] == 2 * STEPS, "each call counts as one forward pass"
    assert end["place"] == (3, 6)


@pytest.mark.parametrize(("size", "workers"), [(2, 1), (3, 0), (4, 0), (6, 0)])
def test_any_number_of_processes_gives_the_bits_of_one(reference, tmp_path, size, workers):
    end, batches, logged = reference
    ranks = launch(size, train, tmp_path, workers=workers, background=size == 3)
    assert [own for own, _ in ranks] == [end] * size
    assert metrics(tmp_path) == logged
    for step in range(STEPS):
        assert [batch for _, seen in reversed(ranks) for batch in seen[step]] == batches[step]
        assert len(set(map(str, batches[step]))) == REPLICAS


def test_a_run_killed_on_three_and_on_one_finishes_on_four_as_if_it_never_stopped(reference, tmp_path):
    end, _, logged = reference
    for size, step in ((3, 3), (1, 5)):
        with pytest.raises(Died):
            launch(size, train, tmp_path, kill_at=step)
    ranks = launch(4, train, tmp_path)
    assert [(own, list(seen)) for own, seen in ranks] == [(end, [4, 5])] * 4
    assert metrics(tmp_path) == logged
    assert [start["audit"] for start in starts(tmp_path)] == ["untested", "exact", "exact"]
