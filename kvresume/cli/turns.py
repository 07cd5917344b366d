"""What ``kvresume explain`` prints, from the answers of ``/explain``."""

import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich.console import RenderableType
from rich.padding import Padding

from kvresume.cli.common import new_table, plain
from kvresume.tools.bench.writes import CACHED_SOURCES

_TIMES = {
    "queued": "admitted_seconds",
    "first token": "first_token_seconds",
    "total": "ended_seconds",
}


def explanation(turn: Any) -> Iterator[RenderableType]:
    yield plain(f"Request {turn['request_id']}, {turn['state']}{_engine(turn)}")
    yield plain(
        f"Turn {turn['turn']} of {turn['conversation']}, {turn['prompt_tokens']:,} prompt tokens"
    )
    yield _times(turn)
    if compared := turn["compared_with"]:
        earlier = compared["request_id"]
        yield plain((f"Compared with {earlier}. " if earlier else "") + compared["text"])
    sources = [(name, f"{count:,}") for name, count in sources_of(turn).items() if count]
    yield from spaced_table(("source", ">tokens"), sources)
    yield from spaced_table(
        (">recomputed", "reason", "what helps"),
        [
            (f"{x['start']:,} to {x['end']:,}", f"{x['reason']} {x['detail']}", x["advice"])
            for x in turn["recomputed"]
        ],
    )
    events = [(f"{x['seconds']:.3f}", x["event"], x["detail"]) for x in turn["timeline"]]
    yield from spaced_table((">seconds", "event", "detail"), events)


def conversation(turns: Sequence[Any]) -> Iterator[RenderableType]:
    """A few lines for each turn, as a table of them all would be wider than a terminal."""
    yield plain(f"Conversation {turns[0]['conversation']}, oldest turn first")
    for turn in turns:
        yield ""
        yield plain(f"Turn {turn['turn']}: {turn['request_id']}, {turn['state']}{_engine(turn)}")
        sources = (f", {name} {count:,}" for name, count in sources_of(turn).items() if count)
        lines = [_times(turn), f"{turn['prompt_tokens']:,} prompt tokens{''.join(sources)}"]
        for span in turn["recomputed"]:
            cause = f"{span['reason']} {span['detail']}".strip()
            lines.append(f"Recomputed {span['start']:,} to {span['end']:,}: {cause}")
        yield from (Padding.indent(plain(line), 2) for line in lines)


def _engine(turn: Any) -> str:
    return f", on {turn['engine']}" if "engine" in turn else ""


def _times(turn: Any) -> str:
    arrival = time.strftime("%b %d %H:%M:%S", time.localtime(time.time() - turn["age_seconds"]))
    known = ((name, turn[field]) for name, field in _TIMES.items() if turn[field] is not None)
    return f"Arrived {arrival}" + "".join(f", {name} {seconds_text(x)}" for name, x in known)


def sources_of(turn: Any) -> dict[str, int]:
    recomputed = sum(span["end"] - span["start"] for span in turn["recomputed"])
    return (turn["tokens"] or {}) | {"recomputed": recomputed}


def reuse_text(sources: Mapping[str, int]) -> str:
    cached = sum(sources.get(name, 0) for name in CACHED_SOURCES)
    seen = cached + sources["recomputed"]
    return f"{1000 * cached // seen / 10:.1f}%" if seen else "-"


def seconds_text(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    return f"{seconds:.2f} s" if seconds < 100 else f"{seconds:,.0f} s"


def spaced_table(headers: tuple[str, ...], rows: list[Any]) -> list[RenderableType]:
    return ["", new_table(headers, rows)] if rows else []
