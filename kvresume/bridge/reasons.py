"""The reasons for which a prompt token is recomputed, and what helps against each.

A new reason needs a member of ``Reason``, its ``ADVICE`` and a row in docs/monitoring.md. Then:

- If it drops a selected checkpoint, call ``Restores.give_up`` in ``restore.py``. That logs a
  warning at admission, and records no reason for a request that had no checkpoint.
- If it keeps a request from finding one, call ``Restore.miss``, as ``Restores.begin`` does.
- If it only shows when the prompt is compared with an earlier one, name it in ``explain/spans.py``.
"""

from dataclasses import dataclass
from enum import StrEnum


class Reason(StrEnum):
    """Why tokens were computed although an earlier request had done so, or may have."""

    EVICTED_FROM_STORE = "evicted_from_store"
    EVICTED_FROM_HOST = "evicted_from_host"
    EVICTED_FROM_GPU = "evicted_from_gpu"
    HISTORY_REWRITTEN = "history_rewritten"
    REPLY_REWRITTEN = "reply_rewritten"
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
    Reason.EVICTED_FROM_STORE: (
        "Raise store_size or store_lifetime, or any tenant_size, unless it was deleted."
    ),
    Reason.EVICTED_FROM_HOST: (
        "Raise host_memory or any tenant_size, or set store to a folder or a URL."
    ),
    Reason.EVICTED_FROM_GPU: (
        "Only the GPU had it. If its checkpoint was outranked or store_full, raise store_size "
        "(host_memory with no store) or any tenant_size. If backlog_full or gave_way, use a "
        "faster store."
    ),
    Reason.HISTORY_REWRITTEN: (
        "Have the client only append: no timestamps, edits or trimming in earlier messages."
    ),
    Reason.REPLY_REWRITTEN: (
        "The chat template drops a reply's reasoning or renders the reply anew, or the client "
        "doesn't send it all back. If the template has an option that keeps reasoning, set it."
    ),
    Reason.OTHER_NAMESPACE: "Keep cache_salt and the LoRA adapter the same through a conversation.",
    Reason.NO_CHECKPOINT_THERE: (
        "No setting helps: the prompt ends or branches off at a token where no checkpoint ends."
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
TRIVIAL_TOKENS = 32
"""A miss of up to this many tokens costs about as much as one more step of the engine."""


@dataclass(frozen=True)
class Span:
    """Prompt tokens that were recomputed."""

    reason: Reason
    start: int
    end: int
    detail: str
    compared_with: str | None
    """The id of an earlier request that had computed them, if this engine knows one."""

    def is_continued_by(self, other: "Span") -> bool:
        return (self.reason, self.end, self.detail) == (other.reason, other.start, other.detail)
