"""``kvresume status`` and ``kvresume explain``."""

import json
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from http import HTTPStatus
from typing import Annotated, Any

import typer
from rich.console import Console, Group
from rich.live import Live

from kvresume.bridge.keys import conversation_name
from kvresume.cli import turns
from kvresume.cli.common import DEFAULT_STATUS_URL, AsJson, StatusToken, plain
from kvresume.cli.engines import ask_all, status_urls
from kvresume.cli.overview import overviews
from kvresume.tools.client import ServerError

REFRESH_SECONDS = 2.0

StatusUrls = Annotated[
    list[str] | None,
    typer.Option(
        "--url",
        envvar="KVRESUME_STATUS_URL",
        help=f"The status port. Repeat it for several engines. Default: {DEFAULT_STATUS_URL}.",
    ),
]
Ranks = Annotated[
    int, typer.Option(min=1, max=512, help="Data-parallel ranks, on the ports from each URL's on.")
]


def status(
    given_urls: StatusUrls = None,
    ranks: Ranks = 1,
    token: StatusToken = None,
    watch: Annotated[bool, typer.Option("--watch", help="Refresh until Ctrl-C.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show engines' reuse, tiers, waiters and recomputes, as their live pages do."""
    urls = status_urls(given_urls or [DEFAULT_STATUS_URL], ranks)
    with suppress(KeyboardInterrupt):
        rounds = _rounds(urls, token)
        answers = next(rounds)
        _fail_if_the_only_engine_did(answers)
        if watch and as_json:
            while True:
                _fail_if_the_only_engine_did(answers)
                typer.echo(json.dumps(_as_json(answers)))
                answers = next(rounds)
        elif watch:
            with Live(auto_refresh=False) as screen:
                while True:  # past errors, as an engine may be restarting
                    screen.update(Group(*overviews(answers)), refresh=True)
                    answers = next(rounds)
        elif as_json:
            typer.echo(json.dumps(_as_json(answers), indent=2))
        else:
            Console().print(Group(*overviews(answers)))
        _fail_on(_errors(answers), with_urls=True)


def explain(
    id_or_name: Annotated[
        str, typer.Argument(help="A response's id, an X-Request-Id, or a conversation's name.")
    ],
    given_urls: StatusUrls = None,
    ranks: Ranks = 1,
    token: StatusToken = None,
    as_json: AsJson = False,
) -> None:
    """Show the sources and times of a recent request, or of all turns of a conversation."""
    urls = status_urls(given_urls or [DEFAULT_STATUS_URL], ranks)
    answers = ask_all(urls, token, "explain", id=id_or_name)
    errors, is_fleet = _errors(answers), len(urls) > 1
    found = [
        turn | ({"engine": url} if is_fleet else {})
        for url, answer in answers.items()
        if url not in errors
        for turn in answer
    ]
    if found:
        found.sort(key=lambda turn: -turn["age_seconds"])
        errors = {url: x for url, x in errors.items() if x.status != HTTPStatus.NOT_FOUND}
        name = conversation_name(id_or_name)
        if as_json:
            typer.echo(json.dumps(found, indent=2))
        elif all(turn["conversation"] == name != turn["request_id"] for turn in found):
            Console().print(Group(*turns.conversation(found)))
        else:
            parts = [part for turn in found for part in ("", *turns.explanation(turn))]
            Console().print(Group(*parts[1:]))
    _fail_on(errors, with_urls=is_fleet)


def _rounds(urls: Sequence[str], token: str | None) -> Iterator[dict[str, Any]]:
    while True:
        yield ask_all(urls, token, "live")
        time.sleep(REFRESH_SECONDS)


def _as_json(answers: Mapping[str, Any]) -> Any:
    if len(answers) == 1:
        return next(iter(answers.values()))
    return {**answers, **{url: {"error": str(error)} for url, error in _errors(answers).items()}}


def _errors(answers: Mapping[str, Any]) -> dict[str, ServerError]:
    return {url: answer for url, answer in answers.items() if isinstance(answer, ServerError)}


def _fail_if_the_only_engine_did(answers: Mapping[str, Any]) -> None:
    """With one engine there is nothing else to show."""
    if len(answers) == 1:
        _fail_on(_errors(answers), with_urls=False)


def _fail_on(errors: Mapping[str, ServerError], *, with_urls: bool) -> None:
    for url, error in errors.items():
        text = f"{url}: {error}" if with_urls else str(error)
        typer.echo(f"kvresume: {plain(text)}", err=True)
    if errors:
        raise typer.Exit(1)
