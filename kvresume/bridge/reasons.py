"""The reasons for which a prompt token is recomputed, and which tokens each one covers.

A new reason needs a member of ``Reason``, its ``ADVICE`` and a row in docs/monitoring.md. Then:

- If it drops a selected checkpoint, call ``Restores.give_up`` in ``restore.py``. That logs a
  warning at admission, and records no reason for a request that had no checkpoint.
- If it keeps a request from finding one, call ``Restore.miss``, as ``Restores.begin`` does.
- If it only shows when the prompt is compared with an earlier one, name it in ``_limits`` below.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum
from typing import TYPE_CHECKING

from kvresume.bridge.layout import Layout

if TYPE_CHECKING:
    from kvresume.bridge.explain.transcripts import Overlap
    from kvresume.bridge.restore import Restore


class Reason(StrEnum):
    """Why tokens were computed although an earlier request had done so, or may have."""

    EVICTED_FROM_STORE = "evicted_from_store"
    EVICTED_FROM_HOST = "evicted_from_host"
    EVICTED_FROM_GPU = "evicted_from_gpu"
    HISTORY_REWRITTEN = "history_rewritten"
    OTHER_NAMESPACE = "other_namespace"
    NO_CHECKPOINT_THERE = "no_checkpoint_there"
    CACHE_SKIPPED = "cache_skipped"
    NOT_YET_SAVED = "not_yet_saved"
    LOOKUP_TIMEOUT = "lookup_timeout"
    DIRECTORY_ERROR = "directory_error"
    CHECKPOINT_GONE = "checkpoint_gone"
    DAMAGED_PAGE = "damaged_page"
    LOAD_FAILED = "load_failed"
    LARGER_THAN_POOL = "larger_than_pool"
    ENGINE_DECLINED = "engine_declined"
    CACHE_RESET = "cache_reset"
    CHEAPER_TO_RECOMPUTE = "cheaper_to_recompute"


ADVICE = {
    Reason.EVICTED_FROM_STORE: "Raise store_size or store_lifetime, unless it was deleted.",
    Reason.EVICTED_FROM_HOST: "Raise host_memory, or set store to a folder or a URL.",
    Reason.EVICTED_FROM_GPU: (
        "Only the GPU had it. If its checkpoint was outranked or store_full, raise store_size "
        "(host_memory with no store). If backlog_full or gave_way, use a faster store."
    ),
    Reason.HISTORY_REWRITTEN: (
        "Have the client only append: no timestamps, edits or dropped reasoning in earlier text."
    ),
    Reason.OTHER_NAMESPACE: "Keep cache_salt and the LoRA adapter the same through a conversation.",
    Reason.NO_CHECKPOINT_THERE: (
        "No setting helps: the prompt stops between two tokens at which this model can resume."
    ),
    Reason.CACHE_SKIPPED: "The request bypasses caches, as one with prompt_logprobs does.",
    Reason.NOT_YET_SAVED: "Use a faster store, or raise host_memory.",
    Reason.LOOKUP_TIMEOUT: "Raise lookup_timeout, or give the directory a faster disk or server.",
    Reason.DIRECTORY_ERROR: "Repair the directory. The log names the cause.",
    Reason.CHECKPOINT_GONE: "It was dropped while the request waited. Run kvresume store check.",
    Reason.DAMAGED_PAGE: (
        "Run kvresume store check. On Redis, set maxmemory above store_size, with noeviction."
    ),
    Reason.LOAD_FAILED: "Repair the store. The log names the cause.",
    Reason.LARGER_THAN_POOL: "Give vLLM more room for KV: --gpu-memory-utilization.",
    Reason.ENGINE_DECLINED: "Set admission to 'on', so that the request waits for its blocks.",
    Reason.CACHE_RESET: "No setting helps: the cache was reset while the request waited.",
    Reason.CHEAPER_TO_RECOMPUTE: "The store is slower than the GPU. Raise host_memory.",
}
NO_ANSWER = Reason.LOOKUP_TIMEOUT, Reason.DIRECTORY_ERROR
_Limit = tuple[Reason, int, str]
"""A reason that covers the tokens up to a count, if no earlier reason does, and its detail."""


@dataclass(frozen=True)
class Span:
    """Prompt tokens that were recomputed."""

    reason: Reason
    start: int
    end: int
    detail: str


def recomputed_spans(
    restore: "Restore", overlap: "Overlap | None", layout: Layout, evicted: Reason
) -> Iterator[Span]:
    """The spans follow the admitted request's cached tokens, and its new tokens follow them.

    ``evicted`` is the reason for what was stored and is gone.
    """
    start = restore.cached_tokens
    for reason, end, detail in _limits(restore, overlap, layout, evicted):
        if end > start:
            yield Span(reason, start, end, detail)
            start = end


def _limits(
    restore: "Restore", overlap: "Overlap | None", layout: Layout, evicted: Reason
) -> Iterator[_Limit]:
    if restore.reason:
        # With no answer from the directory, only an earlier request tells what was lost.
        end = restore.lost_tokens
        if overlap and overlap.is_whole and restore.reason in (*NO_ANSWER, Reason.CACHE_SKIPPED):
            end = min(end, overlap.common_tokens)
        yield restore.reason, end, ""
    if overlap is None:
        return
    same_tokens = min(overlap.common_tokens, overlap.seen_tokens)
    if overlap.other_namespace:
        yield Reason.OTHER_NAMESPACE, same_tokens, overlap.other_namespace
    else:
        yield from _losses(overlap, same_tokens, restore.shared_tokens, layout, evicted)
    if same_tokens < overlap.seen_tokens:
        yield Reason.HISTORY_REWRITTEN, overlap.seen_tokens, f"at token {overlap.common_tokens}"
    else:
        yield Reason.NO_CHECKPOINT_THERE, same_tokens, ""


def _losses(
    overlap: "Overlap", same_tokens: int, shared_tokens: int, layout: Layout, evicted: Reason
) -> Iterator[_Limit]:
    if not overlap.is_whole or same_tokens < overlap.common_tokens:
        same_tokens -= same_tokens % layout.boundary_tokens  # the rest of that page differs
        if not layout.resumes_anywhere and shared_tokens >= same_tokens:
            return  # the pages are stored, but no state or window at that token
    yield evicted, min(overlap.saved_tokens, same_tokens), ""
    if overlap.saved.why_not:
        yield Reason.EVICTED_FROM_GPU, same_tokens, f"not stored: {overlap.saved.why_not}"
    elif overlap.saved.lacks_reply:
        yield Reason.EVICTED_FROM_GPU, same_tokens, "not stored: earlier replies weren't sent back"
    elif overlap.was_saving:
        yield Reason.NOT_YET_SAVED, same_tokens, ""
