"""``kvresume simulate``."""

import dataclasses
import importlib.util
import json
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from rich.console import Console

from kvresume.cli.common import AsJson, new_table, plain_errors, positive
from kvresume.releases import lmcache_problem
from kvresume.settings import parse_size
from kvresume.tools.bench.report import turn_progress
from kvresume.tools.bench.report_file import ReportError
from kvresume.tools.capacity import page
from kvresume.tools.capacity.search import Machine, compare_machines
from kvresume.tools.launch import LaunchError
from kvresume.tools.sizing import (
    MAX_AGENTS,
    Arm,
    Outcome,
    Plan,
    block_tokens_for,
    live_tokens,
    table,
)
from kvresume.tools.traces import Trace, shorter_than
from kvresume.tools.traces.files import load_traces
from kvresume.tools.traces.generator import generate

DEFAULT_OVERFLOW = 1.8
GENERATED_CONVERSATIONS = 100
MIN_HOST_BLOCKS = 8
DEFAULT_LIMITS_SECONDS = 5.0, 15.0


def _size(text: str) -> int:
    try:
        if size_bytes := parse_size(text):
            return size_bytes
    except ValueError:
        pass
    raise typer.BadParameter(f"{text!r} is not a size such as 128KiB or 400GB")


def _amount(text: str) -> Any:
    return typer.Option(callback=positive, help=text)


def _max_wait(text: str | None) -> float | Literal["auto"] | None:
    if text is None:
        return None
    try:
        return "auto" if text == "auto" else positive(float(text))
    except ValueError:
        raise typer.BadParameter(f"--max-wait takes seconds or auto, not {text!r}") from None


