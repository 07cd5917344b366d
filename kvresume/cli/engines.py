"""Asks the status ports of several engines at once."""

import asyncio
from collections.abc import Sequence
from typing import Any
from urllib.parse import urlsplit

import typer

from kvresume.cli.common import http_url
from kvresume.tools.client import ServerError, connect

TIMEOUT_SECONDS = 10
MAX_PORT = 65535


def status_urls(given: Sequence[str], num_ranks: int) -> list[str]:
    """Each data-parallel rank listens on the port after the previous rank's."""
    urls = []
    for url in map(http_url, given):
        urls.append(url.rstrip("/").removesuffix("/status"))
        if num_ranks > 1:
            urls += _later_ranks(urls[-1], num_ranks)
    return list(dict.fromkeys(urls))


def _later_ranks(url: str, num_ranks: int) -> list[str]:
    try:
        parts = urlsplit(url)
        port = parts.port
    except ValueError as error:
        raise typer.BadParameter(f"{url!r}: {error}") from None
    if port is None or port + num_ranks - 1 > MAX_PORT:
        limit = MAX_PORT - num_ranks + 1
        raise typer.BadParameter(f"with --ranks, {url!r} needs rank 0's port, of up to {limit}")
    host = parts.netloc.rpartition(":")[0]
    return [parts._replace(netloc=f"{host}:{port + rank}").geturl() for rank in range(1, num_ranks)]


def ask_all(urls: Sequence[str], token: str | None, route: str, **query: str) -> dict[str, Any]:
    """Returns each engine's answer, or the ``ServerError`` that came in its place."""

    async def ask(url: str) -> Any:
        try:
            async with connect(url, None, TIMEOUT_SECONDS, status_token=token) as client:
                answer = await client.status(url, route, query)
        except ServerError as error:
            return error
        return answer if _is_ours(route, answer) else ServerError("not kvresume's status port")

    async def gather() -> list[Any]:
        return await asyncio.gather(*map(ask, urls))

    return dict(zip(urls, asyncio.run(gather()), strict=True))


def _is_ours(route: str, answer: Any) -> bool:
    if route == "explain":
        return isinstance(answer, list) and all(
            isinstance(turn, dict) and "timeline" in turn for turn in answer
        )
    return isinstance(answer, dict) and "trend" in answer
