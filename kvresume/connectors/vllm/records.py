"""Keeps each request's record, from which its tokens are explained."""

from dataclasses import dataclass
from typing import Any

from kvresume.bridge.accounting import Counters
from kvresume.bridge.causes import Causes
from kvresume.bridge.conversations import Conversation
from kvresume.bridge.history import History, Record
from kvresume.bridge.keys import Prompt
from kvresume.bridge.states import Restore
from kvresume.bridge.transcripts import Past, Transcript, Transcripts
from kvresume.connectors.vllm import compat


@dataclass
class Tracked:
    """A request that the engine has."""

    request: Any
    conversation: Conversation
    record: Record
    transcript: Transcript | None
    past: Past | None
    gpu_tokens: int = 0
    """Its GPU hit at the last poll, on an engine where that can end inside a block."""


class Records:
    def __init__(self, history: History, causes: Causes, counters: Counters) -> None:
        self._history = history
        self._causes = causes
        self._counters = counters
        self._transcripts = Transcripts()

    def arrived(
        self, request: Any, prompt: Prompt, conversation: Conversation, now: float
    ) -> Tracked:
        name, size = prompt.conversation or f"#{conversation.id}", len(prompt.tokens)
        record = self._history.begin(request.request_id, name, conversation.turn, size, now)
        record.saved.why_not = None if conversation.hints.stores else "the request said not to"
        transcript, past = self._transcripts.arrive(conversation.id, prompt, record.saved)
        record.turn = max(record.turn, transcript.turn if transcript else 0)
        return Tracked(request, conversation, record, transcript, past)

    def admitted(self, restore: Restore, now: float) -> None:
        self._causes.account(restore, now)
        if not restore.resumed:
            self._history.unmetered.append(restore.record)

    def preempted(self, tracked: Tracked, now: float) -> None:
        tracked.record.state = "queued"
        tracked.record.note(now, "preempted")

    def finished(self, tracked: Tracked, now: float) -> None:
        request, record = tracked.request, tracked.record
        self._counters.generated_tokens += request.num_output_tokens
        record.state = "finished" if record.tokens else "cancelled"
        record.note(now, record.state, f"{request.num_output_tokens} tokens generated")
        if tracked.transcript and record.tokens:
            reply, kv_tokens = request.output_token_ids[:], compat.tokens_with_kv(request)
            self._transcripts.end(tracked.conversation.id, tracked.transcript, reply, kv_tokens)
