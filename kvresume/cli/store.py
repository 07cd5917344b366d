"""``kvresume store``."""

import json
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console
from rich.progress import Progress

from kvresume.bridge.keys import text_digest
from kvresume.cli.common import AsJson, new_table, plain_errors
from kvresume.settings import SettingsError, parse_duration, parse_settings, size_text
from kvresume.tools.launch import prepare_for_lmcache

if TYPE_CHECKING:
    from kvresume.connectors.directory.tree import Listing
    from kvresume.tools.upkeep import Selection, Upkeep

MAX_TENANT_ROWS = 40
app = typer.Typer(help="Look after a store, also beside running engines.", no_args_is_help=True)


def _duration(text: str) -> float:
    try:
        return parse_duration(text)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None


Store = Annotated[
    str | None, typer.Option(envvar="KVRESUME_STORE", help="A folder or URL, as in the setting.")
]
Pages = Annotated[
    str | None, typer.Option(envvar="KVRESUME_PAGES", help="The pages setting, as JSON.")
]
Conversation = Annotated[str | None, typer.Option(help="A session_id, or a name that list shows.")]
Salt = Annotated[str | None, typer.Option(help="A cache_salt, as clients send it.")]
Model = Annotated[str | None, typer.Option(help="A served model's name.")]
Age = Annotated[
    float | None,
    typer.Option(parser=_duration, metavar="TIME", help="Unused for this long: 90m, 12h, 7d."),
]


@contextmanager
def _opened(store: str | None, pages: str | None) -> Iterator["Upkeep"]:
    with plain_errors(OSError):
        prepare_for_lmcache()
        try:
            given = {"store": store, "pages": pages and json.loads(pages)}
        except ValueError as error:
            raise SettingsError(f"--pages isn't JSON: {error}") from None
        settings = parse_settings({key: value for key, value in given.items() if value is not None})
        from kvresume.tools.upkeep import open_upkeep

        with open_upkeep(settings) as upkeep:
            yield upkeep


def _selection(*filters: Any) -> "Selection":
    from kvresume.tools.upkeep import Selection

    return Selection(*filters)


@app.command("list")
def list_(
    store: Store = None,
    pages: Pages = None,
    conversation: Conversation = None,
    salt: Salt = None,
    model: Model = None,
    older_than: Age = None,
    as_json: AsJson = False,
) -> None:
    """List the stored conversations, latest first."""
    with _opened(store, pages) as upkeep:
        listings = upkeep.select(_selection(conversation, salt, model, older_than))
    grouped = defaultdict(list)
    for listing in listings:
        grouped[listing.conversation, listing.model, listing.salt].append(listing)
    rows: list[dict[str, Any]] = [
        {
            "conversation": name,
            "model": model_name,
            "salt_sha256": digest and digest.hex(),
            "checkpoints": len(own),
            "tokens": max(one.kept_tokens for one in own),
            "bytes": sum(one.size_bytes for one in own),
            "used_at": max(one.used_at for one in own),
        }
        for (name, model_name, digest), own in grouped.items()
    ]
    rows.sort(key=lambda row: row["used_at"], reverse=True)
    if as_json:
        typer.echo(json.dumps(rows, indent=2))
        return
    headers = "conversation", "model", "salt", ">tokens", ">size", ">last used"
    Console().print(new_table(headers, map(_cells, rows)))
    total = size_text(sum(row["bytes"] for row in rows))
    typer.echo(f"conversations: {len(rows):,}, checkpoints: {len(listings):,}, pages: {total}")


def _cells(row: dict[str, Any]) -> tuple[str, ...]:
    figures = f"{row['tokens']:,}", size_text(row["bytes"]), _ago(time.time() - row["used_at"])
    return row["conversation"], row["model"], (row["salt_sha256"] or "")[:8], *figures


