import random

import numpy as np
import pytest
import torch.distributed as dist
from torch.utils.data import DistributedSampler, IterableDataset, RandomSampler

import reprostate as rs
from tests.data.runs import Noisy, indices, leg, listed, registered, saved, take
from tests.processes import on_ranks


def builtin(**options):
    return registered(Noisy(50), 2, shuffle=True, **options)


def distributed():
    dataset = Noisy(48)
    return registered(dataset, 2, sampler=DistributedSampler(dataset))


def dealt():
    share = dist.get_rank(), dist.get_world_size()
    return registered(Noisy(50), 2, sampler=RandomSampler(range(50)), shard=share)


class Sliced(IterableDataset):
    def __init__(self, seed=0):
        self.rng, self.at = random.Random(seed), 0

    def __iter__(self):
        order = self.rng.sample(range(24), 24)[dist.get_rank() :: dist.get_world_size()]
        for item in order[self.at :]:
            self.at += 1
            yield item, np.random.rand()
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


def streamed():
    return registered(Sliced(), 2)


def test_rank_r_takes_every_wth_batch_and_an_incomplete_round_is_dropped():
    whole = list(builtin())
    for rank, (length, batches) in enumerate(on_ranks(3, lambda: (len(builtin()), list(builtin())))):
        assert length == 8
        assert batches == whole[rank:24:3] == list(builtin(shard=(rank, 3)))


def test_every_rank_resumes_exactly_and_shares_neither_samples_nor_draws():
    makers = [builtin, distributed, dealt, streamed]
    first = on_ranks(3, lambda: [(leg(make, None, 12), leg(make, None, 3)) for make in makers])

    def resume():
        return [
            leg(make, early[1], 9) for make, (_, early) in zip(makers, first[dist.get_rank()], strict=True)
        ]

    for runs, resumed in zip(first, on_ranks(3, resume), strict=True):
        for (whole, early), late in zip(runs, resumed, strict=True):
            assert early[0] + late[0] == whole[0]
            assert late[0][:3] != early[0]
    for kind in range(len(makers)):
        samples = [sample for runs in first for batch in runs[kind][0][0][:4] for sample in batch]
        assert len({sample[0] for sample in samples}) == len({sample[1] for sample in samples}) == 24


@pytest.mark.parametrize(("before", "after"), [(3, 2), (2, 4), (3, 1)])
def test_no_sample_repeats_after_a_reshard(before, after):
    makers = [builtin, distributed, dealt]
    first = on_ranks(before, lambda: [leg(make, None, 3) for make in makers])

    def finish(make, state):
        loader = make()
        loader.load_state_dict(state)
        return list(loader)

    second = on_ranks(after, lambda: [finish(m, s) for m, (_, s) in zip(makers, first[0], strict=True)])
    for kind in range(len(makers)):
        seen = [i for runs in first for i in indices(runs[kind][0])]
        seen += [i for runs in second for i in indices(runs[kind])]
        assert len(seen) == len(set(seen)) > 48 - 2 * after
        assert len({len(runs[kind]) for runs in second}) == 1


def test_a_reshard_ends_the_epoch_of_data_that_divides_itself():
    state = on_ranks(2, lambda: leg(streamed, None, 2)[1])[0]

    def resume():
        loader = streamed()
        with pytest.warns(rs.InexactResumeWarning, match="skips the rest"):
            loader.load_state_dict(state)
        return loader.epoch, sorted(indices(loader))

    assert on_ranks(1, resume) == [(1, list(range(24)))]


def test_a_custom_sampler_must_say_how_it_is_sharded_and_validation_is_not_sharded():
    def check():
        with pytest.raises(rs.UsageError, match=r"'train'.*2 ranks.*shard=False"):
            registered(Noisy(), sampler=range(10))
        return indices(rs.DataLoader(Noisy(), 3, collate_fn=listed, seed=0))

    assert on_ranks(2, check) == [list(range(10))] * 2


def test_generators_that_the_ranks_seed_apart_stay_apart():
    class Drawing(IterableDataset):
        def __init__(self):
            self.rng = random.Random(dist.get_rank())

        def __iter__(self):
            return iter(self.rng.random, None)

    def draw():
        sampler = RandomSampler(range(1000))
        loaders = registered(Drawing()), registered(range(1000), sampler=sampler, shard=False)
        assert all(saved(loader)["world_size"] == 2 for loader in loaders)
        return [take(loader, 1) for loader in loaders]

    assert all(one != other for one, other in zip(*on_ranks(2, draw), strict=True))
