"""A loader whose settings were changed on purpose between two starts."""

from itertools import chain

import pytest
from torch.utils.data import DistributedSampler, RandomSampler

import reprostate as rs
from reprostate.data import load_changed, misfits
from tests.data.runs import assert_exact_anywhere, registered, saved, take
from tests.data.test_changing import Counted, Filtered, ramp
from tests.data.test_lookup import Rotating

pytestmark = pytest.mark.filterwarnings("ignore:.*will read .* batches again")

KINDS = {
    "shuffled": lambda size, **more: registered(range(24), size, shuffle=True, **more),
    "torch's sampler": lambda size, **more: registered(
        range(24), size, sampler=RandomSampler(range(24)), **more
    ),
    "own sampler": lambda size: registered(range(10), size, sampler=Rotating()),
    "replayed stream": lambda size: registered(Filtered(), size),
    "stateful stream": lambda size: registered(Counted(), size),
}


def changed(loader, place):
    assert misfits(loader, place)
    assert not misfits(loader, place, changed=True)
    return loader, load_changed(loader, place)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("taken", [0, 2])
def test_another_batch_size_goes_on_with_the_samples_not_yet_given_and_is_exact_from_there(kind, taken):
    make = KINDS[kind]
    given = take(first := make(2), taken)
    second, lines = changed(make(3), saved(first))
    assert lines == ["batch size 2 -> 3; it goes on with the samples that the epoch has not yet given"]
    given += take(second, 1)

    def third():
        return changed(make(1), saved(second))[0]

    rest = list(third())
    assert [len(batch) for batch in given + rest[:1]] == [2] * taken + [3, 1]
    assert list(chain(*given, *rest)) == list(chain(*make(2)))
    expected = take(third(), len(rest) + 2)
    for stop in 0, 1, len(rest), len(rest) + 1:
        take(before := third(), stop)
        assert load_changed(after := make(1), saved(before)) == []
        assert take(after, len(expected) - stop) == expected[stop:]


@pytest.mark.parametrize("kind", ["shuffled", "torch's sampler"])
def test_ranks_divide_the_rest_of_the_epoch_at_the_new_size(kind):
    seen = []
    for rank in range(2):
        seen += take(first := KINDS[kind](2, shard=(rank, 2)), 3)
        seen += changed(KINDS[kind](3, shard=(rank, 2)), saved(first))[0]
    assert sorted(chain(*seen)) == list(range(24))


def test_only_batches_after_the_change_can_be_looked_up():
    take(first := KINDS["shuffled"](2), 2)
    loader, _ = changed(KINDS["shuffled"](5), saved(first))
    assert [loader.indices(0, 2), loader.indices(1, 0)] == take(loader, 5)[::4]
    with pytest.raises(rs.UsageError, match="counted otherwise"):
        loader.indices(0, 1)


@pytest.mark.parametrize(("taken", "epoch"), [(0, 0), (2, 1)])
def test_another_length_starts_the_next_epoch(taken, epoch):
    take(first := registered(range(9), shuffle=True), taken)
    loader, lines = changed(registered(range(12), shuffle=True), saved(first))
    assert lines == [f"length 9 -> 12; it starts epoch {epoch}"]
    assert (loader.epoch, loader.position) == (epoch, 0)
    assert list(loader) == take(registered(range(12), shuffle=True), 8)[4 * epoch :][:4]


def test_the_built_in_orders_batch_size_may_ramp():
    batches = assert_exact_anywhere(lambda: registered(range(13), 2, shuffle=True), 9, ramp)
    assert list(map(len, batches)) == [2, 2, 3, 3, 3, 3, 4, 4, 2]
    assert sorted(chain(*batches[:5])) == list(range(13))


def test_a_ramp_does_not_hide_that_set_up_has_another_batch_size():
    ramp(first := registered(range(13), 2), 3)
    assert misfits(registered(range(13), 4), saved(first)) == ["batch_size: saved 2, live 4"]


def test_a_distributed_sampler_that_a_framework_put_in_goes_on_after_a_reshard():
    def loader(ranks):
        return registered(range(24), 2, sampler=DistributedSampler(range(24), ranks, 0, shuffle=False))

    take(first := loader(2), 2)
    (second := loader(1)).load_state_dict(saved(first) | {"world_size": 2})
    assert take(second, 1) == [[8, 9]]
