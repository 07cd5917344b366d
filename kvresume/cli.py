"""The ``kvresume`` command."""

import asyncio
import dataclasses
import importlib.util
import json
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer
from rich.console import Console

from kvresume.bench.agents import Workload
from kvresume.bench.driver import Api, run_workload
from kvresume.bench.report import summarize, table, turn_progress
from kvresume.client import ServerError, connect
from kvresume.demo import run_demo
from kvresume.fragments import FragmentError, fragment_for, load_fragments, support_table
from kvresume.launch import NO_REPORTING, LaunchError
from kvresume.serve import printable, vllm_command
from kvresume.settings import SettingsError
from kvresume.verify import report
from kvresume.verify.engine import Engine, Tier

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
    except (FragmentError, LaunchError, ServerError, SettingsError) as error:
        typer.echo(f"kvresume: {error}", err=True)
        raise typer.Exit(1) from None


def _http_url(url: str) -> str:
    if not url.startswith(("http://", "https://")):
        raise typer.BadParameter("it must start with http:// or https://")
    return url


Url = Annotated[str, typer.Argument(callback=_http_url, help="The server, with or without /v1.")]
Model = Annotated[str | None, typer.Option(help="Default: the first that it lists.")]
ApiKey = Annotated[
    str | None, typer.Option(envvar="KVRESUME_API_KEY", help="Sent as a bearer token.")
]
Timeout = Annotated[float, typer.Option(min=0.001, max=10**6, help="Seconds for each request.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")]
DEFAULT_URL = "http://127.0.0.1:8000"


@app.command(context_settings={"allow_extra_args": True, "allow_interspersed_args": False})
def serve(
    context: typer.Context,
    model: Annotated[str, typer.Argument(help="A name on the Hub, or a folder.")],
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only print the command.")] = False,
) -> None:
    """Run vLLM with kvresume and the model's preset. Flags after MODEL are vLLM's, and win."""
    flags = [word for word in context.args if word != "--dry-run"]
    with _plain_errors():
        fragment = fragment_for(model, load_fragments())
        command = vllm_command(model, fragment, flags)
        if fragment:
            typer.echo(f"kvresume: {fragment.family}, tested: {fragment.tested}", err=True)
        else:
            typer.echo("kvresume: no preset for this model, so it gets the defaults", err=True)
        typer.echo(printable(command))
        if dry_run or flags != context.args:
            return
        if importlib.util.find_spec("vllm") is None:
            raise LaunchError("vLLM is not installed in this environment")
    os.execve(command[0], command, {**os.environ, **NO_REPORTING})


@app.command()
def models() -> None:
    """List the model families that have a preset, as a Markdown table."""
    typer.echo(support_table(load_fragments()))


@app.command()
def verify(
    url: Url = DEFAULT_URL,
    status_url: Annotated[
        str, typer.Option(callback=_http_url, help="The engine's kvresume status.")
    ] = "http://127.0.0.1:8377",
    tier: Annotated[
        list[Tier] | None, typer.Option(help="Where pages must come from. Default: each in turn.")
    ] = None,
    exact: Annotated[
        bool, typer.Option("--exact", help="The first case must match bit for bit.")
    ] = False,
    max_kl: Annotated[
        float | None, typer.Option(min=0, max=10**6, help="Default: 0.0025, or 0.03 with a window.")
    ] = None,
    prompt_tokens: Annotated[
        int, typer.Option(min=1, help="Rounded up to a block, and cut to the model's length.")
    ] = 2500,
    seed: Annotated[int, typer.Option(help="For the prompts' tokens.")] = 0,
    data_parallel_rank: Annotated[
        int | None, typer.Option(min=0, help="Send all to this rank. Give its status URL too.")
    ] = None,
    model: Model = None,
    api_key: ApiKey = None,
    timeout: Timeout = 600,
    as_json: AsJson = False,
) -> None:
    """Check that restored runs match uninterrupted ones. This empties the engine's GPU cache.

    The exit status is 0 for a pass, 1 for a failure, and 3 if the run proves nothing.
    """

    def say(tier: Tier, text: str) -> None:
        typer.echo(f"{tier}: {text}", err=True)

    async def run() -> report.Report:
        async with connect(url, api_key, timeout, data_parallel_rank) as client:
            return await report.verify(
                await Engine.describe(client, status_url, model),
                tier or [],
                prompt_tokens=prompt_tokens,
                seed=seed,
                max_kl=max_kl,
                exact=exact,
                say=say,
            )

    try:
        result = asyncio.run(run())
    except ServerError as error:
        result = report.Report(report.Verdict.INVALID, [str(error)])
    if as_json:
        typer.echo(json.dumps(dataclasses.asdict(result), indent=2))
    else:
        if result.rows:
            Console().print(report.table(result.rows))
        typer.echo("\n".join([*result.problems, report.conclusion(result)]))
    raise typer.Exit(report.EXIT_STATUS[result.verdict])


@app.command()
def bench(
    url: Url = DEFAULT_URL,
    model: Model = None,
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
    api_key: ApiKey = None,
    timeout: Timeout = 600,
    as_json: AsJson = False,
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
