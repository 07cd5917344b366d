"""Limits backfill, so that it uses the room which a waiter leaves and not the room it needs.

Without a limit, small requests take each block as it comes free. The large ones then run last, one
at a time, in a pool that small ones could have shared with them.
"""

from kvresume.bridge.states import Restore

Rank = tuple[int, int]
MAX_POOL_SHARE = 3 / 4
"""A larger waiter runs nearly alone in any case, and emptying the pool for it early is a loss."""


def rank(restore: Restore) -> Rank:
    """Lower goes first. The engine puts a preempted request back ahead of the others."""
    return restore.conversation.priority, -1 if restore.resumed else restore.holder


class Passers:
    """The requests that got blocks ahead of their turn, and haven't ended or been preempted."""

    def __init__(self, pool_blocks: int) -> None:
        self._pool_blocks = pool_blocks
        self._taken: dict[str, tuple[Rank, int]] = {}

    def __len__(self) -> int:
        return len(self._taken)

    def add(self, restore: Restore, num_blocks: int) -> None:
        self._taken[restore.request_id] = rank(restore), num_blocks

    def remove(self, request_id: str) -> None:
        self._taken.pop(request_id, None)

    def spare_blocks(self, waiter: Restore, needed_blocks: int) -> int | None:
        """What more passers may take, and still leave it room once those ahead of it have ended."""
        if needed_blocks > MAX_POOL_SHARE * self._pool_blocks:
            return None
        own = rank(waiter)
        taken_blocks = sum(blocks for other, blocks in self._taken.values() if other > own)
        return self._pool_blocks - needed_blocks - taken_blocks