def simulate(
    traces: Annotated[
        Path | None, typer.Option(help="A folder of recorded conversations. Default: made-up ones.")
    ] = None,
    overflow: Annotated[float | None, _amount("Live KV over host memory. Default: 1.8.")] = None,
    host_memory: Annotated[str | None, typer.Option(help="Instead, a size like 400GiB.")] = None,
    disk: Annotated[
        str | None, typer.Option(help="The size of a store on disk. Default: none.")
    ] = None,
    disk_rate: Annotated[
        str, typer.Option(help="A second, for reads and writes together.")
    ] = "4GB",
    token_size: Annotated[
        str, typer.Option(help="Of one token's KV, over all ranks and full-attention layers.")
    ] = "128KiB",
    window: Annotated[
        int | None, typer.Option(min=1, max=2**24, help="A hybrid's sliding window, in tokens.")
    ] = None,
    state_size: Annotated[
        str | None, typer.Option(help="Or its recurrent state for one request, like 72MiB.")
    ] = None,
    hybrid_ratio: Annotated[
        int, typer.Option(min=1, max=32, help="Such layers for each with full attention.")
    ] = Plan.hybrid_ratio,
    dcp: Annotated[
        int,
        typer.Option(
            "--decode-context-parallel-size", "--dcp", "-dcp", min=1, max=64, help="As in vLLM."
        ),
    ] = Plan.context_ranks,
    gpu_tokens: Annotated[
        int, typer.Option(min=64, max=10**8, help="The pool, as vLLM logs it at start-up.")
    ] = Plan.gpu_tokens,
    agents: Annotated[
        int, typer.Option(min=1, max=MAX_AGENTS, help="Conversations at once.")
    ] = Plan.agents,
    prefill_rate: Annotated[float, _amount("Tokens a second.")] = Plan.prefill_tokens_per_second,
    decode_step: Annotated[float, _amount("Seconds.")] = Plan.decode_seconds,
    kv_read_rate: Annotated[
        str | None, typer.Option(help="A second, like 2TB. A decode step then grows with context.")
    ] = None,
    copy_rate: Annotated[str, typer.Option(help="A second, between host and GPU.")] = "20GB",
    max_gap: Annotated[
        float, typer.Option(min=0, max=10**6, help="Cap on the gaps between turns, in seconds.")
    ] = Plan.max_gap_seconds,
    max_wait: Annotated[
        str | None, typer.Option(help="The setting: seconds, or auto. Default: the setting's.")
    ] = None,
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
    arm: Annotated[
        list[Arm] | None, typer.Option(help="What to compare. Default: kvresume and an LRU.")
    ] = None,
    ttft_limit: Annotated[
        list[float] | None,
        typer.Option(help="Find how many agents get 90% of first tokens within these seconds."),
    ] = None,
    report: Annotated[
        Path | None, typer.Option(help="Plot that in an HTML file. Default limits: 5 and 15.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Estimate what host memory and a disk buy, beside other caches. It needs no GPU or model."""
    if overflow and host_memory:
        raise typer.BadParameter("give --overflow or --host-memory, not both")
    if window and state_size:
        raise typer.BadParameter("give --window or --state-size, not both")
    if window and dcp > 1:
        raise typer.BadParameter("vLLM has no decode context parallelism for a model with --window")
    limits = sorted({positive(one) or 0 for one in ttft_limit or ()})
    limits = limits or list(DEFAULT_LIMITS_SECONDS if report else ())
    if limits and not turns:
        raise typer.BadParameter("finding the number of agents needs --turns above 0")
    token_bytes, state_bytes = _size(token_size), _size(state_size) if state_size else 0
    plan = Plan(
        host_tokens=_size(host_memory) // token_bytes if host_memory else 0,
        agents=agents,
        gpu_tokens=gpu_tokens,
        prefill_tokens_per_second=prefill_rate,
        decode_seconds=decode_step,
        max_gap_seconds=max_gap,
        max_wait_seconds=_max_wait(max_wait),
        bytes_per_token=token_bytes,
        copy_bytes_per_second=_size(copy_rate),
        block_tokens=block_tokens_for(state_bytes, hybrid_ratio, token_bytes, dcp),
        context_ranks=dcp,
        turns=turns,
        seed=seed,
        exact=exact,
        disk_tokens=_size(disk) // token_bytes if disk else 0,
        disk_bytes_per_second=_size(disk_rate),
        kv_read_bytes_per_second=_size(kv_read_rate) if kv_read_rate else None,
        window_tokens=window or 0,
        state_bytes=state_bytes,
        hybrid_ratio=hybrid_ratio,
    )
    _check_blocks(plan, has_disk=bool(disk))
    arms = _arms(plan, arm or [], is_search=bool(limits))
    max_tokens = max(min(max_tokens, plan.max_request_tokens), Plan.block_tokens // 2)
    with plain_errors(ReportError):
        file = page.ReportFile(report) if report else None
        found = (
            load_traces(traces) if traces else generate(GENERATED_CONVERSATIONS, max_tokens, seed)
        )
        kept = shorter_than(found, max_tokens)
        live = live_tokens(kept, agents if turns else min(agents, len(kept)))
        if not host_memory:
            plan = dataclasses.replace(plan, host_tokens=int(live / (overflow or DEFAULT_OVERFLOW)))
        _require_blocks("host memory", plan.host_tokens, plan)
        facts = {
            "simulated": True,
            "conversations": len(kept),
            "conversations_left_out": len(found) - len(kept),
            "live_tokens": live,
            "overflow": round(live / plan.host_tokens, 3),
            "host_memory_bytes": plan.host_tokens * token_bytes,
            "plan": dataclasses.asdict(plan),
        }
        if not limits:
            _print_outcomes({one: _run(kept, plan, one) for one in arms}, facts, as_json=as_json)
            return
        machines = compare_machines(plan, arms, limits, partial(_run, kept))
        _print_machines(machines, facts, as_json=as_json)
        if file:
            source = {"traces": str(traces or "made up"), "conversations": len(kept)}
            unused = {"agents": None} | ({} if plan.is_hybrid else {"hybrid_ratio": None})
            file.write(page.render(machines, source | dataclasses.asdict(plan) | unused))


def _check_blocks(plan: Plan, *, has_disk: bool) -> None:
    if (state_tokens := plan.block_tokens // plan.context_ranks) > plan.chunk_tokens:
        raise typer.BadParameter(
            f"that state needs blocks of {state_tokens} tokens, over {plan.chunk_tokens}"
        )
    if plan.is_hybrid and plan.max_request_tokens < plan.block_tokens:
        raise typer.BadParameter("the pool is too small for one request's windows or states")
    if plan.context_ranks > 1:
        _require_blocks("the pool", plan.gpu_tokens, plan)
    if has_disk:
        _require_blocks("the disk", plan.disk_tokens, plan)


def _require_blocks(what: str, num_tokens: int, plan: Plan) -> None:
    num_groups = 1 + plan.is_hybrid * plan.hybrid_ratio
    if num_tokens < (least := MIN_HOST_BLOCKS * num_groups * plan.block_tokens):
        raise typer.BadParameter(f"{what} holds {num_tokens} tokens, under {least}")


def _arms(plan: Plan, given: list[Arm], *, is_search: bool) -> list[Arm]:
    if not all(map(plan.supports, given)):
        raise typer.BadParameter("the arm lru has no disk and no hybrids: use vllm_lru")
    peer = Arm.LRU if plan.supports(Arm.LRU) and not is_search else Arm.VLLM_LRU
    return list(dict.fromkeys(given or [Arm.KVRESUME, peer]))


def _run(traces: Sequence[Trace], plan: Plan, arm: Arm) -> Outcome:
    if importlib.util.find_spec("vllm") is None:
        raise LaunchError("the simulator runs vLLM's scheduler, and vLLM is not installed")
    if problem := lmcache_problem():
        raise LaunchError(problem)
    total = plan.warm_up_turns + plan.turns or sum(1 for t in traces for _ in t.all_requests())
    with redirect_stdout(sys.stderr):  # vLLM logs to standard output
        from kvresume.tools.simulator import compare

        with turn_progress(f"{arm}, {plan.agents} agents", total) as on_turn:
            return compare.simulate(plan, traces, arm, on_turn)


def _print_outcomes(outcomes: dict[str, Outcome], facts: dict[str, Any], *, as_json: bool) -> None:
    if as_json:
        arms = {name: dataclasses.asdict(outcome) for name, outcome in outcomes.items()}
        typer.echo(json.dumps(facts | arms, indent=2))
        return
    Console().print(table(outcomes))
    kept, left_out = facts["conversations"], facts["conversations_left_out"]
    typer.echo(
        f"{facts['plan']['agents']} agents on {kept} of {kept + left_out} conversations. "
        f"Host memory is {facts['host_memory_bytes'] / 2**30:,.1f} GiB, "
        f"an overflow of {facts['overflow']:g}."
    )


def _print_machines(machines: list[Machine], facts: dict[str, Any], *, as_json: bool) -> None:
    if as_json:
        found = {"machines": list(map(dataclasses.asdict, machines))}
        typer.echo(json.dumps(facts | found, indent=2))
        return
    (limit, machine, *arms), rows = page.table(machines)
    typer.echo("Simulated: the most agents for which 90% of first tokens came within the limit.")
    Console().print(new_table([limit, machine, *(f">{arm}" for arm in arms)], rows))
