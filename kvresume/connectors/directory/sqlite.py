"""The directory on SQLite: a tree of checkpoints, evicted leaf by leaf.

Calls block, and must come from one thread at a time. Engines on one host can share the file.
"""

import itertools
import sqlite3
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from kvresume.bridge.accounting import SaveOutcome
from kvresume.bridge.keys import Prefixes
from kvresume.bridge.layout import Layout
from kvresume.bridge.manifest import (
    Checkpoint,
    GroupPages,
    Manifest,
    ManifestError,
    Page,
    check_manifest,
    decode_manifest,
    encode_manifest,
)
from kvresume.bridge.messages import PlanSave
from kvresume.connectors.directory.schema import transaction
from kvresume.connectors.directory.search import Match, Search
from kvresume.connectors.log import logger

MAX_CANDIDATES = 6
"""How many chains one lookup reads, if they are damaged or lack part of a window."""


@dataclass(frozen=True)
class Plan:
    """A checkpoint that has its room, and that lookups don't see yet."""

    manifest_id: bytes
    parent_id: bytes | None
    start_tokens: int
    blocks: list[range]
    """By group: the positions in its block table that it stores."""
    conversation: str
    first_key: bytes


@dataclass(frozen=True)
class Overlap:
    """An unpublished checkpoint of this engine starts with the same new page."""

    first_key: bytes


class _StoreFullError(Exception):
    pass


