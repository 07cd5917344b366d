"""Keeps a folder store within its size and its disk, and free of orphans and lost pages."""

import math
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial

from kvresume.connectors.directory.sqlite import chores
from kvresume.connectors.directory.sqlite.capacity import (
    DiskLimit,
    SizeLimit,
    journal_bytes,
    room_bytes,
)
from kvresume.connectors.directory.sqlite.chores import Chore, Steps
from kvresume.connectors.directory.sqlite.eviction import Eviction, Moment, objects_of
from kvresume.connectors.directory.sqlite.file import DirectoryFile
from kvresume.connectors.directory.sqlite.schema import (
    connect,
    limit_journal,
    stored_bytes,
    transaction,
)
from kvresume.connectors.disk import quota_left_bytes
from kvresume.connectors.lmcache.folder import OTHERS_BITS, Folder, make_private

START_UP_STEPS = 8
"""The steps of each chore that start-up waits for. A large store needs more, in the background."""
STOP_SECONDS = 0.5
SWEEP_RETRY_SECONDS = 60.0

_Work = Callable[[sqlite3.Connection, Callable[[], bool]], Iterator[object]]


class Maintenance:
    """For the directory's thread, whose connection is ``db``. Each chore opens its own."""

    def __init__(
        self,
        file: DirectoryFile,
        pages: Folder,
        size: SizeLimit,
        step_tokens: int,
        moment: Callable[[], Moment],
    ) -> None:
        self._file = file
        self._pages = pages
        self._size = size
        self._step_tokens = step_tokens
        self._moment = moment
        self._disk = DiskLimit(pages.path, size.clock)
        self._capacity_bytes = size.size_bytes
        self.is_disk_bound = False
        self._ceiling_bytes: float = math.inf
        """The size that the store is shrunk to. A default ``store_size`` never shrinks it."""
        self._used_before = -math.inf
        self._has_started = False
        self._dropping = Chore("drop", partial(self._run, self._drop_lost))
        self._sweeping = Chore("sweep", partial(self._run, self._sweep), SWEEP_RETRY_SECONDS)
        self._shrinking = Chore("shrink", partial(self._run, self._shrink))
        self._expiring = Chore("expire", partial(self._run, self._expire))
        self._trial = Chore("trial", self._try_disk)
        self._chores = self._dropping, self._sweeping, self._shrinking, self._expiring, self._trial

    def join(self, db: sqlite3.Connection, *, may_lack_pages: bool) -> None:
        """Start the chores. Call this whenever any part of the store has been opened anew."""
        self._size.join(db)
        limit_journal(db, journal_bytes(self._capacity_bytes))
        chores.forget_dead_engines(db, self._file.path.parent)
        num_steps = 0 if self._has_started else START_UP_STEPS
        self._dropping.is_due |= may_lack_pages
        self._dropping.start_if_due(num_steps or 1)
        self._sweeping.is_due = True
        self._sweeping.start_if_due(num_steps)
        self._ceiling_bytes = math.inf
        self.measure(db)
        self._shrinking.start_if_due(num_steps)
        if not self._has_started:
            self._file.empty_journal()
        self._has_started = True

    def measure(self, db: sqlite3.Connection) -> int:
        """Returns the store's capacity, as does ``keep_up``."""
        disk_bytes = self._disk.measure(db, self._file.journal_bytes())
        size_bytes, used_bytes = self._size.measure(db, self._disk.max_bytes), sum(stored_bytes(db))
        self.is_disk_bound = disk_bytes < size_bytes
        if self.is_disk_bound:
            self._disk.warn_if_nearly_full(used_bytes, size_bytes)
        capacity_bytes = max(int(min(size_bytes, disk_bytes)), 1)
        if journal_bytes(capacity_bytes) != journal_bytes(self._capacity_bytes):
            limit_journal(db, journal_bytes(capacity_bytes))
        self._capacity_bytes = capacity_bytes
        ceiling_bytes = capacity_bytes if self._size.is_given else disk_bytes
        has_fallen, self._ceiling_bytes = ceiling_bytes < self._ceiling_bytes, ceiling_bytes
        self._shrinking.is_due |= has_fallen and used_bytes > self._room_bytes
        return capacity_bytes

    def suspect_quota(self) -> None:
        """Look for a quota, since a write was refused for lack of room."""
        self._trial.is_due = True

    def expire_the_rest(self, used_before: float) -> None:
        self._used_before, self._expiring.is_due = used_before, True
        self._expiring.start_if_due()

    def keep_up(self, db: sqlite3.Connection) -> int:
        if self._shrinking.has_failed:  # here, where the caller can free room for the journal
            self._evict_some(db)
        self._sweeping.is_due |= chores.forget_dead_engines(db, self._file.path.parent)
        self.measure(db)
        for chore in self._chores:
            chore.start_if_due()
        return self._capacity_bytes

    def close(self) -> None:
        for chore in self._chores:
            chore.stop(STOP_SECONDS)

    @property
    def _room_bytes(self) -> float:
        ceiling_bytes = self._ceiling_bytes
        return math.inf if math.isinf(ceiling_bytes) else room_bytes(int(ceiling_bytes))

    def _run(self, work: _Work) -> Steps:
        """Run a chore on its own connection, for as long as the store's files stay the same."""
        watch = self._file.watch

        def is_current() -> bool:
            return watch is not None and watch is self._file.watch and not watch.changed()

        if is_current():
            with closing(connect(self._file.path, journal_bytes(self._capacity_bytes))) as db:
                for _ in work(db, is_current):
                    yield
                    if not is_current():
                        return

    def _drop_lost(self, db: sqlite3.Connection, _: object) -> Iterator[None]:
        """Drop checkpoints whose files are gone. Children come first, so each drop is small."""
        query = """SELECT number, id FROM checkpoints WHERE number < ? AND writer IS NULL
            ORDER BY number DESC LIMIT 1"""
        number, num_files = 2**63 - 1, 0
        while row := db.execute(query, (number,)).fetchone():
            number, manifest_id = row
            object_ids = objects_of(db, number)
            if lost_id := next(filter(self._pages.lacks, object_ids), None):
                with transaction(db):  # eviction deletes files too, but unlists them first
                    is_lost = lost_id in objects_of(db, number)
                    dropped_ids = self._eviction(db).drop(manifest_id) if is_lost else []
                self._pages.delete(dropped_ids)
            if (num_files := num_files + len(object_ids) + 1) >= chores.STEP_FILES:
                num_files = 0
                yield

    def _sweep(self, db: sqlite3.Connection, is_current: Callable[[], bool]) -> Iterator[object]:
        yield from chores.sweep(db, self._pages, is_current)
        if self._pages.path.stat().st_mode & OTHERS_BITS:  # a copied store may have lost its modes
            for files in chores.file_batches(self._pages):
                make_private(file.path for file in files)
                yield None

    def _shrink(self, db: sqlite3.Connection, _: object) -> Iterator[None]:
        while self._evict_some(db):
            yield
        page_bytes, own_bytes = stored_bytes(db)
        if page_bytes and page_bytes + own_bytes > self._room_bytes:
            self._shrinking.is_due = True  # requests are using the rest, for now

    def _expire(self, db: sqlite3.Connection, _: object) -> Iterator[None]:
        while chores.expire_some(db, self._eviction(db), self._pages, self._used_before):
            yield

    def _try_disk(self) -> Steps:
        self._disk.quota_left_bytes = quota_left_bytes(self._pages.path)
        yield

    def _evict_some(self, db: sqlite3.Connection) -> bool:
        """Take one step towards the ceiling. Returns whether another is needed and possible."""
        eviction, moment = self._eviction(db), self._moment()
        with transaction(db):
            target_bytes = chores.next_room_bytes(db, eviction.used_bytes(), self._room_bytes)
            room = eviction.make_room(target_bytes, moment, -math.inf)
        self._pages.delete(room.evicted_ids)
        return not room.lacking_bytes and eviction.used_bytes() > self._room_bytes

    def _eviction(self, db: sqlite3.Connection) -> Eviction:
        return Eviction(db, self._step_tokens, count_own_size=True)
