"""Which blobs share a file, and which rank writes it.

A file is the unit that is kept from one dump to the next and that ranks share. So blobs are filed apart
by whether they changed and by how many ranks hold them, in a way that gives all holders the same files.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import xxhash

from ...ranks import Team
from ..encoding.blobs import Blob, DataFile, entry_of, table_of
from ..encoding.wire import pack, unpack
from ..threads import batches

FILE_SIZE = 32 << 20
_SMALLEST_SHARE = 1 << 20
_MOST_FILES = 64  # of one object, about: beyond that files grow
_ENTRY_COST = 1024  # in bytes; bounds the header of a file of tiny tensors


class KnownFile(NamedTuple):
    """A file of the last snapshot. With a `stamp`, this process wrote or checked it in `home`."""

    file: DataFile
    home: str = ""
    stamp: Hashable = None


@dataclass(frozen=True)
class PlannedFile:
    numbers: list[int]  # of its blobs, in the order of their bytes
    table: bytes
    identity: bytes
    nbytes: int


def identity_of(owner: str, table: bytes) -> bytes:
    return xxhash.xxh3_128_digest(pack((owner, table)))


def lay_out(blobs: Sequence[Blob], known: dict[bytes, KnownFile], team: Team) -> list[PlannedFile]:
    """Collective. Every blob has its checksum."""
    entries = [(blob.owner, entry_of(blob)) for blob in blobs]
    numbers = {entry: number for number, entry in enumerate(entries)}
    unchanged: set[int] = set()
    intact: dict[bytes, list[int]] = {}
    for identity, (file, _, _) in known.items():
        rows = unpack(file.table)
        found = [number for row in rows if (number := numbers.get((file.owner, row))) is not None]
        unchanged.update(found)
        # A small file is planned anew, which may well give the same file, so that they cannot pile up.
        if len(found) == len(rows) and file.size >= FILE_SIZE // 4:
            intact[identity] = found

    holders = [1] * len(blobs)
    if team.size > 1:
        tokens = [xxhash.xxh3_64_digest(pack(entry)) for entry in entries]
        counts = _count([*tokens, *(b"=" + tokens[number] for number in unchanged), *intact], team)
        holders = [counts[token] for token in tokens]
        unchanged = {number for number in unchanged if counts[b"=" + tokens[number]] == holders[number]}
        intact = {
            identity: found
            for identity, found in intact.items()
            if all(holders[number] == counts[identity] for number in found)
        }

    files: list[list[int]] = []
    filed: set[int] = set()
    for found in intact.values():
        if filed.isdisjoint(found):
            files.append(found)
            filed.update(found)
    groups: dict[tuple[str, int, bool], list[int]] = {}
    for number, blob in enumerate(blobs):
        if number not in filed:
            groups.setdefault((blob.owner, holders[number], number in unchanged), []).append(number)
    for (_, count, _), group in groups.items():
        files.extend(_cut(group, blobs, count))
    return [_planned(numbers, blobs) for numbers in sorted(files, key=min)]


def _cut(group: list[int], blobs: Sequence[Blob], holders: int) -> Iterable[list[int]]:
    def cost(number: int) -> int:
        return blobs[number].nbytes + _ENTRY_COST

    total = sum(map(cost, group))
    limit = max(total // _MOST_FILES, min(FILE_SIZE, max(-(-total // holders), _SMALLEST_SHARE)))
    for numbers in batches(group, cost, limit):
        # Widest elements first, which aligns every tensor: safetensors allows no gaps.
        yield sorted(numbers, key=lambda number: -_width(blobs[number].code))


def _width(code: str) -> int:
    return {"16": 2, "32": 4, "64": 8}.get(code[-2:], 1)


def _planned(numbers: list[int], blobs: Sequence[Blob]) -> PlannedFile:
    members = [blobs[number] for number in numbers]
    table = table_of(members)
    return PlannedFile(numbers, table, identity_of(members[0].owner, table), sum(b.nbytes for b in members))


def _count(tokens: list[bytes], team: Team) -> dict[bytes, int]:
    """How many ranks have each token."""
    everyones = team.gather(tokens)
    counts = Counter(token for theirs in everyones for token in set(theirs))
    mine = team.scatter([[counts[token] for token in theirs] for theirs in everyones])
    return dict(zip(tokens, mine, strict=True))


def divide(plan: Sequence[PlannedFile], known: dict[bytes, KnownFile], team: Team) -> list[PlannedFile]:
    """Collective. The files that fall to this rank: each falls to one of those that planned it."""
    offers = [
        (file.identity, file.nbytes, file.identity in known and bool(known[file.identity].stamp))
        for file in plan
    ]
    duties = set(team.scatter(assign(team.gather(offers))))
    return list({file.identity: file for file in plan if file.identity in duties}.values())


def assign(offers: Sequence[Sequence[tuple[bytes, int, bool]]]) -> list[list[bytes]]:
    """Give each file to a rank that can keep it, or else to the holder that has least to write."""
    holders: dict[tuple[bytes, int], list[int]] = {}
    keepers: dict[bytes, int] = {}
    for rank, theirs in enumerate(offers):
        for identity, nbytes, can_keep in theirs:
            holders.setdefault((identity, nbytes), []).append(rank)
            if can_keep:
                keepers.setdefault(identity, rank)
    duties: list[list[bytes]] = [[] for _ in offers]
    loads = [0] * len(offers)
    for (identity, nbytes), ranks in sorted(holders.items(), key=lambda item: (len(item[1]), -item[0][1])):
        if identity in keepers:
            duties[keepers[identity]].append(identity)
        else:
            rank = min(ranks, key=loads.__getitem__)
            duties[rank].append(identity)
            loads[rank] += nbytes
    return duties
