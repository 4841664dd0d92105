import random

import nauka.utils
import numpy as np
import pytest
import torch

import reprostate as rs
from reprostate.seeds import Streams, seed_generator
from tests.resuming import bits


def draws():
    return [random.getrandbits(32), int(np.random.randint(2**31)), torch.randint(2**31, ()).item()]


def named_draws(state):
    drawn = torch.randint(2**31, (), generator=state.generator("noise")).item()
    return [drawn, int(state.numpy_generator("noise").integers(2**31))]


def global_states():
    return bits([random.getstate(), np.random.get_state(), torch.get_rng_state()])


def seed_with_nauka(password):
    nauka.utils.random.setstate(password)
    nauka.utils.numpy.random.set_state(password)
    nauka.utils.torch.random.manual_seed(password)


@pytest.mark.parametrize("seed", [7, -1, 2**80, "résumé 7"])
def test_the_global_streams_equal_naukas(seed):
    state = rs.State(seed)
    ours = [global_states()]
    for _ in range(2):
        with state.interval():
            ours.append(global_states())
    for occasion, states in zip(("Init", "Interval: 0", "Interval: 1"), ours, strict=True):
        seed_with_nauka(f"Seed: {seed} {occasion}")
        assert global_states() == states


def test_derivations_never_change():
    state = rs.State(7)
    seen = {"init": draws() + named_draws(state)}
    with state.interval():
        seen["interval"] = draws() + named_draws(state)
    with state.isolated("eval"):
        seen["isolated"] = draws() + named_draws(state)
    state._engine.streams.seed("Seed: 7 Interval: 0", rank=1)
    seen["rank 1"] = draws() + named_draws(state)
    assert seen == {
        "init": [2617388643, 1205212740, 1788998919, 154390921, 1838524463],
        "interval": [2682777703, 492318371, 669255370, 746241138, 191617075],
        "isolated": [3087847773, 1881692230, 1443474171, 106353262, 1850466370],
        "rank 1": [3650117696, 873098060, 538343531, 36702826, 1445842834],
    }


def test_a_torch_generator_takes_more_than_32_bits_of_seed():
    """Its words are written at a private offset; they must be the ones that it then draws from."""
    generator, reference = torch.Generator(), np.random.RandomState()
    seed_generator(generator, "password", "salt")
    seed_generator(reference, "password", "salt")
    ours = torch.randint(2**16, (700,), generator=generator, dtype=torch.int32)
    assert ours.tolist() == (reference.randint(2**32, size=700, dtype=np.uint32) % 2**16).tolist()


def test_a_named_stream_does_not_depend_on_when_it_or_others_were_made():
    early, late = Streams("a"), Streams("a")
    early.named("other", "cpu")
    early.named("noise", "cpu")
    for streams in (early, late):
        streams.seed("b")
    states = [
        streams.named(name, "cpu").get_state()
        for streams, name in ((early, "noise"), (late, "noise"), (late, "other"))
    ]
    assert bits(states[0]) == bits(states[1]) != bits(states[2])
