import json
from pathlib import Path

import torch
from click.testing import CliRunner
from torch import nn

import reprostate as rs
from reprostate.cli import main

KEY = bytes(range(200, 231)) + b"\n"


def cli(*words, status=0, **options):
    """All that the command printed."""
    result = CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False, **options)
    assert result.exit_code == status, result.output
    assert "Traceback" not in result.output
    return result.output


def cli_json(*words, status=0):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(cli(*words, "--json", status=status), parse_constant=refuse)


def dump(path, key=None, seed=0, **objects):
    with rs.State(seed) as state:
        for name, obj in objects.items():
            state.register(name, obj)
        state.dump(path, key=key)


def set_up(seed=0):
    state = rs.State(seed)
    model = state.register("model", nn.Sequential(nn.Linear(4, 3), nn.Dropout(), nn.BatchNorm1d(3)))
    optimizer = state.register("opt", torch.optim.AdamW(model.parameters()))
    state.register("schedule", torch.optim.lr_scheduler.StepLR(optimizer, 2))
    state.register("ema", rs.EMA(model, 0.9))
    state.register("train", rs.DataLoader(torch.randn(20, 4), batch_size=4, shuffle=True))
    state.info["losses"] = []
    return state, dict(state._engine.registry.objects)


def learn(objects, batch):
    loss = objects["model"](batch).square().mean()
    loss.backward()
    objects["opt"].step()
    objects["opt"].zero_grad()
    objects["schedule"].step()
    objects["ema"].update()
    rs.State().info["losses"].append(loss.item())
    rs.State().info["last"] = loss.detach()


def train(directory, steps, **options):
    state, objects = set_up()
    with state, rs.Run(directory, every_steps=3, **options) as run:
        for batch in run.iterate(objects["train"], steps=steps):
            learn(objects, batch)
            run.log(steps=state.steps_done)


def damage(folder, name):
    """Flip the last bit of an object's file, in this snapshot alone."""
    file = next(Path(folder).glob(f"{name}.*"))
    data = file.read_bytes()
    file.unlink()
    file.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    return file