@app.command()
def tenants(
    store: Store = None,
    pages: Pages = None,
    salt: Annotated[
        str | None, typer.Option(help="Show only the tenant with this cache_salt.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show what each tenant holds, largest first. The store knows only the salts' digests."""
    with _opened(store, pages) as upkeep:
        listings = upkeep.select(_selection())
    total_bytes = sum(one.size_bytes for one in listings)
    grouped: dict[bytes | None, list[Listing]] = defaultdict(list)
    for listing in listings:
        grouped[listing.salt].append(listing)
    num_tenants = len(grouped)
    if salt is not None:
        digest = text_digest(salt) if salt else None
        grouped = {digest: grouped[digest]}
    rows = [_tenant_row(digest, own) for digest, own in grouped.items()]
    rows.sort(key=lambda row: row["bytes"], reverse=True)
    if as_json:
        typer.echo(json.dumps(rows, indent=2))
        return
    headers = "salt", ">conversations", ">size", ">of all", ">last used"
    shown, rest = rows[:MAX_TENANT_ROWS], rows[MAX_TENANT_ROWS:]
    Console().print(new_table(headers, (_tenant_cells(row, total_bytes) for row in shown)))
    if rest:
        size = size_text(sum(row["bytes"] for row in rest))
        typer.echo(f"smaller tenants, which --json lists: {len(rest):,} ({size})")
    typer.echo(f"tenants: {num_tenants:,}, pages: {size_text(total_bytes)}")


def _tenant_row(digest: bytes | None, own: list["Listing"]) -> dict[str, Any]:
    return {
        "salt_sha256": digest and digest.hex(),
        "conversations": len({(one.conversation, one.model) for one in own}),
        "checkpoints": len(own),
        "bytes": sum(one.size_bytes for one in own),
        "used_at": max((one.used_at for one in own), default=None),
    }


def _tenant_cells(row: dict[str, Any], total_bytes: int) -> tuple[str, ...]:
    return (
        (row["salt_sha256"] or "no salt")[:8],
        f"{row['conversations']:,}",
        size_text(row["bytes"]),
        f"{row['bytes'] / max(total_bytes, 1):.0%}",
        "" if row["used_at"] is None else _ago(time.time() - row["used_at"]),
    )


@app.command()
def check(
    store: Store = None,
    pages: Pages = None,
    repair: Annotated[bool, typer.Option("--repair", help="Drop what is damaged.")] = False,
) -> None:
    """Read every manifest and page against its checksum. Exits with 1 if damage remains."""
    with _opened(store, pages) as upkeep:
        listings, console = upkeep.select(_selection()), Console(stderr=True)
        with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
            task = progress.add_task("checking", total=len(listings))
            damage = upkeep.check(listings, lambda: progress.advance(task))
        for listing, cause in damage.items():
            where = f"{listing.conversation!r} from token {listing.start_tokens}"
            typer.echo(f"{'dropped' if repair else 'damaged'}: {where}: {cause}")
            if repair:
                upkeep.drop(listing)
    typer.echo(f"checkpoints checked: {len(listings):,}, damaged: {len(damage):,}")
    raise typer.Exit(bool(damage) and not repair)


@app.command()
def collect(
    store: Store = None,
    pages: Pages = None,
    takes_over: Annotated[
        bool,
        typer.Option(
            "--take-over", help="Also remove the pages of a lost directory that had the same name."
        ),
    ] = False,
) -> None:
    """Remove what dead engines left, and objects that no checkpoint lists."""
    with _opened(store, pages) as upkeep:
        count = upkeep.collect(takes_over=takes_over)
    if count is None:
        typer.echo("removed what dead engines left. This adapter can't list, so other orphans stay")
    else:
        typer.echo(f"orphaned objects removed: {count:,}")


@app.command()
def delete(
    store: Store = None,
    pages: Pages = None,
    conversation: Conversation = None,
    salt: Salt = None,
    model: Model = None,
    older_than: Age = None,
    everything: Annotated[bool, typer.Option("--all", help="Every checkpoint.")] = False,
) -> None:
    """Delete the checkpoints that meet all the filters. Exits with 1 if some of them remain."""
    filters = conversation, salt, model, older_than
    if everything == any(value is not None for value in filters):
        raise typer.BadParameter("give --conversation, --salt, --model or --older-than, or --all")
    with _opened(store, pages) as upkeep:
        deletion = upkeep.delete(_selection(*filters))
    typer.echo(f"checkpoints deleted: {deletion.num_deleted:,} ({size_text(deletion.freed_bytes)})")
    if deletion.num_shared:
        typer.echo(f"kept because others start with them: {deletion.num_shared:,}")
    if deletion.num_in_use:
        typer.echo(f"in use by requests, so run this again: {deletion.num_in_use:,}")
        raise typer.Exit(1)


def _ago(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds // length:.0f} {unit} ago"
    return f"{max(seconds, 0):.0f} s ago"
