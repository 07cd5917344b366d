"""The measured costs behind decisions. Doubt favours a restore, and a short wait."""

import bisect
import itertools
import math
import statistics
from collections import deque

MIN_PREFILL_TOKENS = 256
"""A shorter prefill takes about a step, whatever its length."""
MIN_DECLINED_SECONDS = 0.25
"""A restore that is quicker than this is always made: it leaves the GPU to others meanwhile."""
SAMPLE_LIFE_SECONDS = 30.0
"""Then a tier that was found slow is tried again."""
_MAX_SAMPLES = 256


class PrefillCost:
    def __init__(self) -> None:
        self._token_seconds: deque[float] = deque(maxlen=9)

    def measured(self, num_tokens: int, seconds: float) -> None:
        self._token_seconds.append(seconds / num_tokens)

    def seconds(self, num_tokens: int) -> float:
        samples = self._token_seconds
        return num_tokens * statistics.median_high(samples) if samples else math.inf


class EngineCosts:
    """What turns cost in the engine's own time, which all of its requests share."""

    def __init__(self) -> None:
        self.prompt_seconds = 0.0
        """A clock that runs only in the steps that compute prompts."""
        self._step: tuple[float, int] | None = None
        self._steps: deque[tuple[float, int]] = deque(maxlen=_MAX_SAMPLES)
        self._token_seconds: float | None = None
        self._replies: deque[float] = deque(maxlen=_MAX_SAMPLES)
        self._runs: deque[float] = deque(maxlen=_MAX_SAMPLES)

    def step_began(self, prompt_tokens: int, now: float) -> None:
        """Call for each step that computes prompts, and for the one after it."""
        if self._step:
            began_at, num_tokens = self._step
            self.prompt_seconds += now - began_at
            if num_tokens >= MIN_PREFILL_TOKENS:
                self._steps.append((now - began_at, num_tokens))
                self._token_seconds = None
        self._step = (now, prompt_tokens) if prompt_tokens else None

    def run_ended(self, seconds: float, prompt_seconds: float, pool_share: float) -> None:
        """A request ran for ``seconds``, of which all requests' prompts took ``prompt_seconds``."""
        self._runs.append(seconds)
        self._replies.append(max(seconds - prompt_seconds, 0) * pool_share)

    def prefill_seconds(self, num_tokens: int) -> float:
        if self._token_seconds is None:
            self._token_seconds = self.token_seconds()
        return num_tokens * (self._token_seconds or 0)

    def token_seconds(self, min_steps: int = 1) -> float | None:
        """The median prompt token's time, so that a pause or a compilation changes nothing.

        Returns None until ``min_steps`` steps were timed. Safe to call from another thread.
        """
        steps = sorted((seconds / count, count) for seconds, count in list(self._steps))
        if len(steps) < min_steps:
            return None
        counts = list(itertools.accumulate(count for _, count in steps))
        return steps[bisect.bisect_left(counts, counts[-1] / 2)][0]

    @property
    def reply_seconds(self) -> float:
        """A reply's share of its steps, if the pool were full of such requests."""
        return statistics.fmean(self._replies or [0])

    @property
    def long_run_seconds(self) -> float:
        """Nine in ten requests end within this time of their admission."""
        return sorted(self._runs or [0])[len(self._runs) * 9 // 10]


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
