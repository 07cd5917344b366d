"""What happened to each recent request, for ``kvresume explain`` and the live page."""

import itertools
import re
from collections import deque
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

from kvresume.bridge.accounting import SaveOutcome, TokenSources
from kvresume.bridge.conversations import Conversation
from kvresume.bridge.keys import conversation_name
from kvresume.bridge.reasons import ADVICE, Span

if TYPE_CHECKING:
    from kvresume.bridge.explain.transcripts import Overlap, Transcript

MAX_RECORDS = 4096
MAX_EVENTS = 32
MAX_ID_CHARACTERS = 256
MAX_LISTED = 50
PHASES = ("lookup", "wait", "copy")
"""The events that last until the next one."""


@dataclass
class Saved:
    """How far a request's tokens got into the store."""

    num_tokens: int = 0
    num_pending: int = 0
    why_not: str | None = None
    """Why its last checkpoint wasn't stored whole."""
    lacks_reply: bool = False


@dataclass(eq=False)
class Record:
    """The explaining thread writes a record, and any thread may read it."""

    request_id: str
    conversation: Conversation
    turn: int
    prompt_tokens: int
    arrived_at: float
    events: list[tuple[float, str, str]] = field(default_factory=list)
    first_at: dict[str, float] = field(default_factory=dict)
    """When each kind of event first happened, which a long timeline may have dropped."""
    state: str = "queued"
    session_id: str | None = None
    tokens: TokenSources | None = None
    spans: list[Span] = field(default_factory=list)
    saved: Saved = field(default_factory=Saved)
    transcript: "Transcript | None" = None
    """This and ``overlap`` last until the request ends."""
    overlap: "Overlap | None" = None

    def __post_init__(self) -> None:
        self.request_id = self.request_id[:MAX_ID_CHARACTERS]

    def note(self, now: float, event: str, detail: str = "") -> None:
        if len(self.events) == MAX_EVENTS:
            del self.events[MAX_EVENTS // 2]  # its start and its end say the most
        self.events.append((now, event, detail))
        self.first_at.setdefault(event, now)

    def gave_token(self, now: float) -> None:
        self.first_at.setdefault("token", now)

    def save_began(self) -> None:
        self.saved.num_pending += 1

    def reply_skipped(self) -> None:
        self.saved.lacks_reply = True

    def save_ended(self, now: float, outcome: SaveOutcome, num_tokens: int) -> None:
        """``num_tokens`` is 0 if there was room for only part of the checkpoint."""
        saved = self.saved
        saved.num_pending -= 1
        if num_tokens and outcome in (SaveOutcome.PUBLISHED, SaveOutcome.ALREADY_STORED):
            saved.num_tokens, saved.why_not = max(saved.num_tokens, num_tokens), None
        else:
            saved.why_not = SaveOutcome.OUTRANKED if outcome is SaveOutcome.PUBLISHED else outcome
        detail = f"no: {saved.why_not}" if saved.why_not else f"{num_tokens} tokens"
        self.note(now, "checkpoint", detail)

    def phase_seconds(self) -> dict[str, float]:
        seconds: dict[str, float] = {}
        for (start, event, _), (end, _, _) in itertools.pairwise(self.events):
            if event == "admitted":
                break
            if event in PHASES:
                seconds[event] = seconds.get(event, 0) + end - start
        return seconds

    def brief(self, now: float) -> dict[str, Any]:
        return {
            "request_id": self.request_id,
            "conversation": self.conversation.name,
            "turn": self.turn + 1,
            "state": self.state,
            "age_seconds": round(now - self.arrived_at, 3),
            "admitted_seconds": self._seconds_until("admitted"),
            "first_token_seconds": self._seconds_until("token"),
            "ended_seconds": self._seconds_until(self.state),  # only an end is also an event
            "prompt_tokens": self.prompt_tokens,
            "tokens": self.tokens and asdict(self.tokens),
            "recomputed": [asdict(span) | {"advice": ADVICE[span.reason]} for span in self.spans],
        }

    def explain(self, now: float) -> dict[str, Any]:
        timeline = [
            {"seconds": round(at - self.arrived_at, 4), "event": event, "detail": detail}
            for at, event, detail in list(self.events)
        ]
        return self.brief(now) | {"timeline": timeline}

    def _seconds_until(self, event: str) -> float | None:
        at = self.first_at.get(event)
        return None if at is None else round(at - self.arrived_at, 4)


class History:
    """The latest records. The explaining thread writes them, and any thread may read them."""

    def __init__(self) -> None:
        self.records: deque[Record] = deque(maxlen=MAX_RECORDS)
        self.unmetered: deque[dict[str, float]] = deque(maxlen=MAX_RECORDS)
        """Each admitted request's seconds by phase, until the metrics take them."""

    def explain(self, client_id: str, now: float) -> list[dict[str, Any]]:
        """The requests with that id, or else all turns of the conversations with that name."""
        # vLLM adds a choice's number, the API's prefix, a prompt's number and random digits.
        wanted = re.escape(client_id[:MAX_ID_CHARACTERS])
        pattern = re.compile(rf"(\d+_)?(chatcmpl-|cmpl-)?{wanted}([-_]\d{{1,5}})?(-[0-9a-f]{{8}})?")
        found = [record for record in list(self.records) if pattern.fullmatch(record.request_id)]
        return [record.explain(now) for record in found or self.find(conversation=client_id)]

    def find(self, *, conversation: str = "", reason: str = "", text: str = "") -> list[Record]:
        """The records that meet any condition given, oldest first.

        ``text`` is a part of a request's id or of its conversation's name, in either case.
        """
        name, text = conversation_name(conversation), text.casefold()
        return [
            record
            for record in list(self.records)
            if record.conversation.name == name
            or (reason and any(span.reason == reason for span in record.spans))
            or (text and text in f"{record.request_id}\n{record.conversation.name}".casefold())
        ]

    def latest(self, now: float) -> dict[str, Any]:
        conversations: dict[str | int, Record] = {}
        misses: list[Record] = []
        for record in reversed(list(self.records)):
            if len(conversations) < MAX_LISTED:
                conversations.setdefault(record.session_id or record.conversation.id, record)
            if record.spans and len(misses) < MAX_LISTED:
                misses.append(record)
        return {
            "latest_turns": [record.brief(now) for record in conversations.values()],
            "latest_misses": [record.brief(now) for record in misses],
        }
