"""How an engine's KV cache is cut into pages, and which of them a request needs to continue."""

import bisect
import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

NULL_BLOCK = 0
"""What a block table holds where the request has no block."""
_UNPAGED_BOUNDARY_TOKENS = 128
REWRITE_TOKENS = 16
"""The first rewrite of up to this many of a prompt's last tokens costs at most a block more."""

Tables = Sequence[Sequence[int]]
"""A request's block ids by group."""
Writers = tuple[tuple[int, ...], ...] | None
"""By rank, then by group: the rank that stores its pages for it. With None, each stores its own."""


def blocks_for(num_tokens: int, block_tokens: int) -> int:
    return -(-num_tokens // block_tokens)


class Kind(StrEnum):
    FULL = "full"
    WINDOW = "window"
    CHUNKED = "chunked"
    RECURRENT = "recurrent"
    RING = "ring"
    REPLAYED = "replayed"
    """A window that the engine never caches, and rebuilds after a hit by running it again."""


@dataclass(frozen=True)
class Group:
    """Layers that share a block table."""

    kind: Kind
    block_tokens: int
    reach_tokens: int = 0
    """How many earlier tokens a window keeps, or the size of a chunk."""
    max_blocks: int | None = None
    """The most that a request holds at once, if the engine recycles them."""
    draft_blocks: int = 0
    """Blocks beyond the last token's, for the states of speculative tokens."""
    gap_blocks: int = 0
    """The most null blocks in a row that the engine leaves between those that a request holds."""
    shard_ranks: int = 1
    """How many neighbouring ranks divide each block's tokens, under decode context parallelism."""

    @property
    def is_state(self) -> bool:
        """Its live pages serve one token count, so no two checkpoints share them.

        Every token rewrites a state or a ring. The rows before a replayed window may be unwritten.
        """
        return self.kind in (Kind.RECURRENT, Kind.RING, Kind.REPLAYED)

    def live_blocks(self, num_tokens: int) -> range:
        """The positions in the block table that the token after these reads."""
        match self.kind:
            case Kind.RING:
                return range(1)
            case Kind.FULL:
                first_token = 0
            case Kind.WINDOW | Kind.REPLAYED:
                first_token = num_tokens - self.reach_tokens
            case Kind.CHUNKED:
                first_token = num_tokens - num_tokens % self.reach_tokens
            case Kind.RECURRENT:
                first_token = num_tokens - 1
        size = self.block_tokens
        return range(max(first_token, 0) // size, blocks_for(num_tokens, size))

    def missing_blocks(self, local_tokens: int, num_tokens: int) -> range:
        """The live blocks that a GPU hit of ``local_tokens`` doesn't supply."""
        live = self.live_blocks(num_tokens)
        if self.is_state:
            return live
        return range(max(live.start, local_tokens // self.block_tokens), live.stop)

    def page_ends(self, blocks: range, num_tokens: int) -> list[int]:
        """The token count at which each of these blocks ends, in a checkpoint of ``num_tokens``."""
        if self.is_state:
            return [num_tokens] * len(blocks)
        return [min((block + 1) * self.block_tokens, num_tokens) for block in blocks]


def replay_tokens(groups: Sequence[Group]) -> int:
    """How many of a hit's last tokens the engine runs again, unless their window is loaded."""
    return max((g.reach_tokens + 1 for g in groups if g.kind is Kind.REPLAYED), default=0)


@dataclass(frozen=True)
class Layout:
    """A page is one block of one cache group on one rank, all the group's layers together."""

    groups: tuple[Group, ...]
    page_bytes: tuple[tuple[int, ...], ...]
    """By rank, then by group. It is 0 where a pipeline stage has none of the group's layers."""
    is_exact: bool = True
    """A checkpoint can end at any token of a prompt or a reply."""
    writers: Writers = None
    """Set if some ranks should have identical pages, as with MLA."""
    min_run_tokens: int = 1
    """How many of a prompt's last tokens a restore must leave to the model."""
    needs_edges: bool = False
    """Even in a prompt, a checkpoint can end only at an edge. If not, drafts make it inexact."""
    host_starts: tuple[int, ...] = (0,)
    """Each host's first rank."""

    @property
    def num_ranks(self) -> int:
        return len(self.page_bytes)

    @property
    def num_hosts(self) -> int:
        return len(self.host_starts)

    def host_of(self, rank: int) -> range:
        """The ranks on its host."""
        host = bisect.bisect_right(self.host_starts, rank) - 1
        return range(*(*self.host_starts, self.num_ranks)[host : host + 2])

    @property
    def has_state(self) -> bool:
        return any(group.is_state for group in self.groups)

    @property
    def is_recurrent(self) -> bool:
        return any(group.kind is Kind.RECURRENT for group in self.groups)

    @property
    def resumes_anywhere(self) -> bool:
        """The pages before any boundary of a checkpoint are a checkpoint too."""
        return all(group.kind is Kind.FULL for group in self.groups)

    @property
    def boundary_tokens(self) -> int:
        """Attention blocks all end at multiples of this, so checkpoints can share up to there."""
        sizes = [group.block_tokens for group in self.groups if not group.is_state]
        return math.lcm(*sizes) if sizes else _UNPAGED_BOUNDARY_TOKENS

    @property
    def edge_tokens(self) -> int:
        """At multiples of this the engine can set a recurrent state aside, and a ring is spent."""
        return math.lcm(*(g.block_tokens for g in self.groups if g.kind is not Kind.RING))

    @property
    def state_edge_tokens(self) -> int:
        """At multiples of this the engine ends a recurrent model's steps.

        It is less than ``edge_tokens`` where ranks divide attention's blocks, but not a state's.
        """
        sizes = [group.block_tokens for group in self.groups if group.kind is Kind.RECURRENT]
        is_sharded = any(group.shard_ranks > 1 for group in self.groups)
        return math.lcm(*sizes) if sizes and is_sharded else self.edge_tokens

    @property
    def is_coarse(self) -> bool:
        """A prompt that finds no checkpoint at its very token can lose more than a few tokens."""
        return not self.resumes_anywhere or self.boundary_tokens > REWRITE_TOKENS

    @property
    def replay_tokens(self) -> int:
        return replay_tokens(self.groups)

    def blank_groups(self, num_tokens: int) -> tuple[int, ...]:
        """The groups for which a checkpoint stores zeros.

        At an edge a ring holds only tokens that a checkpoint doesn't need, or doesn't cover. And
        the engine can replay a window there, as it does after a hit in its own cache.
        """
        blank = (i for i, g in enumerate(self.groups) if g.kind in (Kind.RING, Kind.REPLAYED))
        return () if num_tokens % self.edge_tokens else tuple(blank)

    def resume_blocks(self, num_tokens: int, shared_tokens: int = 0) -> int:
        """How many blocks a checkpoint takes, beyond a prefix that it shares."""
        return sum(len(group.missing_blocks(shared_tokens, num_tokens)) for group in self.groups)

    def held_from(self, tables: Tables, num_tokens: int) -> list[int] | None:
        """Where a checkpoint's pages start in each block table, or None if a live one is gone.

        A window is kept from an earlier boundary's on where it can be, so that the checkpoint also
        serves a retry, and a prompt that differs in the last few tokens.
        """
        if num_tokens <= self.replay_tokens and self.blank_groups(num_tokens):
            return None  # the engine would replay all of it
        boundary = max(num_tokens - REWRITE_TOKENS, 0)
        boundary -= boundary % self.boundary_tokens
        held_from = []
        for group, table in zip(self.groups, tables, strict=True):
            live = group.live_blocks(num_tokens)
            if len(table) < live.stop or NULL_BLOCK in table[live.start : live.stop]:
                return None
            first = live.start if group.is_state else group.live_blocks(boundary).start
            gone = (block + 1 for block in range(first, live.start) if table[block] == NULL_BLOCK)
            held_from.append(max(gone, default=first))
        return held_from

    def shared_blocks(self, held_from: Sequence[int], parent_tokens: int) -> list[int]:
        """How many of each group's blocks, from the first that is held, a parent can supply."""
        start_tokens = parent_tokens - parent_tokens % self.boundary_tokens
        return [
            0 if group.is_state else max(start_tokens // group.block_tokens - first, 0)
            for group, first in zip(self.groups, held_from, strict=True)
        ]

    def new_blocks(
        self, held_from: Sequence[int], start_tokens: int, parent_tokens: int, num_tokens: int
    ) -> list[range]:
        """What a checkpoint stores of each group, given the first block that it has of each.

        It shares ``start_tokens`` with a parent, which has what is live at ``parent_tokens``.
        """
        new = []
        for group, first in zip(self.groups, held_from, strict=True):
            live = group.live_blocks(num_tokens)
            if not group.is_state and group.live_blocks(parent_tokens).start <= live.start:
                first = max(first, start_tokens // group.block_tokens)
            new.append(range(first, live.stop))
        return new
