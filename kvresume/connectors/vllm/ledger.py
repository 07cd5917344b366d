"""The restore-admission API for released vLLM: one estimate of the blocks that a request needs."""

import itertools
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from kvresume.bridge.admission import Capacity
from kvresume.bridge.layout import Group, Kind, blocks_for, replay_tokens
from kvresume.connectors.vllm import compat
from kvresume.connectors.vllm.protocols import Block, Hit, Manager, Request

REPLY_TOKENS = 64
"""How far ahead a reply's blocks are kept from waiting requests."""


@dataclass(eq=False)
class _Entry:
    """A request that has blocks, or a reservation for them."""

    request: Request
    prompt_tokens: int
    reserved_blocks: int = 0
    """What the request is owed until it has taken its first blocks."""
    owed_blocks: int = 0
    """Its part of the pass's sum."""
    place: int | None = None
    """Its place in the engine's order of running requests."""


class Ledger:
    """Counts the free blocks that are promised to the rest of prompts and to replies' next tokens.

    Each sum is taken at most once in a pass, and kept up to date as requests are admitted.
    """

    def __init__(
        self,
        manager: Manager,
        groups: Sequence[Group],
        draft_tokens: int,
        request: Callable[[str], Request],
    ) -> None:
        self._manager = manager
        self._pool = manager.block_pool
        self._pool_blocks: int = self._pool.num_gpu_blocks - 1  # one is vLLM's null block
        self._groups = groups
        self.recycles = any(group.kind is not Kind.FULL for group in groups)
        self._replay_tokens = replay_tokens(groups)
        self._draft_tokens = draft_tokens
        self._request = request
        self._look_up = manager.get_computed_blocks  # before the gate wraps it
        self._places = itertools.count()
        self._entries: dict[str, _Entry] = {}
        self.prefilling: dict[str, _Entry] = {}
        """The running requests that have not been scheduled to the end of their prompt."""
        self._promised_blocks: int | None = None
        self._prefill_blocks: int | None = None
        """The part of that which is for running prompts."""
        self._not_yet_ahead: deque[_Entry] | None = None
        self._ahead_blocks = 0
        self._last_hit: tuple[Request, Hit] | None = None
        self._state_blocks = sum(g.max_blocks or 0 for g in groups if g.kind is Kind.RECURRENT)
        self.hit_was_in_the_way = False
        """A state on the GPU takes a block, so a refused request may fit once that is evicted."""

    # The restore-admission API.

    def can_admit_external_boundary_request(self, request_id: str) -> bool:
        return self._measure(request_id, 0).granted

    def reserve_external_boundary_checkpoint(
        self, request_id: str, num_tokens: int, *, reserve_admission: bool
    ) -> Capacity:
        capacity = self._measure(request_id, num_tokens)
        if reserve_admission and capacity.granted:
            request = self._request(request_id)
            self._enter(_Entry(request, request.num_tokens, capacity.needed_blocks))
        return capacity

    def external_boundary_admission_ready(self, request_id: str) -> bool:
        entry = self._entries.get(request_id)
        if entry is None or entry.place is not None:
            return False
        return self._measure_rest(entry).granted

    def release_external_boundary_admission(self, request_id: str) -> None:
        entry = self._entries.pop(request_id, None)
        self.prefilling.pop(request_id, None)
        if entry and self._promised_blocks is not None:
            self._promised_blocks -= entry.owed_blocks

    # The engine's events.

    def loading(self, request_id: str) -> None:
        if entry := self._entries.get(request_id):
            self._enter(entry)

    def running(self, request: Request) -> None:
        entry = _Entry(request, request.num_tokens, place=next(self._places))
        self._enter(entry)
        self.prefilling[request.request_id] = entry
        if self._prefill_blocks is not None:
            self._prefill_blocks += self._owed_to_prompt(entry)

    def end_pass(self, scheduled_tokens: Mapping[str, int]) -> None:
        self._promised_blocks = self._prefill_blocks = self._not_yet_ahead = self._last_hit = None
        if not self.prefilling:
            return
        for request_id, entry in list(self.prefilling.items()):
            end = entry.request.num_computed_tokens + scheduled_tokens.get(request_id, 0)
            if end >= entry.prompt_tokens:
                del self.prefilling[request_id]

    def polled(self, request: Request, hit: Hit) -> None:
        """Keep what the engine has just found in its cache, so that we needn't look again."""
        self._last_hit = request, hit

    # The gate's questions.

    def local_hit(self, request: Request) -> tuple[Sequence[Sequence[Block]], int]:
        """The GPU cache's blocks for the request, by group, and their tokens."""
        last = self._last_hit
        blocks, num_tokens, *_ = last[1] if last and last[0] is request else self._look_up(request)
        return blocks.blocks, num_tokens

    def free_blocks(self) -> int:
        """The free blocks that are promised to nobody."""
        if self._promised_blocks is None:
            for entry in self._entries.values():
                entry.owed_blocks = self._owed(entry)
            self._promised_blocks = sum(entry.owed_blocks for entry in self._entries.values())
        watermark_blocks: int = self._manager.watermark_blocks if self._entries else 0
        free_blocks: int = self._pool.get_num_free_blocks()
        return max(free_blocks - self._promised_blocks - watermark_blocks, 0)

    def may_fit(self, request: Request) -> bool:
        """A quick test, at any prompt length. It is never false for a request that fits."""
        free_blocks = self.free_blocks()
        if free_blocks >= self._pool_blocks:
            return True
        end_tokens = self._horizon(request)
        short_blocks, shared_per_token, probe = -free_blocks, 0.0, None
        for index, group in enumerate(self._groups):
            if group.kind is Kind.FULL:
                short_blocks += _table_length(group, end_tokens)
                shared_per_token += 1 / group.block_tokens
                probe = index, group.block_tokens
            else:
                short_blocks += len(group.live_blocks(request.num_tokens))
        if short_blocks <= 0 or probe is None:
            return short_blocks <= 0
        # It fits only if it shares that many blocks, and then the last of them is cached.
        shared_tokens = int(short_blocks / shared_per_token)
        return compat.is_cached(self._pool, request, *probe, shared_tokens)

    def owed_ahead_of(self, request_id: str) -> int:
        """The blocks owed to the prompts that run before this request. Ask in running order."""
        if self._not_yet_ahead is None:
            self._not_yet_ahead, self._ahead_blocks = deque(self.prefilling.values()), 0
        entry, prompts = self._entries.get(request_id), self._not_yet_ahead
        place = entry.place or 0 if entry else 0
        while prompts and (prompts[0].place or 0) < place:
            self._ahead_blocks += self._owed_to_prompt(prompts.popleft())
        return self._ahead_blocks

    # The estimate.

    def _measure(self, request_id: str, restored_tokens: int) -> Capacity:
        if entry := self._entries.get(request_id):
            return self._measure_rest(entry)
        request, free_blocks = self._request(request_id), self.free_blocks()
        hits, local_tokens = self.local_hit(request)
        if not restored_tokens and local_tokens <= self._replay_tokens:
            hits, local_tokens = [()] * len(hits), 0  # vLLM drops a hit that it would replay whole
        prompt_end, reply_end = self._with_drafts(request.num_tokens), self._horizon(request)
        needed_blocks = peak_blocks = 0
        for group, hit in zip(self._groups, hits, strict=True):
            first = group.live_blocks(max(local_tokens, restored_tokens)).start
            if group.kind is Kind.RECURRENT and local_tokens:
                # vLLM counts the GPU's older state as taken, even if a restore replaces it.
                first = group.live_blocks(local_tokens).start
            if group.gap_blocks:
                first = 0  # vLLM wants room for such a window as if nothing were cached
            peak_blocks += _capped(group, _table_length(group, prompt_end) - first)
            needed_blocks += _capped(group, _table_length(group, reply_end) - first)
            if group.kind is Kind.FULL:
                # A cached block that nobody uses counts as free until the request takes it. Other
                # kinds get no credit: a block that two requests hold can't be recycled by either.
                needed_blocks -= sum(block.ref_cnt > 0 for block in hit)
            if hit and local_tokens % group.block_tokens:
                needed_blocks += 1  # a hit that ends inside a block gets a copy of that block
        # What is larger than the pool by our estimate runs when it has the pool to itself.
        needed_blocks = min(needed_blocks, self._pool_blocks)
        if local_tokens and 0 < needed_blocks - free_blocks <= self._state_blocks:
            self.hit_was_in_the_way = True
        return Capacity(needed_blocks, free_blocks, peak_blocks <= self._pool_blocks)

    def _measure_rest(self, entry: _Entry) -> Capacity:
        """Measure the rest of a reserved prompt. Only running prompts come before it."""
        if self._prefill_blocks is None:
            self._prefill_blocks = sum(map(self._owed_to_prompt, self.prefilling.values()))
        free_blocks = max(self._pool.get_num_free_blocks() - self._prefill_blocks, 0)
        needed_blocks = self._owed_to_prompt(entry)
        if needed_blocks > free_blocks:  # as ever, the whole pool is enough
            tables = self._manager.get_blocks(entry.request.request_id).blocks
            held_blocks = sum(not block.is_null for table in tables for block in table)
            needed_blocks = min(needed_blocks, self._pool_blocks - held_blocks)
        return Capacity(needed_blocks, free_blocks, fits_empty_pool=True)

    def _enter(self, entry: _Entry) -> None:
        self.release_external_boundary_admission(entry.request.request_id)
        self._entries[entry.request.request_id] = entry
        if self._promised_blocks is not None:
            entry.owed_blocks = self._owed(entry)
            self._promised_blocks += entry.owed_blocks

    def _owed(self, entry: _Entry) -> int:
        request = entry.request
        in_prompt = request.num_computed_tokens < entry.prompt_tokens
        return self._blocks_to_add(entry, self._horizon(request), in_prompt=in_prompt)

    def _owed_to_prompt(self, entry: _Entry) -> int:
        return self._blocks_to_add(entry, self._with_drafts(entry.prompt_tokens), in_prompt=True)

    def _blocks_to_add(self, entry: _Entry, end_tokens: int, *, in_prompt: bool) -> int:
        tables = self._manager.get_blocks(entry.request.request_id).blocks
        if not any(tables):
            return entry.reserved_blocks
        added_blocks = 0
        for group, table in zip(self._groups, tables, strict=True):
            blocks = _capped(group, _table_length(group, end_tokens) - len(table))
            if group.gap_blocks and entry.place is None:  # vLLM checks that again after the load
                blocks = _capped(group, _table_length(group, end_tokens))
                blocks -= _recyclable_blocks(group, table)
            elif group.max_blocks and in_prompt and blocks > 0:
                blocks = min(blocks, group.max_blocks - _recyclable_blocks(group, table))
            added_blocks += max(blocks, 0)
        return added_blocks

    def _horizon(self, request: Request) -> int:
        last_tokens = request.num_prompt_tokens + request.max_tokens - 1  # the last has no KV
        reply_end = min(request.num_tokens + REPLY_TOKENS, last_tokens)
        return self._with_drafts(max(reply_end, request.num_tokens))

    def _with_drafts(self, num_tokens: int) -> int:
        return int(min(num_tokens + self._draft_tokens, self._manager.max_model_len))


def _table_length(group: Group, num_tokens: int) -> int:
    if group.kind is Kind.RING:
        return 1
    return blocks_for(num_tokens, group.block_tokens) + group.draft_blocks


def _capped(group: Group, num_blocks: int) -> int:
    return min(num_blocks, group.max_blocks or num_blocks)


def _recyclable_blocks(group: Group, table: Sequence[Block]) -> int:
    """Those of a request's last blocks that come free when it lets go of them."""
    num_blocks = gap_blocks = 0
    for block in reversed(table):
        gap_blocks = gap_blocks + 1 if block.is_null else 0
        if gap_blocks > group.gap_blocks:
            break
        num_blocks += not block.is_null and block.ref_cnt == 1
    return num_blocks
