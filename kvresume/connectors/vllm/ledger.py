"""The restore-admission API for released vLLM, over its cache manager."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from kvresume.bridge.admission import Capacity
from kvresume.bridge.layout import blocks_for
from kvresume.connectors.vllm import compat


@dataclass(frozen=True)
class _Promise:
    prompt_blocks: int
    blocks_to_take: int
    """What is owed while the request holds nothing. It shares the rest with running requests."""


class Ledger:
    """Counts the free blocks that are promised to prompts which don't hold them yet.

    A promise binds other waiting requests. It doesn't bind running ones: when a reply grows into
    a promised block, the restored request waits for it rather than having anyone preempted.
    """

    def __init__(
        self, manager: Any, block_tokens: tuple[int, ...], request: Callable[[str], Any]
    ) -> None:
        self._manager = manager
        self._pool = manager.block_pool
        self._block_tokens = block_tokens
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
        return not self._promised_blocks(request_id) or self._measure(request_id).granted

    def reserve_external_boundary_checkpoint(
        self, request_id: str, num_tokens: int, *, reserve_admission: bool
    ) -> Capacity:
        # On full attention the restored and the computed part of a prompt take the same blocks.
        capacity = self._measure(request_id)
        if reserve_admission and capacity.granted:
            self._reserved[request_id] = _Promise(
                self._prompt_blocks(request_id), capacity.needed_blocks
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
        promise = _Promise(self._prompt_blocks(request_id), blocks_to_take=0)
        if self._owed_blocks(request_id, promise):
            self._prefilling[request_id] = promise

    def finished(self, request_id: str) -> None:
        self._prefilling.pop(request_id, None)

    def _measure(self, request_id: str) -> Capacity:
        prompt_blocks = self._prompt_blocks(request_id)
        pool_blocks = self._pool.num_gpu_blocks - 1  # one is vLLM's null block
        free_blocks = self._pool.get_num_free_blocks()
        if free_blocks < pool_blocks:
            free_blocks -= compat.watermark_blocks(self._manager)
        # A cached block that nobody uses counts as free until the request takes it.
        have_blocks = self._held_blocks(request_id) or sum(
            block.ref_cnt > 0
            for group in compat.local_hit_blocks(self._manager, self._request(request_id))
            for block in group
        )
        return Capacity(
            needed_blocks=prompt_blocks - have_blocks,
            free_blocks=max(free_blocks - self._promised_blocks(request_id), 0),
            fits_empty_pool=prompt_blocks <= pool_blocks,
        )

    def _promised_blocks(self, except_to: str) -> int:
        # A prefill is owed nothing once it has all its blocks, or has lost them to a preemption.
        self._prefilling = dict(
            item for item in self._prefilling.items() if self._owed_blocks(*item)
        )
        promises = self._prefilling | self._reserved
        return sum(self._owed_blocks(*item) for item in promises.items() if item[0] != except_to)

    def _owed_blocks(self, request_id: str, promise: _Promise) -> int:
        held_blocks = self._held_blocks(request_id)
        return (
            max(promise.prompt_blocks - held_blocks, 0) if held_blocks else promise.blocks_to_take
        )

    def _held_blocks(self, request_id: str) -> int:
        return sum(map(len, self._manager.get_blocks(request_id).blocks))

    def _prompt_blocks(self, request_id: str) -> int:
        num_tokens = self._request(request_id).num_tokens
        return sum(blocks_for(num_tokens, size) for size in self._block_tokens)
