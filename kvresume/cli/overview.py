"""What ``kvresume status`` prints, from the answers of ``/live``."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich.console import RenderableType
from rich.rule import Rule

from kvresume.cli.common import plain
from kvresume.cli.turns import reuse_text, seconds_text, sources_of, spaced_table
from kvresume.settings import size_text
from kvresume.tools.bench.writes import Writes
from kvresume.tools.client import ServerError

MAX_ROWS = 8
_BARS = " ▁▂▃▄▅▆▇█"
_TREND_COLUMNS = 30


def overviews(answers: Mapping[str, Any]) -> Iterator[RenderableType]:
    """A screen can't scroll under ``--watch``, so the table of all engines comes first."""
    if len(answers) > 1:
        yield from _fleet(answers)
    for url, live in answers.items():
        if len(answers) > 1:
            yield from ("", Rule(plain(url), align="left"))
        yield from [plain(str(live))] if isinstance(live, ServerError) else _overview(live)


def _fleet(answers: Mapping[str, Any]) -> Iterator[RenderableType]:
    rows: list[tuple[str, ...]] = []
    lives = []
    for url, live in answers.items():
        if isinstance(live, ServerError):
            rows.append((url, "no status"))
            continue
        state = "on" if live["enabled"] else "off"
        if live["enabled"] and any(live["store"]["set_aside"].values()):
            state = "failing"
        rows.append((url, state, *_totals([live])))
        lives.append(live)
    rows.append((f"{len(lives)} of {len(answers)} answered", "", *_totals(lives)))
    headers = "engine", "state", ">reuse", ">est. saved", ">est. lost", ">waiting"
    yield from spaced_table(headers, rows)[1:]


def _totals(lives: Sequence[Any]) -> tuple[str, ...]:
    sources = sum((Counter(_sources(live)) for live in lives), Counter[str]())
    estimates = [x for live in lives if (x := live["prefill_estimate"])["tokens_per_second"]]
    seconds = (
        sum(one[name] for one in estimates) if estimates else None
        for name in ("saved_seconds", "lost_seconds")
    )
    num_waiting = sum(len(live["waiting"]) for live in lives)
    return reuse_text(sources), *map(seconds_text, seconds), f"{num_waiting:,}"


def _sources(live: Any) -> dict[str, int]:
    return {**live["tokens"], "recomputed": sum(live["recomputed"].values())}


def _overview(live: Any) -> Iterator[RenderableType]:
    if not live["enabled"]:
        yield plain(f"Checkpoints are off: {live['off_reason'] or 'the engine is starting'}")
        return
    sources = _sources(live)
    yield plain(f"{live['model']}: reuse {reuse_text(sources)} since the start")
    yield "Prompt tokens: " + ", ".join(f"{name} {count:,}" for name, count in sources.items())
    if late_tokens := live["late_shared_tokens"]:
        advice = live["late_text_advice"]
        yield plain(f"{late_tokens:,} new tokens were shared text that came late. {advice}")
    yield _prefill(live["prefill_estimate"])
    yield _written(Writes.of(live))
    yield from _trend(live["trend"])
    for part, cause in live["store"]["set_aside"].items():
        if cause:
            yield plain(f"Set aside ({part}): {cause}")
    yield from _waiting(live["waiting"])
    yield from spaced_table(("what would help most", "would have saved"), _more_room(live))
    gpu, host, store = live["gpu"], live["host_memory"], live["store"]
    tiers = [("GPU blocks in use", f"{gpu['used_blocks']:,}", f"{gpu['capacity_blocks']:,}")]
    named = {f"host memory ({host['mode']})": host, f"store ({store['kind']})": store}
    for name, tier in named.items():
        tiers.append((name, size_text(tier["used_bytes"]), size_text(tier["capacity_bytes"])))
    yield from spaced_table(("tier", ">used", ">of"), tiers)
    reasons = sorted(live["recomputed"].items(), key=lambda entry: -entry[1])
    yield from spaced_table(
        ("recomputed because", ">tokens", "what helps"),
        [(reason, f"{count:,}", live["advice"][reason]) for reason, count in reasons if count],
    )
    yield from spaced_table(
        ("latest misses", ">tokens", "reason"),
        [
            (turn["request_id"], f"{x['end'] - x['start']:,}", f"{x['reason']} {x['detail']}")
            for turn in live["latest_misses"]
            for x in turn["recomputed"]
        ][:MAX_ROWS],
    )
    headers = f"conversations ({live['conversations']:,})", ">turn", "state", ">prompt", ">reuse"
    yield from spaced_table(headers, list(map(_conversation_row, live["latest_turns"][:MAX_ROWS])))


def _waiting(waiters: list[Any]) -> list[RenderableType]:
    rows = [
        (one["request_id"], one["conversation"], f"{one['seconds']:.0f}", one["awaits"])
        for one in sorted(waiters, key=lambda one: -one["seconds"])[:MAX_ROWS]
    ]
    return spaced_table((f"waiting ({len(waiters):,})", "conversation", ">seconds", "for"), rows)


def _more_room(live: Any) -> list[tuple[str, str]]:
    rows, rate = [], live["prefill_estimate"]["tokens_per_second"]
    for one in sorted(live["more_room"], key=lambda x: (x["kind"] != "recompute", -x["tokens"])):
        gain = f"reading about {one['tokens']:,} tokens from the store"
        if one["kind"] == "recompute":
            gain = f"recomputing about {one['tokens']:,} tokens"
            gain += f" ({seconds_text(one['tokens'] / rate)})" if rate else ""
        rows.append((f"{one['setting']} of {size_text(one['bytes'])}", gain))
    return rows


def _prefill(estimate: Any) -> str:
    if not (rate := estimate["tokens_per_second"]):
        return "Prefill: no estimate, as too few long prompts have been timed"
    saved, lost = (seconds_text(estimate[name]) for name in ("saved_seconds", "lost_seconds"))
    return f"Prefill (estimates): saved {saved}, lost {lost}, now {rate:,.0f} tokens a second"


def _written(writes: Writes) -> str:
    each = writes.bytes_per_reused_token
    per_token = "" if each is None else f", {each:,.0f} bytes per reused token"
    return f"Written to the store: {size_text(writes.saved_bytes)}{per_token}"


def _conversation_row(turn: Any) -> tuple[str, ...]:
    figures = f"{turn['prompt_tokens']:,}", reuse_text(sources_of(turn))
    return turn["conversation"], str(turn["turn"]), turn["state"], *figures


def _trend(trend: Any) -> Iterator[str]:
    series = {name: counts[-_TREND_COLUMNS:] for name, counts in trend["tokens"].items()}
    if totals := [sum(sample) for sample in zip(*series.values(), strict=True)]:
        seconds = len(totals) * trend["sample_seconds"]
        bars = "".join(_BARS[-(-8 * total // max(*totals, 1))] for total in totals)
        reuse = reuse_text({name: sum(counts) for name, counts in series.items()})
        rate = sum(totals) / seconds
        yield f"Last {seconds:.0f} s: reuse {reuse}, {rate:,.0f} tokens a second {bars}"
