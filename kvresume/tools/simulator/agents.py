"""Runs conversations through a simulated engine, a fixed number at a time."""

import heapq
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from kvresume.tools.simulator.engine import SimulatedEngine
from kvresume.tools.simulator.grain import Grain
from kvresume.tools.simulator.model import StridingModel
from kvresume.tools.simulator.world import EMPTY_STEP_SECONDS
from kvresume.tools.traces import Trace, TraceError
from kvresume.tools.traces.prompts import Prompts, Turn

MAX_STRIDE = 32
"""Decode steps that are taken as one while nothing else happens, within a reply's allowance."""
STUCK_SECONDS = 600


@dataclass(eq=False)
class _Agent:
    trace: Trace
    prompts: Prompts
    parent: "_Agent | None"
    position: int = 0
    num_subagents: int = 0
    due: float = 0.0


@dataclass
class Served:
    prompt_tokens: int
    reusable_tokens: int
    arrived_at: float
    cached_tokens: int = 0
    started_at: float = math.inf
    first_token_at: float = math.inf
    ended_at: float = math.inf


class Agents:
    """When a conversation ends, the next of ``traces`` takes its place."""

    def __init__(
        self,
        engine: SimulatedEngine,
        traces: Iterator[Trace],
        count: int,
        max_gap_seconds: float,
        grain: Grain,
    ) -> None:
        self._grain = grain
        self._engine = engine
        self._traces = traces
        self._max_gap_seconds = max_gap_seconds
        self._model = engine.model = StridingModel(engine.world, self._quiet_steps)
        self._numbers = itertools.count()
        self._arrivals: list[tuple[float, int, _Agent]] = []
        self._live: dict[Any, tuple[_Agent, Served]] = {}
        for trace in itertools.islice(traces, count):
            self._start(trace, None)

    def salt_of(self, agent: _Agent) -> str | None:
        """The ``cache_salt`` of the agent's next request."""
        return None

    def unfinished(self) -> list[Served]:
        return [served for _, served in self._live.values()]

    def run(self) -> Iterator[Served]:
        """Yields each turn as it ends."""
        engine, moved_at = self._engine, 0.0
        while self._arrivals or self._live:
            self._submit_due()
            if not engine.has_work:
                moved_at = self._arrivals[0][0]
                engine.idle(max(moved_at - engine.clock.now, 1e-9))
                continue
            if self._step():
                moved_at = engine.clock.now
                yield from self._collect()
            elif engine.clock.now - moved_at > STUCK_SECONDS:
                raise TraceError(
                    f"nothing ran for {STUCK_SECONDS} simulated seconds: "
                    "the pool is too small, or the copy rate too low"
                )

    def _step(self) -> bool:
        engine, model, grain = self._engine, self._model, self._grain
        step_seconds = engine.world.decode_seconds
        waits_for_copy = self._quiet_steps(step_seconds) > 1 and self._next_copy_at() < math.inf
        scheduled = engine.dispatch().num_scheduled_tokens
        prefill_ids = float(model.prefill_ids)
        for name, count in scheduled.items():
            request = engine.scheduler.requests[name]
            served = self._live[request][1]
            if served.started_at == math.inf:
                served.started_at = engine.clock.now
                hit_tokens = (request.num_computed_tokens - count) * grain.tokens
                served.cached_tokens = grain.real_hit(hit_tokens, served.reusable_tokens)
                prefill_ids -= min((served.cached_tokens - hit_tokens) / grain.tokens, count)
        seconds = model.decode_seconds + prefill_ids / engine.world.prefill_tokens_per_second
        if not scheduled:
            seconds = waits_for_copy * max(self._quiet_steps(step_seconds) - 1, 0) * step_seconds
        engine.pass_time(seconds or EMPTY_STEP_SECONDS)
        engine.deliver()
        return bool(scheduled)

    def _next_copy_at(self) -> float:
        return min(lane.next_event_at for lane in self._engine.lanes)

    def _quiet_steps(self, step_seconds: float) -> int:
        """How many decode steps there is time for before anything else may happen."""
        engine = self._engine
        if (engine.directory and not engine.directory.idle) or engine.ranks[0].has_reports:
            return 1
        arrival_at = self._arrivals[0][0] if self._arrivals else math.inf
        seconds = min(self._next_copy_at(), arrival_at) - engine.clock.now
        return math.ceil(min(max(seconds, 0) / step_seconds, MAX_STRIDE))

    def _submit_due(self) -> None:
        while self._arrivals and self._arrivals[0][0] <= self._engine.clock.now:
            at, number, agent = heapq.heappop(self._arrivals)
            recorded, grain = agent.trace.requests[agent.position], self._grain.tokens
            turn: Turn = agent.prompts.turn(recorded)
            # A reply's first token and its last each need an id.
            reply_ids = max(turn.reply_tokens, min(recorded.reply_tokens, 2))
            fields = {"arrival_time": at, "cache_salt": self.salt_of(agent)}
            request = self._engine.submit(str(number), turn.prompt, reply_ids, **fields)
            self._model.expect(request, recorded.reply_tokens)
            served = Served(recorded.prompt_tokens, turn.reusable_tokens * grain, at)
            self._live[request] = agent, served

    def _collect(self) -> Iterator[Served]:
        now = self._engine.clock.now
        for request, (agent, served) in list(self._live.items()):
            if request.num_output_tokens:
                served.first_token_at = min(served.first_token_at, now)
            if request.is_finished():
                assert request.num_output_tokens == request.max_tokens
                del self._live[request]
                served.ended_at = now
                agent.prompts.hear(list(request.output_token_ids))
                agent.position += 1
                self._go_on(agent)
                yield served

    def _start(self, trace: Trace, parent: _Agent | None) -> None:
        prompts = Prompts(trace.block_tokens, 1 / self._grain.tokens, next(self._numbers))
        self._go_on(_Agent(trace, prompts, parent))

    def _go_on(self, agent: _Agent) -> None:
        if agent.position < len(agent.trace.requests):
            request = agent.trace.requests[agent.position]
            gap_seconds = min(request.gap_seconds, self._max_gap_seconds) if agent.position else 0
            agent.due = self._engine.clock.now + gap_seconds
            agent.num_subagents = len(request.subagents)
            for trace in request.subagents:
                self._start(trace, agent)
            self._queue_if_ready(agent)
        elif agent.parent:
            agent.parent.num_subagents -= 1
            self._queue_if_ready(agent.parent)
        elif following := next(self._traces, None):
            self._start(following, None)

    def _queue_if_ready(self, agent: _Agent) -> None:
        if not agent.num_subagents:
            at = max(agent.due, self._engine.clock.now)
            heapq.heappush(self._arrivals, (at, next(self._numbers), agent))
