"""The ``kvresume`` command."""

import asyncio
import dataclasses
import json
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer
from rich.console import Console

from kvresume.bench.agents import Workload
from kvresume.bench.driver import Api, BenchError, run_workload
from kvresume.bench.report import summarize, table, turn_progress
from kvresume.demo import run_demo
from kvresume.launch import LaunchError

app = typer.Typer(
    help="Resume agents' conversations on vLLM from checkpoints in LMCache storage.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)


@contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except (BenchError, LaunchError) as error:
        typer.echo(f"kvresume: {error}", err=True)
        raise typer.Exit(1) from None


def _http_url(url: str) -> str:
    if not url.startswith(("http://", "https://")):
        raise typer.BadParameter("it must start with http:// or https://")
    return url


@app.command()
def bench(
    url: Annotated[
        str, typer.Argument(callback=_http_url, help="The server, with or without /v1.")
    ] = "http://127.0.0.1:8000",
    model: Annotated[str | None, typer.Option(help="Default: the first that it lists.")] = None,
    agents: Annotated[int, typer.Option(min=1, help="Conversations at once.")] = Workload.agents,
    turns: Annotated[int, typer.Option(min=1, help="Turns in each.")] = Workload.turns,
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
    seed: Annotated[
        int | None, typer.Option(help="Default: a new one, so that no earlier run is cached.")
    ] = None,
    api: Annotated[
        Api, typer.Option(help="Token ids need vLLM; chat works anywhere; auto tries both.")
    ] = Api.AUTO,
    api_key: Annotated[
        str | None, typer.Option(envvar="KVRESUME_API_KEY", help="Sent as a bearer token.")
    ] = None,
    timeout: Annotated[
        float, typer.Option(min=0.001, max=10**6, help="Seconds for each request.")
    ] = 600,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False,
) -> None:
    """Drive agents against an OpenAI-compatible server, and report speed and reuse."""
    seed = secrets.randbelow(10**9) if seed is None else seed
    workload = Workload(seed, agents, turns, prompt_tokens, reply_tokens, tool_tokens, gap)
    with _plain_errors(), turn_progress("bench", workload) as on_turn:
        run = run_workload(
            url,
            workload,
            model=model,
            api=api,
            api_key=api_key,
            timeout_seconds=timeout,
            on_turn=on_turn,
        )
        summary = summarize(asyncio.run(run))
    if as_json:
        typer.echo(json.dumps(dataclasses.asdict(summary), indent=2))
    else:
        Console().print(table({summary.model: summary}))
    if summary.cached_tokens is None:
        hint = "No cached tokens were reported. Start vLLM with --enable-prompt-tokens-details."
        typer.echo(hint, err=True)


@app.command()
def demo(
    agents: Annotated[int, typer.Option(min=3, max=32, help="The pool holds two.")] = 6,
    turns: Annotated[int, typer.Option(min=2, max=32, help="Turns for each agent.")] = 5,
) -> None:
    """Start vLLM with a small model and pool, and compare it with and without kvresume."""
    with _plain_errors():
        run_demo(agents, turns)
