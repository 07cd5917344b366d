"""``kvresume bench`` and ``kvresume demo``."""

import asyncio
import dataclasses
import json
import secrets
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from kvresume.bench.agents import Replay, Workload
from kvresume.bench.driver import Api, Run, run_workload
from kvresume.bench.replay import fitting, replay_traces
from kvresume.bench.report import summarize, table, turn_progress
from kvresume.cli.common import (
    DEFAULT_URL,
    ApiKey,
    AsJson,
    Model,
    Timeout,
    Url,
    plain_errors,
    positive,
)
from kvresume.client import connect
from kvresume.demo import run_demo
from kvresume.traces.files import load_traces


def bench(
    url: Url = DEFAULT_URL,
    model: Model = None,
    agents: Annotated[int, typer.Option(min=1, help="Conversations at once.")] = Workload.agents,
    turns: Annotated[
        int | None, typer.Option(min=1, help="Turns in each. Default: 6, or all of a trace.")
    ] = None,
    prompt_tokens: Annotated[
        int, typer.Option(min=1, help="Length of each first prompt.")
    ] = Workload.prompt_tokens,
    reply_tokens: Annotated[
        int, typer.Option(min=1, help="Length of each reply.")
    ] = Workload.reply_tokens,
    tool_tokens: Annotated[
        int, typer.Option(min=0, help="Tool output added after each reply.")
    ] = Workload.tool_tokens,
    gap: Annotated[
        float, typer.Option(min=0, max=10**6, help="Seconds between a reply and the next turn.")
    ] = Workload.gap_seconds,
    traces: Annotated[
        Path | None, typer.Option(help="Replay the conversations in this folder instead.")
    ] = None,
    conversations: Annotated[
        int | None, typer.Option(min=1, help="How many of the traces. Default: all.")
    ] = None,
    scale: Annotated[
        float, typer.Option(callback=positive, help="Multiplies the traces' token counts.")
    ] = 1.0,
    max_gap: Annotated[
        float, typer.Option(min=0, max=10**6, help="Cap on the traces' gaps, in seconds.")
    ] = 60,
    seed: Annotated[
        int | None, typer.Option(help="Default: a new one, so that no earlier run is cached.")
    ] = None,
    api: Annotated[
        Api, typer.Option(help="Token ids need vLLM; chat works anywhere; auto tries both.")
    ] = Api.AUTO,
    api_key: ApiKey = None,
    timeout: Timeout = 600,
    as_json: AsJson = False,
) -> None:
    """Drive agents against an OpenAI-compatible server, and report speed and reuse."""
    seed = secrets.randbelow(10**9) if seed is None else seed
    if traces is None and (conversations or scale != 1):
        raise typer.BadParameter("--conversations and --scale need --traces")
    if traces and api is Api.CHAT:
        raise typer.BadParameter("--traces needs the tokens API")

    async def drive() -> Run:
        sizes = prompt_tokens, reply_tokens, tool_tokens
        workload = Workload(seed, agents, turns or Workload.turns, *sizes, gap)
        with turn_progress("bench", agents * workload.turns) as on_turn:
            return await run_workload(
                url,
                workload,
                model=model,
                api=api,
                api_key=api_key,
                timeout_seconds=timeout,
                on_turn=on_turn,
            )

    async def replay(folder: Path) -> Run:
        found = [dataclasses.replace(t, requests=t.requests[:turns]) for t in load_traces(folder)]
        async with connect(url, api_key, timeout) as client:
            name = model or await client.first_model()
            kept = fitting(found, scale, await client.max_tokens(name))
            if len(kept) < len(found):
                typer.echo(f"{len(found) - len(kept)} traces are too long for the model", err=True)
            kept = kept[:conversations]
            load = Replay(seed, agents, len(kept), scale, max_gap)
            with turn_progress("bench", sum(1 for t in kept for _ in t.all_requests())) as on_turn:
                return await replay_traces(client, name, load, kept, on_turn)

    with plain_errors():
        summary = summarize(asyncio.run(replay(traces) if traces else drive()))
    if as_json:
        typer.echo(json.dumps(dataclasses.asdict(summary), indent=2))
    else:
        Console().print(table({summary.model: summary}))
    if summary.cached_tokens is None:
        hint = "No cached tokens were reported. Start vLLM with --enable-prompt-tokens-details."
        typer.echo(hint, err=True)


def demo(
    agents: Annotated[int, typer.Option(min=3, max=32, help="The pool holds two.")] = 6,
    turns: Annotated[int, typer.Option(min=2, max=32, help="Turns for each agent.")] = 5,
) -> None:
    """Start vLLM with a small model and pool, and compare it with and without kvresume."""
    with plain_errors():
        run_demo(agents, turns)
