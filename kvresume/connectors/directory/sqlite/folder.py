"""The tree in a folder, which other engines share and the user may fill, empty or replace."""

import os
import sqlite3
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from kvresume.bridge.messages import Claim
from kvresume.connectors.directory.sqlite import chores
from kvresume.connectors.directory.sqlite.capacity import (
    SizeLimit,
    journal_bytes,
    recorded_size_bytes,
    room_bytes,
)
from kvresume.connectors.directory.sqlite.file import DirectoryFile, Watch
from kvresume.connectors.directory.sqlite.maintenance import Maintenance
from kvresume.connectors.directory.sqlite.owners import Owner
from kvresume.connectors.directory.sqlite.rescue import Rescue, lack_of_room
from kvresume.connectors.directory.sqlite.tree import SqliteTree
from kvresume.connectors.directory.tree import DirectoryError, Entry, Head, Room, StoredObject
from kvresume.connectors.disk import free_space
from kvresume.connectors.lmcache.folder import Folder
from kvresume.connectors.log import logger

T = TypeVar("T")
FILE_NAME = "directory.sqlite"
MAX_RESCUES = 8
"""The limit for one call. Deleting frees nothing on a disk with snapshots, so it has to stop."""


class FolderTree(SqliteTree):
    """For the directory's thread. An engine calls ``join``, and ``kvresume store`` doesn't."""

    _counts_own_size = True

    def __init__(
        self,
        folder: Path,
        owner: str,
        capacity_bytes: int,
        step_tokens: int,
        clock: Callable[[], float],
    ) -> None:
        self._folder, self._file = folder, folder / FILE_NAME
        self._files = DirectoryFile(self._file)
        self._pages = Folder(folder / "pages")
        self._rescue = Rescue(self._pages)
        self._pages_watch: Watch | None = None
        self._lock: Owner | None = None
        self._lock_watch = Watch([])
        self._maintenance: Maintenance | None = None
        self._is_open = False
        self._lost: list[Path] = []
        """The files that were deleted or replaced, and are yet to be opened again."""
        self._may_lack_pages = False
        super().__init__(owner, capacity_bytes, step_tokens, clock)
        self._db.close()  # the folder's file replaces it
        try:
            self._open_or_read()
        except BaseException:
            self.close()
            raise

    def join(self, *, is_size_given: bool) -> None:
        """From now on, fit the store to its size and its disk, and clear up after crashes."""
        size = SizeLimit(self._folder, self.capacity_bytes, self._clock, is_given=is_size_given)
        self._maintenance = Maintenance(
            self._files, self._pages, size, self._step_tokens, self._moment
        )
        self._is_open = False
        self._with_room(self._measure)

    def recorded_bytes(self) -> int | None:
        """The ``store_size`` that an engine was last given."""
        query = "SELECT 1 FROM sqlite_master WHERE name = 'given_size'"  # an engine adds the table
        return recorded_size_bytes(self._db) if self._db.execute(query).fetchone() else None

    def recover(self) -> int:
        """Remove all that crashes left, however long that takes. Returns how many objects."""
        self._with_room(lambda: chores.forget_dead_engines(self._db, self._folder))
        return sum(chores.sweep(self._db, self._pages, lambda: self._files.is_open))

    def last_stored(self, keys: Sequence[bytes]) -> tuple[int, Head | None]:
        """Lookups and saves start here, so none of them starts on a store that is gone."""
        self._notice_losses()
        if not self._is_open or (self._maintenance and self._maintenance.is_disk_bound):
            self._with_room(self._measure)
        return super().last_stored(keys)

    def reserve(
        self, entry: Entry, claim: Claim, before_turn: int, may_lack_bytes: int
    ) -> Room | None:
        self._with_room(self._measure)
        room = self._with_room(partial(super().reserve, entry, claim, before_turn, may_lack_bytes))
        if room and self._maintenance and self._maintenance.is_disk_bound:
            self._pages.delete(room.evicted_ids)  # or the next measurement would miss their room
        return room

    def publish(
        self,
        manifest_id: bytes,
        manifest: bytes,
        boundaries: Sequence[tuple[bytes, int]],
        objects: Sequence[StoredObject],
    ) -> bool:
        self._notice_losses()
        return self._with_room(partial(super().publish, manifest_id, manifest, boundaries, objects))

    def drop(self, manifest_id: bytes) -> list[bytes]:
        return self._remove(super().drop, manifest_id)

    def retire(self, manifest_id: bytes) -> list[bytes]:
        return self._remove(super().retire, manifest_id)

    def expire(self, lifetime_seconds: float) -> list[bytes]:
        used_before = self._wall() - lifetime_seconds
        object_ids = self._with_room(
            lambda: chores.expire_some(self._db, self._eviction, self._pages, used_before)
        )
        self.used_bytes = self._eviction.used_bytes()
        if self._maintenance and len(object_ids) >= chores.STEP_FILES:
            self._maintenance.expire_the_rest(used_before)
        return object_ids

    def keep_up(self) -> None:
        self._notice_losses()
        self._with_room(self._keep_up)

    def probe(self) -> None:
        self._notice_losses()
        self._with_room(super().probe)
        self._with_room(self._measure)

    def close(self) -> None:
        if self._maintenance:
            self._maintenance.close()
        if self._files.watch:
            with suppress(sqlite3.Error):  # others end its leases once its lock has ended
                self._leave()
        for part in (self._files, self._pages_watch, self._lock):
            if part:
                part.close()

    def _target_bytes(self) -> float:
        """One step at most. Getting down to a far lower capacity is left to the maintenance."""
        return chores.next_room_bytes(self._db, self.used_bytes, room_bytes(self.capacity_bytes))

    def _keep_up(self) -> None:
        if self._maintenance and self._lock:
            if self._lock.take_report_of_full_disk():
                self._maintenance.suspect_quota()
            self.capacity_bytes = self._maintenance.keep_up(self._db)
            self.used_bytes = self._eviction.used_bytes()

    def _measure(self) -> None:
        if self._maintenance:
            self.capacity_bytes = self._maintenance.measure(self._db)
            self.used_bytes = self._eviction.used_bytes()

    def _remove(self, remove: Callable[[bytes], list[bytes]], manifest_id: bytes) -> list[bytes]:
        try:
            return self._with_room(partial(remove, manifest_id), manifest_id)
        except OSError:
            if self._maintenance or self.kept_tokens([manifest_id]) != [0]:
                raise
            return []  # it went with the whole directory, and the disk is still full

    def _with_room(self, change: Callable[[], T], first_id: bytes | None = None) -> T:
        """If the disk is too full to change the directory, give up some checkpoints for that."""
        for num_rescues in range(MAX_RESCUES + 1):
            try:
                self._open()
                return change()
            except (OSError, sqlite3.OperationalError) as error:
                if not (lack := lack_of_room(self._folder, error)):
                    raise
            self._is_open = False
            if self._maintenance:
                self._maintenance.suspect_quota()
            if num_rescues == 0 and self._files.empty_journal():
                continue
            self._fall_back_to_reading()
            if num_rescues == MAX_RESCUES or not self._rescue.free_some(self._db, first_id):
                break
        if self._rescue.has_taken_all(self._db):
            self._files.start_afresh()
            self._rescue.given_up.clear()
            self._fall_back_to_reading()
        if self._maintenance and not self._files.is_open:
            self._files.close()  # a read-only connection locks all other engines out
        assert lack
        raise lack

    # Opening the store's files: at first, and again after they were deleted or replaced.

    def _open_or_read(self) -> None:
        """On a full disk, open the store read-only, so that looking at it deletes nothing."""
        try:
            self._open()
        except (OSError, sqlite3.OperationalError) as error:
            if not lack_of_room(self._folder, error):
                raise
            self._fall_back_to_reading()

    def _fall_back_to_reading(self) -> None:
        if not self._files.is_open:
            self._use(self._files.open_to_read())

    def _notice_losses(self) -> None:
        watches = (self._files.watch, self._pages_watch, self._lock_watch)
        lost = [path for watch in watches if watch for path in watch.changed()]
        if lost and self._are_pages_blocked:  # writes fail until the user mends that
            lost = [path for path in lost if self._pages.path not in (path, path.parent)]
        if lost:
            self._lost, self._is_open = self._lost or lost, False

    def _open(self) -> None:
        """Open each part that is closed, or has left the folder. It is safe to repeat."""
        if self._is_open:
            return
        if not self._files.is_open:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            space = free_space(self._folder)  # until the capacity has been measured
            size_bytes = min(self.capacity_bytes, space.size_bytes if space else 2**63)
            self._use(self._files.open(journal_bytes(size_bytes)))
        for manifest_id in list(self._rescue.given_up):
            self._pages.delete(super().drop(manifest_id))
            self._rescue.given_up.remove(manifest_id)
        if not self._pages_watch or self._pages_watch.changed():
            self._open_pages()
        if not self._lock or self._lock_watch.changed():
            self._open_lock()
        if self._maintenance:
            self._maintenance.join(
                self._db, may_lack_pages=self._may_lack_pages or bool(self._lost)
            )
            self._may_lack_pages = False
        if self._lost:
            logger.warning(
                "the store in %s was deleted or replaced (%s), and is made anew",
                *(self._folder, ", ".join(str(p.relative_to(self._folder)) for p in self._lost)),
            )
        self._lost, self._is_open = [], True

    def _open_pages(self) -> None:
        if self._are_pages_blocked:
            raise DirectoryError(f"{self._pages.path} is not a folder")
        self._may_lack_pages |= not self._pages.path.exists()
        self._pages.make()
        # Emptying ``pages`` removes ``unfinished`` too.
        earlier = self._pages_watch
        self._pages_watch = Watch([self._pages.path, self._pages.unfinished], keeps_open=True)
        if earlier:
            earlier.close()

    def _open_lock(self) -> None:
        earlier, self._lock = self._lock, None
        if earlier:
            earlier.close()
        self._lock = Owner(self._folder, self._owner)
        self._lock_watch = Watch([self._lock.path])

    @property
    def _are_pages_blocked(self) -> bool:
        return os.path.lexists(self._pages.path) and not self._pages.path.is_dir()
