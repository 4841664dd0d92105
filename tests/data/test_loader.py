from functools import partial

import pytest
import torch

import reprostate as rs
from reprostate.data import bind, misfits
from tests.data.runs import (
    Noisy,
    assert_exact,
    assert_exact_anywhere,
    indices,
    listed,
    registered,
    saved,
    streams,
    take,
)


def shuffled(size=10, **options):
    return registered(Noisy(size), shuffle=True, **options)


def test_a_run_resumes_exactly_with_another_worker_count_each_time():
    options = [{"num_workers": 2}, {}, {"num_workers": 3, "prefetch_factor": 1}]
    options.append({"num_workers": 2, "persistent_workers": True})
    batches = assert_exact([partial(shuffled, **some) for some in options], [2, 2, 3, 7])
    assert sorted(indices(batches[:4])) == sorted(indices(batches[4:8])) == list(range(10))
    assert indices(batches[:4]) != indices(batches[4:8])


@pytest.mark.parametrize(
    "options",
    [{}, {"drop_last": True}, {"batch_size": None}, {"batches_per_epoch": 3}, {"shard": (1, 2)}],
    ids=str,
)
def test_a_run_resumes_at_every_place(options):
    assert_exact_anywhere(partial(shuffled, **options), 12)


def test_a_resume_reads_no_skipped_sample_and_moves_no_stream():
    first, second = registered(Noisy()), registered(Noisy())
    take(first, 2)
    before = streams()
    second.load_state_dict(saved(first))
    assert indices(second) == second.dataset.read == [6, 7, 8, 9]
    assert streams() == before


def test_position_counts_received_batches_only():
    ahead, plain = shuffled(40, num_workers=2, prefetch_factor=4), shuffled(40)
    assert take(ahead, 3) == take(plain, 3)
    assert (ahead.epoch, ahead.position, len(ahead)) == (0, 3, 14)
    assert ahead.state_dict() == plain.state_dict()


@pytest.mark.parametrize("stop", ["batch 3", "epoch 1"])
def test_the_code_after_an_epoch_runs_once_wherever_the_dump_fell(stop):
    def events(loader):
        while loader.epoch < 2:
            for _ in loader:
                yield f"batch {loader.position - 1}"
            yield f"epoch {loader.epoch}"

    first, second, before = shuffled(), shuffled(), []
    for event in events(first):
        before.append(event)
        if event == stop:
            break
    second.load_state_dict(saved(first))
    assert before + list(events(second)) == list(events(shuffled()))


@pytest.mark.parametrize("start", [iter, rs.DataLoader.forever])
def test_a_live_iterator_follows_a_load(start):
    expected, source = take(shuffled(), 7), shuffled()
    take(source, 5)
    loader = shuffled(num_workers=1)
    batches = start(loader)
    next(batches)
    loader.load_state_dict(saved(source))
    assert next(batches) == expected[5]
    assert (loader.epoch, loader.position) == (1, 2)


def test_a_second_loop_over_an_unfinished_one_names_the_ways_out():
    loader = shuffled()
    next(iter(loader))
    with pytest.raises(rs.UsageError, match=r"'train' is at batch 1.*end_epoch\(\).*peek\(\).*forever\(\)"):
        iter(loader)
    loader.load_state_dict(saved(loader))
    assert len(list(loader)) == 3


def test_end_epoch_drops_the_rest_and_ends_the_live_loop():
    loader = shuffled()
    for _ in loader:
        loader.end_epoch()
    loader.end_epoch()
    assert (loader.epoch, loader.position) == (1, 0)
    assert list(loader) == take(shuffled(), 8)[4:]


def test_peek_consumes_nothing_and_gives_a_copy():
    loader, expected = shuffled(), take(shuffled(), 4)
    before = loader.state_dict()
    assert loader.peek() == expected[0]
    loader.peek().clear()
    assert loader.state_dict() == before
    assert take(loader, 4) == expected
    with pytest.raises(rs.UsageError, match="no batch left"):
        loader.peek()


def test_batches_per_epoch_cuts_one_endless_sequence():
    loader = shuffled(batches_per_epoch=3)
    epochs = [list(loader) for _ in range(3)]
    assert [len(epoch) for epoch in epochs] == [len(loader)] * 3 == [3] * 3
    assert [batch for epoch in epochs for batch in epoch] == take(shuffled(), 9)


