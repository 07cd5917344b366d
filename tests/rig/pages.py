"""How each kind of layer reads and writes its blocks, with tags in place of real values."""

import zlib

import torch

POISON = -7
"""For what a rejected draft leaves behind."""


class Layer:
    """It takes its kind from vLLM's own manager, and nothing from kvresume."""

    def __init__(self, rank, name, cache, manager, pool_tokens):
        self.name = name
        self.manager = manager
        self.cache = cache.view(torch.int32)  # block, head, row, content
        self._kind = type(manager).__name__.removesuffix("Manager")
        self._pool_tokens = pool_tokens
        _, heads, self._rows, content = self.cache.shape
        salt = zlib.crc32(f"{rank} {name}".encode()) % 1000
        self._pattern = salt + torch.arange(heads * content, dtype=torch.int32).view(heads, content)

    def check(self, table, tags, start):
        """Whether every byte that the token at ``start`` reads is right."""
        if self._kind == "Mamba":
            if start == 0:
                return True
            state = self.cache[table[(start - 1) // self.manager.block_size], :, 0]
            return torch.equal(state, self._pattern + tags[start - 1])
        blocks, rows, positions = self._places(table, self._first_read(start), start)
        expected = self._pattern + tags[positions, None, None]
        return 0 not in blocks and torch.equal(self.cache[blocks, :, rows, 1:], expected[..., 1:])

    def write(self, table, tags, start, end, noise=0):
        if self._kind == "Mamba":
            self.write_state(table[(end - 1) // self.manager.block_size], tags[end - 1])
            return
        if self._kind == "CircularBuffer":
            start = max(start, end - self._rows)
        blocks, rows, positions = self._places(table, start, end)
        assert 0 not in blocks
        values = self._pattern + tags[positions, None, None]
        values[..., 0] = noise
        self.cache[blocks, :, rows] = values

    def write_state(self, block_id, tag):
        assert block_id != 0
        self.cache[block_id, :, 0] = self._pattern + tag

    @property
    def is_recurrent(self):
        return self._kind == "Mamba"

    def _first_read(self, start):
        match self._kind:
            case "SlidingWindow" | "ChunkedLocalAttention":
                return self.manager.get_num_skipped_tokens(start)
            case "CircularBuffer":
                return start - start % self._pool_tokens
        return 0

    def _places(self, table, start, end):
        positions = torch.arange(start, end)
        if self._kind == "CircularBuffer":
            return torch.full_like(positions, table[0]), positions % self._rows, positions
        size = self.manager.block_size
        pooled = size // self._rows  # a row is written with the last of its tokens
        positions = positions[positions % pooled == pooled - 1]
        return torch.tensor(table)[positions // size], positions % size // pooled, positions
