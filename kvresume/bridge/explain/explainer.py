"""Keeps each request's record and the token counters."""

from collections.abc import Sequence, Set

from kvresume.bridge.accounting import Counters, SaveOutcome, TokenSources
from kvresume.bridge.explain.comparison import Comparison, Relation, opening_tokens
from kvresume.bridge.explain.history import End, History, Record
from kvresume.bridge.explain.more_room import MoreRoom, Tier
from kvresume.bridge.explain.spans import recomputed_spans
from kvresume.bridge.explain.transcripts import Overlap, Transcripts
from kvresume.bridge.hints import Hints
from kvresume.bridge.keys import Prompt
from kvresume.bridge.layout import Layout
from kvresume.bridge.reasons import Reason
from kvresume.bridge.restore import Restore

MAX_BACKLOG = 256
"""With more arrivals than this to explain, none is searched for a rewritten history."""
_NO_ROOM = SaveOutcome.OUTRANKED, SaveOutcome.STORE_FULL


class Explainer:
    """The bridge asks for these calls with ``Outbox.explain``, and never waits for one."""

    def __init__(
        self,
        layout: Layout,
        history: History,
        counters: Counters,
        evicted: Reason,
        tiers: Sequence[Tier],
    ) -> None:
        """``evicted`` is the reason for what was stored and is gone."""
        self._layout = layout
        self._history = history
        self._counters = counters
        self._evicted = evicted
        self._transcripts = Transcripts(layout)
        self._admissions = self._returns = 0
        self._rooms = [MoreRoom(tier, layout) for tier in tiers]
        self.latest_arrival = 0
        """The number of the last request to arrive. The scheduler's thread counts it up."""

    def more_room(self) -> list[dict[str, object]]:
        """Safe to call from any thread."""
        return [size for room in self._rooms for size in room.report()]

    def arrived(
        self,
        record: Record,
        prompt: Prompt,
        hints: Hints,
        template_tokens: int,
        stop_tokens: Set[int],
        number: int,
    ) -> None:
        record.session_id, record.reads_store = prompt.conversation, bool(hints.read_from)
        self._history.records.append(record)
        record.saved.is_wanted = hints.stores
        record.transcript, record.overlap = self._transcripts.arrive(
            record.request_id,
            prompt,
            opening_tokens(prompt.tokens, template_tokens, stop_tokens),
            record.saved,
            search=self.latest_arrival - number < MAX_BACKLOG,
        )
        record.comparison = record.overlap.comparison.report()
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
        overlap = record.overlap or Overlap(Comparison(Relation.NOT_COMPARED))  # after a fault
        spans = recomputed_spans(restore, overlap, self._layout, self._evicted)
        tokens = TokenSources(
            gpu=restore.local_tokens,
            host=restore.restored_tokens - restore.store_tokens,
            store=restore.store_tokens,
            new=computed_tokens - sum(span.end - span.start for span in spans),
        )
        for span in spans:
            counters.recomputed[span.reason] += span.end - span.start
        counters.tokens.add(tokens)
        counters.other_connector_tokens += restore.other_tokens
        counters.late_shared_tokens += min(overlap.comparison.late_tokens, tokens.new)
        record.spans, record.tokens = spans, tokens
        if checkpoint := restore.checkpoint:
            end = checkpoint.num_tokens
            # A retry uses all but the last token of a checkpoint. None is stored at that token.
            is_clipped = (
                end % self._layout.boundary_tokens and end < checkpoint.chain[-1].num_tokens
            )
            record.saved.checkpoints.append((end + bool(is_clipped), None))
        others = f", and {restore.other_tokens} from another connector" * bool(restore.other_tokens)
        record.note(now, "admitted", f"{computed_tokens} tokens to compute{others}")
        self._history.unmetered.append(record.phase_seconds())
        self._admissions += 1
        self._returns += overlap.comparison.relation.is_own
        self._count_misses(record, restore, overlap, now)
        if record.transcript:
            record.transcript.admission = self._admissions

    def preempted(self, record: Record, now: float) -> None:
        record.state = "queued"
        record.note(now, "preempted")

    def ended(
        self, record: Record, end: End, reply: Sequence[int], kv_tokens: int, now: float
    ) -> None:
        transcript, record.transcript, record.overlap = record.transcript, None, None
        record.state = end
        doubt = ", and then a stop string or the client ended it" * (end is End.STOPPED)
        record.note(now, end, f"{len(reply)} tokens generated{doubt}")
        if transcript and record.tokens:
            transcript.ended_at, transcript.last_admission = now, self._admissions
            self._transcripts.end(transcript, reply, kv_tokens)

    def _count_misses(self, record: Record, restore: Restore, overlap: Overlap, now: float) -> None:
        """Tell each tier's estimate what it lacked."""
        cached_tokens, stored = restore.cached_tokens, overlap.stored
        refused = (one for one in reversed(overlap.unstored) if one.why_not in _NO_ROOM)
        lacking, return_share = next(refused, stored), self._returns / self._admissions
        for room in self._rooms:
            if room.tier.kind == "recompute":  # but not what the restore itself gave up
                start, end, lost = (
                    max(cached_tokens, restore.lost_tokens),
                    restore.max_tokens,
                    lacking,
                )
            else:
                start, lost = cached_tokens - restore.store_tokens, stored
                end = 0 if record.reads_store else cached_tokens
            if lost and start < (end := min(end, lost.num_tokens)):
                earlier = lost.last_user
                first = earlier.admission if room.tier.keeps_running else earlier.last_admission
                room.missed(
                    start, end, range(first, self._admissions), now - earlier.ended_at, return_share
                )
