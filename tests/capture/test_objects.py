import random

import gymnasium
import numpy as np
import pytest
import torch
from torch.utils import data

import reprostate as rs
from tests.resuming import assert_exact, reloaded

GENERATORS = {
    "torch": (lambda: torch.Generator().manual_seed(1), lambda it: torch.randn(1, generator=it).double()),
    "random": (lambda: random.Random(1), lambda it: it.gauss(0, 1)),
    "RandomState": (lambda: np.random.RandomState(1), lambda it: it.randn()),
    "Generator": (lambda: np.random.default_rng(1), lambda it: it.integers(9, size=3, dtype=np.uint32)),
    "spawning": (lambda: np.random.default_rng(1), lambda it: it.spawn(1)[0].random()),
    "Philox": (lambda: np.random.Generator(np.random.Philox(1)), lambda it: it.random()),
    "BitGenerator": (lambda: np.random.SFC64(1), lambda it: it.random_raw()),
}


@pytest.mark.parametrize("name", GENERATORS)
def test_the_scripts_own_generators_are_saved_and_never_reseeded(name):
    make, draw = GENERATORS[name]

    def script(register):
        generator = register("rng", make())
        return lambda: draw(generator)

    assert_exact(script, "rng", stops=(1, 3, 5), steps_per_interval=2)


@pytest.mark.parametrize("name", GENERATORS)
def test_a_generator_made_in_training_is_made_again(tmp_path, name):
    make, draw = GENERATORS[name]
    generator = make()
    draw(generator)
    first, second = reloaded(tmp_path, {"all": [generator, generator]}, {"all": []})["all"]
    assert first is second
    assert str(draw(first)) == str(draw(generator))


def test_another_kind_of_generator_is_refused(tmp_path):
    with pytest.raises(rs.MismatchError, match=r"saved numpy\.Generator PCG64, live RandomState MT19937"):
        reloaded(tmp_path, {"rng": np.random.default_rng()}, {"rng": np.random.RandomState()})


class Buffer:
    """Its loader empties what it has before it reads its argument, and keeps parts of that."""

    def __init__(self):
        self.items, self.total, self.rng = [], torch.zeros(2), np.random.default_rng(0)

    def add(self):
        self.items.append(torch.randn(2))
        self.total += self.items[self.rng.integers(len(self.items))]
        return self.total

    def state_dict(self):
        return {"items": self.items, "total": self.total, "rng": self.rng}

    def load_state_dict(self, state):
        self.items.clear()
        self.items.extend(state.pop("items"))
        self.total, self.rng = state["total"], state["rng"]


@pytest.mark.parametrize("hold", [lambda it: it, lambda it: {"inside": [it]}], ids=["itself", "nested"])
def test_anything_with_a_state_dict_resumes_exactly(hold):
    def script(register):
        buffer = Buffer()
        register("buffer", hold(buffer))
        return buffer.add

    assert_exact(script, "buffer")


def test_a_state_dict_that_holds_code_is_refused_at_once():
    buffer = Buffer()
    buffer.items.append(lambda: 0)
    with pytest.raises(rs.UnsupportedStateError, match=r"buffer.items\[0\] is of type function"):
        rs.State(7).register("buffer", buffer)


class Curriculum(data.Sampler):
    def __init__(self):
        self.data_source, self.level, self.rng = range(100), 2, random.Random(1)

    def __iter__(self):
        self.level += 1
        return iter(self.rng.sample(self.data_source[: self.level], 2))


SAMPLERS = {
    "batches": lambda: data.BatchSampler(data.RandomSampler(range(9), generator=torch.Generator()), 4, False),
    "weighted": lambda: data.WeightedRandomSampler([1, 2, 3], 9, generator=torch.Generator()),
    "distributed": lambda: data.DistributedSampler(range(9), 2, 0),
    "custom": Curriculum,
}


@pytest.mark.parametrize("name", SAMPLERS)
def test_a_sampler_registered_on_its_own_resumes_exactly(name):
    def script(register):
        sampler = register("sampler", SAMPLERS[name]())

        def step():
            if name == "distributed":
                sampler.set_epoch(sampler.epoch + 1)
            return list(sampler)

        return step

    assert_exact(script, "sampler")


def test_a_loader_inside_a_container_must_have_a_name_of_its_own(tmp_path):
    state = rs.State(7)
    loaders = state.register("loaders", {"train": rs.DataLoader(range(4))})
    with pytest.raises(rs.UsageError, match=r"loaders\.train is a loader.*Register it"):
        state.dump(tmp_path)
    state.register("train", loaders["train"])
    state.dump(tmp_path)


def get_env(env):
    inner = env.unwrapped
    return inner.state, inner.np_random, env.get_wrapper_attr("_elapsed_steps")


def set_env(env, state):
    env.unwrapped.state, env.unwrapped.np_random, steps = state
    env.set_wrapper_attr("_elapsed_steps", steps)


def test_an_adapter_resumes_an_episode_in_progress():
    def script(register):
        rs.register_adapter(gymnasium.Env, get_env, set_env)
        env = register("env", gymnasium.make("CartPole-v1", max_episode_steps=7))
        env.reset(seed=0)

        def step():
            seen, _, ended, cut, _ = env.step(random.randrange(2))
            return env.reset()[0] if ended or cut else seen

        return step

    assert_exact(script, "env", stops=(5, 9, 20))
