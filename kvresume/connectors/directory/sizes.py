"""The room that pages take in a store."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kvresume.bridge.layout import Layout, Writers
from kvresume.bridge.manifest import GroupPages
from kvresume.connectors.directory.tree import StoredObject
from kvresume.connectors.host.arena import aligned


@dataclass(frozen=True)
class Sizes:
    layout: Layout
    page_costs: Sequence[Sequence[int]]
    """The bytes that a page takes in the store, by rank and then by group."""

    @classmethod
    def in_memory(cls, layout: Layout) -> "Sizes":
        """In memory each page takes an object of the largest page's size, on every rank."""
        page_cost = aligned(max(map(max, layout.page_bytes))) * layout.num_ranks
        page_costs = [[0] * len(layout.groups) for _ in layout.page_bytes]
        for index in range(len(layout.groups)):  # one rank's page stands for the whole block
            holders = [rank for rank, sizes in enumerate(layout.page_bytes) if sizes[index]]
            page_costs[holders[0]][index] = page_cost
        return cls(layout, page_costs)

    def block_bytes(self, writers: Writers) -> list[int]:
        """By group: the bytes of one block, over the ranks that write it."""
        return [
            sum(
                cost
                for rank, cost in enumerate(costs)
                if not writers or writers[rank][group] == rank
            )
            for group, costs in enumerate(zip(*self.page_costs, strict=True))
        ]

    def total_bytes(self, blocks: Sequence[range], writers: Writers) -> int:
        costs = self.block_bytes(writers)
        return sum(len(own) * cost for own, cost in zip(blocks, costs, strict=True))

    def objects(self, groups: Sequence[GroupPages], writers: Writers) -> Iterator[StoredObject]:
        for index, (group, stored) in enumerate(zip(self.layout.groups, groups, strict=True)):
            for rank, pages in enumerate(stored.ranks):
                if writers and writers[rank][index] != rank:
                    continue
                block, cost = stored.first_block, self.page_costs[rank][index]
                for identifier, own in itertools.groupby(page.object_id for page in pages):
                    count = len(list(own))
                    start_tokens, block = block * group.block_tokens, block + count
                    yield StoredObject(identifier, group.is_state, start_tokens, count * cost)
