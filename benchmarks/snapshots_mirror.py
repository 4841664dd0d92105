"""How much a run with a frozen backbone sends to its mirror.

python benchmarks/snapshots_mirror.py [URL] [--megabytes N]

The URL must be free for a new run, such as s3://bucket/trial. By default the mirror is in memory.
"""

import argparse
import tempfile
from unittest import mock

import torch

import reprostate as rs
from reprostate.snapshot.storage.remote import RemoteStore

SNAPSHOTS = 5


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", nargs="?", default="memory://mirror")
    parser.add_argument("--megabytes", type=int, default=64)
    args = parser.parse_args()
    backbone = [torch.randn(250_000) for _ in range(args.megabytes)]
    head = torch.zeros(25_000)
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(RemoteStore, "write", autospec=True, side_effect=RemoteStore.write) as write,
        rs.State(0) as state,
    ):
        state.register("backbone", backbone)
        state.register("head", head)
        with rs.Run(folder, mirror=args.url, every_steps=1, keep=rs.KeepLast(2), progress=False) as run:
            for _ in run.iterate(steps=SNAPSHOTS):
                head += 1
    sizes = [call.args[2] for call in write.call_args_list if call.args[1].startswith("backbone.")]
    times = sum(sizes) / (args.megabytes * 1e6)
    print(f"A frozen backbone of {args.megabytes} MB in {SNAPSHOTS} snapshots, mirrored to {args.url}")
    print(f"  sent {times:.2f} times; target once {'met' if round(times, 2) == 1 else 'MISSED'}")


if __name__ == "__main__":
    main()
