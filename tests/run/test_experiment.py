import argparse
import hashlib
import signal

import pytest
import torch
from torch import nn

import reprostate as rs
from tests.processes import Died, in_child
from tests.run.test_trackers import Memory
from tests.run.training import Crash, crash, kill, learn, rows, send, snapshots


class Fit(rs.Experiment):
    operational = ("workers",)
    at, steps = (None, None), 3

    def define(self):
        self.net = rs.Trainable(
            "net", nn.Sequential(nn.Dropout(), nn.Linear(4, 1)), torch.optim.Adam, ema=0.9
        )

    def execute(self):
        if self.state.intervals_done == self.at[0]:
            self.at[1](self)
        for _ in range(self.steps):
            with self.state.step():
                self.log(loss=learn(self.net, torch.rand(2, 4)))
        self.log(mean=learn(self.net, torch.rand(2, 4)))

    @property
    def is_done(self):
        return self.state.intervals_done >= 4


def fit(directory, at=(None, None), steps=3, **options):
    experiment = Fit(directory, {"seed": 7}, **options)
    experiment.at, experiment.steps = at, steps
    assert experiment.run() == experiment.exitcode == 0
    return experiment.state.digest()


@pytest.mark.parametrize(("steps", "logged"), [(3, range(13)), (0, range(4))])
def test_a_killed_experiment_ends_with_the_same_bits_and_rows(tmp_path, steps, logged):
    for interval in (1, 3):
        with pytest.raises(Died):
            in_child(fit, tmp_path / "run", (interval, kill), steps)
    assert fit(tmp_path / "run", steps=steps) == fit(tmp_path / "straight", steps=steps, every_seconds=1e6)
    assert rows(tmp_path / "run") == rows(tmp_path / "straight")
    assert [row["step"] for row in rows(tmp_path / "run")] == list(logged)
    assert (len(snapshots(tmp_path / "run")), len(snapshots(tmp_path / "straight"))) == (4, 1)


def test_every_steps_dumps_at_the_end_of_the_interval_that_passes_a_multiple(tmp_path):
    fit(tmp_path, every_steps=5)
    assert snapshots(tmp_path) == {0: 6, 1: 12}


def test_a_signal_acts_at_the_end_of_the_interval(tmp_path):
    def signalled():
        experiment = Fit(tmp_path, seed=7, every_steps=100)
        experiment.at = 1, send(signal.SIGTERM)
        with pytest.raises(SystemExit) as leaving:
            experiment.run()
        return leaving.value.code, experiment.exitcode

    assert in_child(signalled) == (143, 143)
    assert snapshots(tmp_path) == {0: 6}


@pytest.mark.parametrize("steps_per_interval", [None, 3])
def test_save_and_stop_act_at_the_end_of_the_interval(tmp_path, steps_per_interval):
    for _ in range(2):
        with rs.State(7, steps_per_interval=steps_per_interval):
            fit(tmp_path, (1, lambda it: (it.save(0.5), it.stop())), every_steps=100)
        assert snapshots(tmp_path) == {0: 6}


def test_an_interval_that_raises_is_not_dumped(tmp_path):
    experiment = Fit(tmp_path)
    experiment.at = 2, crash
    with pytest.raises(Crash):
        experiment.run()
    assert (experiment.exitcode, experiment.state.intervals_done, snapshots(tmp_path)) == (1, 2, {0: 3, 1: 6})
    assert experiment.state.seed == rs.recorded_seed(tmp_path)


def test_the_hash_is_of_the_hyperparameters_and_the_name_alone():
    experiment = Fit("a", argparse.Namespace(lr=0.1, depth=2, workers=4), name="gan")
    assert experiment.hyperparameters == {"lr": 0.1, "depth": 2}
    text = b'{"depth": 2, "lr": 0.1, "name": "gan"}'
    assert experiment.hash() == hashlib.pbkdf2_hmac("sha256", text, b"hyperparameters", 100_001).hex()
    assert Fit("b", {"name": "gan", "workers": 0, "depth": 2, "lr": 0.1}).hash() == experiment.hash()
    assert Fit("a", {"lr": 0.1, "depth": 2}).hash() != experiment.hash()


def test_operational_keys_may_change_and_trackers_resume_by_the_hash(tmp_path):
    tracker = Memory()
    for workers in (0, 2):
        (experiment := Fit(tmp_path, {"lr": 1, "workers": workers}, trackers=tracker)).run()
    assert [run.id for run in tracker.runs] == [experiment.hash()] * 2
    with pytest.raises(rs.MismatchError, match="lr"):
        Fit(tmp_path, {"lr": 2, "workers": 0}).run()


def test_is_done_may_be_a_method():
    class Method(Fit):
        def is_done(self):
            return self.state.intervals_done == 1

    (experiment := Method(seed=7)).run()
    assert experiment.state.steps_done == 3


def test_a_seed_that_contradicts_the_state_is_refused():
    rs.State(1)
    with pytest.raises(rs.UsageError, match=r"seed 7.*has 1"):
        Fit(seed=7).run()


def test_logged_steps_go_on_from_intervals_that_took_no_step(tmp_path):
    class Warmed(rs.Experiment):
        is_done = property(lambda self: self.state.intervals_done >= self.config["until"])
        operational = ("until",)

        def define(self):
            pass

        def execute(self):
            if self.state.intervals_done < 3:
                self.log(interval=self.state.intervals_done)
            else:
                with self.state.step():
                    self.log(interval=self.state.intervals_done)

    for until in (2, 4, 7):
        Warmed(tmp_path, {"seed": 1, "until": until}, every_steps=2).run()
    assert rows(tmp_path) == [{"step": step, "interval": step} for step in range(7)]
    assert list(snapshots(tmp_path).values()) == [0, 1, 2, 4]
