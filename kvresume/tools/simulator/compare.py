"""The same conversations under kvresume and under its peers."""

import gc
import itertools
import logging
import math
import random
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace

from kvresume.bridge.layout import blocks_for
from kvresume.connectors.host.arena import aligned
from kvresume.tools.simulator.agents import Agents, Served
from kvresume.tools.simulator.disk_engine import DiskEngine
from kvresume.tools.simulator.engine import Setup, SimulatedEngine
from kvresume.tools.simulator.grain import Grain, choose_grain, scaled_thresholds
from kvresume.tools.simulator.hybrids import layers_of
from kvresume.tools.simulator.lru import LruConnector, LruEngine
from kvresume.tools.simulator.world import World
from kvresume.tools.sizing import Arm, Outcome, Percentiles, Plan
from kvresume.tools.traces import Trace, TraceError

BATCH_TOKENS = 2**15
"""Of a simulated copy. A real one is smaller, which frees a save's blocks a little sooner."""


def simulate(plan: Plan, traces: Sequence[Trace], arm: str, on_turn: Callable[[], None]) -> Outcome:
    """``arm`` is one of ``Arm``."""
    grain = choose_grain(plan, traces)
    logging.disable()
    thresholds = gc.get_threshold()
    gc.set_threshold(10_000)  # a run makes many objects and few cycles
    try:
        engine = _engine(Arm(arm), _setup(plan, traces, grain), _world(plan, grain))
        with closing(engine), scaled_thresholds(grain.tokens):
            return _measure(plan, traces, engine, grain, on_turn)
    finally:
        gc.set_threshold(*thresholds)
        logging.disable(logging.NOTSET)


def _engine(arm: Arm, setup: Setup, world: World) -> SimulatedEngine:
    match arm:
        case Arm.KVRESUME:
            return (DiskEngine if setup.disk_pages else SimulatedEngine)(setup, world)
        case Arm.LRU:
            return LruEngine(replace(setup, connector=LruConnector), world)
        case Arm.VLLM_ALONE:
            return SimulatedEngine(replace(setup, connector=None), world)
        case Arm.VLLM_LRU | Arm.VLLM_ARC:
            # Only here, so that the other arms run on a vLLM whose connector has changed.
            from kvresume.tools.simulator.offloading import OffloadingEngine

            return OffloadingEngine(setup, world, "lru" if arm is Arm.VLLM_LRU else "arc")


def _setup(plan: Plan, traces: Sequence[Trace], grain: Grain) -> Setup:
    block_tokens = grain.block_tokens
    max_tokens = max(trace.peak_tokens for trace in traces) + 2 * grain.tokens - 1
    settings: dict[str, object] = {"lookup_timeout": 10**6}
    if plan.max_wait_seconds is not None:
        settings["max_wait"] = plan.max_wait_seconds
    # A rank stands for all. Without a state, ranks that divide a block only make it larger.
    context_ranks = plan.context_ranks if plan.state_bytes else 1
    return Setup(
        blocks=plan.gpu_tokens // block_tokens,
        layers=layers_of(plan, grain.tokens),
        settings=settings,
        store_pages=plan.host_tokens // block_tokens,
        disk_pages=plan.disk_tokens // block_tokens,
        page_bytes=aligned(block_tokens * plan.bytes_per_token),
        merged_blocks=block_tokens // plan.block_tokens,
        block_tokens=grain.block_ids // context_ranks,
        context_ranks=context_ranks,
        max_tokens=blocks_for(max_tokens, block_tokens) * grain.block_ids,
        scheduler={
            "max_num_batched_tokens": plan.chunk_tokens // grain.tokens,
            "max_num_seqs": 1024,
        },
    )


def _world(plan: Plan, grain: Grain) -> World:
    page_bytes = grain.block_tokens * plan.bytes_per_token
    read_rate = plan.kv_read_bytes_per_second or math.inf
    window_bytes = plan.hybrid_ratio * plan.window_tokens * plan.bytes_per_token
    return World(
        plan.prefill_tokens_per_second / grain.tokens,
        plan.decode_seconds,
        page_seconds=page_bytes / plan.copy_bytes_per_second,
        batch_pages=blocks_for(BATCH_TOKENS, grain.block_tokens),
        disk_page_seconds=page_bytes / min(plan.disk_bytes_per_second, plan.copy_bytes_per_second),
        context_token_seconds=grain.tokens * plan.bytes_per_token / read_rate,
        request_seconds=(window_bytes + plan.state_bytes) / read_rate,
    )


def _measure(
    plan: Plan,
    traces: Sequence[Trace],
    engine: SimulatedEngine,
    grain: Grain,
    on_turn: Callable[[], None],
) -> Outcome:
    supply = _steady_supply(traces, plan) if plan.turns else iter(traces)
    agents = Agents(engine, supply, plan.agents, plan.max_gap_seconds, grain)
    served: list[Served] = []
    for turn in itertools.islice(agents.run(), plan.warm_up_turns + plan.turns or None):
        served.append(turn)
        on_turn()
    started_at = served[plan.warm_up_turns - 1].ended_at if plan.warm_up_turns else 0
    served, now = served[plan.warm_up_turns :], engine.clock.now
    if engine.directory and not engine.status["enabled"]:
        raise TraceError(f"the simulated connector failed: {engine.status['off_reason']}")
    reusable_tokens = sum(turn.reusable_tokens for turn in served)
    reused_tokens = sum(min(turn.cached_tokens, turn.reusable_tokens) for turn in served)
    # Those that still wait count as far as they have got, or starving them would look good.
    everyone = served + agents.unfinished()
    return Outcome(
        reuse=reused_tokens / reusable_tokens if reusable_tokens else None,
        turns_per_hour=len(served) * 3600 / max(now - started_at, plan.decode_seconds),
        turns=len(served),
        mean_prompt_tokens=statistics.fmean(turn.prompt_tokens for turn in served),
        ttft_seconds=Percentiles.of([min(t.first_token_at, now) - t.arrived_at for t in everyone]),
        worst_wait_seconds=max(min(turn.started_at, now) - turn.arrived_at for turn in everyone),
        held_turns=engine.status["decisions"]["hold"] if engine.directory else 0,
    )


def _steady_supply(traces: Sequence[Trace], plan: Plan) -> Iterator[Trace]:
    """The first agents start at random turns, as if the engine had been running for long."""
    chance = random.Random(plan.seed)
    for trace in chance.choices(traces, [len(t.requests) for t in traces], k=plan.agents):
        yield replace(trace, requests=trace.requests[chance.randrange(len(trace.requests)) :])
    while True:
        yield from chance.sample(traces, len(traces))
