"""Keeps blocks that were never written out of vLLM's prefix cache, and so out of the store.

vLLM lists a block in its cache when it schedules the step that will write it. With priorities it
can then preempt that request in the same pass, and leave the block listed.
"""

from typing import Any

from kvresume.bridge.layout import Layout
from kvresume.connectors.vllm import compat


def unlist_unwritten_on_preemption(manager: Any, layout: Layout) -> None:
    free = manager.free

    def unlist_and_free(request: Any) -> None:
        if request.status.name == "RUNNING":  # so it hasn't ended
            tables = compat.block_ids(manager, request.request_id, None)
            for group, table in zip(layout.groups, tables, strict=True):
                first = request.num_computed_tokens // group.block_tokens
                manager.block_pool.evict_blocks(set(table[first:]))
        free(request)

    manager.free = unlist_and_free
