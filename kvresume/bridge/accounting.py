"""Where prompt tokens came from, and how often each mechanism acted."""

from dataclasses import dataclass, field
from enum import StrEnum

from kvresume.bridge.reasons import Reason


class SaveOutcome(StrEnum):
    PUBLISHED = "published"
    ALREADY_STORED = "already_stored"
    UNCACHEABLE = "uncacheable"
    BACKLOG_FULL = "backlog_full"
    STORE_FULL = "store_full"
    OUTRANKED = "outranked"
    WRITE_FAILED = "write_failed"
    RANKS_DIFFER = "ranks_differ"
    DIRECTORY_ERROR = "directory_error"
    SET_ASIDE = "set_aside"
    PARENT_GONE = "parent_gone"
    GAVE_WAY = "gave_way"
    CACHE_RESET = "cache_reset"
    OTHER_LOAD_FAILED = "other_load_failed"


class Mechanism(StrEnum):
    """What can change the decision about a request."""

    WAIT = "wait"
    BACKFILL = "backfill"
    MAKE_WAY = "make_way"
    BARRIER = "barrier"
    HOLD = "hold"
    REVALIDATION = "revalidation"
    RELOOKUP = "relookup"
    FALLBACK = "fallback"
    STALL = "stall"


@dataclass
class TokenSources:
    """With the recomputed tokens and other connectors', these add up to all admitted prompts."""

    gpu: int = 0
    host: int = 0
    store: int = 0
    new: int = 0

    def add(self, other: "TokenSources") -> None:
        self.gpu += other.gpu
        self.host += other.host
        self.store += other.store
        self.new += other.new


@dataclass
class PrefillEstimate:
    """What prefill would have taken for the restored tokens, and took for the recomputed ones."""

    saved_seconds: float = 0.0
    lost_seconds: float = 0.0
    tokens_per_second: float | None = None
    """The latest rate. None until one is measured, and the seconds are 0 until then."""


@dataclass
class Counters:
    """No dict gains a key after creation, so another thread can copy them at any time."""

    restores: int = 0
    waits: int = 0
    lookups: int = 0
    relookups: int = 0
    revalidations: int = 0
    fallbacks: int = 0
    engine_refusals: int = 0
    saved_bytes: int = 0
    prefetched_bytes: int = 0
    returns: int = 0
    ignored_hints: int = 0
    generated_tokens: int = 0
    preempted_tokens: int = 0
    other_connector_tokens: int = 0
    """The prompt tokens that were left to another connector to load."""
    late_shared_tokens: int = 0
    decisions: dict[Mechanism, int] = field(default_factory=lambda: dict.fromkeys(Mechanism, 0))
    tokens: TokenSources = field(default_factory=TokenSources)
    prefill_estimate: PrefillEstimate = field(default_factory=PrefillEstimate)
    recomputed: dict[Reason, int] = field(default_factory=lambda: dict.fromkeys(Reason, 0))
    saves: dict[SaveOutcome, int] = field(default_factory=lambda: dict.fromkeys(SaveOutcome, 0))
