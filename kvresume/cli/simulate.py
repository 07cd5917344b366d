"""``kvresume simulate``."""

import dataclasses
import importlib.util
import json
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from kvresume.cli.common import AsJson, plain_errors, positive
from kvresume.releases import lmcache_problem
from kvresume.settings import parse_size
from kvresume.tools.bench.report import turn_progress
from kvresume.tools.launch import LaunchError
from kvresume.tools.sizing import Outcome, Plan, live_tokens, table
from kvresume.tools.traces import Trace, shorter_than
from kvresume.tools.traces.files import load_traces
from kvresume.tools.traces.generator import generate

DEFAULT_OVERFLOW = 1.8
GENERATED_CONVERSATIONS = 100
MIN_HOST_BLOCKS = 8


def _size(text: str) -> int:
    try:
        if size_bytes := parse_size(text):
            return size_bytes
    except ValueError:
        pass
    raise typer.BadParameter(f"{text!r} is not a size such as 128KiB or 400GB")


def _amount(text: str) -> Any:
    return typer.Option(callback=positive, help=text)


def simulate(
    traces: Annotated[
        Path | None, typer.Option(help="A folder of recorded conversations. Default: made-up ones.")
    ] = None,
    overflow: Annotated[float | None, _amount("Live KV over host memory. Default: 1.8.")] = None,
    host_memory: Annotated[str | None, typer.Option(help="Instead, a size like 400GiB.")] = None,
    token_size: Annotated[
        str, typer.Option(help="Of one token's KV, over all layers and ranks.")
    ] = "128KiB",
    gpu_tokens: Annotated[
        int, typer.Option(min=64, max=10**8, help="The pool, as vLLM logs it at start-up.")
    ] = Plan.gpu_tokens,
    agents: Annotated[
        int, typer.Option(min=1, max=1000, help="Conversations at once.")
    ] = Plan.agents,
    prefill_rate: Annotated[float, _amount("Tokens a second.")] = Plan.prefill_tokens_per_second,
    decode_step: Annotated[float, _amount("Seconds.")] = Plan.decode_seconds,
    copy_rate: Annotated[str, typer.Option(help="A second, between host and GPU.")] = "20GB",
    max_gap: Annotated[
        float, typer.Option(min=0, max=10**6, help="Cap on the gaps between turns, in seconds.")
    ] = Plan.max_gap_seconds,
    max_wait: Annotated[float, _amount("The setting, in seconds.")] = Plan.max_wait_seconds,
    max_tokens: Annotated[
        int, typer.Option(min=64, max=2**24, help="Conversations that reach this are left out.")
    ] = 200_000,
    turns: Annotated[
        int, typer.Option(min=0, max=10**9, help="To measure. With 0, each conversation runs once.")
    ] = Plan.turns,
    seed: int = 0,
    exact: Annotated[
        bool, typer.Option("--exact", help="Simulate every token. It is far slower.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Estimate what host memory buys, under kvresume and under LRU. It needs no GPU or model."""
    if overflow and host_memory:
        raise typer.BadParameter("give --overflow or --host-memory, not both")
    token_bytes, copy_bytes = _size(token_size), _size(copy_rate)
    host_bytes = _size(host_memory) if host_memory else None
    # A request must fit the pool, beside the block that its last token may start.
    max_tokens = max(min(max_tokens, gpu_tokens - 2 * Plan.block_tokens), Plan.block_tokens // 2)
    with plain_errors():
        found = (
            load_traces(traces) if traces else generate(GENERATED_CONVERSATIONS, max_tokens, seed)
        )
        kept = shorter_than(found, max_tokens)
        live = live_tokens(kept, agents if turns else min(agents, len(kept)))
        plan = Plan(
            host_tokens=host_bytes // token_bytes
            if host_bytes
            else int(live / (overflow or DEFAULT_OVERFLOW)),
            agents=agents,
            gpu_tokens=gpu_tokens,
            prefill_tokens_per_second=prefill_rate,
            decode_seconds=decode_step,
            max_gap_seconds=max_gap,
            max_wait_seconds=max_wait,
            bytes_per_token=token_bytes,
            copy_bytes_per_second=copy_bytes,
            turns=turns,
            seed=seed,
            exact=exact,
        )
        if plan.host_tokens < (least := MIN_HOST_BLOCKS * plan.block_tokens):
            raise typer.BadParameter(f"host memory holds {plan.host_tokens} tokens, under {least}")
        outcomes = _run(plan, kept)
    facts = {
        "simulated": True,
        "conversations": len(kept),
        "conversations_left_out": len(found) - len(kept),
        "live_tokens": live,
        "overflow": round(live / plan.host_tokens, 3),
        "host_memory_bytes": plan.host_tokens * token_bytes,
    }
    if as_json:
        arms = {name: dataclasses.asdict(outcome) for name, outcome in outcomes.items()}
        typer.echo(json.dumps(facts | {"plan": dataclasses.asdict(plan)} | arms, indent=2))
        return
    Console().print(table(outcomes))
    typer.echo(
        f"{agents} agents on {len(kept)} of {len(found)} conversations. Host memory is "
        f"{facts['host_memory_bytes'] / 2**30:,.1f} GiB, an overflow of {facts['overflow']:g}."
    )


def _run(plan: Plan, traces: Sequence[Trace]) -> dict[str, Outcome]:
    if importlib.util.find_spec("vllm") is None:
        raise LaunchError("the simulator runs vLLM's scheduler, and vLLM is not installed")
    if problem := lmcache_problem():
        raise LaunchError(problem)
    total = plan.warm_up_turns + plan.turns or sum(1 for t in traces for _ in t.all_requests())
    outcomes = {}
    with redirect_stdout(sys.stderr):  # vLLM logs to standard output
        from kvresume.tools.simulator import compare

        for arm in ("kvresume", "lru"):
            with turn_progress(arm, total) as on_turn:
                outcomes[arm] = compare.simulate(plan, traces, arm, on_turn)
    return outcomes