@pytest.mark.parametrize("options", [{}, {"batches_per_epoch": 2}])
def test_a_loader_without_batches_does_not_hang(options):
    with pytest.raises(rs.UsageError, match="has no batch"):
        take(registered(Noisy(2), drop_last=True, **options), 1)


def test_a_dataset_that_grows_keeps_its_order_until_the_next_epoch():
    def grow(loader, count):
        batches = []
        for _ in range(count):
            loader.dataset.size = 10 + 4 * loader.epoch + loader.position
            batches += take(loader, 1)
        return batches

    batches = assert_exact_anywhere(shuffled, 6, grow)
    assert sorted(indices(batches[:4])) == list(range(10))


def test_the_name_and_the_seed_each_change_the_batches():
    assert take(shuffled(name="other"), 2) != take(shuffled(), 2) != take(shuffled(seed=8), 2)


@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "persistent_workers": True}], ids=str)
def test_an_unregistered_loader_starts_over_at_each_loop(options):
    loader = rs.DataLoader(Noisy(), 3, collate_fn=listed, seed=1, **options)
    whole = list(loader)
    assert next(iter(loader)) == loader.peek() == whole[0]
    assert list(loader) == whole
    assert list(zip(loader, loader, strict=True)) == list(zip(whole, whole, strict=True))
    assert loader.epoch == 4


def test_looping_again_over_a_shuffled_unregistered_loader_warns():
    loader = rs.DataLoader(Noisy(), 3, shuffle=True, collate_fn=listed, seed=1)
    first = list(loader)
    with pytest.warns(rs.InexactResumeWarning, match="not registered"):
        assert list(loader) == first


def test_a_loop_made_before_registering_follows_or_is_refused():
    loader = rs.DataLoader(Noisy(), 3, collate_fn=listed, seed=7)
    begun, waiting = iter(loader), loader.forever()
    next(begun)
    bind(loader, "train")
    assert next(waiting) == take(registered(Noisy()), 1)[0]
    with pytest.raises(rs.UsageError, match="before"):
        next(begun)


@pytest.mark.parametrize(
    ("options", "misfit"),
    [
        ({"size": 11}, "dataset_length: saved 10, live 11"),
        ({"batch_size": 4}, "batch_size: saved 3, live 4"),
        ({"seed": 8}, "seed: saved '7', live '8'"),
        ({"drop_last": True}, "drop_last: saved False, live True"),
        ({"shard": (0, 2)}, "shard: saved 'auto', live '(0, 2)'"),
    ],
)
def test_a_state_that_does_not_fit_names_both_sides_and_changes_nothing(options, misfit):
    source, loader = shuffled(), shuffled(**options)
    take(source, 2)
    assert misfits(loader, saved(source)) == [misfit]
    with pytest.raises(rs.MismatchError, match="train"):
        loader.load_state_dict(saved(source))
    assert loader.position == 0


@pytest.mark.parametrize(
    "options",
    [
        {"in_order": False},
        {"batches_per_epoch": 0},
        {"batches_per_epoch": 2.5},
        {"shard": True},
        {"shard": (2, 2)},
        {"seed": 1.5},
        {"batch_transform": "flip"},
    ],
    ids=str,
)
def test_a_bad_argument_is_refused_at_once(options):
    with pytest.raises(rs.UsageError, match=next(iter(options))):
        rs.DataLoader(Noisy(), **options)


def test_a_loader_without_a_seed_names_the_way_out():
    with pytest.raises(rs.UsageError, match="seed="):
        iter(rs.DataLoader(Noisy()))


def test_a_loader_has_one_name():
    with pytest.raises(rs.UsageError, match=r"'train'.*'again'"):
        bind(shuffled(), "again")


def test_the_generator_argument_is_never_drawn_from():
    generator = torch.Generator()
    before = generator.get_state()
    assert take(shuffled(generator=generator, num_workers=1), 2) == take(shuffled(), 2)
    assert torch.equal(generator.get_state(), before)


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}], ids=str)
def test_a_loader_that_is_set_to_an_epoch_gives_that_epochs_batches(options):
    straight, converted = shuffled(), shuffled(**options)
    converted.epoch = 2
    assert take(converted, 6) == take(straight, 14)[8:]
    assert converted.epoch == straight.epoch == 3
    for number in (-1, 1.0, 5):
        with pytest.raises(rs.UsageError, match="epoch"):
            converted.epoch = number
