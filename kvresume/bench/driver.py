"""Runs the agents against a server, all at once."""

import asyncio
import dataclasses
import json
import time
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import aiohttp

from kvresume.bench.agents import ChatAgent, TokenAgent, Workload

_AGENTS: dict[str, type[TokenAgent | ChatAgent]] = {"tokens": TokenAgent, "chat": ChatAgent}


class Api(StrEnum):
    AUTO = "auto"
    TOKENS = "tokens"
    CHAT = "chat"


class BenchError(Exception):
    """A request failed, so there is no valid result."""


@dataclass(frozen=True)
class Turn:
    prompt_tokens: int
    reply_tokens: int
    cached_tokens: int | None
    """None if the server doesn't say."""
    restored_tokens: int | None
    """None if the server doesn't run kvresume."""
    seconds: float
    reply: list[int] | str


@dataclass(frozen=True)
class Run:
    model: str
    api: Api
    workload: Workload
    seconds: float
    turns: list[list[Turn]]
    """By agent."""


class _Server:
    def __init__(self, session: aiohttp.ClientSession, url: str) -> None:
        self._session = session
        self._base = url.rstrip("/").removesuffix("/v1") + "/v1/"

    async def call(self, path: str, body: dict[str, Any] | None = None) -> Any:
        method = "POST" if body else "GET"
        try:
            async with self._session.request(method, self._base + path, json=body) as response:
                if not response.ok:
                    text = await response.text(errors="replace")
                    raise BenchError(f"/v1/{path} answered {response.status}: {text[:500]}")
                return await response.json(content_type=None)
        except TimeoutError:
            seconds = self._session.timeout.total
            raise BenchError(f"/v1/{path} didn't answer within {seconds:g} s") from None
        except json.JSONDecodeError:
            raise BenchError(f"/v1/{path} didn't answer with JSON") from None
        except (aiohttp.ClientError, ValueError) as error:
            raise BenchError(f"the request for /v1/{path} failed: {error}") from None

    async def first_model(self) -> str:
        try:
            return str((await self.call("models"))["data"][0]["id"])
        except (LookupError, TypeError):
            raise BenchError("/v1/models lists no model: name one with --model") from None

    async def turn(self, agent: TokenAgent | ChatAgent, model: str, reply_tokens: int) -> Turn:
        body = {"model": model, "max_tokens": reply_tokens, "temperature": 0, **agent.request()}
        started = time.perf_counter()
        answer = await self.call(agent.path, body)
        seconds = time.perf_counter() - started
        try:
            usage = answer["usage"]
            ours = (answer.get("kv_transfer_params") or {}).get("kvresume", {})
            return Turn(
                int(usage["prompt_tokens"]),
                int(usage["completion_tokens"]),
                (usage.get("prompt_tokens_details") or {}).get("cached_tokens"),
                ours.get("restored_tokens"),
                seconds,
                agent.hear(answer["choices"][0]),
            )
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise BenchError(f"/v1/{agent.path} left a field out of its answer: {error}") from None


async def run_workload(
    url: str,
    workload: Workload,
    *,
    model: str | None = None,
    api: Api = Api.AUTO,
    api_key: str | None = None,
    timeout_seconds: float = 600,
    on_turn: Callable[[], None] = lambda: None,
) -> Run:
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
        timeout=aiohttp.ClientTimeout(total=timeout_seconds),
    ) as session:
        server = _Server(session, url)
        name = model or await server.first_model()
        chosen = await _warm_up(server, name, api, workload)

        async def converse(index: int) -> list[Turn]:
            agent = _AGENTS[chosen](workload, index)
            turns: list[Turn] = []
            for _ in range(workload.turns):
                await asyncio.sleep(workload.gap_seconds if turns else 0)
                turns.append(await server.turn(agent, name, workload.reply_tokens))
                on_turn()
            return turns

        started = time.perf_counter()
        try:
            async with asyncio.TaskGroup() as group:
                agents = [group.create_task(converse(index)) for index in range(workload.agents)]
        except* BenchError as errors:
            raise errors.exceptions[0] from None
        seconds = time.perf_counter() - started
    return Run(name, chosen, workload, seconds, [agent.result() for agent in agents])


async def _warm_up(server: _Server, model: str, api: Api, workload: Workload) -> Api:
    """One short, untimed turn. It also shows whether the server takes token ids."""
    short = dataclasses.replace(workload, prompt_tokens=8)
    if api is not Api.CHAT:
        try:
            await server.turn(TokenAgent(short, -1), model, 2)
            return Api.TOKENS
        except BenchError:
            if api is Api.TOKENS:
                raise
    await server.turn(ChatAgent(short, -1), model, 2)
    return Api.CHAT
