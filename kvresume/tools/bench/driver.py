"""Runs made-up agents or recorded conversations against a server."""

import asyncio
import dataclasses
import itertools
import time
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, TypeVar, cast

from kvresume.tools.bench.agents import Agent, ChatAgent, Replay, TokenAgent, Workload
from kvresume.tools.bench.tool_loops import ToolAgent
from kvresume.tools.bench.writes import Writes, read_writes
from kvresume.tools.client import Client, ServerError, connect
from kvresume.tools.traces import Trace, TraceError
from kvresume.tools.traces.prompts import Prompts

T = TypeVar("T")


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
    reusable_tokens: int = 0
    """The prompt's tokens whose KV an earlier turn computed."""


@dataclass(frozen=True)
class Run:
    model: str
    api: Api
    workload: Workload | Replay
    seconds: float
    turns: list[list[Turn]]
    """By conversation."""
    writes: Writes | None = None
    """None without a status URL."""


async def take_turn(client: Client, agent: Agent, model: str, reply_tokens: int) -> Turn:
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
            *agent.hear(answer),
        )
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise ServerError(f"/v1/{agent.path} left a field out of its answer: {error}") from None


async def run_workload(
    url: str,
    workload: Workload,
    api: Api = Api.AUTO,
    on_turn: Callable[[], None] = lambda: None,
    status_url: str | None = None,
) -> Run:
    """Drive the first model of a server that needs no key."""
    async with connect(url, None, 600) as client:
        return await drive(client, await client.first_model(), workload, api, on_turn, status_url)


async def drive(
    client: Client,
    model: str,
    workload: Workload,
    api: Api,
    on_turn: Callable[[], None],
    status_url: str | None = None,
) -> Run:
    api = await warm_up(client, model, api, workload)

    async def converse(index: int) -> list[Turn]:
        agent = _agent(workload, api, index)
        turns: list[Turn] = []
        for _ in range(workload.turns):
            await asyncio.sleep(workload.gap_seconds if turns else 0)
            turns.append(await take_turn(client, agent, model, workload.reply_tokens))
            on_turn()
        return turns

    turns, seconds, writes = await _measure(client, status_url, converse, workload.agents)
    return Run(model, api, workload, seconds, turns, writes)


def _agent(workload: Workload, api: Api, index: int) -> Agent:
    if api is Api.TOKENS:
        return TokenAgent(workload, index)
    return (ChatAgent if workload.tool_calls is None else ToolAgent)(workload, index)


async def _measure(
    client: Client,
    status_url: str | None,
    agent: Callable[[int], Coroutine[Any, Any, T]],
    agents: int,
) -> tuple[list[T], float, Writes | None]:
    """Run the agents at once. Returns their results, their seconds, and what the engine wrote."""
    before = await read_writes(client, status_url) if status_url else None
    started = time.perf_counter()
    results = await all_of([agent(index) for index in range(agents)])
    seconds = time.perf_counter() - started
    if not (status_url and before):
        return results, seconds, None
    return results, seconds, (await read_writes(client, status_url)).since(before)


def fitting(traces: Sequence[Trace], scale: float, max_tokens: int | None) -> list[Trace]:
    """The traces that fit the model's length. Scaling leaves a prompt and a reply a token each."""
    kept = [t for t in traces if max_tokens is None or t.peak_tokens * scale + 2 <= max_tokens]
    if not kept:
        assert max_tokens
        most = (max_tokens - 2) / max(trace.peak_tokens for trace in traces)
        raise TraceError(
            f"no conversation fits the model's {max_tokens} tokens: "
            f"all would with --scale {most * 0.95:.2g}"
        )
    return kept


async def replay_traces(
    client: Client,
    model: str,
    replay: Replay,
    traces: Sequence[Trace],
    on_turn: Callable[[], None],
    status_url: str | None = None,
) -> Run:
    conversations: list[list[Turn]] = []
    queue, numbers = iter(traces), itertools.count()

    async def converse(trace: Trace) -> None:
        prompts = Prompts(trace.block_tokens, replay.scale, (replay.seed, next(numbers)))
        speaker = TokenAgent(Workload(replay.seed, prompt_tokens=0, tool_tokens=0), 0)
        turns: list[Turn] = []
        conversations.append(turns)
        for request in trace.requests:
            gap_seconds = min(request.gap_seconds, replay.max_gap_seconds) if turns else 0
            await all_of([asyncio.sleep(gap_seconds), *map(converse, request.subagents)])
            planned = prompts.turn(request)
            speaker.tokens = planned.prompt
            turn = await take_turn(client, speaker, model, planned.reply_tokens)
            prompts.hear(cast(list[int], turn.reply))
            turns.append(dataclasses.replace(turn, reusable_tokens=planned.reusable_tokens))
            on_turn()

    async def agent(_: int) -> None:
        for trace in queue:
            await converse(trace)

    await warm_up(client, model, Api.TOKENS, Workload(replay.seed))
    _, seconds, writes = await _measure(client, status_url, agent, min(replay.agents, len(traces)))
    return Run(model, Api.TOKENS, replay, seconds, conversations, writes)


async def all_of(coroutines: Sequence[Coroutine[Any, Any, T]]) -> list[T]:
    """Run the coroutines at once. The first failed request ends them all."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(coroutine) for coroutine in coroutines]
    except* ServerError as errors:
        raise errors.exceptions[0] from None
    return [task.result() for task in tasks]


async def warm_up(client: Client, model: str, api: Api, workload: Workload) -> Api:
    """One short, untimed turn. It also shows whether the server takes token ids."""
    short = dataclasses.replace(workload, prompt_tokens=8)
    if api is not Api.CHAT and workload.tool_calls is None:
        try:
            await take_turn(client, TokenAgent(short, -1), model, 2)
            return Api.TOKENS
        except ServerError:
            if api is Api.TOKENS:
                raise
    await take_turn(client, _agent(short, Api.CHAT, -1), model, 2)
    return Api.CHAT
