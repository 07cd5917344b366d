"""A rank's blocks as lists of tags, one for each token."""

from kvresume.bridge.layout import blocks_for
from tests.rig.pages import Layer


class ListLayer(Layer):
    """All of a rank's groups share ``memory``, so each page says whose it is."""

    def __init__(self, rank, memory, manager, pool_tokens):
        self._owner = rank, manager.kv_cache_group_id
        super().__init__(f"rank and group {self._owner}", manager, pool_tokens)
        self._memory = memory
        self._size = 1 if self.is_recurrent else manager.block_size

    def check(self, table, tags, first, start):
        if self.is_recurrent:
            block_id = table[(start - 1) // self.manager.block_size]
            return start == 0 or self._read(block_id) == [tags[start - 1]]
        return all(
            block_id and self._read(block_id)[row : row + stop - begin] == tags[begin:stop]
            for block_id, row, begin, stop in self._runs(table, first, start)
        )

    def write(self, table, tags, start, end, noise=0):
        if self.is_recurrent:
            self.write_state(table[(end - 1) // self.manager.block_size], tags[end - 1])
            return
        for block_id, row, first, stop in self._runs(table, start, end):
            rows = self._read(block_id)
            self._store(block_id, [*rows[:row], *tags[first:stop], *rows[row + stop - first :]])

    def write_state(self, block_id, tag):
        self._store(block_id, [tag])

    def tags_in(self, block_id):
        return set(self._read(block_id)) - {None}

    def zero(self, block_ids):
        for block_id in block_ids:
            self._memory[block_id] = None

    def copy(self, source, target):
        self._memory[target] = self._memory[source]

    def _read(self, block_id):
        page = self._memory[block_id]
        if page and page[0] == self._owner:
            return page[1]
        return [page and "another group's"] * self._size

    def _store(self, block_id, rows):
        assert block_id != 0
        self._memory[block_id] = self._owner, rows  # never changed in place, so copies can share it

    def _runs(self, table, start, end):
        size = self._size
        for index in range(start // size, blocks_for(end, size) if start < end else 0):
            first, stop = max(start, index * size), min(end, (index + 1) * size)
            yield table[0 if self.kind == "CircularBuffer" else index], first % size, first, stop
