"""Runs the agents against a server, all at once."""

import asyncio
import dataclasses
import time
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum

from kvresume.bench.agents import ChatAgent, TokenAgent, Workload
from kvresume.client import Client, ServerError, connect

_AGENTS: dict[str, type[TokenAgent | ChatAgent]] = {"tokens": TokenAgent, "chat": ChatAgent}


class Api(StrEnum):
    AUTO = "auto"
    TOKENS = "tokens"
    CHAT = "chat"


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


async def _turn(
    client: Client, agent: TokenAgent | ChatAgent, model: str, reply_tokens: int
) -> Turn:
    body = {"model": model, "max_tokens": reply_tokens, "temperature": 0, **agent.request()}
    started = time.perf_counter()
    answer = await client.call(agent.path, body)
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
        raise ServerError(f"/v1/{agent.path} left a field out of its answer: {error}") from None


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
    async with connect(url, api_key, timeout_seconds) as client:
        name = model or await client.first_model()
        chosen = await _warm_up(client, name, api, workload)

        async def converse(index: int) -> list[Turn]:
            agent = _AGENTS[chosen](workload, index)
            turns: list[Turn] = []
            for _ in range(workload.turns):
                await asyncio.sleep(workload.gap_seconds if turns else 0)
                turns.append(await _turn(client, agent, name, workload.reply_tokens))
                on_turn()
            return turns

        started = time.perf_counter()
        try:
            async with asyncio.TaskGroup() as group:
                agents = [group.create_task(converse(index)) for index in range(workload.agents)]
        except* ServerError as errors:
            raise errors.exceptions[0] from None
        seconds = time.perf_counter() - started
    return Run(name, chosen, workload, seconds, [agent.result() for agent in agents])


async def _warm_up(client: Client, model: str, api: Api, workload: Workload) -> Api:
    """One short, untimed turn. It also shows whether the server takes token ids."""
    short = dataclasses.replace(workload, prompt_tokens=8)
    if api is not Api.CHAT:
        try:
            await _turn(client, TokenAgent(short, -1), model, 2)
            return Api.TOKENS
        except ServerError:
            if api is Api.TOKENS:
                raise
    await _turn(client, ChatAgent(short, -1), model, 2)
    return Api.CHAT
