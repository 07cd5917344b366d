"""The restore-admission API for released vLLM, over its cache manager."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from kvresume.bridge.admission import Capacity
from kvresume.bridge.layout import Group, Kind, blocks_for
from kvresume.connectors.vllm import compat


@dataclass(frozen=True)
class _Promise:
    num_tokens: int
    blocks_to_take: int
    """What is owed while the request holds nothing. It shares the rest with running requests."""


class Ledger:
    """Counts the free blocks that are promised to prompts which don't hold them yet.

    A promise binds other waiting requests. It doesn't bind running ones: when a reply grows into
    a promised block, the restored request waits for it rather than having anyone preempted.
    """

    def __init__(
        self,
        manager: Any,
        groups: Sequence[Group],
        draft_tokens: int,
        request: Callable[[str], Any],
    ) -> None:
        self._manager = manager
        self._pool = manager.block_pool
        self._groups = groups
        self._draft_tokens = draft_tokens
        self._request = request
        self._reserved: dict[str, _Promise] = {}
        self._prefilling: dict[str, _Promise] = {}

    def enforce(self) -> None:
        """Make this ledger the only limit on a load that it has granted.

        vLLM keeps blocks back for the prompts in flight as well, and goes on counting a request
        whose load has failed. That request's next load would wait for its own blocks for ever.
        """
        allocate_slots = self._manager.allocate_slots

        def allocate_reserved_slots(request: Any, *arguments: Any, **options: Any) -> Any:
            if request.request_id in self._reserved:
                options.pop("reserved_blocks", None)
            return allocate_slots(request, *arguments, **options)

        self._manager.allocate_slots = allocate_reserved_slots

    @property
    def num_promises(self) -> int:
        return len(self._reserved) + len(self._prefilling)

    def can_admit_external_boundary_request(self, request_id: str) -> bool:
        # With nothing promised, vLLM's own check decides, and it stops the pass more cheaply.
        return not self._promised_blocks(request_id) or self._measure(request_id, 0).granted

    def reserve_external_boundary_checkpoint(
        self, request_id: str, num_tokens: int, *, reserve_admission: bool
    ) -> Capacity:
        capacity = self._measure(request_id, num_tokens)
        if reserve_admission and capacity.granted:
            self._reserved[request_id] = _Promise(
                self._prompt_tokens(request_id), capacity.needed_blocks
            )
        return capacity

    def external_boundary_admission_ready(self, request_id: str) -> bool:
        promise = self._reserved.get(request_id)
        free_blocks = self._pool.get_num_free_blocks()
        return promise is not None and self._owed_blocks(request_id, promise) <= free_blocks

    def release_external_boundary_admission(self, request_id: str) -> None:
        self._reserved.pop(request_id, None)

    def running(self, request_id: str) -> None:
        """A prompt that is computed in chunks takes its blocks chunk by chunk."""
        promise = _Promise(self._prompt_tokens(request_id), blocks_to_take=0)
        if self._owed_blocks(request_id, promise):
            self._prefilling[request_id] = promise

    def finished(self, request_id: str) -> None:
        self._prefilling.pop(request_id, None)

    def _measure(self, request_id: str, restored_tokens: int) -> Capacity:
        pool_blocks = self._pool.num_gpu_blocks - 1  # one is vLLM's null block
        free_blocks = self._pool.get_num_free_blocks()
        if free_blocks < pool_blocks:
            free_blocks -= compat.watermark_blocks(self._manager)
        needed_blocks, peak_blocks = self._blocks_to_take(request_id, restored_tokens)
        added_blocks = self._blocks_to_add(request_id, self._prompt_tokens(request_id))
        return Capacity(
            needed_blocks=needed_blocks if added_blocks is None else added_blocks,
            free_blocks=max(free_blocks - self._promised_blocks(request_id), 0),
            fits_empty_pool=peak_blocks <= pool_blocks,
        )

    def _blocks_to_take(self, request_id: str, restored_tokens: int) -> tuple[int, int]:
        """For a request that holds none: the free blocks that it needs, and all that it holds."""
        num_tokens = self._prompt_tokens(request_id)
        hits, local_tokens = compat.local_hit(self._manager, self._request(request_id))
        needed_blocks = peak_blocks = 0
        for group, hit in zip(self._groups, hits, strict=True):
            first = group.live_blocks(max(local_tokens, restored_tokens)).start
            if group.kind is Kind.RECURRENT and local_tokens:
                # vLLM counts the GPU's older state as taken, even if a restore replaces it.
                first = group.live_blocks(local_tokens).start
            span = _table_length(group, num_tokens) - first
            # A cached block that nobody uses counts as free until the request takes it.
            shared = sum(block.ref_cnt > 0 and not block.is_null for block in hit[first:])
            needed_blocks += min(span - shared, group.max_blocks or span)
            peak_blocks += min(span, group.max_blocks or span)
        return needed_blocks, peak_blocks

    def _blocks_to_add(self, request_id: str, num_tokens: int) -> int | None:
        """The free blocks that it needs beside those that it holds, or None if it holds none."""
        tables = self._manager.get_blocks(request_id).blocks
        if not any(tables):
            return None
        added_blocks = 0
        for group, table in zip(self._groups, tables, strict=True):
            blocks = _table_length(group, num_tokens) - len(table)
            if group.max_blocks and blocks > 0:
                held = itertools.takewhile(lambda block: not block.is_null, reversed(table))
                blocks = min(blocks, group.max_blocks - len(list(held)))
            added_blocks += max(blocks, 0)
        return added_blocks

    def _promised_blocks(self, except_to: str) -> int:
        # A prefill is owed nothing once it has all its blocks, or has lost them to a preemption.
        self._prefilling = dict(
            item for item in self._prefilling.items() if self._owed_blocks(*item)
        )
        promises = self._prefilling | self._reserved
        return sum(self._owed_blocks(*item) for item in promises.items() if item[0] != except_to)

    def _owed_blocks(self, request_id: str, promise: _Promise) -> int:
        added_blocks = self._blocks_to_add(request_id, promise.num_tokens)
        return promise.blocks_to_take if added_blocks is None else added_blocks

    def _prompt_tokens(self, request_id: str) -> int:
        num_tokens = self._request(request_id).num_tokens + self._draft_tokens
        return int(min(num_tokens, self._manager.max_model_len))


def _table_length(group: Group, num_tokens: int) -> int:
    if group.kind is Kind.RING:
        return 1
    return blocks_for(num_tokens, group.block_tokens) + group.draft_blocks
