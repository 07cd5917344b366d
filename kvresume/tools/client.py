"""A client for an OpenAI-compatible server, whose errors say what went wrong."""

import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlencode

import aiohttp

# Past the special tokens, and inside the vocabulary, of any usual model.
TOKEN_IDS = range(1000, 20000)


class ServerError(Exception):
    """A request failed, so there is no valid result."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status
        """The HTTP status, if the server answered with an error."""


@dataclass(repr=False)  # the headers have keys
class Client:
    _session: aiohttp.ClientSession
    _base: str
    _headers: dict[str, str]
    _status_headers: dict[str, str]

    async def call(self, path: str, body: dict[str, Any] | None = None) -> Any:
        return await self._request(self._base + path, f"/v1/{path}", body, self._headers)

    async def status(
        self, url: str, route: str = "status", query: dict[str, str] | None = None
    ) -> Any:
        """Ask the connector's status port. That is another server, so it gets no API key."""
        encoded = urlencode(query or {}, errors="surrogateescape")  # arguments needn't be UTF-8
        target = f"{url.rstrip('/').removesuffix('/status')}/{route}?{encoded}"
        return await self._request(target, f"/{route}", None, self._status_headers)

    async def first_model(self) -> str:
        try:
            return str((await self.call("models"))["data"][0]["id"])
        except (LookupError, TypeError):
            raise ServerError("/v1/models lists no model: name one with --model") from None

    async def max_tokens(self, model: str) -> int | None:
        """The model's length, which only vLLM lists."""
        try:
            cards = (await self.call("models"))["data"]
            return int(next(card for card in cards if card["id"] == model)["max_model_len"])
        except (LookupError, TypeError, ValueError, StopIteration):
            return None

    async def _request(self, url: str, name: str, body: Any, headers: dict[str, str]) -> Any:
        method = "POST" if body else "GET"
        try:
            async with self._session.request(method, url, json=body, headers=headers) as response:
                if not response.ok:
                    text = await response.text(errors="replace")
                    message = f"{name} answered {response.status}: {text[:500]}"
                    raise ServerError(message, response.status)
                return await response.json(content_type=None)
        except TimeoutError:
            seconds = self._session.timeout.total
            raise ServerError(f"{name} didn't answer within {seconds:g} s") from None
        except json.JSONDecodeError:
            raise ServerError(f"{name} didn't answer with JSON") from None
        except (aiohttp.ClientError, ValueError) as error:
            raise ServerError(f"the request for {name} failed: {error}") from None


@asynccontextmanager
async def connect(
    url: str,
    api_key: str | None,
    timeout_seconds: float,
    data_parallel_rank: int | None = None,
    status_token: str | None = None,
) -> AsyncIterator[Client]:
    headers = _bearer(api_key)
    if data_parallel_rank is not None:
        headers["X-data-parallel-rank"] = str(data_parallel_rank)
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(total=timeout_seconds),
    ) as session:
        base = url.rstrip("/").removesuffix("/v1") + "/v1/"
        yield Client(session, base, headers, _bearer(status_token))


def _bearer(token: str | None) -> dict[str, str]:
    return {"Authorization": f"Bearer {token}"} if token else {}
