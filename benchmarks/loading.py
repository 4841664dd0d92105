"""What exact loading costs, beside torch's DataLoader and torchdata's StatefulDataLoader.

python benchmarks/loading.py [rounds]
"""

import sys
import time
from functools import partial

import torch
from timing import in_turns, report, seconds
from torch.utils.data import Dataset, TensorDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import reprostate as rs

ROUNDS = int(sys.argv[1]) if len(sys.argv) > 1 else 25
LOADERS = {"reprostate": rs.DataLoader, "torch": torch.utils.data.DataLoader, "torchdata": StatefulDataLoader}


class Augmented(Dataset):
    """CIFAR's usual recipe: a random crop of the padded image, a random flip, and scaling."""

    def __init__(self, size):
        self.images = torch.randint(256, (1024, 3, 40, 40), dtype=torch.uint8)
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        top, left, flip = torch.randint(8, (3,)).tolist()
        image = self.images[index % 1024, :, top : top + 32, left : left + 32]
        return (image.flip(2) if flip % 2 else image) / 255, index % 10


def make(name, dataset, **options):
    loader = LOADERS[name](dataset, batch_size=64, shuffle=True, **options)
    return rs.State().register("train", loader, replace=True) if name == "reprostate" else loader


def drain(loader):
    for _ in loader:
        pass


def epoch(work, dataset, target, **options):
    def timed(name):
        return seconds(partial(drain, make(name, dataset, **options)))

    report(work, in_turns({name: partial(timed, name) for name in LOADERS}, ROUNDS), target, ["torch"])


def saved_at(name, dataset, position):
    """The state after this many batches. Stand-in samples get there sooner."""
    loader = make(name, range(len(dataset)), collate_fn=len)
    batches = iter(loader)
    for _ in range(position):
        next(batches)
    return loader.state_dict()


def first_batch(name, dataset, saved=None):
    loader = make(name, dataset)
    start = time.perf_counter()
    if saved is not None:
        loader.load_state_dict(saved)
    next(iter(loader))
    return time.perf_counter() - start


def resume(dataset, position):
    contenders = {"fresh start": partial(first_batch, "reprostate", dataset)}
    for name in ("reprostate", "torchdata"):
        contenders[name] = partial(first_batch, name, dataset, saved_at(name, dataset, position))
    contenders["torch's fresh start"] = partial(first_batch, "torch", dataset)
    work = f"The first batch after a resume at batch {position:,} of {len(dataset):,} images"
    report(work, in_turns(contenders, ROUNDS), 1.2, ["fresh start"])


def main():
    torch.set_num_threads(1)
    with rs.State(0):
        rows = TensorDataset(torch.randn(32_768, 64), torch.randint(10, (32_768,)))
        epoch("An epoch of a TensorDataset, 32,768 x 64", rows, 1.0)
        for workers in (0, 2):
            work = f"An epoch of 16,384 augmented images, {workers} workers"
            epoch(work, Augmented(16_384), 1.03, num_workers=workers)
        for position in (2_000, 20_000):
            resume(Augmented(1_300_000), position)


if __name__ == "__main__":
    main()
