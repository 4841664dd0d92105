import numpy as np
import torch
import torch._inductor.config

from reprostate.internals import compilers, generators


def test_torchscripts_optimizer_is_switched_and_inductor_is_found():
    before = compilers.set_script_optimizer(False)
    with torch.jit.optimized_execution(True):
        assert compilers.set_script_optimizer(True) is True
    assert compilers.set_script_optimizer(before) is False
    assert compilers.inductor_config() is torch._inductor.config


def test_the_cpu_generators_seed_and_words_are_where_they_are_sought():
    seed, words = generators.seed_and_words(torch.Generator().manual_seed(5).get_state())
    assert seed.tolist() == [5] and words.tolist() == np.random.RandomState(5).get_state()[1].tolist()
