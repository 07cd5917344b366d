"""Keeps GPU blocks from being reused while a save reads them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any


class Pins:
    def __init__(self, pool: Any) -> None:
        self._pool = pool
        self._block_ids: dict[int, Sequence[Sequence[int]]] = {}  # by save, then by group
        self._counts: Counter[int] = Counter()

    def __len__(self) -> int:
        return len(self._block_ids)

    def pin(self, save_id: int, block_ids: Sequence[Sequence[int]]) -> None:
        ids = [block_id for group in block_ids for block_id in group]
        self._pool.touch([self._pool.blocks[block_id] for block_id in ids])
        self._block_ids[save_id] = block_ids
        self._counts.update(ids)

    def unpin(self, save_id: int) -> None:
        # Last block first, as vLLM frees them, so that its cache evicts tails before prefixes.
        ids = [block_id for group in self._block_ids.pop(save_id) for block_id in reversed(group)]
        self._counts.subtract(ids)
        self._pool.free_blocks([self._pool.blocks[block_id] for block_id in ids])

    def unpin_all(self) -> None:
        for save_id in list(self._block_ids):
            self.unpin(save_id)

    @contextmanager
    def lifted(self) -> Iterator[None]:
        """No block may be allocated meanwhile."""
        pinned = dict(self._block_ids)
        self.unpin_all()
        try:
            yield
        finally:
            for save_id, block_ids in pinned.items():
                self.pin(save_id, block_ids)

    def withholds(self, save_id: int) -> bool:
        """Some of its blocks would be free but for pins."""
        # Requests hold runs of blocks. A shared prefix lacks the last, a moving window the first.
        ends = (end for group in self._block_ids[save_id] for end in (*group[:1], *group[-1:]))
        return any(self._pool.blocks[end].ref_cnt == self._counts[end] for end in ends)

    def withholds_any(self) -> bool:
        return any(map(self.withholds, self._block_ids))
