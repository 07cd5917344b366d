"""What ``kvresume simulate`` takes and gives. It imports no vLLM, so that bad input fails fast."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Literal

from rich.table import Table

from kvresume.tools.traces import Trace

WARM_UP_TURNS_PER_AGENT = 5
MAX_AGENTS = 1000


class Arm(StrEnum):
    KVRESUME = "kvresume"
    LRU = "lru"
    """An ideal host cache that evicts its least recently used block."""
    VLLM_LRU = "vllm_lru"
    """vLLM's ``OffloadingConnector``, as is the next."""
    VLLM_ARC = "vllm_arc"
    VLLM_ALONE = "vllm_alone"


@dataclass(frozen=True)
class Plan:
    host_tokens: int
    agents: int = 48
    gpu_tokens: int = 500_000
    prefill_tokens_per_second: float = 15_000
    decode_seconds: float = 0.02
    max_gap_seconds: float = 60
    max_wait_seconds: float | Literal["auto"] | None = None
    """None leaves the setting at its default."""
    bytes_per_token: int = 128 * 2**10
    copy_bytes_per_second: float = 20e9
    block_tokens: int = 64
    """Of attention, over all the ranks that divide it."""
    context_ranks: int = 1
    """The size of decode context parallelism."""
    chunk_tokens: int = 8192
    turns: int = 1500
    """The turns to measure under steady load. With 0, each conversation runs once, to its end."""
    seed: int = 0
    exact: bool = False
    """Give every token an id of its own, which is several times slower."""
    disk_tokens: int = 0
    disk_bytes_per_second: float = 4e9
    kv_read_bytes_per_second: float | None = None
    """How fast a decode step reads its requests' KV. With None, that takes no time."""
    window_tokens: int = 0
    state_bytes: int = 0
    """Of one request, over all recurrent layers."""
    hybrid_ratio: int = 3
    """Layers with a window or a state, for each with full attention."""

    @property
    def is_hybrid(self) -> bool:
        return bool(self.window_tokens or self.state_bytes)

    def supports(self, arm: Arm) -> bool:
        return arm is not Arm.LRU or not (self.disk_tokens or self.is_hybrid)

    @property
    def max_request_tokens(self) -> int:
        """What fits the pool, beside its windows or states and a block for its last token."""
        group_tokens = 3 * self.block_tokens
        if self.window_tokens:
            group_tokens += self.window_tokens + self.chunk_tokens
        others_tokens = self.is_hybrid * self.hybrid_ratio * group_tokens
        return self.gpu_tokens - 2 * self.block_tokens - others_tokens

    @property
    def warm_up_turns(self) -> int:
        return WARM_UP_TURNS_PER_AGENT * self.agents if self.turns else 0


def block_tokens_for(
    state_bytes: int, hybrid_ratio: int, bytes_per_token: int, context_ranks: int = 1
) -> int:
    """vLLM enlarges its blocks until a page of attention is as large as a layer's state."""
    least_tokens = Plan.block_tokens * context_ranks
    least_bytes = hybrid_ratio * bytes_per_token * least_tokens
    return max(-(-state_bytes // least_bytes), 1) * least_tokens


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