class SqliteDirectory:
    def __init__(
        self,
        db: sqlite3.Connection,
        layout: Layout,
        *,
        model: str,
        owner: str,
        capacity_bytes: int,
        page_costs: Sequence[int],
        count_own_size: bool,
        evicted: Callable[[list[bytes]], None],
    ) -> None:
        """``page_costs`` is the room that a block of each group takes, over all ranks.

        ``evicted`` gets the ids of the objects that no checkpoint lists any more.
        """
        self._db = db
        self._layout = layout
        self._model = model
        self._owner = owner
        self._capacity_bytes = capacity_bytes
        self._page_costs = page_costs
        self._count_own_size = count_own_size
        self._evicted = evicted
        self._writing: dict[bytes, bytes] = {}  # manifest id -> first key
        self._holders: set[int] = set()
        # Clean-ups stay here until they succeed, or a passing fault would pin room for good.
        self._released: set[int] = set()
        self._abandoned: set[bytes] = set()
        self.used_bytes = 0

    def lookup(
        self, holder: int, prefixes: Prefixes, max_tokens: int, known: Checkpoint | None = None
    ) -> tuple[Checkpoint | None, int]:
        """The longest checkpoint, and how far the prompt follows a stored one."""
        # Without states, a checkpoint of the whole prompt serves for all but its last token.
        limit_tokens = min(max_tokens + (not self._layout.has_state), prefixes.num_tokens)
        tried: set[Match] = set()
        for _ in range(MAX_CANDIDATES):
            with transaction(self._db):
                search = Search(self._db, self._layout, prefixes, limit_tokens)
                match = next((m for m in search.candidates() if m not in tried), None)
                if match is None:
                    break
                if known and match.num_tokens < known.num_tokens and self.is_listed(known.id):
                    break
                self._touch(match.number)
                self._db.execute(
                    "INSERT OR IGNORE INTO leases VALUES (?, ?, ?)",
                    (self._owner, holder, match.number),
                )
                found = self._row(match.number)[0], min(match.num_tokens, max_tokens)
                is_known = known is not None and found == (known.id, known.num_tokens)
                rows = [] if is_known else self._chain(match.number)
            tried.add(match)
            self._holders.add(holder)
            self._released.discard(holder)  # its earlier leases now end with this one
            if is_known:
                return known, search.shared_tokens
            if chain := self._parse(rows, match.num_tokens, prefixes):
                checkpoint = Checkpoint(chain, min(match.num_tokens, max_tokens))
                if checkpoint.is_whole(self._layout):
                    return checkpoint, search.shared_tokens
        # Newer checkpoints that lack part of a window can hide one that is still listed.
        return known if known and self.is_listed(known.id) else None, search.shared_tokens

    def is_listed(self, manifest_id: bytes) -> bool:
        return self._number(manifest_id) is not None

    def release(self, holder: int) -> None:
        if holder in self._holders:
            self._holders.remove(holder)
            self._released.add(holder)
        self._clean_up()

    def abandon(self, manifest_id: bytes) -> None:
        """Give back the room of a checkpoint, if it was planned and not published."""
        if self._writing.pop(manifest_id, None):
            self._abandoned.add(manifest_id)
        self._clean_up()

    def plan(
        self, manifest_id: bytes, prefixes: Prefixes, save: PlanSave
    ) -> Plan | Overlap | SaveOutcome:
        """Make room for the pages of ``prefixes`` that aren't stored yet."""
        self._clean_up()
        object_ids: list[bytes] = []
        try:
            with transaction(self._db):
                plan = self._plan(manifest_id, prefixes, save)
                if isinstance(plan, Plan) and not self._make_room(object_ids):
                    raise _StoreFullError  # rolls back: nothing is evicted in vain
        except _StoreFullError:
            return SaveOutcome.STORE_FULL
        if isinstance(plan, Plan):
            self._writing[manifest_id] = plan.first_key
        self._removed(object_ids)
        return plan

    def publish(self, plan: Plan, prefixes: Prefixes, pages: list[list[list[Page]]]) -> bool:
        """Returns False if its parent was dropped meanwhile. ``pages`` go by rank, then group."""
        layout, start, end = self._layout, plan.start_tokens, prefixes.num_tokens
        groups = tuple(
            GroupPages(
                first_block=blocks.start,
                keys=tuple(prefixes.keys(group.page_ends(blocks, end))),
                ranks=tuple(tuple(rank[index]) for rank in pages),
            )
            for index, (group, blocks) in enumerate(zip(layout.groups, plan.blocks, strict=True))
        )
        manifest = Manifest(
            plan.manifest_id,
            plan.parent_id,
            start,
            end,
            self._model,
            prefixes.salt,
            plan.conversation,
            groups,
        )
        step = layout.boundary_tokens
        boundaries = list(prefixes.keys(range(start + step, end + 1, step)))
        with transaction(self._db):
            number = self._number(plan.manifest_id)
            if number is None:
                return False
            db = self._db
            db.execute("INSERT INTO manifests VALUES (?, ?)", (number, encode_manifest(manifest)))
            db.executemany(
                "INSERT INTO boundaries VALUES (?, ?)", [(key, number) for key in boundaries]
            )
            db.executemany(
                "INSERT INTO objects VALUES (?, ?, ?)",
                [
                    (number, identifier, group.is_state)
                    for group, stored in zip(layout.groups, groups, strict=True)
                    for identifier in stored.object_ids()
                ],
            )
            db.execute("UPDATE checkpoints SET writer = NULL WHERE number = ?", (number,))
        del self._writing[plan.manifest_id]
        return True

    def drop(self, manifest_id: bytes) -> None:
        """Remove a checkpoint, published or not, and all that extend it."""
        with transaction(self._db):
            rows = self._db.execute(
                """WITH RECURSIVE family (number) AS (
                    SELECT number FROM checkpoints WHERE id = ?
                    UNION SELECT c.number FROM checkpoints c JOIN family f ON c.parent = f.number)
                SELECT number FROM family""",
                (manifest_id,),
            ).fetchall()
            object_ids = [item for (number,) in rows for item in self._remove(number)]
        self._removed(object_ids)

    def recover(self, is_alive: Callable[[str], bool]) -> None:
        """Forget dead engines' leases and saves, and evict down to the cap. Sweep afterwards."""
        with transaction(self._db):
            owners = self._db.execute(
                "SELECT owner FROM leases UNION SELECT writer FROM checkpoints WHERE writer NOTNULL"
            ).fetchall()
            dead = [(owner,) for (owner,) in owners if not is_alive(owner)]
            self._db.executemany("DELETE FROM leases WHERE owner = ?", dead)
            self._db.executemany("DELETE FROM checkpoints WHERE writer = ?", dead)
            self._make_room([])
        self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        self._removed([])

    def wanted_ids(self) -> set[bytes]:
        """The ids of the listed objects, and of the manifests whose objects are being written."""
        query = "SELECT id FROM objects UNION ALL SELECT id FROM checkpoints WHERE writer NOTNULL"
        return {identifier for (identifier,) in self._db.execute(query)}

    def close(self) -> None:
        try:
            self._db.execute("DELETE FROM leases WHERE owner = ?", (self._owner,))
        finally:
            self._db.close()

    def _clean_up(self) -> None:
        for holder in list(self._released):
            query = "DELETE FROM leases WHERE owner = ? AND holder = ?"
            self._db.execute(query, (self._owner, holder))
            self._released.remove(holder)
        for manifest_id in list(self._abandoned):
            self.drop(manifest_id)
            self._abandoned.remove(manifest_id)

    def _parse(
        self, rows: list[tuple[bytes, bytes]], end_tokens: int, prefixes: Prefixes
    ) -> list[Manifest] | None:
        """The chain, oldest first. A damaged manifest is dropped instead."""
        chain = []
        for index, (manifest_id, encoded) in enumerate(rows):
            try:
                manifest = decode_manifest(encoded)
                check_manifest(manifest, end_tokens, prefixes, self._layout)
                parent_id = rows[index + 1][0] if index + 1 < len(rows) else None
                if (manifest.id, manifest.parent) != (manifest_id, parent_id):
                    raise ManifestError("it is listed in the wrong place")
            except ManifestError as error:
                logger.warning("dropping a damaged manifest: %s", error)
                self.drop(manifest_id)
                return None
            chain.append(manifest)
            end_tokens = manifest.start_tokens
        return chain[::-1]

    def _plan(
        self, manifest_id: bytes, prefixes: Prefixes, save: PlanSave
    ) -> Plan | Overlap | SaveOutcome:
        layout, num_tokens, step = self._layout, prefixes.num_tokens, self._layout.boundary_tokens
        search = Search(self._db, layout, prefixes, num_tokens)
        parent, start_tokens = search.boundary, search.shared_tokens
        parent_id, parent_tokens = self._row(parent.number)[:2] if parent else (None, 0)
        blocks = layout.new_blocks(save.held_from, start_tokens, parent_tokens, num_tokens)
        exact = next(search.past_boundary(), None)
        longest = exact or parent
        is_stored = (exact and exact.num_tokens == num_tokens) or (
            start_tokens == num_tokens and not any(blocks)
        )
        if longest and is_stored:
            self._touch(longest.number)
            return SaveOutcome.ALREADY_STORED
        first_key = prefixes.key(min(start_tokens + step, num_tokens))
        if first_key in self._writing.values():
            return Overlap(first_key)
        conversation = save.prompt.conversation or self._conversation(longest, prefixes)
        sizes = [len(new) * cost for new, cost in zip(blocks, self._page_costs, strict=True)]
        now = time.time()
        self._db.execute(
            """INSERT INTO checkpoints (id, parent, writer, anchor, num_tokens, key, model, salt,
                conversation, bytes, state_bytes, created_at, used_at)
            VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)""",
            (
                manifest_id,
                parent.number if parent else None,
                self._owner,
                prefixes.key(num_tokens - num_tokens % step),
                num_tokens,
                prefixes.key(num_tokens),
                self._model,
                prefixes.salt,
                conversation,
                sum(sizes),
                sum(itertools.compress(sizes, (group.is_state for group in layout.groups))),
                now,
                now,
            ),
        )
        return Plan(manifest_id, parent_id, start_tokens, blocks, conversation, first_key)

    def _conversation(self, longest: Match | None, prefixes: Prefixes) -> str:
        """Extending all of a checkpoint continues its conversation. Branching off starts one."""
        if longest:
            _, num_tokens, key, conversation = self._row(longest.number)
            if num_tokens <= prefixes.num_tokens and prefixes.key(num_tokens) == key:
                return conversation
        return uuid.uuid4().hex

    def _make_room(self, object_ids: list[bytes]) -> bool:
        while self._used_bytes() > self._capacity_bytes:
            row = self._db.execute(
                """SELECT number, children FROM checkpoints
                WHERE (children = 0 OR state_bytes > 0) AND writer IS NULL
                AND NOT EXISTS (SELECT 1 FROM leases WHERE checkpoint = number)
                ORDER BY used_at LIMIT 1"""
            ).fetchone()
            if row is None:
                return False
            number, children = row
            object_ids += self._remove_state(number) if children else self._remove(number)
        return True

    def _used_bytes(self) -> int:
        page_bytes, own_bytes = self._db.execute(
            """SELECT bytes, (page_count - freelist_count) * page_size
            FROM totals, pragma_page_count, pragma_freelist_count, pragma_page_size"""
        ).fetchone()
        return int(page_bytes + own_bytes * self._count_own_size)

    def _remove(self, number: int) -> list[bytes]:
        rows = self._db.execute(
            "SELECT CAST(id AS BLOB) FROM objects WHERE checkpoint = ?", (number,)
        ).fetchall()
        self._db.execute("DELETE FROM checkpoints WHERE number = ?", (number,))
        return list(itertools.chain.from_iterable(rows))

    def _remove_state(self, number: int) -> list[bytes]:
        """Nothing can resume at its end any more. Its other pages go on serving its children."""
        rows = self._db.execute(
            "DELETE FROM objects WHERE checkpoint = ? AND is_state RETURNING CAST(id AS BLOB)",
            (number,),
        ).fetchall()
        self._db.execute(
            "UPDATE checkpoints SET bytes = bytes - state_bytes, state_bytes = 0 WHERE number = ?",
            (number,),
        )
        return list(itertools.chain.from_iterable(rows))

    def _removed(self, object_ids: list[bytes]) -> None:
        if object_ids:
            self._evicted(object_ids)
        self.used_bytes = self._used_bytes()

    def _chain(self, number: int) -> list[tuple[bytes, bytes]]:
        """Each id and encoded manifest, from this checkpoint back to its root."""
        return self._db.execute(
            """WITH RECURSIVE chain (number, parent, id) AS (
                SELECT number, parent, id FROM checkpoints WHERE number = ?
                UNION SELECT c.number, c.parent, c.id FROM checkpoints c
                    JOIN chain ON c.number = chain.parent)
            SELECT id, coalesce(CAST(manifest AS BLOB), x'') FROM chain
            LEFT JOIN manifests ON checkpoint = number ORDER BY number DESC""",
            (number,),
        ).fetchall()

    def _number(self, manifest_id: bytes) -> int | None:
        query = "SELECT number FROM checkpoints WHERE id = ?"
        row = self._db.execute(query, (manifest_id,)).fetchone()
        return row[0] if row else None

    def _row(self, number: int) -> tuple[bytes, int, bytes, str]:
        query = "SELECT id, num_tokens, key, conversation FROM checkpoints WHERE number = ?"
        row: tuple[bytes, int, bytes, str] = self._db.execute(query, (number,)).fetchone()
        return row

    def _touch(self, number: int) -> None:
        """Its ancestors need no touch: what it needs of them can't be evicted before it is."""
        query = "UPDATE checkpoints SET used_at = ? WHERE number = ?"
        self._db.execute(query, (time.time(), number))
