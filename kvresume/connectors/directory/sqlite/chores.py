"""Work that grows with a folder's size, cut into short steps so that lookups run in between."""

import itertools
import sqlite3
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path

from kvresume.bridge.manifest import MANIFEST_ID_BYTES
from kvresume.connectors.directory.sqlite import owners
from kvresume.connectors.directory.sqlite.eviction import Eviction
from kvresume.connectors.directory.sqlite.schema import transaction, usual_object_bytes
from kvresume.connectors.lmcache.backend import RESERVED_PREFIX
from kvresume.connectors.lmcache.folder import Folder, ObjectFile

STEP_FILES = 500
STEP_BYTES = 256 * 2**20
TOKEN_SECONDS = 3600.0

Steps = Generator[None, None, None]


class Chore:
    """A background task with a thread of its own. The directory's thread starts and stops it."""

    def __init__(self, name: str, steps: Callable[[], Steps], retry_seconds: float = 0) -> None:
        self._name = f"kvresume-{name}"
        self._steps = steps
        self._retry_seconds = retry_seconds
        self._retry_at = 0.0
        self._thread: threading.Thread | None = None
        self._stopped = threading.Event()
        self.is_due = False
        self.has_failed = False

    def start_if_due(self, num_steps_now: int = 0) -> None:
        """The first ``num_steps_now`` run on the caller's thread."""
        is_running = self._thread and self._thread.is_alive()
        if not self.is_due or is_running or time.monotonic() < self._retry_at:
            return
        self.is_due = self.has_failed = False
        steps = self._steps()
        if all(self._take_step(steps) for _ in range(num_steps_now)):
            self._thread = threading.Thread(None, self._run, self._name, [steps], daemon=True)
            self._thread.start()

    def stop(self, timeout_seconds: float) -> None:
        self._stopped.set()
        if self._thread:
            self._thread.join(timeout_seconds)

    def _run(self, steps: Steps) -> None:
        with closing(steps):
            started_at = time.monotonic()
            # Pausing as long as a step took leaves SQLite's lock and the GIL to others.
            while self._take_step(steps) and not self._stopped.wait(time.monotonic() - started_at):
                started_at = time.monotonic()

    def _take_step(self, steps: Steps) -> bool:
        try:
            next(steps)
        except StopIteration:
            return False
        except (OSError, sqlite3.Error):
            self._retry_at = time.monotonic() + self._retry_seconds
            self.is_due = self.has_failed = True
            return False
        return True


def forget_dead_engines(db: sqlite3.Connection, store: Path) -> bool:
    """Remove dead engines' leases, claims and unfinished saves. Returns whether any had some."""
    query = """SELECT owner FROM leases UNION SELECT owner FROM standings
        UNION SELECT writer FROM checkpoints WHERE writer NOTNULL"""
    named = {owner for (owner,) in db.execute(query)}
    dead = [(owner,) for owner in named - owners.living(store)]
    if dead:
        with transaction(db):
            db.executemany("DELETE FROM leases WHERE owner = ?", dead)
            db.executemany("DELETE FROM standings WHERE owner = ?", dead)
            db.executemany("DELETE FROM checkpoints WHERE writer = ?", dead)
    return bool(dead)


def orphans(db: sqlite3.Connection, pages: Folder) -> Iterator[list[Path]]:
    """For each batch of the folder's files, those that no checkpoint lists or is writing."""
    for files in file_batches(pages):
        # A checkpoint's row is written before its objects, so the files must be listed first.
        query = f"""WITH seen (id) AS (VALUES {",".join(["(?)"] * len(files))})
            SELECT id FROM seen WHERE NOT EXISTS (
                SELECT 1 FROM checkpoints c WHERE c.id = substr(seen.id, 1, {MANIFEST_ID_BYTES})
                AND (writer NOTNULL OR EXISTS (
                    SELECT 1 FROM objects o WHERE o.checkpoint = c.number AND o.id = seen.id)))"""
        unlisted = {object_id for (object_id,) in db.execute(query, [file.id for file in files])}
        yield [Path(file.path) for file in files if file.id in unlisted and not _is_awaited(file)]


def _is_awaited(file: ObjectFile) -> bool:
    """Whether it is a token that a starting engine may be yet to look for."""
    with suppress(OSError):
        is_token = file.id.startswith(RESERVED_PREFIX)
        return is_token and time.time() - Path(file.path).stat().st_mtime < TOKEN_SECONDS
    return False


def sweep(db: sqlite3.Connection, pages: Folder, is_current: Callable[[], bool]) -> Iterator[int]:
    """Remove what crashes left, and yield how many objects each step removed.

    It stops if the store is replaced, since all pages of the new one would seem to be orphans.
    """
    pages.clear_unfinished(lambda: owners.living(pages.path.parent))
    for paths in orphans(db, pages):
        if not is_current():
            return
        for path in paths:
            path.unlink(missing_ok=True)
        yield len(paths)


def next_room_bytes(db: sqlite3.Connection, used_bytes: int, room_bytes: float) -> float:
    """How far one transaction may evict on the way to ``room_bytes``, as lookups wait for it."""
    step_bytes = min(STEP_FILES * usual_object_bytes(db), STEP_BYTES) or STEP_BYTES
    return max(room_bytes, used_bytes - step_bytes)


def expire_some(
    db: sqlite3.Connection, eviction: Eviction, pages: Folder, used_before: float
) -> list[bytes]:
    """Expire one batch, and delete its files too: an idle engine's workers would hear late."""
    with transaction(db):
        object_ids = eviction.expire(used_before, STEP_FILES)
    pages.delete(object_ids)
    return object_ids


def file_batches(pages: Folder) -> Iterator[Sequence[ObjectFile]]:
    files = pages.files()
    while batch := list(itertools.islice(files, STEP_FILES)):
        yield batch
