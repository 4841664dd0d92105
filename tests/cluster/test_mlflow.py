"""Against a real MLflow server. `make cluster` installs it apart, since it pins what training uses."""

import os
import signal
import urllib.request

import pytest

from reprostate.integrations import MLflow
from reprostate.run.directory import metrics
from tests.cluster.programs import Server, free_ports
from tests.processes import Died, in_child
from tests.run.training import kill, rows, send, train


@pytest.fixture
def uri(tmp_path, monkeypatch):
    if not os.access(program := os.environ.get("MLFLOW_SERVER", ""), os.X_OK):
        pytest.skip("MLFLOW_SERVER does not name the mlflow program of a full installation")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("MLFLOW_SERVER_ENABLE_JOB_EXECUTION", "false")
    (port,) = free_ports(1)
    command = [program, "server", "--host=127.0.0.1", f"--port={port}", "--workers=1"]
    command += [f"--backend-store-uri=sqlite:///{tmp_path}/mlflow.db"]
    with Server(command, tmp_path, lambda: urllib.request.urlopen(f"http://127.0.0.1:{port}/health").read()):
        yield f"http://127.0.0.1:{port}"


@pytest.mark.timeout(900)
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_run_that_is_killed_twice_and_preempted_shows_each_step_once(tmp_path, uri, monkeypatch):
    def start(at):
        return in_child(train, tmp_path / "run", at, trackers=MLflow("digits", uri), config={"a b/": 1})

    def shown():
        client = MlflowClient(uri)
        (run,) = client.search_runs([client.get_experiment_by_name("digits").experiment_id])
        history = client.get_metric_history(run.info.run_id, "loss")
        return run.info.status, sorted((it.step, it.value) for it in history)

    from mlflow import MlflowClient

    digest = train(tmp_path / "straight")
    expected = [(row["step"], row["loss"]) for row in rows(tmp_path / "straight")]
    monkeypatch.setattr(metrics, "_FLUSH_SECONDS", 0)  # so the server holds steps that are taken again
    for step in (7, 11):
        with pytest.raises(Died):
            start({step: kill})
        assert in_child(shown) == ("RUNNING", expected[: step - 1])
    with pytest.raises(SystemExit):
        start({13: send(signal.SIGTERM)})
    assert in_child(shown) == ("KILLED", expected[:13])
    assert start({}) == digest
    assert in_child(shown) == ("FINISHED", expected)
