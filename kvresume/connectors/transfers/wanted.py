"""The pages that a restore wants on one rank, and how they are cut into batches."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from kvresume.bridge.manifest import Page, home_rank, sharing_ranks
from kvresume.bridge.messages import Segment
from kvresume.connectors.host.memory import ABSENT, Loan
from kvresume.connectors.pages.cache import Batch, GroupCache, integers

HIT_BATCH_BYTES = 128 * 2**20
"""Hits take no more room in host memory, so their batches can be large."""


@dataclass
class Wanted:
    """Pages of one group, and the blocks that they go into."""

    cache: GroupCache
    home: int
    """The rank whose host memory keeps them."""
    pages: list[Page] = field(default_factory=list)
    block_ids: list[int] = field(default_factory=list)

    @property
    def size_bytes(self) -> int:
        return len(self.pages) * self.cache.page_bytes

    def only(self, indices: Sequence[int]) -> "Wanted":
        pages, block_ids = [self.pages[i] for i in indices], [self.block_ids[i] for i in indices]
        return Wanted(self.cache, self.home, pages, block_ids)

    def split(self, loan: Loan) -> tuple[list[Batch], "Wanted"]:
        """The batches that copy what the loan has, and the pages that it lacks."""
        offsets = integers(loan.found.offsets)
        is_hit = offsets != ABSENT
        block_ids, offsets = integers(self.block_ids)[is_hit], offsets[is_hit]
        count = max(HIT_BATCH_BYTES // self.cache.page_bytes, 1)
        parts = (slice(first, first + count) for first in range(0, len(offsets), count))
        hits = [Batch(self.cache, block_ids[p], loan.buffer.tensor, offsets[p]) for p in parts]
        return hits, self.only(np.flatnonzero(~is_hit).tolist())

    def read_batches(self, batch_bytes: int) -> Iterator["Wanted"]:
        """Cut the pages into batches of whole objects, so that no object is read twice."""
        indices: list[int] = []
        size_bytes = 0
        runs = itertools.groupby(range(len(self.pages)), lambda index: self.pages[index].object_id)
        for _, (first, *others) in runs:
            object_bytes = self.pages[first].object_bytes
            if indices and size_bytes + object_bytes > batch_bytes:
                yield self.only(indices)
                indices, size_bytes = [], 0
            indices += [first, *others]
            size_bytes += object_bytes
        if indices:
            yield self.only(indices)


def wanted_by(
    rank: int, segments: Sequence[Segment], caches: Mapping[int, GroupCache], homes: range
) -> list[Wanted]:
    """A rank's pages by group and home. Of the ranks in ``homes``, one keeps each shared page."""
    found: dict[tuple[int, int], Wanted] = {}

    def add(group: int, home: int, pages: Sequence[Page], block_ids: Sequence[int]) -> None:
        if (wanted := found.get((group, home))) is None:
            wanted = found[group, home] = Wanted(caches[group], home)
        wanted.pages += pages
        wanted.block_ids += block_ids

    for segment in segments:
        if segment.group not in caches or not segment.block_ids:
            continue
        pages, sharers = segment.pages[rank], sharing_ranks(segment.pages, rank, homes)
        if len(sharers) > 1:
            for page, block_id in zip(pages, segment.block_ids, strict=True):
                add(segment.group, home_rank(page.object_id, sharers), [page], [block_id])
        else:
            add(segment.group, rank, pages, segment.block_ids)
    return list(found.values())
