"""Runs a restored prompt token by token until it reaches the start of a pool.

An indexer may pool several tokens into one entry, and keep an unfinished pool in its ring. vLLM
starts a recurrent model's chunks on block edges, and GLM-5.3-Flash's prefill kernel relies on it:
it pools rows of the batch and never reads the ring. A step of one token takes the decode kernel,
which does.
"""

import functools
import weakref
from typing import Any

from kvresume.connectors.vllm import compat

_POOL_TOKENS: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
"""By cache manager. A connector is never given its scheduler, so the class is what gets wrapped."""


def pace(scheduler_class: type, manager: Any, pool_tokens: int) -> None:
    _POOL_TOKENS[manager] = pool_tokens
    split = getattr(scheduler_class, compat.CHUNK_SPLITTER)
    if getattr(split, "is_paced", False):
        return

    @functools.wraps(split)
    def paced_split(scheduler: Any, request: Any, num_tokens: int, *hit_tokens: int) -> int:
        chunk_tokens: int = split(scheduler, request, num_tokens, *hit_tokens)
        start = request.num_computed_tokens + sum(hit_tokens)
        inside_pool = start % _POOL_TOKENS.get(scheduler.kv_cache_manager, 1)
        return min(chunk_tokens, 1) if inside_pool else chunk_tokens

    vars(paced_split)["is_paced"] = True
    setattr(scheduler_class, compat.CHUNK_SPLITTER, paced_split)
