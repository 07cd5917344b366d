"""Eviction in the SQLite directory: tails before prefixes, and unclaimed checkpoints first."""

import math
import sqlite3
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from kvresume.bridge.shares import IDLE_SECONDS
from kvresume.connectors.directory.sqlite.claims import IS_KEPT, SCORE
from kvresume.connectors.directory.sqlite.schema import EVICTABLE, stored_bytes
from kvresume.connectors.directory.sqlite.tenants import UNSALTED, tenant_bytes, tenants_over_share
from kvresume.connectors.directory.tree import GRACE_SECONDS, MAX_EXPIRED, Entry, Room

_FREE = f"{EVICTABLE} AND NOT EXISTS (SELECT 1 FROM leases WHERE checkpoint = number)"


class Moment(NamedTuple):
    now: float
    """On the host's monotonic clock, as expected return times are."""
    wall: float


def _free_of(tenant: bytes | None) -> str:
    return _FREE if tenant is None else f"{_FREE} AND salt IS :salt"


def objects_of(db: sqlite3.Connection, number: int) -> list[bytes]:
    query = "SELECT CAST(id AS BLOB) FROM objects WHERE checkpoint = ?"
    return [identifier for (identifier,) in db.execute(query, (number,))]


class Eviction:
    """Call its methods inside a transaction. They return the ids of the objects they unlist."""

    def __init__(self, db: sqlite3.Connection, step_tokens: int, *, count_own_size: bool) -> None:
        """A tail can be cut off at multiples of ``step_tokens``, unless that is 0."""
        self._db = db
        self._step_tokens = step_tokens
        self._count_own_size = count_own_size

    def used_bytes(self) -> int:
        page_bytes, own_bytes = stored_bytes(self._db)
        return page_bytes + own_bytes * self._count_own_size

    def make_room(
        self, capacity_bytes: float, moment: Moment, min_score: float, entry: Entry | None = None
    ) -> Room:
        """Evict to fit, sparing claimed checkpoints whose eviction score is below ``min_score``.

        The score doesn't spare another tenant that is over its share. ``entry`` is the listed
        checkpoint that needs the room. What its tenant may not have is lacking, at no one's cost.
        """
        db = self._db
        object_ids: list[bytes] = []
        own = (entry.salt or UNSALTED) if entry else None
        cap_bytes, denied_bytes = math.inf, 0

        def evict(wanted_bytes: Callable[[], float], next_victim: Callable[[], int | None]) -> int:
            while (left_bytes := wanted_bytes()) > 0 and (number := next_victim()):
                object_ids.extend(self._trim(number, left_bytes))
            return int(max(left_bytes, 0))

        def excess_bytes() -> float:
            return self.used_bytes() - denied_bytes - capacity_bytes

        def over_bytes(tenant: bytes, share_bytes: float) -> float:
            held_bytes = tenant_bytes(db, tenant) - denied_bytes * (tenant == own)
            return min(held_bytes - share_bytes, excess_bytes())

        if entry and own is not None and entry.tenant_cap_bytes is not None:
            cap_bytes = entry.tenant_cap_bytes
            limit_bytes = max(cap_bytes, tenant_bytes(db, own) - 2 * entry.size_bytes)
            denied_bytes = evict(
                lambda: tenant_bytes(db, own) - limit_bytes,
                partial(self._victim, moment, min_score, own),
            )
        if (first_excess_bytes := excess_bytes()) <= 0:
            return Room(denied_bytes, object_ids)
        if shares := tenants_over_share(db, first_excess_bytes + denied_bytes, cap_bytes):
            evict(excess_bytes, partial(self._abandoned, moment.wall))
        for tenant, share_bytes in shares.items():
            # A save that nobody is expected to need takes nothing that somebody is.
            score = min_score if tenant == own or min_score == math.inf else -math.inf
            victim = partial(self._victim, moment, score, tenant)
            left_bytes = evict(partial(over_bytes, tenant, share_bytes), victim)
            denied_bytes += left_bytes * (tenant == own)
        left_bytes = evict(excess_bytes, partial(self._victim, moment, min_score, None))
        return Room(denied_bytes + left_bytes, object_ids)

    def retire(self, manifest_id: bytes) -> list[bytes]:
        query = f"SELECT number FROM checkpoints WHERE id = ? AND {_FREE}"
        row = self._db.execute(query, (manifest_id,)).fetchone()
        return self._trim(row[0], math.inf) if row else []

    def drop(self, manifest_id: bytes) -> list[bytes]:
        """Remove a checkpoint and its descendants, even if they are leased."""
        rows = self._db.execute(
            """WITH RECURSIVE family (number) AS (
                SELECT number FROM checkpoints WHERE id = ?
                UNION SELECT c.number FROM checkpoints c JOIN family f ON c.parent = f.number)
            SELECT number FROM family""",
            (manifest_id,),
        ).fetchall()
        return [object_id for (number,) in rows for object_id in self.remove(number)]

    def expire(self, used_before: float, enough_objects: float = math.inf) -> list[bytes]:
        query = f"""SELECT number FROM checkpoints
            WHERE is_dead IN (0, 1) AND used_at < ? AND {_FREE} LIMIT 1"""
        object_ids: list[bytes] = []
        for _ in range(MAX_EXPIRED):
            row = self._db.execute(query, (used_before,)).fetchone()
            if row is None or len(object_ids) >= enough_objects:
                break
            object_ids += self._trim(row[0], math.inf)
        return object_ids

    def remove(self, number: int) -> list[bytes]:
        object_ids = objects_of(self._db, number)
        self._db.execute("DELETE FROM checkpoints WHERE number = ?", (number,))
        return object_ids

    def _victim(self, moment: Moment, min_score: float, tenant: bytes | None) -> int | None:
        """The next checkpoint to evict of one tenant, or with None of all."""
        for before in (moment.wall - GRACE_SECONDS, math.inf):
            for is_dead in (True, False):
                if number := self._unclaimed(before, tenant, is_dead=is_dead):
                    return number
        return self._highest_score(moment.now, min_score, tenant)

    def _abandoned(self, wall: float) -> int | None:
        """The next checkpoint to evict of those that no share protects."""
        dead = self._unclaimed(wall - GRACE_SECONDS, None, is_dead=True)
        return dead or self._unclaimed(wall - IDLE_SECONDS, None, is_dead=False)

    def _unclaimed(self, before: float, tenant: bytes | None, *, is_dead: bool) -> int | None:
        row = self._db.execute(
            f"""SELECT number FROM checkpoints
            WHERE is_dead = :is_dead AND used_at < :before AND {_free_of(tenant)}
            AND NOT EXISTS (SELECT 1 FROM claims WHERE checkpoint = number)
            ORDER BY used_at LIMIT 1""",
            {"is_dead": is_dead, "before": before, "salt": tenant or None},
        ).fetchone()
        return int(row[0]) if row else None

    def _highest_score(self, now: float, min_score: float, tenant: bytes | None) -> int | None:
        # A keep hint protects only checkpoints within its own length, which its quota paid for.
        row = self._db.execute(
            f"""SELECT number,
                min(CASE WHEN {IS_KEPT} AND is_whole THEN -9e999 ELSE {SCORE} END) AS score
            FROM claims CROSS JOIN standings USING (owner, conversation)
            CROSS JOIN checkpoints ON number = checkpoint WHERE {_free_of(tenant)}
            GROUP BY number ORDER BY score DESC, used_at LIMIT 1""",
            {"now": now, "salt": tenant or None},
        ).fetchone()
        # One running conversation's spare copy is worth no more than another's.
        return row[0] if row and row[1] >= min_score != math.inf else None

    def _trim(self, number: int, excess_bytes: float) -> list[bytes]:
        """Cut off a checkpoint's tail. Pages that later checkpoints build on stay."""
        query = "SELECT start_tokens, shared_tokens FROM checkpoints WHERE number = ?"
        start_tokens, kept_tokens = self._db.execute(query, (number,)).fetchone()
        if self._step_tokens:
            kept_tokens = max(kept_tokens, self._boundary_that_frees(number, excess_bytes))
        if kept_tokens <= start_tokens:
            return self.remove(number)
        tail = "FROM objects WHERE checkpoint = ? AND (is_state OR start_tokens >= ?)"
        values = number, kept_tokens
        removed = self._db.execute(f"SELECT CAST(id AS BLOB), bytes {tail}", values).fetchall()
        self._db.execute(f"DELETE {tail}", values)
        self._db.execute(
            "DELETE FROM boundaries WHERE checkpoint = ? AND num_tokens > ?", (number, kept_tokens)
        )
        self._db.execute(
            """UPDATE checkpoints SET bytes = bytes - ?, has_state = 0, kept_tokens = ?
            WHERE number = ?""",
            (sum(size_bytes for _, size_bytes in removed), kept_tokens, number),
        )
        return [identifier for identifier, _ in removed]

    def _boundary_that_frees(self, number: int, size_bytes: float) -> int:
        query = "SELECT start_tokens, bytes FROM objects WHERE checkpoint = ? ORDER BY 1 DESC"
        for start_tokens, object_bytes in self._db.execute(query, (number,)).fetchall():
            size_bytes -= object_bytes
            if size_bytes <= 0:
                return int(start_tokens - start_tokens % self._step_tokens)
        return 0
