"""All that the scheduler's thread knows of one request."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from kvresume.bridge.conversations import Conversation
from kvresume.bridge.explain.history import Record
from kvresume.bridge.habits import Forecast
from kvresume.bridge.points import Point
from kvresume.bridge.turns import Turn

if TYPE_CHECKING:
    from kvresume.bridge.restore import Restore


@dataclass
class Run:
    """A request's time on the GPU, from an admission until it ends or is preempted."""

    namespace: bytes
    """The namespace that its KV is computed under."""
    admitted_at: float
    prefill_tokens: int
    branch_tokens: int
    """Where its prompt branches off one that is stored or on the GPU."""
    prompt_seconds: float
    """``EngineCosts.prompt_seconds`` at its admission."""
    stored_tokens: int
    """The length of the checkpoint that it had selected."""
    reply_edge_tokens: int
    """Its reply's edges up to here need no further checkpoint."""
    was_scheduled: bool = False
    """Until then, its blocks may be waiting for another connector's load."""
    saved_tokens: int = 0


@dataclass(eq=False)
class Request:
    """A request has a ``restore`` while it is queued, and a ``run`` once it is admitted.

    A preempted request gets a new restore. ``Bridge.close`` is the only way out.
    """

    id: str
    handle: Any
    """The engine's own request. The bridge never reads it."""
    conversation: Conversation
    record: Record
    """Only the explaining thread reads or writes the record."""
    turn: Turn
    forecast: Forecast
    points: list[Point]
    """Where to checkpoint its prompt."""
    restore: "Restore | None" = None
    run: Run | None = None
    order: tuple[int, int] = (0, 0)
    """Its place in the engine's queue. The lower goes first."""
    backfilled_blocks: int = 0
    """The blocks that it needed when it was last let past a waiter, or 0 if it passed none."""
    was_admitted: bool = False
    restored_tokens: int = 0
    """At its first admission, as its response reports."""
    store_tokens: int = 0
    """The part of the restored tokens that came from the store."""

    @property
    def stored_tokens(self) -> int:
        if self.run:
            return self.run.stored_tokens
        return self.restore.selected_tokens if self.restore else 0

    @property
    def saves_reply(self) -> bool:
        return self.conversation.hints.stores and self.forecast.reply_trim_tokens is not None
