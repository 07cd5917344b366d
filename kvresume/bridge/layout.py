"""How an engine's KV cache is cut into pages."""

import math
from dataclasses import dataclass


def blocks_for(num_tokens: int, block_tokens: int) -> int:
    return -(-num_tokens // block_tokens)


@dataclass(frozen=True)
class Layout:
    """A page is one block of one cache group on one rank, all the group's layers together."""

    block_tokens: tuple[int, ...]
    """By group."""
    page_bytes: tuple[tuple[int, ...], ...]
    """By rank, then by group."""

    @property
    def num_ranks(self) -> int:
        return len(self.page_bytes)

    @property
    def boundary_tokens(self) -> int:
        """Every group's blocks end at multiples of this, so checkpoints can share up to there."""
        return math.lcm(*self.block_tokens)

    def blocks(self, group: int, start_tokens: int, end_tokens: int) -> range:
        """The positions in the group's block table that hold any of these tokens."""
        size = self.block_tokens[group]
        return range(start_tokens // size, blocks_for(end_tokens, size))

    def page_ends(self, group: int, start_tokens: int, end_tokens: int) -> list[int]:
        """The token count at which each of those blocks ends."""
        size = self.block_tokens[group]
        blocks = self.blocks(group, start_tokens, end_tokens)
        return [min((block + 1) * size, end_tokens) for block in blocks]

    def size_bytes(self, start_tokens: int, end_tokens: int) -> int:
        """The size of the pages that hold these tokens, over all groups and ranks."""
        return sum(
            len(self.blocks(group, start_tokens, end_tokens)) * size_bytes
            for rank in self.page_bytes
            for group, size_bytes in enumerate(rank)
        )
