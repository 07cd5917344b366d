"""A run's figures, and the table that shows them."""

import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from kvresume.tools.bench.agents import Replay, Workload
from kvresume.tools.bench.driver import Run, Turn


@dataclass(frozen=True)
class Summary:
    """docs/benchmarks.md defines each figure. None means that the server didn't report it."""

    model: str
    api: str
    workload: Workload | Replay
    seconds: float
    decode_tokens_per_second: float
    prompt_tokens: int
    cached_tokens: int | None
    reuse: float | None
    worst_shortfall_tokens: int | None
    written_bytes_per_reused_token: float | None
    estimated_prefill_saved_seconds: float | None
    estimated_prefill_lost_seconds: float | None
    later_turns: int
    later_turns_with_hit: int | None
    later_turns_with_restore: int | None
    mean_turn_seconds: float
    worst_turn_seconds: float


def reuse_of(later_turns: Sequence[Turn]) -> float | None:
    reusable_tokens = sum(turn.reusable_tokens for turn in later_turns)
    reused_tokens = sum(min(turn.cached_tokens or 0, turn.reusable_tokens) for turn in later_turns)
    return reused_tokens / reusable_tokens if reusable_tokens else None


def summarize(run: Run) -> Summary:
    turns = [turn for agent in run.turns for turn in agent]
    later_turns = [turn for agent in run.turns for turn in agent[1:]]
    cached = [turn.cached_tokens or 0 for turn in later_turns]
    shortfalls = [max(turn.reusable_tokens - (turn.cached_tokens or 0), 0) for turn in later_turns]
    # Some servers leave the count out when it is zero.
    has_cached = any(turn.cached_tokens is not None for turn in turns)
    has_restored = any(turn.restored_tokens is not None for turn in turns)
    return Summary(
        model=run.model,
        api=run.api,
        workload=run.workload,
        seconds=run.seconds,
        decode_tokens_per_second=sum(turn.reply_tokens for turn in turns) / run.seconds,
        prompt_tokens=sum(turn.prompt_tokens for turn in turns),
        cached_tokens=sum(turn.cached_tokens or 0 for turn in turns) if has_cached else None,
        reuse=reuse_of(later_turns) if has_cached else None,
        worst_shortfall_tokens=max(shortfalls, default=None) if has_cached else None,
        written_bytes_per_reused_token=run.writes.bytes_per_reused_token if run.writes else None,
        estimated_prefill_saved_seconds=run.writes.prefill_saved_seconds if run.writes else None,
        estimated_prefill_lost_seconds=run.writes.prefill_lost_seconds if run.writes else None,
        later_turns=len(later_turns),
        later_turns_with_hit=sum(map(bool, cached)) if has_cached else None,
        later_turns_with_restore=(
            sum(bool(later.restored_tokens) for later in later_turns) if has_restored else None
        ),
        mean_turn_seconds=statistics.fmean(turn.seconds for turn in turns),
        worst_turn_seconds=max(turn.seconds for turn in turns),
    )


def _share(part: int | None, whole: int) -> str:
    return "n/a" if part is None else f"{part:,} of {whole:,}"


def _count(number: float | None) -> str:
    return "n/a" if number is None else f"{number:,.0f}"


def _seconds(seconds: float | None) -> str:
    return "n/a" if seconds is None else f"{seconds:,.1f} s"


ROWS: dict[str, Callable[[Summary], str]] = {
    "decode tok/s": lambda s: f"{s.decode_tokens_per_second:.1f}",
    "prompt tokens from cache": lambda s: _share(s.cached_tokens, s.prompt_tokens),
    "reuse": lambda s: "n/a" if s.reuse is None else f"{s.reuse:.3f}",
    "worst shortfall, in tokens": lambda s: _count(s.worst_shortfall_tokens),
    "bytes written per reused token": lambda s: _count(s.written_bytes_per_reused_token),
    "prefill saved (estimate)": lambda s: _seconds(s.estimated_prefill_saved_seconds),
    "prefill lost (estimate)": lambda s: _seconds(s.estimated_prefill_lost_seconds),
    "later turns with a hit": lambda s: _share(s.later_turns_with_hit, s.later_turns),
    "later turns with a restore": lambda s: _share(s.later_turns_with_restore, s.later_turns),
    "mean turn": lambda s: f"{s.mean_turn_seconds:.2f} s",
    "worst turn": lambda s: f"{s.worst_turn_seconds:.2f} s",
}


def table(columns: Mapping[str, Summary]) -> Table:
    first = next(iter(columns.values()))
    load = first.workload
    result = Table(caption=Text(f"{load}, {first.api} API, seed {load.seed}"))
    result.add_column()
    for name in columns:
        result.add_column(Text(name), justify="right", overflow="fold")
    for label, cell in ROWS.items():
        result.add_row(label, *map(cell, columns.values()))
    return result


@contextmanager
def turn_progress(label: str, total: int) -> Iterator[Callable[[], None]]:
    """Yields what to call after each turn. It draws on standard error."""
    console = Console(stderr=True)
    name = TextColumn("{task.description}", markup=False)
    columns = (name, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    with Progress(*columns, console=console, disable=not console.is_terminal) as progress:
        task = progress.add_task(label, total=total)

        def advance() -> None:
            progress.advance(task)
            done = int(progress.tasks[task].completed)
            if not console.is_terminal and done * 10 // total > (done - 1) * 10 // total:
                console.print(Text(f"{label}: {done} of {total} turns"))

        yield advance
