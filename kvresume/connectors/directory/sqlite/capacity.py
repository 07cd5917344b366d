"""How large a store in a folder may be: the lesser of its size and what its disk has room for."""

import math
import sqlite3
from collections.abc import Callable
from pathlib import Path

from kvresume.connectors.directory.sqlite.schema import (
    add_optional_parts,
    stored_bytes,
    transaction,
    usual_object_bytes,
)
from kvresume.connectors.disk import free_space, usable_bytes
from kvresume.connectors.log import Throttle, logger
from kvresume.settings import DEFAULT_STORE_BYTES, size_text

MAX_JOURNAL_BYTES = 16 * 2**20
JOURNAL_SLACK_BYTES = 128 * 2**10
"""Room for the journal's index, and for the transaction that takes the journal over its limit."""
QUOTA_SECONDS = 3600.0
"""How long a measured quota is believed. Only growing into it again shows that it was raised."""
WARNING_SECONDS = 600.0
NEARLY_FULL_BYTES = 2**30
AUTO_POOLS = 16
_SPARE_FILES = 8
"""Inodes left for SQLite's files, locks and the ranks' folders."""


def journal_bytes(capacity_bytes: int) -> int:
    return min(capacity_bytes // 16, MAX_JOURNAL_BYTES)


def room_bytes(capacity_bytes: int) -> int:
    """The part of a capacity that is left for pages and the directory, beside the journal."""
    return capacity_bytes - journal_bytes(capacity_bytes) - JOURNAL_SLACK_BYTES


def auto_bytes(pool_bytes: int) -> int:
    """What ``store_size: auto`` comes to on a disk with ample room."""
    return max(AUTO_POOLS * pool_bytes, DEFAULT_STORE_BYTES)


def fitted_bytes(wanted_bytes: int, max_bytes: float) -> int:
    """``auto`` leaves free as much as it takes, so that several stores can't fill a disk."""
    return int(min(wanted_bytes, max_bytes / 2))


class SizeLimit:
    """The size that the user chose, in this engine or in another. For the directory's thread."""

    def __init__(
        self, folder: Path, size_bytes: int, clock: Callable[[], float], *, is_given: bool
    ) -> None:
        """``is_given`` is False if ``size_bytes`` is only what ``auto`` would like."""
        self._folder = folder
        self.size_bytes = size_bytes
        self.clock = clock
        self.is_given = is_given
        self._most_page_bytes = 0
        """The peak of the pages' size since they last fitted the limit."""
        self._log = Throttle(WARNING_SECONDS)

    def join(self, db: sqlite3.Connection) -> None:
        """Record a size that was given, for engines that have none."""
        with transaction(db):
            add_optional_parts(db)
            recorded_bytes = recorded_size_bytes(db)
            if self.is_given and recorded_bytes != self.size_bytes:
                db.execute("DELETE FROM given_size")
                db.execute("INSERT INTO given_size VALUES (?)", (self.size_bytes,))
        if self.is_given and recorded_bytes != self.size_bytes:
            self._warn_of_cut(sum(stored_bytes(db)))
        elif recorded_bytes and not self.is_given:
            text = "the store keeps the store_size that it was last given, %s"
            logger.info(text, size_text(recorded_bytes))

    def measure(self, db: sqlite3.Connection, max_bytes: float) -> int:
        """``max_bytes`` is the store's size when the disk would be full."""
        page_bytes, own_bytes = stored_bytes(db)
        size_bytes = self.size_bytes
        if not self.is_given:
            size_bytes = recorded_size_bytes(db) or fitted_bytes(size_bytes, max_bytes)
        # The directory grows a little after each eviction, so only pages show a larger setting.
        if page_bytes <= max(room_bytes(size_bytes), 0):
            self._most_page_bytes = 0
            return size_bytes
        if self.is_given:
            self._warn_of_cut(page_bytes + own_bytes)
            return size_bytes
        # Another engine or a roomier disk let it grow this large, so auto evicts only what it adds.
        self._most_page_bytes = max(self._most_page_bytes, page_bytes)
        return _capacity_for(self._most_page_bytes + own_bytes)

    def _warn_of_cut(self, used_bytes: int) -> None:
        excess_bytes = used_bytes - room_bytes(self.size_bytes)
        if excess_bytes > 0:
            self._log.warn(
                f"store_size is {size_text(self.size_bytes)}, but the store in {self._folder} "
                f"holds {size_text(used_bytes)}: evicting {size_text(excess_bytes)} of it, "
                "whichever engine saved that",
                self.clock(),
            )


class DiskLimit:
    """What the disk has room for, as others fill and free it. For the directory's thread."""

    def __init__(self, pages: Path, clock: Callable[[], float]) -> None:
        self._pages = pages
        self._clock = clock
        self._limit_bytes: int | None = None
        self._cause = "space"
        self._quota_bytes, self._quota_until = 0, -math.inf
        self._warned_bytes: dict[str, int] = {}
        """By cause, the limit that the log last gave."""
        self.max_bytes = math.inf
        """The store's size when the disk would be full, as last measured."""
        self.quota_left_bytes: int | None = None
        """Any thread may put the result of a quota trial here, for the next measurement."""

    def measure(self, db: sqlite3.Connection, journal_file_bytes: int) -> float:
        """The capacity that the disk allows, or infinity if it reports no size."""
        query = "SELECT coalesce(sum(bytes), 0) FROM checkpoints WHERE writer NOTNULL"
        (unwritten_bytes,) = db.execute(query).fetchone()
        store_bytes = sum(stored_bytes(db)) - unwritten_bytes + journal_file_bytes
        if not (max_sizes := self._max_sizes(db, store_bytes)):
            return math.inf
        self._cause = min(max_sizes, key=max_sizes.__getitem__)
        self.max_bytes = max_bytes = max_sizes[self._cause]
        limit_bytes = usable_bytes(max_bytes)
        # The disk's figures lag behind deletions, and include part of the unwritten pages. So
        # the limit is lowered only once half of the margin is gone.
        highest_bytes = (limit_bytes + max_bytes) // 2 + unwritten_bytes
        if self._limit_bytes is None or not limit_bytes <= self._limit_bytes <= highest_bytes:
            self._limit_bytes = limit_bytes
        return self._limit_bytes

    def warn_if_nearly_full(self, used_bytes: int, size_bytes: int) -> None:
        """Warn once, and again whenever the limit has halved or doubled."""
        limit_bytes, warned_bytes = self._limit_bytes or 0, self._warned_bytes.get(self._cause, -1)
        has_changed = not warned_bytes / 2 <= limit_bytes <= warned_bytes * 2
        if has_changed and limit_bytes - used_bytes < NEARLY_FULL_BYTES:
            self._warned_bytes[self._cause] = limit_bytes
            logger.warning(
                "the store's disk is short of %s: evicting to fit %s in %s, though store_size "
                "is %s",
                *(self._cause, size_text(limit_bytes), self._pages.parent, size_text(size_bytes)),
            )

    def _max_sizes(self, db: sqlite3.Connection, store_bytes: int) -> dict[str, int]:
        """The store's size when each of the disk's resources would run out."""
        max_sizes = {}
        if space := free_space(self._pages):
            max_sizes["space"] = store_bytes + space.size_bytes
            if space.num_files is not None and (object_bytes := usual_object_bytes(db)):
                max_sizes["inodes"] = store_bytes + (space.num_files - _SPARE_FILES) * object_bytes
        if (left_bytes := self.quota_left_bytes) is not None:
            self.quota_left_bytes = None
            self._quota_bytes = store_bytes + left_bytes
            self._quota_until = self._clock() + QUOTA_SECONDS
        if self._clock() < self._quota_until:
            max_sizes["quota"] = self._quota_bytes
        return max_sizes


def _capacity_for(wanted_bytes: int) -> int:
    """The inverse of ``room_bytes``."""
    rest_bytes = wanted_bytes + JOURNAL_SLACK_BYTES
    return rest_bytes + min(rest_bytes // 15, MAX_JOURNAL_BYTES)


def recorded_size_bytes(db: sqlite3.Connection) -> int | None:
    query = "SELECT max(bytes) FROM given_size WHERE typeof(bytes) = 'integer' AND bytes > 0"
    size_bytes: int | None = db.execute(query).fetchone()[0]
    return size_bytes
