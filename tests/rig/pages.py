"""How each kind of layer reads and writes its blocks, with tags in place of real values."""

import zlib

import torch
from vllm.v1.attention.backends.utils import get_dcp_local_seq_lens

from kvresume.connectors.vllm.compat import HAS_LAYER_CONFIGS


def replay_tokens_of(manager):
    if HAS_LAYER_CONFIGS:
        return manager.prefix_replay_tokens(manager.manager_config)
    return manager.kv_cache_spec.prefix_replay_tokens


class Layer:
    """It takes its kind from vLLM's own manager, and nothing from kvresume."""

    def __init__(self, name, manager, pool_tokens):
        self.name = name
        self.manager = manager
        self.pool_tokens = pool_tokens
        self.kind = type(manager).__name__.removesuffix("Manager")
        self.is_recurrent = self.kind == "Mamba"
        self.is_replayed = replay_tokens_of(manager) > 0

    def first_read(self, start):
        if self.kind == "CircularBuffer":
            return start - start % self.pool_tokens
        return self.manager.get_num_skipped_tokens(start)

    def step_rows(self, request, table, start, end, replay_tokens, *, is_first):
        """The first token that a step reads, and the runs of tokens that it writes."""
        first, replay_start = self.first_read(start), request.replay_start
        if self.is_replayed:
            # As DeepSeek V4.1's later layers do: the chunk's last window, if the prompt ends soon.
            floor = end - replay_tokens if end - start > replay_tokens else 0
            floor = min(max(floor, request.num_tokens - 2 * replay_tokens), end - 1)
            # Its earlier layers read the whole of a restored window, however long the chunk.
            return max(first, replay_start, 0 if is_first else floor), [(max(start, floor), end)]
        if self.kind == "DFlashSlidingWindow":  # it drafts only once the prompt has ended
            first = self.first_read(max(request.num_tokens, start))
        elif replay_start and self.kind != "CircularBuffer":  # a replay leaves cached KV as it is
            start = max(start, replay_start + replay_tokens)
        return first, self.backed_runs(table, start, end)

    def backed_runs(self, table, start, end):
        """A DFlash drafter skips the tokens for which it has no block."""
        if self.kind != "DFlashSlidingWindow":
            return [(start, end)] * (start < end)
        size = self.manager.block_size
        blocks = (block for block in range(start // size, -(-end // size)) if table[block])
        return [(max(start, block * size), min(end, (block + 1) * size)) for block in blocks]


class TensorLayer(Layer):
    def __init__(self, rank, name, cache, manager, pool_tokens, interleave):
        super().__init__(name, manager, pool_tokens)
        self.rank, self._interleave = rank, interleave
        self.cache = cache.view(torch.int32)  # block, head, row, content
        _, heads, self._rows, content = self.cache.shape
        salt = zlib.crc32(f"{rank} {name}".encode()) % 1000
        self._pattern = salt + torch.arange(heads * content, dtype=torch.int32).view(heads, content)

    def check(self, table, tags, first, start):
        """Whether every byte is right that the token at ``start`` reads, from ``first`` on."""
        if self.is_recurrent:
            if start == 0:
                return True
            state = self.cache[table[(start - 1) // self.manager.block_size], :, 0]
            return torch.equal(state, self._pattern + tags[start - 1])
        blocks, rows, expected = self._places(table, tags, min(first, start), start)
        return 0 not in blocks and torch.equal(self.cache[blocks, :, rows, 1:], expected[..., 1:])

    def write(self, table, tags, start, end, noise=0):
        if self.is_recurrent:
            self.write_state(table[(end - 1) // self.manager.block_size], tags[end - 1])
            return
        if self.kind == "CircularBuffer":
            start = max(start, end - self._rows)
        blocks, rows, values = self._places(table, tags, start, end)
        assert 0 not in blocks
        values[..., 0] = noise
        self.cache[blocks, :, rows] = values

    def write_state(self, block_id, tag):
        assert block_id != 0
        self.cache[block_id, :, 0] = self._pattern + tag

    def tags_in(self, block_id):
        """What isn't a tag of this layer's gives a number that is nobody's."""
        values = self.cache[block_id, ..., 1:]
        return (values - self._pattern[:, None, 1:])[values != 0].unique().tolist()

    def zero(self, block_ids):
        if block_ids:
            self.cache[block_ids] = 0

    def copy(self, source, target):
        self.cache[target] = self.cache[source]

    def own_tokens(self, positions):
        """Those that this rank holds, and each one's place among them, as vLLM's backends count."""
        shards = self.manager.dcp_world_size
        if shards == 1:
            return positions, positions
        before, after = (
            get_dcp_local_seq_lens(count, shards, self.rank % shards, self._interleave).long()
            for count in (positions, positions + 1)
        )
        return positions[before < after], before[before < after]

    def _places(self, table, tags, start, end):
        """Each row's block, its place there, and its right content."""
        positions = torch.arange(start, end)
        if self.kind == "CircularBuffer":
            blocks, rows = torch.full_like(positions, table[0]), positions % self._rows
        else:
            size = _rank_block_tokens(self.manager)
            pooled = size // self._rows  # a row is written with the last of its tokens
            positions, own = self.own_tokens(positions[positions % pooled == pooled - 1])
            blocks, rows = torch.tensor(table)[own // size], own % size // pooled
        values = self._pattern + torch.tensor(tags, dtype=torch.int32)[positions, None, None]
        return blocks, rows, values


def _rank_block_tokens(manager):
    return manager.block_size // manager.dcp_world_size


def make_alike(layers):
    """Have each rank write the same bytes for a token of these layers, as with latent pages."""
    patterns = {layer.name: layer._pattern for layer in layers}
    for layer in layers:
        layer._pattern = patterns[layer.name]


def tensor_layers(rank_caches, rank_configs, manager, interleave):
    managers = manager.coordinator.single_type_managers
    owners = {
        name: owner
        for config in rank_configs
        for group, owner in zip(config.kv_cache_groups, managers, strict=True)
        for name in group.layer_names
    }
    pool_tokens = max(
        1 if type(owner).__name__ == "MambaManager" else _rank_block_tokens(owner) // rows
        for caches in rank_caches
        for owner, rows in ((owners[name], cache.shape[2]) for name, cache in caches.items())
    )
    return [
        TensorLayer(rank, name, cache, owners[name], pool_tokens, interleave)
        for rank, caches in enumerate(rank_caches)
        for name, cache in caches.items()
    ]
