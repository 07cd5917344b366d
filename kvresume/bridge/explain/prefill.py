"""Turns the counts of restored and recomputed tokens into seconds of prefill."""

import math

from kvresume.bridge.accounting import Counters
from kvresume.bridge.costs import EngineCosts

MIN_STEPS = 3
"""With fewer timed steps, the median could be the first, which may include a compilation."""
RATE_LIFE_SECONDS = 1.0


class PrefillEstimator:
    """For the explaining thread.

    Each token is counted once, at the rate of its time, so the totals never fall. Tokens from
    before the first measurement are counted at that one.
    """

    def __init__(self, costs: EngineCosts, counters: Counters) -> None:
        self._costs, self._counters = costs, counters
        self._restored_tokens = self._recomputed_tokens = 0
        self._rate_until = -math.inf

    def update(self, now: float) -> None:
        counters, estimate = self._counters, self._counters.prefill_estimate
        if now >= self._rate_until and (token_seconds := self._costs.token_seconds(MIN_STEPS)):
            estimate.tokens_per_second = 1 / token_seconds
            self._rate_until = now + RATE_LIFE_SECONDS
        if rate := estimate.tokens_per_second:
            restored_tokens = counters.tokens.host + counters.tokens.store
            recomputed_tokens = sum(counters.recomputed.values())
            estimate.saved_seconds += (restored_tokens - self._restored_tokens) / rate
            estimate.lost_seconds += (recomputed_tokens - self._recomputed_tokens) / rate
            self._restored_tokens, self._recomputed_tokens = restored_tokens, recomputed_tokens
