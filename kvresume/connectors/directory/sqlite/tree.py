"""Implements ``Tree`` on SQLite. ``FolderTree`` extends it for a file that engines share."""

import bisect
import sqlite3
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from kvresume.bridge.manifest import MAX_MANIFEST_BYTES
from kvresume.bridge.messages import Claim, Expect, Forget
from kvresume.connectors.directory.sqlite.claims import Claims
from kvresume.connectors.directory.sqlite.eviction import Eviction, Moment
from kvresume.connectors.directory.sqlite.schema import connect, transaction
from kvresume.connectors.directory.tree import (
    ChainLink,
    End,
    Entry,
    Head,
    Listing,
    Room,
    StoredObject,
    WallClock,
    linked,
    within_chain_limit,
)

_HEAD = "id, c.num_tokens, c.key, conversation"


class SqliteTree:
    """A tree in memory, for the directory's thread."""

    _counts_own_size = False

    def __init__(
        self, owner: str, capacity_bytes: int, step_tokens: int, clock: Callable[[], float]
    ) -> None:
        self._owner = owner
        self._clock = clock
        self._wall = WallClock(clock, time.time())
        self._step_tokens = step_tokens
        self.capacity_bytes = capacity_bytes
        self._use(connect(None, 0))

    def last_stored(self, keys: Sequence[bytes]) -> tuple[int, Head | None]:
        query = f"""SELECT {_HEAD} FROM boundaries b CROSS JOIN checkpoints c ON number = checkpoint
            WHERE b.key = ?"""
        found = []

        def is_absent(key: bytes) -> bool:
            if row := self._db.execute(query, (key,)).fetchone():
                found.append(Head(*row))
            return row is None

        return bisect.bisect_left(keys, True, key=is_absent), found[-1] if found else None

    def ends(self, anchors: Sequence[bytes], max_tokens: int) -> list[int]:
        query = f"""SELECT DISTINCT num_tokens FROM checkpoints
            WHERE anchor IN ({",".join("?" * len(anchors))})
            AND num_tokens <= ? AND writer IS NULL ORDER BY 1"""
        return [end for (end,) in self._db.execute(query, (*anchors, max_tokens))]

    def ending_at(self, ends: Sequence[End], *, has_state: bool) -> list[Head]:
        query = f"""SELECT {_HEAD} FROM checkpoints c WHERE (anchor, num_tokens, key) = (?, ?, ?)
            AND writer IS NULL AND kept_tokens = num_tokens AND has_state = ?"""
        rows = (self._db.execute(query, (*end, has_state)).fetchone() for end in ends)
        return [Head(*row) for row in rows if row]

    def kept_tokens(self, ids: Sequence[bytes]) -> list[int]:
        query = "SELECT coalesce(max(kept_tokens), 0) FROM checkpoints WHERE id = ?"
        return [self._db.execute(query, (manifest_id,)).fetchone()[0] for manifest_id in ids]

    def chain(self, manifest_id: bytes) -> list[ChainLink]:
        rows = self._db.execute(
            """WITH RECURSIVE chain (number, parent, id, start_tokens) AS (
                SELECT number, parent, id, start_tokens FROM checkpoints WHERE id = ?
                UNION SELECT c.number, c.parent, c.id, c.start_tokens FROM checkpoints c
                    JOIN chain ON c.number = chain.parent)
            SELECT id, start_tokens FROM chain ORDER BY start_tokens DESC""",
            (manifest_id,),
        )
        return linked(rows.fetchall())

    def manifests(self, ids: Sequence[bytes]) -> list[bytes]:
        # length() doesn't read a blob.
        query = """SELECT CAST(manifest AS BLOB) FROM checkpoints
            CROSS JOIN manifests ON checkpoint = number WHERE id = ? AND length(manifest) <= ?"""
        rows = (self._db.execute(query, (one, MAX_MANIFEST_BYTES)).fetchone() for one in ids)
        return within_chain_limit((row[0] if row else b"" for row in rows), len(ids))

    def lease(
        self, holder: int, head: Head, num_tokens: int, claim: Claim, *, needs_state: bool
    ) -> bool:
        with transaction(self._db):
            if (number := self._reaching(head.id, num_tokens, needs_state=needs_state)) is None:
                return False
            self._touch(number)
            query = "INSERT OR IGNORE INTO leases VALUES (?, ?, ?)"
            self._db.execute(query, (self._owner, holder, number))
            self._claims.add(claim, number, is_own=False, is_whole=num_tokens == head.num_tokens)
        return True

    def release(self, holder: int) -> None:
        self._db.execute("DELETE FROM leases WHERE (owner, holder) = (?, ?)", (self._owner, holder))

    def apply_updates(self, updates: Sequence[Expect | Forget]) -> None:
        with transaction(self._db):
            for update in updates:
                self._claims.apply(update)

    def reuse(self, manifest_id: bytes, claim: Claim, before_turn: int, *, is_whole: bool) -> None:
        with transaction(self._db):
            if number := self._reaching(manifest_id):
                self._claims.supersede(claim.conversation, before_turn)
                self._claims.add(claim, number, is_own=True, is_whole=is_whole)
                self._touch(number)

    def reserve(
        self, entry: Entry, claim: Claim, before_turn: int, may_lack_bytes: int
    ) -> Room | None:
        moment = self._moment()
        with self._change():
            parent = self._reaching(entry.parent, entry.start_tokens) if entry.parent else None
            if entry.parent and parent is None:
                return None
            row = self._db.execute(
                """INSERT INTO checkpoints (id, parent, writer, start_tokens, model, salt,
                    conversation, has_state, created_at, used_at, anchor, num_tokens, kept_tokens,
                    key, bytes)
                VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?9, ?10, ?11, ?11, ?12, ?13)""",
                (
                    *(entry.id, parent, self._owner, entry.start_tokens, entry.model, entry.salt),
                    *(entry.conversation, entry.has_state, moment.wall),
                    *(*entry.end, entry.size_bytes),
                ),
            )
            assert row.lastrowid
            self._claims.supersede(claim.conversation, before_turn)
            self._claims.add(claim, row.lastrowid, is_own=True, is_whole=True)
            self._claims.expire(moment.now)
            score = self._claims.eviction_score(claim, moment.now)
            room = self._eviction.make_room(self._target_bytes(), moment, score, entry)
            if room.lacking_bytes > may_lack_bytes:
                self._db.rollback()
                room.evicted_ids.clear()
            elif room.lacking_bytes:  # until it is shortened, others would see an overfull store
                query = "UPDATE checkpoints SET bytes = bytes - ? WHERE number = ?"
                self._db.execute(query, (room.lacking_bytes, row.lastrowid))
        return room

    def shorten(self, entry: Entry) -> None:
        with self._change():
            self._db.execute(
                """UPDATE checkpoints SET (anchor, num_tokens, kept_tokens, key, bytes)
                = (?1, ?2, ?2, ?3, ?4) WHERE id = ?5""",
                (*entry.end, entry.size_bytes, entry.id),
            )

    def publish(
        self,
        manifest_id: bytes,
        manifest: bytes,
        boundaries: Sequence[tuple[bytes, int]],
        objects: Sequence[StoredObject],
    ) -> bool:
        db = self._db
        with transaction(db):
            if (number := self._reaching(manifest_id)) is None:
                return False
            db.execute("INSERT INTO manifests VALUES (?, ?)", (number, manifest))
            db.executemany(
                "INSERT INTO boundaries VALUES (?, ?, ?)",
                [(key, number, num_tokens) for key, num_tokens in boundaries],
            )
            db.executemany(
                "INSERT INTO objects VALUES (?, ?, ?, ?, ?)", [(number, *row) for row in objects]
            )
            db.execute("UPDATE checkpoints SET writer = NULL WHERE number = ?", (number,))
        return True

    def drop(self, manifest_id: bytes) -> list[bytes]:
        with self._change():
            return self._eviction.drop(manifest_id)

    def retire(self, manifest_id: bytes) -> list[bytes]:
        with self._change():
            return self._eviction.retire(manifest_id)

    def expire(self, lifetime_seconds: float) -> list[bytes]:
        with self._change():
            return self._eviction.expire(self._wall() - lifetime_seconds)

    def keep_up(self) -> None:
        """A tree in memory has no other engines to watch."""

    def probe(self) -> None:
        with self._change():
            self._db.executemany("UPDATE totals SET bytes = bytes + ?", [(1,), (-1,)])

    def listing(self) -> Iterator[Listing]:
        rows = self._db.execute(
            """SELECT id, start_tokens, kept_tokens, bytes, model, salt, conversation, used_at,
                EXISTS (SELECT 1 FROM leases WHERE checkpoint = number)
            FROM checkpoints WHERE writer IS NULL"""
        ).fetchall()
        return (Listing(*row) for row in rows)

    def wanted_ids(self) -> set[bytes]:
        query = "SELECT id FROM objects UNION ALL SELECT id FROM checkpoints WHERE writer NOTNULL"
        return {identifier for (identifier,) in self._db.execute(query)}

    def close(self) -> None:
        try:
            self._leave()
        finally:
            self._db.close()

    def _leave(self) -> None:
        self._db.execute("DELETE FROM leases WHERE owner = ?", (self._owner,))
        self._db.execute("DELETE FROM standings WHERE owner = ?", (self._owner,))

    def _use(self, db: sqlite3.Connection) -> None:
        self._db = db
        self._eviction = Eviction(db, self._step_tokens, count_own_size=self._counts_own_size)
        self._claims = Claims(db, self._owner)
        self.used_bytes = self._eviction.used_bytes()

    def _target_bytes(self) -> float:
        """The size that a save evicts down to."""
        return self.capacity_bytes

    def _moment(self) -> Moment:
        return Moment(self._clock(), self._wall())

    @contextmanager
    def _change(self) -> Iterator[None]:
        """A transaction that may change the store's size."""
        with transaction(self._db):
            yield
        self.used_bytes = self._eviction.used_bytes()

    def _reaching(
        self, manifest_id: bytes, num_tokens: int = 0, *, needs_state: bool = False
    ) -> int | None:
        """The checkpoint's row number, if eviction has left it these tokens."""
        query = (
            "SELECT number FROM checkpoints WHERE id = ? AND kept_tokens >= ? AND has_state >= ?"
        )
        row = self._db.execute(query, (manifest_id, num_tokens, needs_state)).fetchone()
        return row[0] if row else None

    def _touch(self, number: int) -> None:
        """Mark a checkpoint as used. Its ancestors need no mark, since it is evicted first."""
        query = "UPDATE checkpoints SET is_dead = 0, used_at = ? WHERE number = ?"
        self._db.execute(query, (self._wall(), number))
