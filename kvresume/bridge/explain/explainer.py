"""Keeps each request's record and the token counters."""

from collections.abc import Sequence

from kvresume.bridge.accounting import Counters, TokenSources
from kvresume.bridge.explain.history import History, Record
from kvresume.bridge.explain.transcripts import Transcripts
from kvresume.bridge.keys import Prompt
from kvresume.bridge.layout import Layout
from kvresume.bridge.reasons import Reason, recomputed_spans
from kvresume.bridge.restore import Restore

MAX_BACKLOG = 256
"""With more arrivals than this to explain, none is searched for a rewritten history."""


class Explainer:
    """The bridge asks for these calls with ``Outbox.explain``, and never waits for one."""

    def __init__(
        self, layout: Layout, history: History, counters: Counters, evicted: Reason
    ) -> None:
        """``evicted`` is the reason for what was stored and is gone."""
        self._layout = layout
        self._history = history
        self._counters = counters
        self._evicted = evicted
        self._transcripts = Transcripts()
        self.latest_arrival = 0
        """The number of the last request to arrive. The scheduler's thread counts it up."""

    def arrived(self, record: Record, prompt: Prompt, number: int, *, stores: bool) -> None:
        record.session_id = prompt.conversation
        self._history.records.append(record)
        record.saved.why_not = None if stores else "the request said not to"
        record.transcript, record.overlap = self._transcripts.arrive(
            record.conversation.id,
            prompt,
            record.saved,
            search=self.latest_arrival - number < MAX_BACKLOG,
        )
        record.turn = max(record.turn, record.transcript.turn if record.transcript else 0)

    def admitted(self, record: Record, restore: Restore, now: float) -> None:
        """The restore has ended, so it no longer changes."""
        counters = self._counters
        computed_tokens = len(restore.prompt.tokens) - restore.cached_tokens
        record.state = "running"
        if record.tokens:  # vLLM counts a prompt once
            counters.preempted_tokens += computed_tokens - 1
            record.note(now, "admitted", f"again, with {computed_tokens - 1} tokens to recompute")
            return
        spans = list(recomputed_spans(restore, record.overlap, self._layout, self._evicted))
        tokens = TokenSources(
            gpu=restore.local_tokens,
            host=restore.restored_tokens - restore.store_tokens,
            store=restore.store_tokens,
            new=computed_tokens - sum(span.end - span.start for span in spans),
        )
        for span in spans:
            counters.recomputed[span.reason] += span.end - span.start
        counters.tokens.add(tokens)
        record.spans, record.tokens = spans, tokens
        record.saved.num_tokens = restore.selected_tokens
        record.note(now, "admitted", f"{computed_tokens} tokens to compute")
        self._history.unmetered.append(record.phase_seconds())

    def preempted(self, record: Record, now: float) -> None:
        record.state = "queued"
        record.note(now, "preempted")

    def ended(self, record: Record, reply: Sequence[int], kv_tokens: int, now: float) -> None:
        transcript, record.transcript, record.overlap = record.transcript, None, None
        record.state = "finished" if record.tokens else "cancelled"
        record.note(now, record.state, f"{len(reply)} tokens generated")
        if transcript and record.tokens:
            self._transcripts.end(record.conversation.id, transcript, reply, kv_tokens)
