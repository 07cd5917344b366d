"""An arm is one server's run of a load. Several servers get the same load, one after another."""

import dataclasses
import hashlib
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Annotated

import msgspec

from kvresume.tools.bench.agents import Replay, Workload
from kvresume.tools.bench.driver import Api, Run, Turn, drive, replay_traces
from kvresume.tools.bench.report import turn_progress
from kvresume.tools.bench.writes import Writes, read_writes
from kvresume.tools.client import Client, ServerError, connect
from kvresume.tools.traces import Trace

_NotEmpty = msgspec.Meta(min_length=1)


@dataclass(frozen=True)
class Load:
    """A workload, or a replay with a digest of its traces."""

    workload: Workload | None = None
    replay: Replay | None = None
    traces: str | None = None

    def __post_init__(self) -> None:
        if (self.workload is None) == (self.replay is None):
            raise ValueError("Expected a workload or a replay")

    @property
    def sizes(self) -> Workload | Replay:
        sizes = self.workload or self.replay
        assert sizes
        return sizes

    @property
    def fields(self) -> dict[str, object]:
        """What arms must share. Not the seed: a run with an old one may find its prompts stored."""
        fields = dataclasses.asdict(self.sizes) | {"traces": self.traces}
        return {name: value for name, value in fields.items() if name != "seed"}


@dataclass(frozen=True)
class Arm:
    name: str
    finished: str
    model: str
    api: Api
    load: Load
    seconds: Annotated[float, msgspec.Meta(gt=0)]
    turns: Annotated[list[Annotated[list[Turn], _NotEmpty]], _NotEmpty]
    writes: Writes | None = None

    @property
    def run(self) -> Run:
        return Run(self.model, self.api, self.load.sizes, self.seconds, self.turns, self.writes)


def arm_of(name: str, load: Load, run: Run) -> Arm:
    """The arm leaves out the replies, since a report gets passed around."""
    turns = [[dataclasses.replace(turn, reply="") for turn in agent] for agent in run.turns]
    finished = f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC"
    return Arm(name, finished, run.model, run.api, load, run.seconds, turns, run.writes)


def digest(traces: Sequence[Trace]) -> str:
    summed = hashlib.sha256()
    for trace in traces:
        for one in trace.all_requests():
            fields = one.prompt_tokens, one.reply_tokens, one.gap_seconds, list(one.block_ids)
            summed.update(msgspec.json.encode([trace.block_tokens, *fields]))
    return summed.hexdigest()[:12]


@dataclass
class Server:
    name: str | None
    """The arm's name, if the user gave one."""
    url: str
    model: str | None
    api_key: str | None
    timeout_seconds: float
    status_url: str | None = None
    status_token: str | None = None

    async def check(self) -> None:
        """Raises if a URL is wrong."""
        await self.find_model()
        if self.status_url:
            async with self._client() as client:
                await read_writes(client, self.status_url)

    async def find_model(self) -> str:
        async with self._client() as client:
            self.model = self.model or await client.first_model()
        return self.model

    async def max_tokens(self) -> int | None:
        model = await self.find_model()
        async with self._client() as client:
            return await client.max_tokens(model)

    async def run(self, load: Load, traces: Sequence[Trace], api: Api) -> Run:
        model, sizes = await self.find_model(), load.sizes
        if isinstance(sizes, Replay):
            total = sum(1 for trace in traces for _ in trace.all_requests())
        else:
            total = sizes.agents * sizes.turns
        with turn_progress(self.name or "bench", total) as on_turn:
            async with self._client() as client:
                if isinstance(sizes, Replay):
                    return await replay_traces(
                        client, model, sizes, traces, on_turn, self.status_url
                    )
                return await drive(client, model, sizes, api, on_turn, self.status_url)

    @asynccontextmanager
    async def _client(self) -> AsyncIterator[Client]:
        """Its errors name the arm."""
        try:
            async with connect(
                self.url, self.api_key, self.timeout_seconds, status_token=self.status_token
            ) as client:
                yield client
        except ServerError as error:
            raise ServerError(f"{self.name}: {error}" if self.name else str(error)) from None
