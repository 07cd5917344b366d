"""The measured costs that decide between a restore and a recompute. Doubt favours the restore."""

import math
import statistics
from collections import deque

MIN_PREFILL_TOKENS = 256
"""A shorter prefill takes about a step, whatever its length."""
MIN_DECLINED_SECONDS = 0.25
"""A restore that is quicker than this is always made: it leaves the GPU to others meanwhile."""
SAMPLE_LIFE_SECONDS = 30.0
"""Then a tier that was found slow is tried again."""


class PrefillCost:
    def __init__(self) -> None:
        self._token_seconds: deque[float] = deque(maxlen=9)

    def measured(self, num_tokens: int, seconds: float) -> None:
        self._token_seconds.append(seconds / num_tokens)

    def seconds(self, num_tokens: int) -> float:
        samples = self._token_seconds
        return num_tokens * statistics.median_high(samples) if samples else math.inf


class CopyCost:
    """The fastest of the last few copies, so that one hiccup condemns no tier."""

    def __init__(self, batch_bytes: int) -> None:
        self._batch_bytes = batch_bytes
        self._samples: deque[tuple[float, float]] = deque(maxlen=3)

    def measured(self, size_bytes: int, started_at: float, now: float) -> None:
        seconds = now - started_at
        # A small copy that is quick tells only the cost of a call.
        if 4 * size_bytes >= self._batch_bytes or seconds >= MIN_DECLINED_SECONDS:
            self._samples.append((now, seconds / size_bytes))

    def seconds(self, size_bytes: int, now: float) -> float:
        rates = [rate for at, rate in list(self._samples) if now - at <= SAMPLE_LIFE_SECONDS]
        return size_bytes * min(rates) if len(rates) > 1 else 0.0
