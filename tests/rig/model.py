"""A model whose KV bytes are tags for their content, so that any wrong page is caught."""

import zlib
from collections import Counter
from pathlib import Path

import torch


class TagModel:
    def __init__(self, rank_caches, kv_cache_config, weights):
        self.rank_caches = rank_caches
        self.groups = kv_cache_config.kv_cache_groups
        self.weights = weights
        self.computed = Counter()
        """Tokens run, by request id."""
        self.noise = 0
        """Goes into bytes that are never checked, as rounding would."""
        self._tags = {}

    def tags(self, request, count):
        """One for each position. Each depends on everything up to there."""
        tags = self._tags.setdefault((request.request_id, self.weights), [])
        lora = request.lora_request
        adapter = lora and Path(lora.path, "adapter_model.safetensors").read_bytes()
        root = zlib.crc32(repr((self.weights, request.cache_salt, adapter)).encode())
        for position in range(len(tags), count):
            previous = tags[-1] if tags else root
            # Under asynchronous scheduling the model is a token ahead of the request.
            known = position < request.num_tokens
            content = [request.all_token_ids[position] if known else next_token(previous)]
            content += [
                item.identifier
                for item in request.mm_features
                if item.mm_position.offset == position
            ]
            if request.prompt_embeds is not None and position < len(request.prompt_embeds):
                content.append(request.prompt_embeds[position].tolist())
            tags.append(zlib.crc32(repr(content).encode(), previous) % 2**30)
        return tags[:count]

    def run(self, request, block_ids, start, end):
        """Check the KV before ``start``, write the rest, and return the next token."""
        self.computed[request.request_id] += end - start
        tags = torch.tensor(self.tags(request, end), dtype=torch.int32)
        positions = torch.arange(end)
        for rank, caches in enumerate(self.rank_caches):
            for group, ids in zip(self.groups, block_ids, strict=True):
                size = getattr(group, "kv_cache_spec", group).block_size
                blocks, slots = torch.tensor(ids)[positions // size], positions % size
                for name in group.layer_names:
                    cache = caches[name].view(torch.int32)  # block, head, token, content
                    own = (tags + zlib.crc32(f"{rank} {name}".encode()) % 1000)[:, None, None]
                    found = cache[blocks[:start], :, slots[:start], 1:]
                    assert bool((found == own[:start]).all()), f"{request.request_id} read wrong KV"
                    cache[blocks[start:], :, slots[start:]] = own[start:]
                    cache[blocks[start:], :, slots[start:], 0] = self.noise
        return next_token(int(tags[-1]))


def next_token(tag):
    return 10 + tag % 40000
