"""Opens a store: its folders, its directory, and the clean-up after earlier runs."""

import sqlite3
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

import tenacity

from kvresume.bridge.layout import Layout
from kvresume.bridge.messages import UseFolder
from kvresume.connectors.directory.owners import Owner
from kvresume.connectors.directory.schema import connect
from kvresume.connectors.directory.sqlite import SqliteDirectory
from kvresume.connectors.lmcache.alignment import aligned
from kvresume.connectors.lmcache.folder import sweep

MAX_JOURNAL_BYTES = 16 * 2**20
JOURNAL_SLACK_BYTES = 128 * 2**10
"""For the journal's index, and for the transaction that takes the journal over its limit."""
Clock = Callable[[], float]
Evicted = Callable[[list[bytes]], None]


def _is_busy(error: BaseException) -> bool:
    return (
        isinstance(error, sqlite3.OperationalError)
        and error.sqlite_errorcode & 0xFF == sqlite3.SQLITE_BUSY
    )


retry_when_busy = tenacity.retry(
    retry=tenacity.retry_if_exception(_is_busy),
    stop=tenacity.stop_after_attempt(3),
    wait=tenacity.wait_random_exponential(multiplier=0.05, max=0.5),
    reraise=True,
)
"""Another engine may be holding the directory's write lock."""


@dataclass
class OpenStore:
    directory: SqliteDirectory
    capacity_bytes: int
    folder: Path | None = None
    use_folder: UseFolder | None = None
    resources: ExitStack = field(default_factory=ExitStack)


@retry_when_busy
def open_folder(
    folder: Path, capacity_bytes: int, layout: Layout, model: str, clock: Clock, evicted: Evicted
) -> OpenStore:
    file, pages, owners = folder / "directory.sqlite", folder / "pages", folder / "owners"
    journal_bytes = min(capacity_bytes // 16, MAX_JOURNAL_BYTES)
    with ExitStack() as resources:
        if not file.exists():
            file.touch(mode=0o600)  # SQLite gives its journal files the same mode
        db = connect(file, journal_bytes)
        resources.callback(db.close)
        for private in (pages, owners):
            private.mkdir(mode=0o700, exist_ok=True)
        owner = Owner(owners)
        resources.callback(owner.close)
        directory = SqliteDirectory(
            db,
            layout,
            model=model,
            owner=owner.name,
            is_alive=owner.is_alive,
            capacity_bytes=capacity_bytes - journal_bytes - JOURNAL_SLACK_BYTES,
            page_costs=layout.page_bytes,
            in_memory=False,
            clock=clock,
            evicted=evicted,
        )
        resources.callback(directory.close)
        directory.recover()
        sweep(pages, directory.wanted_ids, owner.is_alive)
        use_folder = UseFolder(str(pages), owner.name)
        return OpenStore(directory, capacity_bytes, folder, use_folder, resources.pop_all())


def open_memory(
    rank_bytes: int, layout: Layout, model: str, clock: Clock, evicted: Evicted
) -> OpenStore:
    """Pages stay in host memory until the directory evicts them.

    Each has an object the size of its rank's largest page, and no rank may run out of those.
    """
    capacity_bytes = rank_bytes * layout.num_ranks
    page_cost = aligned(max(map(max, layout.page_bytes))) * layout.num_ranks
    page_costs = [[0] * len(layout.groups) for _ in layout.page_bytes]
    for index in range(len(layout.groups)):  # one rank's page stands for the whole block
        holders = [rank for rank, sizes in enumerate(layout.page_bytes) if sizes[index]]
        page_costs[holders[0]][index] = page_cost
    directory = SqliteDirectory(
        connect(None, 0),
        layout,
        model=model,
        owner="",
        is_alive=lambda _: True,
        capacity_bytes=capacity_bytes,
        page_costs=page_costs,
        in_memory=True,
        clock=clock,
        evicted=evicted,
    )
    store = OpenStore(directory, capacity_bytes)
    store.resources.callback(directory.close)
    return store
