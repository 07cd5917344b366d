"""Follows running requests for the bridge, and begins the saves that it asks for."""

from collections.abc import Callable

from kvresume.bridge.checkpoints import Chunk, Cut
from kvresume.bridge.core import Bridge
from kvresume.bridge.layout import Kind, Tables
from kvresume.bridge.request import Request
from kvresume.connectors.vllm import compat, protocols, replay, support
from kvresume.connectors.vllm.new_blocks import NewBlocks
from kvresume.connectors.vllm.patches import BLOCK_RELEASER, COORDINATOR, Patches
from kvresume.connectors.vllm.prompts import prompt_of
from kvresume.connectors.vllm.protocols import Blocks, Step
from kvresume.connectors.vllm.startup import EngineInfo
from kvresume.connectors.vllm.storage import Storage


def min_last_chunk_tokens(engine: EngineInfo) -> int | None:
    """How close to a prompt's end a step can be made to end, or None if it can't."""
    config = engine.vllm_config
    owner = config.scheduler_config.get_scheduler_cls()
    has_hooks = support.has_chunk_splitter(owner) and support.chunk_clipper(owner)
    is_risky = engine.layout.is_recurrent and compat.mistakes_chunks_for_drafts(config)
    if has_hooks and config.scheduler_config.enable_chunked_prefill and not is_risky:
        return compat.lookahead_tokens(config)
    return None


class Progress:
    """For the scheduler's thread."""

    def __init__(
        self,
        engine: EngineInfo,
        bridge: Bridge,
        storage: Storage,
        new_blocks: NewBlocks,
        patches: Patches,
        clock: Callable[[], float],
        flush: Callable[[], None],
    ) -> None:
        """``flush`` carries out the bridge's commands."""
        self._layout, self._manager = engine.layout, engine.manager
        self._bridge, self._storage, self._new_blocks = bridge, storage, new_blocks
        self._patches, self._clock, self._flush = patches, clock, flush
        self._scheduler_class = engine.vllm_config.scheduler_config.get_scheduler_cls()
        self._stops_chunks = False
        self.prefilling: dict[Request, Blocks] = {}
        """The admitted requests that have yet to give a token, with their first blocks."""
        if engine.paced_tokens > 1:
            patches.pace(self._scheduler_class, engine.paced_tokens)
        states = [group for group in engine.layout.groups if group.kind is Kind.RECURRENT]
        if (
            states
            and compat.RELEASE < (0, 36)
            and support.has_chunk_splitter(self._scheduler_class)
        ):
            patches.realign(self._scheduler_class, states[0].block_tokens)
        if (
            self._manager
            and _loses_reply_edges(engine)
            and support.has(COORDINATOR, BLOCK_RELEASER)
        ):
            patches.watch_releases(self._manager, self._follow_reply)

    def arrived(self, request: Request) -> None:
        """An engine that never needs a stop is spared that patch, which every step would run."""
        if not self._stops_chunks and any(point.needs_stop for point in request.points):
            self._stops_chunks = True
            clipper = support.chunk_clipper(self._scheduler_class)
            assert clipper
            self._patches.stop_chunks(self._scheduler_class, clipper, self._next_stop)

    def stopped(self, request: Request, now: float) -> None:
        """It has ended, or was preempted."""
        if self.prefilling.pop(request, None) is not None and request.handle.num_output_tokens:
            self._bridge.first_token(request, now)
        if not self.prefilling:
            self._bridge.costs.step_began(0, now)

    def end_pass(self, step: Step, now: float) -> None:
        for request in list(self.prefilling):
            self._follow_prefill(request, step, now)
        counts = (step.num_scheduled_tokens.get(request.id, 0) for request in self.prefilling)
        self._bridge.costs.step_began(sum(counts), now)

    def save(self, request: Request, cut: Cut, tables: Tables, step_end: int) -> None:
        """``step_end`` is the token count at the end of the request's latest step."""
        if replay.lacks_window(self._layout, request.handle, cut.num_tokens, step_end):
            return
        prompt = prompt_of(request.handle, cut.num_tokens, self._storage.namespace.key)
        is_foreign = self._new_blocks.has_foreign_tail(tables, cut.num_tokens)
        save = self._bridge.checkpoints.save(
            request, cut, prompt, tables, self._clock(), has_foreign_tail=is_foreign
        )
        if save and self._storage.announcer:
            self._storage.announcer.requests[save.prompt] = request.handle

    def _next_stop(self, handle: protocols.Request, start_tokens: int) -> int | None:
        request = None if handle.num_output_tokens else self._bridge.requests.get(handle.request_id)
        return self._bridge.checkpoints.next_stop(request, start_tokens) if request else None

    def _follow_prefill(self, request: Request, step: Step, now: float) -> None:
        handle: protocols.Request = request.handle
        assert request.run
        step_tokens = step.num_scheduled_tokens.get(request.id, 0)
        request.run.was_scheduled |= step_tokens > 0
        start, prompt_tokens = handle.num_computed_tokens, handle.num_prompt_tokens
        if handle.num_output_tokens:  # its prefill is over, or it was preempted in its reply
            if request.run.was_scheduled:
                del self.prefilling[request]
                self._bridge.first_token(request, now)
        elif step_tokens and start < prompt_tokens:
            end, states = start + step_tokens, compat.states_set_aside(step, request.id)
            chunk = Chunk(
                start, min(end, prompt_tokens), prompt_tokens, states, end > prompt_tokens
            )
            for cut in self._bridge.checkpoints.in_chunk(request, chunk):
                # Without the manager there are only the blocks that the request was admitted with.
                manager = self._manager
                blocks = manager.get_blocks(request.id) if manager else self.prefilling[request]
                self.save(request, cut, blocks.get_block_ids(), chunk.end)

    def _follow_reply(self, request_id: str) -> None:
        request = self._bridge.requests.get(request_id)
        if request is None or request.handle.status.name == "FINISHED_ERROR":
            return
        assert self._manager
        if cut := self._bridge.checkpoints.in_reply(request, compat.tokens_with_kv(request.handle)):
            tables = self._manager.get_blocks(request_id).get_block_ids()
            self.save(request, cut, tables, request.handle.num_computed_tokens)
            self._flush()


def _loses_reply_edges(engine: EngineInfo) -> bool:
    """A reply can be checkpointed only at an edge, whose blocks vLLM frees before it ends."""
    layout, kinds = engine.layout, {group.kind for group in engine.layout.groups}
    if layout.is_exact or not (layout.is_recurrent and engine.has_reply_edges):
        return False
    has_window = not kinds.isdisjoint({Kind.WINDOW, Kind.CHUNKED})
    return has_window or not compat.keeps_reply_edge(engine.vllm_config)
