"""What an engine wrote to its store, beside what that reused and saved, from its status port."""

import asyncio
import time
from dataclasses import dataclass
from typing import Any

from kvresume.tools.client import Client, ServerError

CACHED_SOURCES = ("gpu", "host", "store")
SETTLE_SECONDS = 10.0
"""With other traffic, an engine may never be without a pending save."""


@dataclass(frozen=True)
class Writes:
    saved_bytes: int
    reused_tokens: int
    prefill_saved_seconds: float | None = None
    """This and the next are estimates, and None if the engine has measured no rate."""
    prefill_lost_seconds: float | None = None

    @classmethod
    def of(cls, status: Any) -> "Writes":
        """Since the engine's start."""
        reused_tokens = sum(int(status["tokens"][source]) for source in CACHED_SOURCES)
        prefill = status["prefill_estimate"]
        seconds = float(prefill["saved_seconds"]), float(prefill["lost_seconds"])
        known = seconds if prefill["tokens_per_second"] else (None, None)
        return cls(int(status["saved_bytes"]), reused_tokens, *known)

    def since(self, earlier: "Writes") -> "Writes":
        return Writes(
            self.saved_bytes - earlier.saved_bytes,
            self.reused_tokens - earlier.reused_tokens,
            _gain(self.prefill_saved_seconds, earlier.prefill_saved_seconds),
            _gain(self.prefill_lost_seconds, earlier.prefill_lost_seconds),
        )

    @property
    def bytes_per_reused_token(self) -> float | None:
        return self.saved_bytes / self.reused_tokens if self.reused_tokens > 0 else None


def _gain(seconds: float | None, earlier_seconds: float | None) -> float | None:
    return None if seconds is None else seconds - (earlier_seconds or 0)


async def read_writes(client: Client, status_url: str) -> Writes:
    """Waits for the saves in flight, since their bytes count only once they are published."""
    deadline = time.monotonic() + SETTLE_SECONDS
    while True:
        status = await client.status(status_url)
        try:
            if not status["enabled"]:
                reason = status["off_reason"] or "the engine is starting"
                raise ServerError(f"/status says that checkpoints are off: {reason}")
            if not status["saves_pending"] or time.monotonic() > deadline:
                return Writes.of(status)
        except (LookupError, TypeError, ValueError):
            raise ServerError(f"{status_url} isn't kvresume's status port") from None
        await asyncio.sleep(0.05)
