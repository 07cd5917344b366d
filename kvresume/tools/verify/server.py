"""The engine under test: what it is like, and the requests that a verification sends it."""

import asyncio
import math
import random
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from kvresume.bridge.layout import Group, Kind, Layout, blocks_for
from kvresume.tools.client import TOKEN_IDS, Client, ServerError
from kvresume.tools.verify.distance import Continuation

TOP_LOGPROBS = 20
"""The most that vLLM gives by default."""
SAVE_SECONDS = 30.0
_FILLER_TOKENS = 8192
_FILLERS_AT_ONCE = 4
_NOT_JSON = "Out of range float values"
"""vLLM answers with this error of Python's encoder when a logprob is NaN."""


class Tier(StrEnum):
    HOST = "host"
    STORE = "store"


class NotANumberError(ServerError):
    pass


@dataclass(frozen=True)
class Answer:
    continuation: Continuation
    restored_tokens: int
    store_tokens: int
    cached_tokens: int | None


@dataclass(frozen=True)
class Server:
    client: Client
    status_url: str
    model: str
    max_tokens: int
    layout: Layout
    has_exact_prompts: bool
    pool_blocks: int
    tiers: list[Tier]
    """The tiers that keep checkpoints."""

    @classmethod
    async def describe(cls, client: Client, status_url: str, model: str | None) -> "Server":
        status, models = await client.status(status_url), await client.call("models")
        try:
            if not status["enabled"]:
                raise ServerError(f"checkpoints are off: {status['off_reason']}")
            first, layout = models["data"][0], status["layout"]
            groups = tuple(
                Group(Kind(group["kind"]), group["block_tokens"], group["reach_tokens"])
                for group in layout["groups"]
            )
            kept = {
                Tier.HOST: status["host_memory"]["mode"] == "cache",
                Tier.STORE: status["store"]["kind"] != "memory",
            }
            return cls(
                client,
                status_url,
                model or first["id"],
                int(first["max_model_len"]),
                Layout(groups, page_bytes=(), is_exact=layout["exact"]),
                layout["exact_prompts"],
                layout["pool_blocks"],
                [tier for tier in Tier if kept[tier]],
            )
        except (LookupError, TypeError, ValueError) as error:
            raise ServerError(f"this isn't vLLM with kvresume's status: no {error}") from None

    async def complete(
        self, prompt: list[int], num_tokens: int, salt: str | None = None, **hints: object
    ) -> Answer:
        """A request without a salt gets a new one, so it finds nothing cached and saves nothing."""
        body = {
            "model": self.model,
            "prompt": prompt,
            "max_tokens": num_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "logprobs": TOP_LOGPROBS,
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
            "cache_salt": salt or secrets.token_hex(16),
            "kv_transfer_params": {"kvresume": {"save": salt is not None, **hints}},
        }
        try:
            answer = await self.client.call("completions", body)
        except ServerError as error:
            if _NOT_JSON in str(error):
                raise NotANumberError("the engine computed a logprob that isn't a number") from None
            raise
        try:
            choice, ours = answer["choices"][0], answer["kv_transfer_params"]["kvresume"]
            continuation = Continuation(choice["token_ids"], choice["logprobs"]["top_logprobs"])
            cached = (answer["usage"].get("prompt_tokens_details") or {}).get("cached_tokens")
            if not len(continuation.tokens) == len(continuation.logprobs) == num_tokens:
                raise ServerError(f"the engine didn't answer with {num_tokens} tokens")
            return Answer(continuation, ours["restored_tokens"], ours["store_tokens"], cached)
        except (LookupError, TypeError, AttributeError) as error:
            text = f"the answer has no {error}. Does this engine run kvresume?"
            raise ServerError(text) from None

    async def tokens_from(self, tier: Tier) -> int:
        return int((await self._status())["tokens"][tier])

    async def let_saves_end(self) -> None:
        """Other traffic can keep some pending for ever, so this gives up in time."""
        deadline = asyncio.get_running_loop().time() + SAVE_SECONDS
        while (await self._status()).get("saves_pending"):
            if asyncio.get_running_loop().time() > deadline:
                return
            await asyncio.sleep(0.05)

    async def evict_gpu(self, on_filler: Callable[[int, int], None]) -> None:
        """Run enough other prompts to overwrite every block. A cache reset would leave the bytes.

        ``on_filler`` is told a few times how many are done, and their total.
        """
        groups = [one for one in self.layout.groups if one.kind not in (Kind.RING, Kind.REPLAYED)]
        has_full = any(group.kind is Kind.FULL for group in groups)
        # Windows and states leave only their last blocks in vLLM's cache, however long the prompt.
        wanted = max(group.reach_tokens + group.block_tokens + 1 for group in groups)
        length = min(max(wanted, _FILLER_TOKENS * has_full), self.max_tokens - 1)
        total = blocks_for(self.pool_blocks, max(sum(_cached(g, length) for g in groups), 1)) + 1
        turn, done = asyncio.Semaphore(_FILLERS_AT_ONCE), 0

        async def fill() -> None:
            nonlocal done
            async with turn:
                await self.complete(random.choices(TOKEN_IDS, k=length), 1)
            done += 1
            if done % blocks_for(total, 4) == 0:
                on_filler(done, total)

        await asyncio.gather(*(fill() for _ in range(total)))

    async def _status(self) -> Any:
        return await self.client.status(self.status_url)


def _cached(group: Group, num_tokens: int) -> int:
    """The least blocks that a finished prompt leaves in vLLM's cache."""
    kept_tokens = {Kind.FULL: math.inf, Kind.WINDOW: group.reach_tokens}
    kept = min(num_tokens - 1, kept_tokens.get(group.kind, group.block_tokens))
    return int(kept) // group.block_tokens
