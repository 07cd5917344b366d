"""Divides the tokens that a request computes among the reasons, and leaves the rest as new."""

from collections.abc import Iterator

from kvresume.bridge.explain.comparison import Comparison, Relation
from kvresume.bridge.explain.text import GRAM_TOKENS
from kvresume.bridge.explain.transcripts import Overlap, Scope, Transcript
from kvresume.bridge.layout import Layout
from kvresume.bridge.reasons import NO_ANSWER, TRIVIAL_TOKENS, Reason, Span
from kvresume.bridge.restore import Restore

MAX_REWRITTEN_SPANS = 32
_Limit = tuple[Reason, int, str, Transcript | None]
"""A reason that covers the tokens up to a count if no earlier reason does, its detail, and the
request that had computed them."""
_REWRITES = {
    Relation.REWRITES_REPLY: Reason.REPLY_REWRITTEN,
    Relation.REWRITES_HISTORY: Reason.HISTORY_REWRITTEN,
}


def recomputed_spans(
    restore: Restore, overlap: Overlap, layout: Layout, evicted: Reason
) -> list[Span]:
    """``evicted`` is the reason for what was stored and is gone."""
    spans: list[Span] = []
    position, max_tokens = restore.cached_tokens, len(restore.prompt.tokens) - 1

    def add(start: int, limit: _Limit) -> None:
        nonlocal position
        reason, end, detail, earlier = limit
        start, end = max(start, position), min(end, max_tokens)
        if start >= end:
            return
        span = Span(reason, start, end, detail, earlier.request_id if earlier else None)
        if spans and spans[-1].is_continued_by(span):
            span = Span(reason, spans.pop().start, end, detail, span.compared_with)
        spans.append(span)
        position = end

    for limit in _prefix_limits(restore, overlap, layout, evicted):
        add(0, limit)
    comparison = overlap.comparison
    for start, end in _rewritten(comparison):
        at = f"at token {comparison.common_tokens}"
        add(start, (_REWRITES[comparison.relation], end, at, comparison.earlier))
    return spans


def _prefix_limits(
    restore: Restore, overlap: Overlap, layout: Layout, evicted: Reason
) -> Iterator[_Limit]:
    """For the part of the prompt that some request had computed in the same place."""
    comparison, prompt = overlap.comparison, restore.prompt
    own = comparison.earlier if comparison.relation.is_own else None
    own_tokens = comparison.common_tokens if own else 0

    def source(num_tokens: int, other: Transcript | None) -> Transcript | None:
        return own if num_tokens <= own_tokens else other

    if restore.reason:
        end = restore.lost_tokens
        # With no answer from the directory, only an earlier request tells what was lost.
        if own and restore.reason in (*NO_ANSWER, Reason.CACHE_SKIPPED):
            end = min(end, max(own_tokens, overlap.same_tokens))
        other = overlap.computed_by if end <= overlap.same_tokens else None
        yield restore.reason, end, "", source(end, other)
    whole_tokens = overlap.same_tokens - overlap.same_tokens % layout.boundary_tokens
    # Unrelated chats start with the same few tokens of a template.
    if (latest := overlap.computed_by) and (own or overlap.same_tokens > TRIVIAL_TOKENS):
        if stored := overlap.stored:
            yield evicted, stored.num_tokens, "", source(stored.num_tokens, stored.last_user)
        for unstored in overlap.unstored:
            end, earlier = unstored.num_tokens, source(unstored.num_tokens, unstored.last_user)
            yield Reason.EVICTED_FROM_GPU, end, f"not stored: {unstored.why_not}", earlier
        if overlap.was_saving:
            is_whole = latest.last and overlap.same_tokens == latest.last.end
            end = overlap.same_tokens if is_whole else whole_tokens * layout.resumes_anywhere
            yield Reason.NOT_YET_SAVED, end, "", latest
        if whole_tokens > own_tokens or (own and own.scope != latest.scope):
            yield Reason.NO_CHECKPOINT_THERE, whole_tokens, "", latest
    if own is None:
        return
    if other_scope := _difference(own.scope, Scope(prompt.salt, prompt.adapter, prompt.namespace)):
        yield Reason.OTHER_NAMESPACE, own_tokens, other_scope, own
    elif not comparison.relation.is_rewrite:
        yield Reason.NO_CHECKPOINT_THERE, own_tokens, "", own


def _difference(was: Scope, now: Scope) -> str | None:
    differences = {
        "under another cache_salt": was.salt != now.salt,
        "under another LoRA adapter": was.adapter != now.adapter,
        "after a cache reset": was.namespace != now.namespace,
    }
    return next((name for name, differs in differences.items() if differs), None)


def _rewritten(comparison: Comparison) -> list[tuple[int, int]]:
    """The stretches of old text in a rewrite. A change of a few tokens doesn't part them."""
    if not comparison.relation.is_rewrite:
        return []
    ends = [comparison.common_tokens, *(one.end for one in comparison.repeats)]
    gaps = [(end, one.start) for end, one in zip(ends, comparison.repeats, strict=False)]
    widest = sorted(gaps, key=lambda gap: gap[0] - gap[1])[: MAX_REWRITTEN_SPANS - 1]
    edges = [edge for gap in sorted(widest) if gap[1] - gap[0] > GRAM_TOKENS for edge in gap]
    edges = [0, *edges, ends[-1]]
    return list(zip(edges[::2], edges[1::2], strict=True))
