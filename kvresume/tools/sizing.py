"""What ``kvresume simulate`` takes and gives. It imports no vLLM, so that bad input fails fast."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from rich.table import Table

from kvresume.tools.traces import Trace

WARM_UP_TURNS_PER_AGENT = 5


@dataclass(frozen=True)
class Plan:
    host_tokens: int
    agents: int = 48
    gpu_tokens: int = 500_000
    prefill_tokens_per_second: float = 15_000
    decode_seconds: float = 0.02
    max_gap_seconds: float = 60
    max_wait_seconds: float = 60
    bytes_per_token: int = 128 * 2**10
    copy_bytes_per_second: float = 20e9
    block_tokens: int = 64
    chunk_tokens: int = 8192
    turns: int = 1500
    """The turns to measure under steady load. With 0, each conversation runs once, to its end."""
    seed: int = 0
    exact: bool = False
    """Give every token an id of its own, which is several times slower."""

    @property
    def warm_up_turns(self) -> int:
        return WARM_UP_TURNS_PER_AGENT * self.agents if self.turns else 0


def live_tokens(traces: Sequence[Trace], agents: int) -> int:
    """What the agents need between them if each is at its conversation's longest."""
    return round(agents * statistics.fmean(trace.peak_tokens for trace in traces))


@dataclass(frozen=True)
class Percentiles:
    mean: float
    p50: float
    p90: float
    p99: float
    max: float

    @classmethod
    def of(cls, values: Sequence[float]) -> "Percentiles":
        ordered = sorted(values)
        p50, p90, p99 = (ordered[len(ordered) * percent // 100] for percent in (50, 90, 99))
        return cls(statistics.fmean(ordered), p50, p90, p99, ordered[-1])


@dataclass(frozen=True)
class Outcome:
    reuse: float | None
    """None if no prompt could have reused anything."""
    turns_per_hour: float
    turns: int
    mean_prompt_tokens: float
    ttft_seconds: Percentiles
    worst_wait_seconds: float
    held_turns: int


_ROWS: dict[str, Callable[[Outcome], str]] = {
    "reuse": lambda o: "n/a" if o.reuse is None else f"{o.reuse:.3f}",
    "turns an hour": lambda o: f"{o.turns_per_hour:,.0f}",
    "prompt tokens, mean": lambda o: f"{o.mean_prompt_tokens:,.0f}",
    "first token, mean": lambda o: f"{o.ttft_seconds.mean:.1f} s",
    "first token, median": lambda o: f"{o.ttft_seconds.p50:.1f} s",
    "first token, 90%": lambda o: f"{o.ttft_seconds.p90:.1f} s",
    "first token, 99%": lambda o: f"{o.ttft_seconds.p99:.1f} s",
    "worst wait": lambda o: f"{o.worst_wait_seconds:.1f} s",
    "turns held back": lambda o: f"{o.held_turns:,}",
}


def table(outcomes: Mapping[str, Outcome]) -> Table:
    result = Table("simulated")
    for name in outcomes:
        result.add_column(name, justify="right")
    for label, cell in _ROWS.items():
        result.add_row(label, *map(cell, outcomes.values()))
    return result
