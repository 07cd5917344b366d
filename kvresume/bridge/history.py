"""What happened to each recent request, for ``kvresume explain`` and the live page."""

import itertools
import re
from collections import deque
from dataclasses import asdict, dataclass, field
from typing import Any

from kvresume.bridge.accounting import ADVICE, Reason, SaveOutcome, TokenSources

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


@dataclass(frozen=True)
class Span:
    """Prompt tokens that were recomputed."""

    reason: Reason
    start: int
    end: int
    detail: str


@dataclass(eq=False)
class Record:
    request_id: str
    conversation: str
    turn: int
    prompt_tokens: int
    arrived_at: float
    events: list[tuple[float, str, str]] = field(default_factory=list)
    state: str = "queued"
    tokens: TokenSources | None = None
    spans: list[Span] = field(default_factory=list)
    saved: Saved = field(default_factory=Saved)

    def note(self, now: float, event: str, detail: str = "") -> None:
        if len(self.events) == MAX_EVENTS:
            del self.events[MAX_EVENTS // 2]  # its start and its end say the most
        self.events.append((now, event, detail))

    def save_ended(self, now: float, outcome: SaveOutcome, num_tokens: int) -> None:
        """``num_tokens`` is 0 if there was room for only part of it."""
        is_stored = num_tokens and outcome in (SaveOutcome.PUBLISHED, SaveOutcome.ALREADY_STORED)
        if is_stored:
            self.saved.num_tokens, self.saved.why_not = max(self.saved.num_tokens, num_tokens), None
        else:
            self.saved.why_not = (
                SaveOutcome.OUTRANKED if outcome is SaveOutcome.PUBLISHED else outcome
            )
        self.note(
            now, "checkpoint", f"{num_tokens} tokens" if is_stored else f"no: {self.saved.why_not}"
        )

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
            "conversation": self.conversation,
            "turn": self.turn + 1,
            "state": self.state,
            "age_seconds": round(now - self.arrived_at, 3),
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


class History:
    """The scheduler's thread writes it, and any thread may read it."""

    def __init__(self) -> None:
        self._records: deque[Record] = deque(maxlen=MAX_RECORDS)
        self.unmetered: deque[Record] = deque(maxlen=MAX_RECORDS)
        """Admitted requests whose times the metrics have yet to get."""

    def begin(
        self, request_id: str, conversation: str, turn: int, prompt_tokens: int, now: float
    ) -> Record:
        record = Record(request_id[:MAX_ID_CHARACTERS], conversation, turn, prompt_tokens, now)
        self._records.append(record)
        return record

    def explain(self, client_id: str, now: float) -> list[dict[str, Any]]:
        """vLLM adds a choice's number, the API's prefix, a prompt's number and random digits."""
        wanted = re.escape(client_id[:MAX_ID_CHARACTERS])
        pattern = re.compile(rf"(\d+_)?(chatcmpl-|cmpl-)?{wanted}(-\d{{1,5}})?(-[0-9a-f]{{8}})?")
        found = [record for record in list(self._records) if pattern.fullmatch(record.request_id)]
        return [record.explain(now) for record in found[-MAX_LISTED:]]

    def latest(self, now: float) -> dict[str, Any]:
        conversations: dict[str, Record] = {}
        misses: list[Record] = []
        for record in reversed(list(self._records)):
            if len(conversations) < MAX_LISTED:
                conversations.setdefault(record.conversation, record)
            if record.spans and len(misses) < MAX_LISTED:
                misses.append(record)
        return {
            "latest_turns": [record.brief(now) for record in conversations.values()],
            "latest_misses": [record.brief(now) for record in misses],
        }
