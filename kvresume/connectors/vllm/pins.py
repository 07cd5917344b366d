"""Keeps GPU blocks from being reused while a save reads them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any


@dataclass
class _Pinned:
    """One save's blocks of one group."""

    blocks: list[Any]
    released_hashes: list[Any]
    """Of its first blocks, which are no longer pinned, as they were then."""

    @property
    def held(self) -> list[Any]:
        return self.blocks[len(self.released_hashes) :]

    def still_cached(self) -> list[Any]:
        released = zip(self.blocks, self.released_hashes, strict=False)
        return [b for b, key in released if key and not b.ref_cnt and b.block_hash == key]


class Pins:
    def __init__(self, pool: Any) -> None:
        self._pool = pool
        self._saves: dict[int, list[_Pinned]] = {}
        self._counts: Counter[int] = Counter()

    def __len__(self) -> int:
        return len(self._saves)

    def pin(self, save_id: int, block_ids: Sequence[Sequence[int]]) -> None:
        blocks = self._pool.blocks
        self._saves[save_id] = [_Pinned([blocks[i] for i in ids], []) for ids in block_ids]
        self._take(self._held([save_id]))

    def unpin_first(self, save_id: int, group: int, num_blocks: int) -> None:
        pinned = self._saves[save_id][group]
        blocks = pinned.blocks[len(pinned.released_hashes) : num_blocks]
        pinned.released_hashes += [block.block_hash for block in blocks]
        self._release(blocks)

    def unpin(self, save_id: int) -> None:
        for pinned in self._saves.pop(save_id):
            # vLLM evicts in the order of release, and a prefix must outlast its tail.
            prefix = pinned.still_cached()
            self._take(prefix)
            self._release(prefix + pinned.held)

    def unpin_all(self) -> None:
        for save_id in list(self._saves):
            self.unpin(save_id)

    @contextmanager
    def lifted(self) -> Iterator[None]:
        """No block may be allocated meanwhile."""
        blocks = self._held(list(self._saves))
        self._release(blocks)
        try:
            yield
        finally:
            self._take(blocks)

    def withholds(self, save_id: int) -> bool:
        """Some of its blocks would be free but for pins."""
        return any(b.ref_cnt == self._counts[b.block_id] for b in reversed(self._held([save_id])))

    def withholds_any(self) -> bool:
        return any(map(self.withholds, self._saves))

    def _held(self, save_ids: list[int]) -> list[Any]:
        return [block for i in save_ids for pinned in self._saves[i] for block in pinned.held]

    def _take(self, blocks: list[Any]) -> None:
        self._pool.touch(blocks)
        self._counts.update(block.block_id for block in blocks)

    def _release(self, blocks: list[Any]) -> None:
        self._counts.subtract(block.block_id for block in blocks)
        self._pool.free_blocks(blocks[::-1])
