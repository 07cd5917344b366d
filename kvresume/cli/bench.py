"""``kvresume bench`` and ``kvresume demo``."""

import asyncio
import dataclasses
import json
import re
import secrets
from collections.abc import Collection
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from kvresume.cli.common import (
    DEFAULT_URL,
    ApiKey,
    AsJson,
    Model,
    StatusToken,
    Timeout,
    Url,
    plain_errors,
    positive,
)
from kvresume.tools.bench.agents import Replay, Workload
from kvresume.tools.bench.arms import Load, Server, digest
from kvresume.tools.bench.driver import Api, fitting
from kvresume.tools.bench.report import Summary, summarize, table
from kvresume.tools.bench.report_file import ReportError, ReportFile
from kvresume.tools.demo import run_demo
from kvresume.tools.traces import Trace
from kvresume.tools.traces.files import load_traces

DEFAULT_LOOPS = 3


def bench(
    url: Url = DEFAULT_URL,
    model: Model = None,
    agents: Annotated[int, typer.Option(min=1, help="Conversations at once.")] = Workload.agents,
    turns: Annotated[
        int | None,
        typer.Option(min=1, help="Turns in each. Default: 6, three tool loops, or all of a trace."),
    ] = None,
    tool_calls: Annotated[
        int | None,
        typer.Option(
            min=0, help="Run tool loops of this many calls, each with a user's follow-up."
        ),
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
    status_url: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[NAME=]URL",
            help="kvresume's status port, to report bytes written. Name an arm's.",
        ),
    ] = None,
    status_token: StatusToken = None,
    timeout: Timeout = 600,
    as_json: AsJson = False,
    arm: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=URL", help="A named server, instead of URL. Repeat to compare."),
    ] = None,
    report: Annotated[
        Path | None, typer.Option(help="An HTML file to write, or a report to add these arms to.")
    ] = None,
) -> None:
    """Drive agents against an OpenAI-compatible server, and report speed and reuse."""
    seed = secrets.randbelow(10**9) if seed is None else seed
    if traces is None and (conversations or scale != 1):
        raise typer.BadParameter("--conversations and --scale need --traces")
    if traces and api is Api.CHAT:
        raise typer.BadParameter("--traces needs the tokens API")
    if tool_calls is not None:
        if traces or api is Api.TOKENS:
            raise typer.BadParameter("--tool-calls can't go with --traces or --api tokens")
        turns = turns or DEFAULT_LOOPS * (tool_calls + 1)

    if arm and url != DEFAULT_URL:
        raise typer.BadParameter("give a URL or --arm, not both")
    urls = _named_urls("--arm", arm) if arm else {None: url}
    status_urls = _status_urls(status_url or [], urls)
    servers = [
        Server(name, one, model, api_key, timeout, status_urls.get(name), status_token)
        for name, one in urls.items()
    ]

    async def plan() -> tuple[Load, list[Trace]]:
        recorded = load_traces(traces) if traces else []
        for server in servers:  # a wrong URL shows before any arm has run
            await server.check()
        if traces is None:
            sizes = prompt_tokens, reply_tokens, tool_tokens, gap, tool_calls
            return Load(Workload(seed, agents, turns or Workload.turns, *sizes)), []
        found = [dataclasses.replace(t, requests=t.requests[:turns]) for t in recorded]
        lengths = [await server.max_tokens() for server in servers]
        kept = fitting(found, scale, min(filter(None, lengths), default=None))
        if len(kept) < len(found):
            typer.echo(f"{len(found) - len(kept)} traces are too long for the model", err=True)
        kept = kept[:conversations]
        replay = Replay(seed, agents, len(kept), scale, max_gap)
        return Load(replay=replay, traces=digest(kept)), kept

    summaries: dict[str, Summary] = {}
    with plain_errors(ReportError):
        file = ReportFile(report) if report else None
        load, kept = asyncio.run(plan())
        api = file.check(load, api) if file else api
        for server in servers:
            run = asyncio.run(server.run(load, kept, api))
            api = run.api  # sizes are tokens in one API and words in the other
            summaries[server.name or run.model] = summarize(run)
            if file:
                typer.echo(file.add(server.name, load, run), err=True)
    _show(summaries, as_json=as_json, by_name=bool(arm))


def _named_urls(flag: str, given: list[str]) -> dict[str | None, str]:
    urls: dict[str | None, str] = {}
    for text in given:
        if not (parts := re.fullmatch(r"(.+?)=(https?://.+)", text, re.DOTALL)):
            raise typer.BadParameter(f"{flag} {text!r} isn't NAME=http://HOST:PORT")
        if parts[1] in urls:
            raise typer.BadParameter(f"{flag} names {parts[1]!r} twice")
        urls[parts[1]] = parts[2]
    return urls


def _status_urls(given: list[str], arms: Collection[str | None]) -> dict[str | None, str]:
    if None in arms:
        if len(given) > 1:
            raise typer.BadParameter("one server has one --status-url")
        if given and not given[0].startswith(("http://", "https://")):
            raise typer.BadParameter(f"--status-url {given[0]!r} isn't http://HOST:PORT")
        return {None: given[0]} if given else {}
    urls = _named_urls("--status-url", given)
    for name in urls:
        if name not in arms:
            raise typer.BadParameter(f"--status-url names {name!r}, but no --arm does")
    return urls


def _show(summaries: dict[str, Summary], *, as_json: bool, by_name: bool) -> None:
    if as_json:
        figures = {name: dataclasses.asdict(summary) for name, summary in summaries.items()}
        typer.echo(json.dumps(figures if by_name else next(iter(figures.values())), indent=2))
    else:
        Console().print(table(summaries))
    for name, summary in summaries.items():
        if summary.cached_tokens is None:
            hint = "No cached tokens were reported. Start vLLM with --enable-prompt-tokens-details."
            typer.echo(f"{name}: {hint}" if by_name else hint, err=True)


def demo(
    agents: Annotated[int, typer.Option(min=3, max=32, help="The pool holds two.")] = 6,
    turns: Annotated[int, typer.Option(min=2, max=32, help="Turns for each agent.")] = 5,
) -> None:
    """Start vLLM with a small model and pool, and compare it with and without kvresume."""
    with plain_errors():
        run_demo(agents, turns)
