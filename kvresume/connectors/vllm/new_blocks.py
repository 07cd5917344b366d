"""Has each block erased when vLLM hands it out, so that no page holds another request's KV.

The model writes only part of a block: a tail's first slots, a ring's unfinished pool, or a state
without its rows for drafts. The rest is whatever the block's last user left there.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kvresume.bridge.layout import Group, Kind, Layout, Tables, blocks_for
from kvresume.bridge.messages import Erase
from kvresume.connectors.vllm.protocols import Block, Request, Step


@dataclass(frozen=True)
class _Arrival:
    request: Request
    tables: Tables
    foreign_tokens: float


class NewBlocks:
    """For the scheduler's thread.

    A worker erases just before the forward pass, so it must spare the blocks that something else
    has filled by then, or is filling. Those that may hold foreign tokens are remembered.
    """

    def __init__(self, layout: Layout, draft_tokens: int) -> None:
        self._groups = layout.groups
        self._draft_tokens = draft_tokens
        self._handed_out: set[int] = set()
        self._arrivals: dict[str, _Arrival] = {}
        self._foreign_until: dict[int, float] = {}
        """By block: the token count up to which its holder must write to leave nobody else's."""
        self._ended_at: dict[int, float] = {}
        """By an ended request's last block: the most tokens that it can have KV for."""

    def handed_out(self, blocks: Sequence[Block]) -> None:
        """vLLM's pool has handed these blocks out, for any use."""
        self._handed_out.update(block.block_id for block in blocks)

    def allocated(self, request: Request, tables: Tables, foreign_tokens: float) -> None:
        """A waiting request has got blocks, to run in or for any connector to load.

        A load may bring others' tokens up to ``foreign_tokens``.
        """
        self._arrivals[request.request_id] = _Arrival(request, tables, foreign_tokens)

    def came_erased(self, tables: Tables) -> None:
        """Another connector has filled these blocks from ones that were erased just as ours are."""
        for table in tables:
            for block_id in table:
                self._foreign_until.pop(block_id, None)

    def finished(self, request: Request, tables: Tables) -> None:
        num_tokens = request.num_computed_tokens
        for group, table in zip(self._groups, tables, strict=True):
            last = blocks_for(num_tokens, group.block_tokens) - 1
            if not group.is_state and 0 <= last < len(table):
                foreign_tokens = self._foreign_until.get(table[last], 0)
                self._ended_at[table[last]] = max(num_tokens + self._draft_tokens, foreign_tokens)

    def has_foreign_tail(self, tables: Tables, num_tokens: int) -> bool:
        """Whether a checkpoint of these tokens could have another request's in its last pages."""
        for group, table in zip(self._groups, tables, strict=True) if self._foreign_until else ():
            live = group.live_blocks(num_tokens)
            # A ring or a replayed window may have unwritten rows anywhere.
            if group.kind not in (Kind.RING, Kind.REPLAYED):
                is_partial = not group.is_state and num_tokens % group.block_tokens
                live = live[-1:] if is_partial else live[:0]
            if any(
                self._foreign_until.get(i, 0) > num_tokens for i in table[live.start : live.stop]
            ):
                return True
        return False

    def end_pass(self, step: Step) -> Erase | None:
        arrivals, self._arrivals = self._arrivals, {}
        unplaced, self._handed_out = self._handed_out, set()
        if not unplaced:
            return None
        # vLLM copies a block in which a hit ends, with all the tokens that follow the hit.
        copied = {
            copy.dst_block_id: self._ended_at.get(copy.src_block_id, math.inf)
            for copy in step.kv_cache_block_copies or ()
        }
        for block_id in unplaced:
            self._foreign_until.pop(block_id, None)
            self._ended_at.pop(block_id, None)
        self._foreign_until |= copied
        unplaced -= copied.keys()
        for arrival in arrivals.values():
            loaded = unplaced.intersection(self._hit_blocks(arrival, step))
            unplaced -= loaded
            if arrival.foreign_tokens:
                self._foreign_until |= dict.fromkeys(loaded, arrival.foreign_tokens)
        erased: list[list[int]] = [[] for _ in self._groups]
        for tables, has_state in _gained_blocks(step, arrivals):
            for group, table, own in zip(self._groups, tables, erased, strict=True):
                unplaced.difference_update(_next_state(group, table) if has_state else ())
                own += unplaced.intersection(table)
                unplaced.difference_update(table)
        # From 0.36 a state that is set aside has a block in no table.
        erased = [[*own, *unplaced] for own in erased]
        return Erase(erased) if any(erased) else None

    def _hit_blocks(self, arrival: _Arrival, step: Step) -> Iterator[int]:
        """Those of its tokens that the model won't compute. Any new one is a load's target."""
        request = arrival.request
        may_load = step.has_sync_kv_loads or request.request_id not in step.num_scheduled_tokens
        for group, table in zip(self._groups, arrival.tables, strict=True) if may_load else ():
            yield from table[: blocks_for(request.num_computed_tokens, group.block_tokens)]


def _gained_blocks(step: Step, arrivals: dict[str, _Arrival]) -> Iterator[tuple[Tables, bool]]:
    """Each table's end, and whether the step continues from KV that its request has."""
    for request_id, arrival in arrivals.items():
        runs = request_id in step.num_scheduled_tokens
        yield arrival.tables, runs and arrival.request.num_computed_tokens > 0
    running = step.scheduled_cached_reqs
    for request_id, tables in zip(running.req_ids, running.new_block_ids, strict=True):
        if tables and request_id not in arrivals:
            yield tables, True


def _next_state(group: Group, table: Sequence[int]) -> Sequence[int]:
    """Before the forward pass, vLLM copies a whole recurrent state into this block.

    Only the drafts' blocks follow it in the table.
    """
    index = len(table) - 1 - group.draft_blocks
    return [table[index]] if group.kind is Kind.RECURRENT and index >= 0 else []
