"""The directory on SQLite: a tree of checkpoints.

Calls block, and must come from one thread at a time. Engines on one host can share the file.
"""

import itertools
import math
import sqlite3
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from kvresume.bridge.accounting import SaveOutcome
from kvresume.bridge.keys import Prefixes
from kvresume.bridge.layout import Layout, Writers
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
from kvresume.bridge.messages import Claim, PlanSave
from kvresume.connectors.directory.claims import Claims
from kvresume.connectors.directory.eviction import Eviction, Moment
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
    num_tokens: int
    blocks: list[range]
    """By group: the positions in its block table that it stores."""
    conversation: str
    first_key: bytes
    writers: Writers


@dataclass(frozen=True)
class Overlap:
    """An unpublished checkpoint of this engine starts with the same new page."""

    first_key: bytes


class _NoRoomError(Exception):
    def __init__(self, outcome: SaveOutcome) -> None:
        self.outcome = outcome


class SqliteDirectory:
    def __init__(
        self,
        db: sqlite3.Connection,
        layout: Layout,
        *,
        model: str,
        owner: str,
        is_alive: Callable[[str], bool],
        capacity_bytes: int,
        page_costs: Sequence[Sequence[int]],
        in_memory: bool,
        clock: Callable[[], float],
        evicted: Callable[[list[bytes]], None],
    ) -> None:
        """``page_costs`` is the room that a page takes, by rank and then by group.

        ``evicted`` gets the ids of the objects that no checkpoint lists any more.
        """
        self._db = db
        self._layout = layout
        self._model = model
        self._owner = owner
        self._is_alive = is_alive
        self._page_costs = page_costs
        block_costs = self._block_costs(None if in_memory else layout.writers)
        self.capacity_blocks = max(capacity_bytes, 0) // max(block_costs)
        # Saving it again is then just a copy, and a reply's checkpoint has all that was evicted.
        self.running_is_spare = in_memory and layout.resumes_anywhere
        self.claims = Claims(db, owner, is_alive, running_is_spare=self.running_is_spare)
        self._eviction = Eviction(db, layout, capacity_bytes, count_own_size=not in_memory)
        self._clock = clock
        self._epoch, self._wall = time.time() - clock(), 0.0
        self._evicted = evicted
        self._writing: dict[bytes, bytes] = {}  # manifest id -> first key
        self._holders: set[int] = set()
        # Clean-ups stay here until they succeed, or a passing fault would pin room for good.
        self._released: set[int] = set()
        self._abandoned: set[bytes] = set()
        self.used_bytes = 0

    def lookup(
        self,
        holder: int,
        prefixes: Prefixes,
        claim: Claim,
        max_tokens: int,
        known: Checkpoint | None = None,
    ) -> tuple[Checkpoint | None, int]:
        """The longest checkpoint, and how far the prompt follows a stored one."""
        # Without states, a checkpoint of the whole prompt serves for all but its last token.
        limit_tokens = min(max_tokens + (not self._layout.has_state), prefixes.num_tokens)
        tried: set[Match] = set()
        self.claims.catch_up()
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
                manifest_id, end_tokens, *_ = self._row(match.number)
                # Where a conversation starts from another's checkpoint, more are likely to.
                is_whole = match.num_tokens == end_tokens
                kept = replace(claim, turn=None) if claim.turn == 0 and is_whole else claim
                self.claims.add(kept, match.number, is_own=False, is_whole=is_whole)
                found = manifest_id, min(match.num_tokens, max_tokens)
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
        self.claims.catch_up()
        self.claims.forget_dead_engines(self._clock())
        object_ids: list[bytes] = []
        try:
            with transaction(self._db):
                plan = self._plan(manifest_id, prefixes, save)
                if isinstance(plan, Plan):
                    plan = self._fit(plan, prefixes, save.claim, object_ids)
        except _NoRoomError as error:  # it has rolled back, so nothing is evicted in vain
            return error.outcome
        if isinstance(plan, Plan):
            self._writing[manifest_id] = plan.first_key
        self._removed(object_ids)
        return plan

    def publish(self, plan: Plan, prefixes: Prefixes, pages: list[list[list[Page]]]) -> bool:
        """Returns False if its parent was dropped meanwhile. ``pages`` go by rank, then group."""
        layout, start, end = self._layout, plan.start_tokens, plan.num_tokens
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
        ends = range(start + layout.boundary_tokens, end + 1, layout.boundary_tokens)
        boundaries = list(zip(prefixes.keys(ends), ends, strict=True))
        with transaction(self._db):
            number = self._number(plan.manifest_id)
            if number is None:
                return False
            db = self._db
            db.execute("INSERT INTO manifests VALUES (?, ?)", (number, encode_manifest(manifest)))
            db.executemany(
                "INSERT INTO boundaries VALUES (?, ?, ?)",
                [(key, number, num_tokens) for key, num_tokens in boundaries],
            )
            db.executemany(
                "INSERT INTO objects VALUES (?, ?, ?, ?, ?)",
                [(number, *row) for row in self._object_rows(groups, plan.writers)],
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
            object_ids = [item for (number,) in rows for item in self._eviction.remove(number)]
        self._removed(object_ids)

    def recover(self) -> None:
        """Forget dead engines' leases and saves, and evict down to the cap. Sweep afterwards."""
        self.claims.forget_dead_engines(self._clock())
        with transaction(self._db):
            writers = "SELECT DISTINCT writer FROM checkpoints WHERE writer NOTNULL"
            dead = [row for row in self._db.execute(writers) if not self._is_alive(row[0])]
            self._db.executemany("DELETE FROM checkpoints WHERE writer = ?", dead)
            self._eviction.make_room([], self._moment())
        self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        self._removed([])

    def wanted_ids(self) -> set[bytes]:
        """The ids of the listed objects, and of the manifests whose objects are being written."""
        query = "SELECT id FROM objects UNION ALL SELECT id FROM checkpoints WHERE writer NOTNULL"
        return {identifier for (identifier,) in self._db.execute(query)}

    def close(self) -> None:
        try:
            self._db.execute("DELETE FROM leases WHERE owner = ?", (self._owner,))
            self._db.execute("DELETE FROM standings WHERE owner = ?", (self._owner,))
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

    def _object_rows(
        self, groups: Sequence[GroupPages], writers: Writers
    ) -> Iterator[tuple[bytes, bool, int, int]]:
        """Each one's id, whether it is a state, its first token and the room that it takes."""
        for index, (group, stored) in enumerate(zip(self._layout.groups, groups, strict=True)):
            for rank, pages in enumerate(stored.ranks):
                if writers and writers[rank][index] != rank:
                    continue
                block, cost = stored.first_block, self._page_costs[rank][index]
                for identifier, own in itertools.groupby(page.object_id for page in pages):
                    count = len(list(own))
                    start_tokens, block = block * group.block_tokens, block + count
                    yield identifier, group.is_state, start_tokens, count * cost

    def _parse(
        self, rows: list[tuple[bytes, int, bytes]], end_tokens: int, prefixes: Prefixes
    ) -> list[Manifest] | None:
        """The chain, oldest first. A damaged manifest is dropped instead."""
        ends = sorted({end_tokens, *(start for _, start, _ in rows if 0 < start < end_tokens)})
        keys = dict(zip(ends, prefixes.keys(ends), strict=True))
        chain = []
        for index, (manifest_id, start_tokens, encoded) in enumerate(rows):
            try:
                manifest = decode_manifest(encoded)
                check_manifest(manifest, end_tokens, keys[end_tokens], self._layout)
                parent_id = rows[index + 1][0] if index + 1 < len(rows) else None
                place = manifest_id, parent_id, start_tokens
                if (manifest.id, manifest.parent, manifest.start_tokens) != place:
                    raise ManifestError("it is listed in the wrong place")
            except ManifestError as error:
                logger.warning("dropping a damaged manifest: %s", error)
                self.drop(manifest_id)
                return None
            chain.append(manifest)
            end_tokens = start_tokens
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
            is_whole = self._row(longest.number)[1] <= num_tokens
            self._claim_as_latest(save.claim, longest.number, is_whole=is_whole)
            self._touch(longest.number)
            return SaveOutcome.ALREADY_STORED
        first_key = prefixes.key(min(start_tokens + step, num_tokens))
        if first_key in self._writing.values():
            return Overlap(first_key)
        conversation = save.prompt.conversation or self._conversation(longest, prefixes)
        plan = Plan(
            manifest_id,
            parent_id,
            start_tokens,
            num_tokens,
            blocks,
            conversation,
            first_key,
            save.writers,
        )
        row = self._db.execute(
            """INSERT INTO checkpoints (id, parent, writer, start_tokens, model, salt, conversation,
                has_state, created_at, used_at, anchor, key, num_tokens, kept_tokens, bytes)
            VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?9, ?10, ?11, ?12, ?12, ?13)""",
            (
                *(manifest_id, parent.number if parent else None, self._owner, start_tokens),
                *(self._model, prefixes.salt, conversation, layout.has_state, self._moment().wall),
                *self._extent(plan, prefixes),
            ),
        )
        assert row.lastrowid
        self._claim_as_latest(save.claim, row.lastrowid, is_whole=True)
        return plan

    def _claim_as_latest(self, claim: Claim, number: int, *, is_whole: bool) -> None:
        if claim.turn is not None:
            # Where any boundary serves, the prompt's checkpoint adds just a tail to the reply's.
            self.claims.supersede(claim.conversation, claim.turn + self._layout.resumes_anywhere)
        self.claims.add(claim, number, is_own=True, is_whole=is_whole)

    def _extent(self, plan: Plan, prefixes: Prefixes) -> tuple[bytes, bytes, int, int]:
        """Its anchor, key, tokens and bytes."""
        end = plan.num_tokens
        anchor, key = prefixes.keys([end - end % self._layout.boundary_tokens, end])
        return anchor, key, end, self._size_bytes(plan.blocks, plan.writers)

    def _size_bytes(self, blocks: Sequence[range], writers: Writers) -> int:
        costs = self._block_costs(writers)
        return sum(len(own) * cost for own, cost in zip(blocks, costs, strict=True))

    def _block_costs(self, writers: Writers) -> list[int]:
        return [
            sum(
                cost
                for rank, cost in enumerate(costs)
                if not writers or writers[rank][group] == rank
            )
            for group, costs in enumerate(zip(*self._page_costs, strict=True))
        ]

    def _fit(self, plan: Plan, prefixes: Prefixes, claim: Claim, object_ids: list[bytes]) -> Plan:
        """Evict for it. If there is room only for its start, and that is of use, cut it there."""
        layout, moment = self._layout, self._moment()
        size_bytes = self._size_bytes(plan.blocks, plan.writers)
        is_too_large = size_bytes > self._eviction.capacity_bytes
        if is_too_large and not claim.turn:  # it would empty the store, and may never be back
            raise _NoRoomError(SaveOutcome.STORE_FULL)
        self.claims.expire(moment.now)
        rank = self.claims.rank(claim, moment.now)
        if not (excess_bytes := self._eviction.make_room(object_ids, moment, rank)):
            return plan
        step = layout.boundary_tokens
        step_bytes = self._size_bytes(
            [group.live_blocks(step) for group in layout.groups], plan.writers
        )
        end = plan.start_tokens + (size_bytes - excess_bytes) // step_bytes * step
        if end <= plan.start_tokens or not layout.resumes_anywhere:
            raise _NoRoomError(SaveOutcome.STORE_FULL if is_too_large else SaveOutcome.OUTRANKED)
        blocks = [group.missing_blocks(plan.start_tokens, end) for group in layout.groups]
        plan = replace(plan, num_tokens=end, blocks=blocks)
        self._db.execute(
            """UPDATE checkpoints SET (anchor, key, num_tokens, kept_tokens, bytes)
            = (?1, ?2, ?3, ?3, ?4) WHERE id = ?5""",
            (*self._extent(plan, prefixes), plan.manifest_id),
        )
        return plan

    def _conversation(self, longest: Match | None, prefixes: Prefixes) -> str:
        """Extending all of a checkpoint continues its conversation. Branching off starts one."""
        if longest:
            _, num_tokens, key, conversation = self._row(longest.number)
            if num_tokens <= prefixes.num_tokens and prefixes.key(num_tokens) == key:
                return conversation
        return uuid.uuid4().hex

    def _removed(self, object_ids: list[bytes]) -> None:
        if object_ids:
            self._evicted(object_ids)
        self.used_bytes = self._eviction.used_bytes()

    def _chain(self, number: int) -> list[tuple[bytes, int, bytes]]:
        """Each id, start and encoded manifest, from this checkpoint back to its root."""
        return self._db.execute(
            """WITH RECURSIVE chain (number, parent, id, start_tokens) AS (
                SELECT number, parent, id, start_tokens FROM checkpoints WHERE number = ?
                UNION SELECT c.number, c.parent, c.id, c.start_tokens FROM checkpoints c
                    JOIN chain ON c.number = chain.parent)
            SELECT id, start_tokens, coalesce(CAST(manifest AS BLOB), x'') FROM chain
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
        query = "UPDATE checkpoints SET is_dead = 0, used_at = ? WHERE number = ?"
        self._db.execute(query, (self._moment().wall, number))

    def _moment(self) -> Moment:
        now = self._clock()
        self._wall = max(self._epoch + now, math.nextafter(self._wall, math.inf))  # so, no ties
        return Moment(now, self._wall)
