"""Whether a waiter fits, by vLLM's own count of blocks. Nothing here uses the ledger's sums."""

import copy

from vllm.v1.core.kv_cache_manager import KVCacheManager

from kvresume.bridge.layout import Kind
from kvresume.connectors.vllm import compat, ledger


def _scratch_copy(owner):
    """Counting a request's blocks also notes things about it, which vLLM mustn't see."""
    scratch = copy.copy(owner)
    vars(scratch).update({k: v.copy() for k, v in vars(owner).items() if isinstance(v, dict | set)})
    return scratch


class Room:
    """The pool between two steps. As docs/admission.md says, each request counts with the rest of
    its prompt and its reply's next tokens.
    """

    def __init__(self, engine):
        self._manager = manager = engine.manager
        self._draft_tokens = compat.draft_tokens(engine.scheduler.vllm_config)
        self._groups = engine.side._engine.layout.groups
        self._coordinator = copy.copy(manager.coordinator)
        owners = manager.coordinator.single_type_managers
        self._coordinator.single_type_managers = tuple(map(_scratch_copy, owners))
        queued = engine.scheduler.requests.values()
        self.with_blocks = [
            one
            for one in queued
            if not one.is_finished() and any(manager.get_block_ids(one.request_id))
        ]
        no_hit = manager.empty_kv_cache_blocks
        owed = sum(
            self._blocks(one, no_hit, 0, one.num_computed_tokens) for one in self.with_blocks
        )
        watermark = manager.watermark_blocks if self.with_blocks else 0
        self._free_blocks = engine.pool.get_num_free_blocks() - owed - watermark

    def fits(self, restore):
        return self.needed_blocks(restore) <= self._free_blocks

    def needed_blocks(self, restore):
        request = restore.request.handle
        hit, local_tokens, _ = KVCacheManager.get_computed_blocks(self._manager, request)
        if any(group.kind is not Kind.FULL for group in self._groups):
            # vLLM counts a shared window or state as free of cost, though it can't be recycled.
            hit, local_tokens = self._manager.empty_kv_cache_blocks, 0
        return self._blocks(request, hit, local_tokens, local_tokens)

    def _blocks(self, request, hit, local_tokens, computed_tokens):
        last_tokens = request.num_prompt_tokens + request.max_tokens - 1
        end = max(min(request.num_tokens + ledger.REPLY_TOKENS, last_tokens), request.num_tokens)
        end = min(end + self._draft_tokens, self._manager.max_model_len)
        now = self._coordinator.get_num_blocks_to_allocate(
            request.request_id, end, hit.blocks, 0, computed_tokens, local_tokens, end
        )
        # That is for one step to the end. Over several, each step in flight has a state of its own,
        # or a tail of its own in a drafter's window.
        by_step = (g for g in self._groups if g.kind is Kind.RECURRENT or g.gap_blocks)
        return now + sum(group.max_blocks for group in by_step)
