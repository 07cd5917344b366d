"""The connector's metrics on vLLM's ``/metrics``.

The scheduler sends increments with its steps, since any of several API servers may get one.
"""

import math
from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from kvresume.bridge.accounting import Counters, SaveOutcome
from kvresume.bridge.explain.history import PHASES, History
from kvresume.bridge.reasons import Reason
from kvresume.bridge.restore import Cause
from kvresume.connectors.vllm.support import base_class

if TYPE_CHECKING:
    from kvresume.connectors.vllm.scheduler_side import SchedulerSide

_METRICS = "vllm.distributed.kv_transfer.kv_connector.v1.metrics"
KVConnectorStats: Any = base_class("KVConnectorStats", _METRICS)
KVConnectorPromMetrics: Any = base_class("KVConnectorPromMetrics", _METRICS)
REPORT_SECONDS = 5.0
_BUCKETS = [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120]


@dataclass(frozen=True)
class Metric:
    help: str
    label: str | None = None
    values: tuple[str, ...] = ("",)
    """All that the label can be. No client's text is ever one."""


COUNTERS = {
    "prompt_tokens": Metric(
        "Prompt tokens by source.", "source", ("gpu", "host", "store", "recomputed", "new")
    ),
    "recomputed_tokens": Metric("Recomputed prompt tokens by reason.", "reason", (*Reason,)),
    "estimated_prefill_seconds": Metric(
        "Prefill time that restores saved and recomputes lost, estimated from the measured rate.",
        "effect",
        ("saved", "lost"),
    ),
    "preempted_tokens": Metric("Tokens computed again after a preemption."),
    "other_connector_tokens": Metric("Prompt tokens that were left to another connector to load."),
    "restores": Metric("Requests whose pages were loaded."),
    "waits": Metric("Waits that requests have started."),
    "checkpoints": Metric("Checkpoints by outcome.", "outcome", (*SaveOutcome,)),
    "saved_bytes": Metric("Bytes of pages that were stored."),
}
GAUGES = {
    "enabled": Metric("1 while checkpoints are on."),
    "num_requests_waiting": Metric("Requests that wait, by what for.", "cause", (*Cause,)),
    "usage_perc": Metric("How full a tier is. 1 means 100 percent.", "tier", ("host", "store")),
    "set_aside": Metric("1 while it is failing.", "part", ("directory", "reads", "writes")),
    "copy_path": Metric("Ranks by their copy path.", "path", ("dma", "memmove", "plain")),
    "copy_bytes_per_second": Metric(
        "The slowest rank's speed in its self-check.", "direction", ("load", "save")
    ),
}
HISTOGRAMS = {
    "phase_time_seconds": Metric(
        "A request's time in a phase before admission.", "phase", (*PHASES,)
    )
}
_Values = dict[str, dict[str, Any]]
"""By metric, then by label."""


@dataclass
class Stats(KVConnectorStats):
    """``data`` has the counters' increments, the gauges' values and the histograms' samples."""

    def reset(self) -> None:
        self.data: _Values = {}

    def is_empty(self) -> bool:
        return not self.data

    def aggregate(self, other: "Stats") -> "Stats":
        """For vLLM's log line, which needs only the tokens."""
        totals = Counter(self.data.get("prompt_tokens")) + Counter(other.data.get("prompt_tokens"))
        return Stats({"prompt_tokens": dict(totals)})

    def reduce(self) -> dict[str, int]:
        tokens = self.data.get("prompt_tokens", {})
        return {f"{name} tokens": tokens.get(name, 0) for name in COUNTERS["prompt_tokens"].values}


class Meter:
    def __init__(self, counters: Counters, history: History) -> None:
        self._counters = counters
        self._history = history
        self._sent: dict[tuple[str, str], float] = {}
        self.due = -math.inf

    def take(self, now: float, side: "SchedulerSide | None") -> Stats:
        """There is no ``side`` while checkpoints are off."""
        self.due, data = now + REPORT_SECONDS, _gauges(side)
        for name, totals in _totals(self._counters).items():
            for label, total in totals.items():
                if gain := total - self._sent.get((name, label), 0):
                    data.setdefault(name, {})[str(label)] = gain
                    self._sent[name, label] = total
        unmetered = self._history.unmetered
        times = [unmetered.popleft() for _ in range(len(unmetered))]
        data["phase_time_seconds"] = {p: [one[p] for one in times if p in one] for p in PHASES}
        return Stats(data)


class PromMetrics(KVConnectorPromMetrics):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._series: dict[tuple[int, str, str], Any] = {}
        for metrics, create, options in (
            (COUNTERS, self._counter_cls, {}),
            (GAUGES, self._gauge_cls, {"multiprocess_mode": "mostrecent"}),
            (HISTOGRAMS, self._histogram_cls, {"buckets": _BUCKETS}),
        ):
            for name, metric in metrics.items():
                names = [*self._labelnames, *filter(None, [metric.label])]
                family = create(f"vllm:kvresume_{name}", metric.help, names, **options)
                for engine, own in self.per_engine_labelvalues.items():
                    for value in map(str, metric.values):
                        labels = *own, *filter(None, [value])
                        self._series[engine, name, value] = family.labels(*labels)

    def observe(self, transfer_stats_data: _Values, engine_idx: int = 0) -> None:
        for name, by_label in transfer_stats_data.items():
            for label, value in by_label.items():
                series = self._series[engine_idx, name, label]
                if name in COUNTERS:
                    series.inc(value)
                elif name in GAUGES:
                    series.set(value)
                else:
                    for seconds in value:
                        series.observe(seconds)


def _totals(counters: Counters) -> dict[str, Any]:
    plain = ("preempted_tokens", "other_connector_tokens", "restores", "waits", "saved_bytes")
    prefill = counters.prefill_estimate
    return {name: {"": getattr(counters, name)} for name in plain} | {
        "prompt_tokens": vars(counters.tokens) | {"recomputed": sum(counters.recomputed.values())},
        "recomputed_tokens": counters.recomputed,
        "estimated_prefill_seconds": {"saved": prefill.saved_seconds, "lost": prefill.lost_seconds},
        "checkpoints": counters.saves,
    }


def _gauges(side: "SchedulerSide | None") -> _Values:
    waiting = side.bridge.queue.num_waiting() if side else Counter()
    gauges: _Values = {
        "enabled": {"": int(side is not None)},
        "num_requests_waiting": {str(cause): waiting[cause] for cause in Cause},
    }
    if side:
        status = side.storage.status()
        tiers = {"host": status["host_memory"], "store": status["store"]}
        gauges["usage_perc"] = {k: v["used_bytes"] / v["capacity_bytes"] for k, v in tiers.items()}
        gauges["set_aside"] = {k: int(bool(v)) for k, v in status["store"]["set_aside"].items()}
        paths = Counter(rank["path"] for rank in status["copies"])
        gauges["copy_path"] = {path: paths[path] for path in GAUGES["copy_path"].values}
        gauges["copy_bytes_per_second"] = {
            way: min((rank[f"{way}_bytes_per_second"] for rank in status["copies"]), default=0)
            for way in GAUGES["copy_bytes_per_second"].values
        }
    return gauges
