"""Tokens a second, by source, over the last half hour."""

from collections import deque
from dataclasses import asdict

from kvresume.bridge.accounting import Counters

SAMPLE_SECONDS = 2.0
MAX_SAMPLES = 900


class Trend:
    def __init__(self, counters: Counters) -> None:
        self._counters = counters
        self._totals = self._read()
        self._samples: deque[dict[str, int]] = deque(maxlen=MAX_SAMPLES)

    def sample(self) -> None:
        before, self._totals = self._totals, self._read()
        self._samples.append({name: total - before[name] for name, total in self._totals.items()})

    def report(self) -> dict[str, object]:
        series = {name: [sample[name] for sample in self._samples] for name in self._totals}
        return {"sample_seconds": SAMPLE_SECONDS, "tokens": series}

    def _read(self) -> dict[str, int]:
        counters = self._counters
        return asdict(counters.tokens) | {
            "recomputed": sum(counters.recomputed.values()),
            "generated": counters.generated_tokens,
        }
