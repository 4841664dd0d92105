"""A new setting holds where `changed=` covers it, and is named in a warning where it does not."""

import time
from argparse import Namespace
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler as torchs

import reprostate as rs

pytestmark = pytest.mark.filterwarnings("error::reprostate.errors.ReprostateWarning")


def sequential(opt, n):
    return torchs.SequentialLR(
        opt, [torchs.LinearLR(opt, 0.1, 1, 3), torchs.CosineAnnealingLR(opt, n - 3)], [3]
    )


def of_transformers(name):
    def make(opt, n):
        from transformers.optimization import get_scheduler

        return get_scheduler(name, opt, num_warmup_steps=n // 4, num_training_steps=n)

    return make


SCHEDULES = {
    "lambda": lambda opt, n: torchs.LambdaLR(opt, lambda step: 1 - step / (n + 1)),
    "multiplicative": lambda opt, n: torchs.MultiplicativeLR(opt, lambda step: 1 - 1 / n),
    "step": lambda opt, n: torchs.StepLR(opt, n // 4),
    "multi-step": lambda opt, n: torchs.MultiStepLR(opt, [n // 3, n // 2]),
    "constant": lambda opt, n: torchs.ConstantLR(opt, total_iters=n // 2),
    "linear": lambda opt, n: torchs.LinearLR(opt, total_iters=n),
    "exponential": lambda opt, n: torchs.ExponentialLR(opt, 1 - 1 / n),
    "polynomial": lambda opt, n: torchs.PolynomialLR(opt, n, 2),
    "cosine": torchs.CosineAnnealingLR,
    "restarts": lambda opt, n: torchs.CosineAnnealingWarmRestarts(opt, n // 4, 2),
    "cyclic": lambda opt, n: torchs.CyclicLR(opt, opt.defaults["lr"], 1.0, n // 4),
    "one cycle": lambda opt, n: torchs.OneCycleLR(opt, opt.defaults["lr"], n + 1),
    "averaging": lambda opt, n: torch.optim.swa_utils.SWALR(opt, 0.001, n),
    "sequential": sequential,
    "chained": lambda opt, n: torchs.ChainedScheduler(
        [torchs.StepLR(opt, n // 4), torchs.ExponentialLR(opt, 0.9)]
    ),
    **{
        f"transformers' {it}": of_transformers(it)
        for it in ("linear", "cosine", "polynomial", "inverse_sqrt")
    },
}


def train(path, until, schedule=None, total=12, changed=None, step=lambda it, done: it.step(), **options):
    """The groups' options at each step that this start takes."""
    with rs.State(1) as state:
        model = state.register("model", nn.Linear(2, 2))
        optimizer = state.register(
            "optimizer", torch.optim.AdamW(model.parameters(), **{"lr": 0.1} | options)
        )
        scheduler = schedule and state.register("schedule", schedule(optimizer, total))
        if rs.is_snapshot(path):
            state.load(path, changed=changed)
        seen = []
        while state.steps_done < until:
            with state.step():
                model(torch.randn(2)).sum().backward()
                group = optimizer.param_groups[0]
                seen.append(
                    {"lr": float(group["lr"]), "betas": group["betas"], "decay": group["weight_decay"]}
                )
                optimizer.step()
                if scheduler:
                    step(scheduler, state.steps_done + 1)
        assert optimizer.state[model.bias]["step"] == until
        state.dump(path)
        return seen


@pytest.mark.parametrize(
    "new", [{"lr": 0.03}, {"total": 20}, {"betas": (0.8, 0.9), "weight_decay": 0.2}], ids=str
)
@pytest.mark.parametrize("name", SCHEDULES)
def test_a_schedule_gives_the_rates_of_a_fresh_run_with_the_new_set_up(name, new, tmp_path):
    schedule = SCHEDULES[name]
    train(tmp_path / "a", 7, schedule)
    changed = [
        it for until in (9, 12) for it in train(tmp_path / "a", until, schedule, changed=["schedule"], **new)
    ]
    assert changed == train(tmp_path / "b", 12, schedule, **new)[7:]


@pytest.mark.parametrize("name", ["lambda", "cosine", "sequential"])
def test_where_nothing_differs_the_line_changes_nothing(name, tmp_path, caplog):
    def step(scheduler, done):
        scheduler.step()
        scheduler.optimizer.param_groups[0]["lr"] *= 0.9

    train(tmp_path / "a", 7, SCHEDULES[name], step=step)
    again = train(tmp_path / "a", 12, SCHEDULES[name], step=step, changed=["optimizer", "model", "gone"])
    assert again == train(tmp_path / "b", 12, SCHEDULES[name], step=step)[7:] and not caplog.messages


def test_warm_restarts_that_are_stepped_within_an_epoch(tmp_path):
    options = {"schedule": SCHEDULES["restarts"], "step": lambda it, done: it.step(done / 4)}
    train(tmp_path / "a", 7, **options)
    assert (
        train(tmp_path / "a", 12, lr=0.5, changed=["optimizer"], **options)
        == train(tmp_path / "b", 12, lr=0.5, **options)[7:]
    )


def test_a_plateau_schedule_keeps_its_cuts(tmp_path):
    def plateau(opt, patience):
        return torchs.ReduceLROnPlateau(opt, factor=0.5, patience=patience)

    options = {"schedule": plateau, "step": lambda it, done: it.step(1.0)}
    train(tmp_path, 3, total=0, lr=1.0, **options)
    rates = [it["lr"] for it in train(tmp_path, 7, total=1, lr=2.0, changed=["optimizer"], **options)]
    assert rates == [0.5, 0.5, 0.25, 0.25]


def test_a_schedule_of_another_class_goes_on_from_the_same_step(tmp_path):
    train(tmp_path / "a", 7, SCHEDULES["step"])
    changed = train(tmp_path / "a", 12, SCHEDULES["cosine"], changed=["schedule"])
    assert changed == train(tmp_path / "b", 12, SCHEDULES["cosine"])[7:]


def test_a_new_schedule_begins_at_its_start_and_a_dropped_one_leaves_the_set_up_rate(tmp_path):
    train(tmp_path / "a", 3)
    added = train(tmp_path / "a", 6, SCHEDULES["linear"], changed=["schedule"])
    assert added == train(tmp_path / "b", 3, SCHEDULES["linear"])
    assert [it["lr"] for it in train(tmp_path / "a", 8, changed=["schedule"])] == [0.1, 0.1]


def test_a_schedule_that_ends_before_the_stored_step_is_refused(tmp_path):
    train(tmp_path, 9, SCHEDULES["one cycle"])
    with pytest.raises(rs.UsageError, match="schedule cannot reach step 9"):
        train(tmp_path, 12, SCHEDULES["one cycle"], total=4, changed=["schedule"])


def test_a_rate_in_a_tensor_stays_in_that_tensor(tmp_path):
    train(tmp_path, 2, lr=torch.tensor(0.5))
    rate = torch.tensor(0.25)
    assert train(tmp_path, 3, lr=rate, changed=["optimizer.lr"])[0]["lr"] == rate == 0.25


@pytest.mark.parametrize("schedule", [None, SCHEDULES["cosine"]])
def test_an_ignored_setting_is_named_at_every_start_until_the_line_is_typed(schedule, tmp_path, caplog):
    old, new = (train(tmp_path / str(lr), 6, schedule, lr=lr) for lr in (0.1, 0.003))
    train(tmp_path / "a", 2, schedule)
    for until in (3, 4):
        with pytest.warns(
            rs.ReprostateWarning, match=r"(?s)0\.003 in this.*0\.1 in the.*changed=\['optimizer'\]$"
        ):
            assert train(tmp_path / "a", until, schedule, lr=0.003) == [old[until - 1]]
    assert train(tmp_path / "a", 5, schedule, lr=0.003, changed=["optimizer"]) == [new[4]]
    assert "0.1 is now 0.003" in caplog.text
    assert train(tmp_path / "a", 6, schedule, lr=0.003) == [new[5]]


def started(path, objects, train=lambda: None, **options):
    with rs.State(1) as state:
        for name, obj in objects.items():
            state.register(name, obj)
        if rs.is_snapshot(path):
            state.load(path, **options)
        with state.step():
            train()
        state.dump(path)


@dataclass
class Config:
    rate: float
    count: int = 0


class Stopper:
    def __init__(self, rate):
        self.rate, self.count, self.began = rate, 0, time.time()

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


@pytest.mark.parametrize("make", [Config, Stopper, lambda rate: Namespace(rate=rate, count=0)])
def test_the_numbers_of_a_record_or_a_state_dict_are_settings(make, tmp_path):
    first, ignored, changed = make(0.5), make(0.25), make(0.25)
    started(tmp_path, {"it": first}, lambda: setattr(first, "count", 3))
    started(tmp_path, {"it": make(0.5)})
    with pytest.warns(rs.ReprostateWarning, match=r"it\.rate is 0\.25"):
        started(tmp_path, {"it": ignored})
    started(tmp_path, {"it": changed}, changed=["it"])
    assert (ignored.rate, changed.rate, changed.count) == (0.5, 0.25, 3)


def test_an_averages_decay_and_a_thawed_layer(tmp_path):
    def make(decay, trains):
        model = nn.Sequential(nn.Linear(1, 1).requires_grad_(trains), nn.Linear(1, 1))
        return {"model": model, "ema": rs.EMA(model, decay)}

    first, second = make(0.9, False), make(0.99, True)
    started(tmp_path, first, first["ema"].update)
    started(tmp_path, second, changed=["ema", "model.0"])
    assert (second["ema"].decay, second["ema"].updates) == (0.99, 1) and second["model"][
        0
    ].weight.requires_grad


def test_a_new_key_of_info_stays_and_one_that_training_deleted_does_not(tmp_path):
    for keys in (["warming"], ["warming", "tokens"]):
        with rs.State(1) as state:
            state.info.update(dict.fromkeys(keys, 0))
            if rs.is_snapshot(tmp_path):
                state.load(tmp_path)
                assert state.info == {"tokens": 0}
            with state.step():
                state.info.pop("warming", None)
            state.dump(tmp_path)


@pytest.mark.parametrize("changed", [[3], [""], 7])
def test_names_that_are_no_text_are_refused(changed, tmp_path):
    with pytest.raises(rs.UsageError, match="changed is a list of names"):
        rs.State(1).load(tmp_path, changed=changed)


def test_of_a_long_setting_only_the_part_that_differs_is_told(tmp_path, capsys):
    for steps in 10, 20:
        with rs.State(1) as state:
            optimizer = state.register("opt", torch.optim.SGD([state.register("w", torch.ones(1))], 0.1))
            state.register("rate", torchs.OneCycleLR(optimizer, 0.1, steps))
            with rs.Run(tmp_path, changed=["rate"]) as run:
                list(run.iterate(steps=1))
    assert "rate._schedule_phases[0]['end_step']: 2.0 is now 5.0\n" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("kind", "option", "moment"),
    [
        (torch.optim.AdamW, {"amsgrad": True}, "max_exp_avg_sq"),
        (torch.optim.RMSprop, {"momentum": 0.9}, "momentum_buffer"),
        (torch.optim.RMSprop, {"centered": True}, "grad_avg"),
    ],
)
def test_an_option_that_is_switched_on_starts_its_moment_at_zero(kind, option, moment, tmp_path):
    def make(**options):
        weight = nn.Parameter(torch.ones(2))
        weight.grad = torch.tensor([0.5, -2.0])
        return {"weight": weight, "optimizer": kind([weight], 0.1, **options)}

    first, second = make(), make(**option)
    started(tmp_path, first, first["optimizer"].step)
    started(tmp_path, second, second["optimizer"].step, changed=["optimizer"])
    first["optimizer"].param_groups[0].update(option)
    first["optimizer"].state[first["weight"]][moment] = torch.zeros(2)
    first["optimizer"].step()
    assert torch.equal(first["weight"], second["weight"])


def test_a_modules_number_that_training_has_changed_is_a_setting_too(tmp_path):
    def start(p, train=lambda dropout: None, **options):
        model = nn.Sequential(nn.Dropout(p))
        started(tmp_path, {"model": model}, lambda: train(model[0]), **options)
        return model[0].p

    start(0.1, lambda dropout: setattr(dropout, "p", 0.2))
    assert start(0.1, changed=["model"]) == 0.2
    for _ in range(2):
        with pytest.warns(rs.ReprostateWarning, match=r"(?s)model\.0\.p is 0\.4 .* was 0\.1 .*\['model'\]"):
            assert start(0.4) == 0.2
    assert start(0.4, changed=["model"]) == 0.4
    assert start(0.5) == 0.5  # which training has left alone


def test_a_count_that_moved_before_the_first_step_is_no_setting(tmp_path):
    for _ in range(3):
        with rs.State(1) as state:
            model = nn.Identity()
            model.calls = 0
            state.register("model", model)
            if rs.is_snapshot(tmp_path):
                state.load(tmp_path, changed=["model"])
            model.calls += 10 * (state.steps_done == 0)
            with state.step():
                model.calls += 1
            state.dump(tmp_path)
    assert model.calls == 13
