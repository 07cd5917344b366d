"""``kvresume status`` and ``kvresume explain``."""

import asyncio
import json
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated, Any

import typer
from rich.console import Console, Group, RenderableType
from rich.live import Live

from kvresume.cli.common import (
    DEFAULT_STATUS_URL,
    AsJson,
    StatusToken,
    http_url,
    new_table,
    plain,
    plain_errors,
)
from kvresume.settings import size_text
from kvresume.tools.bench.writes import CACHED_SOURCES, Writes
from kvresume.tools.client import ServerError, connect

REFRESH_SECONDS = 2.0
MAX_ROWS = 8
_BARS = " ▁▂▃▄▅▆▇█"
_TREND_COLUMNS = 30

StatusUrl = Annotated[
    str, typer.Option(callback=http_url, envvar="KVRESUME_STATUS_URL", help="The status port.")
]


def status(
    url: StatusUrl = DEFAULT_STATUS_URL,
    token: StatusToken = None,
    watch: Annotated[bool, typer.Option("--watch", help="Refresh until Ctrl-C.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show an engine's reuse, tiers, waiters and recomputes, as its live page does."""
    with plain_errors(), suppress(KeyboardInterrupt):
        live = _get(url, token, "live")
        if not watch and as_json:
            typer.echo(json.dumps(live, indent=2))
        elif not watch:
            Console().print(Group(*_overview(live)))
        elif as_json:
            while True:
                typer.echo(json.dumps(live))
                time.sleep(REFRESH_SECONDS)
                live = _get(url, token, "live")
        else:
            _watch(url, token)


def explain(
    request_id: Annotated[str, typer.Argument(help="The id in the response, or X-Request-Id.")],
    url: StatusUrl = DEFAULT_STATUS_URL,
    token: StatusToken = None,
    as_json: AsJson = False,
) -> None:
    """Show a recent request's timeline, and where each of its prompt tokens came from."""
    with plain_errors():
        turns = _get(url, token, "explain", id=request_id)
    if as_json:
        typer.echo(json.dumps(turns, indent=2))
    else:
        Console().print(Group(*(part for turn in turns for part in _explanation(turn))))


def _get(url: str, token: str | None, route: str, **query: str) -> Any:
    async def get() -> Any:
        async with connect(url, None, 10, status_token=token) as client:
            return await client.status(url, route, query)

    return asyncio.run(get())


def _watch(url: str, token: str | None) -> None:
    with Live(auto_refresh=False) as screen:
        while True:
            try:
                screen.update(Group(*_overview(_get(url, token, "live"))), refresh=True)
            except ServerError as error:  # the engine may be restarting
                screen.update(plain(str(error)), refresh=True)
            time.sleep(REFRESH_SECONDS)


def _overview(live: Any) -> Iterator[RenderableType]:
    if not live["enabled"]:
        yield plain(f"Checkpoints are off: {live['off_reason'] or 'the engine is starting'}")
        return
    tokens, recomputed = live["tokens"], sum(live["recomputed"].values())
    sources = tokens | {"recomputed": recomputed}
    yield plain(f"{live['model']}: reuse {_reuse(sources)} since the start")
    yield "Prompt tokens: " + ", ".join(f"{name} {count:,}" for name, count in sources.items())
    yield _written(Writes.of(live))
    yield from _trend(live["trend"])
    for part, cause in live["store"]["set_aside"].items():
        if cause:
            yield plain(f"Set aside ({part}): {cause}")
    gpu, host, store = live["gpu"], live["host_memory"], live["store"]
    tiers = [("GPU blocks in use", f"{gpu['used_blocks']:,}", f"{gpu['capacity_blocks']:,}")]
    named = {f"host memory ({host['mode']})": host, f"store ({store['kind']})": store}
    for name, tier in named.items():
        tiers.append((name, size_text(tier["used_bytes"]), size_text(tier["capacity_bytes"])))
    yield from _table(("tier", ">used", ">of"), tiers)
    reasons = sorted(live["recomputed"].items(), key=lambda entry: -entry[1])
    yield from _table(
        ("recomputed because", ">tokens", "what helps"),
        [(reason, f"{count:,}", live["advice"][reason]) for reason, count in reasons if count],
    )
    yield from _table(
        ("latest misses", ">tokens", "reason"),
        [
            (turn["request_id"], f"{x['end'] - x['start']:,}", f"{x['reason']} {x['detail']}")
            for turn in live["latest_misses"]
            for x in turn["recomputed"]
        ][:MAX_ROWS],
    )
    headers = f"conversations ({live['conversations']:,})", ">turn", "state", ">prompt", ">reuse"
    yield from _table(headers, list(map(_conversation_row, live["latest_turns"][:MAX_ROWS])))
    waiters = sorted(live["waiting"], key=lambda one: -one["seconds"])
    yield from _table(
        (f"waiting ({len(waiters):,})", "for", ">seconds", "detail"),
        [
            (x["request_id"], x["for"], f"{x['seconds']:.0f}", x["detail"])
            for x in waiters[:MAX_ROWS]
        ],
    )


def _written(writes: Writes) -> str:
    each = writes.bytes_per_reused_token
    per_token = "" if each is None else f", {each:,.0f} bytes per reused token"
    return f"Written to the store: {size_text(writes.saved_bytes)}{per_token}"


def _conversation_row(turn: Any) -> tuple[str, ...]:
    figures = f"{turn['prompt_tokens']:,}", _reuse(_sources(turn))
    return turn["conversation"], str(turn["turn"]), turn["state"], *figures


def _trend(trend: Any) -> Iterator[str]:
    series = {name: counts[-_TREND_COLUMNS:] for name, counts in trend["tokens"].items()}
    if totals := [sum(sample) for sample in zip(*series.values(), strict=True)]:
        seconds = len(totals) * trend["sample_seconds"]
        bars = "".join(_BARS[-(-8 * total // max(*totals, 1))] for total in totals)
        reuse = _reuse({name: sum(counts) for name, counts in series.items()})
        rate = sum(totals) / seconds
        yield f"Last {seconds:.0f} s: reuse {reuse}, {rate:,.0f} tokens a second {bars}"


def _explanation(turn: Any) -> Iterator[RenderableType]:
    yield plain(f"Request {turn['request_id']}, {turn['state']}")
    yield plain(
        f"Turn {turn['turn']} of {turn['conversation']}, {turn['prompt_tokens']:,} prompt tokens"
    )
    sources = [(name, f"{count:,}") for name, count in _sources(turn).items() if count]
    yield from _table(("source", ">tokens"), sources)
    yield from _table(
        (">recomputed", "reason", "what helps"),
        [
            (f"{x['start']:,} to {x['end']:,}", f"{x['reason']} {x['detail']}", x["advice"])
            for x in turn["recomputed"]
        ],
    )
    events = [(f"{x['seconds']:.3f}", x["event"], x["detail"]) for x in turn["timeline"]]
    yield from _table((">seconds", "event", "detail"), events)


def _sources(turn: Any) -> dict[str, int]:
    recomputed = sum(span["end"] - span["start"] for span in turn["recomputed"])
    return (turn["tokens"] or {}) | {"recomputed": recomputed}


def _reuse(sources: dict[str, int]) -> str:
    cached = sum(sources.get(name, 0) for name in CACHED_SOURCES)
    seen = cached + sources["recomputed"]
    return f"{1000 * cached // seen / 10:.1f}%" if seen else "-"


def _table(headers: tuple[str, ...], rows: list[Any]) -> list[RenderableType]:
    return ["", new_table(headers, rows)] if rows else []
