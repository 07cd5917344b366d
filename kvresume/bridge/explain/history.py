"""What happened to each recent request, for ``kvresume explain`` and the live page."""

import itertools
import re
from collections import deque
from dataclasses import asdict, dataclass, field
from enum import StrEnum, auto
from typing import TYPE_CHECKING, Any

from kvresume.bridge.accounting import SaveOutcome, TokenSources
from kvresume.bridge.conversations import Conversation
from kvresume.bridge.keys import conversation_name
from kvresume.bridge.reasons import ADVICE, TRIVIAL_TOKENS, Span

if TYPE_CHECKING:
    from kvresume.bridge.explain.transcripts import Overlap, Transcript

MAX_RECORDS = 4096
MAX_EVENTS = 32
MAX_ID_CHARACTERS = 256
MAX_LISTED = 50
PHASES = ("lookup", "wait", "copy")
"""The events that last until the next one."""
_ROUTES = "chatcmpl|cmpl|generate-tokens|generative-scoring|decision|transcribe|translate"
"""What vLLM's routes put before a client's id."""
_PARTS = r"[-_]\d{1,5}|-[0-9a-f]{16,32}-beam|-prefix|-fallback|-lang_detect"
"""What they put after it, for each of the engine's requests that serve the client's."""


class End(StrEnum):
    FINISHED = auto()
    ABORTED = auto()
    STOPPED = auto()  # vLLM's API server finds a stop string, and aborts as a client would
    FAILED = auto()


@dataclass
class Saved:
    """How far a request's tokens got into the store."""

    checkpoints: list[tuple[int, str | None]] = field(default_factory=list)
    """Each one's token count, and why it wasn't stored whole. ``Transcripts`` takes them."""
    num_pending: int = 0
    is_wanted: bool = True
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
    client_id: str | None = None
    """Its ``X-Request-Id``, on a route that doesn't make ``request_id`` from that."""
    reads_store: bool = False
    """It asked to bypass host memory."""
    comparison: dict[str, str | None] | None = None
    tokens: TokenSources | None = None
    spans: list[Span] = field(default_factory=list)
    saved: Saved = field(default_factory=Saved)
    transcript: "Transcript | None" = None
    """This and ``overlap`` last until the request ends."""
    overlap: "Overlap | None" = None

    def __post_init__(self) -> None:
        self.request_id = self.request_id[:MAX_ID_CHARACTERS]
        self.client_id = self.client_id and self.client_id[:MAX_ID_CHARACTERS]

    @property
    def is_trivial_miss(self) -> bool:
        return 0 < sum(span.end - span.start for span in self.spans) <= TRIVIAL_TOKENS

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

    def save_ended(
        self, now: float, outcome: SaveOutcome, num_tokens: int, *, is_whole: bool
    ) -> None:
        """``is_whole`` is False if there was room for only part of the checkpoint."""
        why_not: str | None = outcome
        if outcome in (SaveOutcome.PUBLISHED, SaveOutcome.ALREADY_STORED):
            why_not = None if is_whole else SaveOutcome.OUTRANKED
        self.saved.num_pending -= 1
        self.saved.checkpoints.append((num_tokens, why_not))
        self.note(now, "checkpoint", f"no: {why_not}" if why_not else f"{num_tokens} tokens")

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
            "compared_with": self.comparison,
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
        wanted = client_id[:MAX_ID_CHARACTERS]
        # vLLM's engine adds a choice's number in front, and random digits behind.
        pattern = re.compile(
            rf"(\d+_)?(({_ROUTES})-)?{re.escape(wanted)}({_PARTS}){{0,3}}(-[0-9a-f]{{8}})?"
        )
        found = [
            record
            for record in list(self.records)
            if record.client_id == wanted or pattern.fullmatch(record.request_id)
        ]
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
            if record.spans:
                misses.append(record)
        misses.sort(key=lambda record: record.is_trivial_miss)  # so that they bury no other
        return {
            "latest_turns": [record.brief(now) for record in conversations.values()],
            "latest_misses": [record.brief(now) for record in misses[:MAX_LISTED]],
        }
