"""Against the real libraries, offline."""

import json
import os
import signal
import struct
import sys

import pytest

import reprostate as rs
from reprostate.integrations import MLflow, TensorBoard, WandB
from tests.processes import in_child
from tests.run.training import Crash, count, crash, rows, send, starts, train


def interrupted(directory, make, **options):
    """Steps 4 and 5 reach the tracker and are taken again. Returns each (step, loss) of a straight run."""
    with pytest.raises(Crash):
        train(directory / "run", {7: crash}, trackers=make(), config={"model": {"lr": 1}}, **options)
    odd = {9: lambda run: run.log({"a%b": 1}, text="no number", stream="eval")}
    assert train(directory / "run", odd, trackers=make(), **options) == train(directory / "straight")
    return [(row["step"], row["loss"]) for row in rows(directory / "straight")]


def scalars(folder, tag):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return [(event.step, event.value) for event in EventAccumulator(str(folder)).Reload().Scalars(tag)]


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_tensorboard_shows_each_step_once(tmp_path):
    expected = interrupted(tmp_path, TensorBoard)
    assert scalars(tmp_path / "run/tensorboard", "loss") == expected
    assert scalars(tmp_path / "run/tensorboard", "eval/a%b") == [(8, 1)]
    train(tmp_path / "run", trackers=TensorBoard(tmp_path / "added later"))
    assert scalars(tmp_path / "added later", "loss") == expected


def test_tensorboard_is_given_the_steps_that_a_kill_kept_from_it(tmp_path):
    train(tmp_path, steps=8, trackers=TensorBoard())
    (events,) = (tmp_path / "tensorboard").iterdir()
    os.truncate(events, events.stat().st_size - 100)
    train(tmp_path, trackers=TensorBoard())
    assert scalars(tmp_path / "tensorboard", "loss") == [(row["step"], row["loss"]) for row in rows(tmp_path)]


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_mlflow_continues_one_run_and_holds_each_step_once(tmp_path, monkeypatch):
    def check():
        import mlflow

        expected = interrupted(tmp_path, lambda: MLflow("my é"), id="it's 1")
        client = mlflow.MlflowClient()
        (run,) = client.search_runs([client.get_experiment_by_name("my é").experiment_id])
        assert [(it.step, it.value) for it in client.get_metric_history(run.info.run_id, "loss")] == expected
        assert (run.info.status, run.info.run_name, run.data.params) == ("FINISHED", "run", {"model/lr": "1"})
        assert run.data.metrics["eval/a_b"] == 1

        keys = ["/a", "a/", "a//b", "../a", "..a", "a/./b", ".", "a%", "a$", "a_", "x" * 300, "x" * 301]
        values = {key: number for number, key in enumerate([*keys, *map(str, range(1000))])}
        config = {key: values[key] for key in keys}
        count(tmp_path / "odd", 1, lambda run, step: run.log(values), config=config, trackers=MLflow("odd"))
        (run,) = client.search_runs([client.get_experiment_by_name("odd").experiment_id])
        assert sorted(run.data.metrics.values()) == list(values.values())
        assert len(run.data.params) == len(keys)

    monkeypatch.chdir(tmp_path)  # with no server, MLflow keeps a database here
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    in_child(check)


def records(path):
    """W&B's offline file, where it is shorter than one block."""
    from wandb.proto.wandb_internal_pb2 import Record

    data = path.read_bytes()[7:]
    while data:
        _, length, _ = struct.unpack_from("<IHB", data)
        yield Record.FromString(data[7 : 7 + length])
        data = data[7 + length :]


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_wandb_gets_every_start_under_one_id(tmp_path, monkeypatch):
    def check():
        import wandb

        settings = {"console": "off", "x_disable_stats": True, "x_disable_meta": True, "silent": True}
        try:
            make = lambda: WandB(mode="offline", project="p", settings=settings)  # noqa: E731
            expected = interrupted(tmp_path, make, mirror=tmp_path / "mirror")
            with pytest.raises(SystemExit):
                train(tmp_path / "preempted", {2: send(signal.SIGTERM)}, trackers=make())
        finally:
            wandb.teardown()
        histories = []
        for path in (tmp_path / "run/wandb").glob("offline-run-*/*.wandb"):
            (run,) = [record.run for record in records(path) if record.HasField("run")]
            assert (run.run_id, run.project) == (starts(tmp_path / "run")[0]["id"], "p")
            items = [record.history.item for record in records(path) if record.HasField("history")]
            values = [{it.key or it.nested_key[0]: json.loads(it.value_json) for it in row} for row in items]
            histories.append([(row["_step"], row["loss"]) for row in values])
        assert sorted(histories) == [expected[:6], expected[4:]]
        (path,) = (tmp_path / "preempted/wandb").glob("offline-run-*/*.wandb")
        assert any(record.HasField("preempting") for record in records(path))
        assert [record.exit.exit_code for record in records(path) if record.HasField("exit")] == [1]

    for variable in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(variable, str(tmp_path))
    in_child(check)


def test_a_real_trackers_failure_does_not_cost_the_training(tmp_path):
    (tmp_path / "tensorboard").touch()
    with pytest.warns(RuntimeWarning, match="TensorBoard failed"):
        assert count(tmp_path, 2, trackers=TensorBoard()) == [0, 1]


def test_a_missing_library_is_reported_before_training(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(rs.UsageError, match=r"reprostate\[wandb\]"):
        WandB()
