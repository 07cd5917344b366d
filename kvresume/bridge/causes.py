"""Gives each prompt token of an admitted request its source, or the reason for its recompute."""

from collections.abc import Iterator

from kvresume.bridge.accounting import Counters, Reason, TokenSources
from kvresume.bridge.history import Span
from kvresume.bridge.layout import Layout
from kvresume.bridge.states import Restore
from kvresume.bridge.transcripts import Past

_UNANSWERED = Reason.LOOKUP_TIMEOUT, Reason.DIRECTORY_ERROR, Reason.CACHE_SKIPPED
_Limit = tuple[Reason, int, str]
"""A reason that covers the tokens up to a count, if no earlier one does."""


class Causes:
    def __init__(self, layout: Layout, counters: Counters, last_tier: Reason) -> None:
        """``last_tier`` is the reason for what was stored and is gone."""
        self._layout = layout
        self._counters = counters
        self._last_tier = last_tier

    def account(self, restore: Restore, now: float) -> None:
        record, counters = restore.record, self._counters
        start = cached_tokens = restore.local_tokens + restore.restored_tokens
        record.state = "running"
        if restore.resumed:  # vLLM counts a prompt once
            lost_tokens = len(restore.prompt.tokens) - 1 - cached_tokens
            counters.preempted_tokens += lost_tokens
            record.note(now, "admitted", f"again, with {lost_tokens} tokens to recompute")
            return
        spans = []
        for reason, end, detail in self._limits(restore):
            if end > start:
                spans.append(Span(reason, start, end, detail))
                counters.recomputed[reason] += end - start
                start = end
        record.spans = spans
        record.tokens = tokens = TokenSources(
            gpu=restore.local_tokens,
            host=restore.restored_tokens - restore.store_tokens,
            store=restore.store_tokens,
            new=len(restore.prompt.tokens) - start,
        )
        record.saved.num_tokens = restore.selected_tokens
        record.note(
            now, "admitted", f"{len(restore.prompt.tokens) - cached_tokens} tokens to compute"
        )
        counters.tokens.add(tokens)

    def _limits(self, restore: Restore) -> Iterator[_Limit]:
        past = restore.past
        if restore.reason:
            # With no answer from the directory, only an earlier request tells what was lost.
            end = restore.lost_tokens
            if past and past.is_whole and restore.reason in _UNANSWERED:
                end = min(end, past.common_tokens)
            yield restore.reason, end, ""
        if past is None:
            return
        same_tokens = min(past.common_tokens, past.seen_tokens)
        if past.other:
            yield Reason.OTHER_NAMESPACE, same_tokens, past.other
        else:
            yield from self._losses(past, same_tokens, restore.shared_tokens)
        if same_tokens < past.seen_tokens:
            yield Reason.HISTORY_REWRITTEN, past.seen_tokens, f"at token {past.common_tokens}"
        else:
            yield Reason.NO_CHECKPOINT_THERE, same_tokens, ""

    def _losses(self, past: Past, same_tokens: int, shared_tokens: int) -> Iterator[_Limit]:
        step = self._layout.boundary_tokens
        if not past.is_whole or same_tokens < past.common_tokens:
            same_tokens -= same_tokens % step  # the rest of that page is the old request's
            if not self._layout.resumes_anywhere and shared_tokens >= same_tokens:
                return  # its pages are stored, but no state or window at that token
        yield self._last_tier, min(past.saved_tokens, same_tokens), ""
        if past.saved.why_not:
            yield Reason.EVICTED_FROM_GPU, same_tokens, f"not stored: {past.saved.why_not}"
        elif past.was_saving:
            yield Reason.NOT_YET_SAVED, same_tokens, ""
