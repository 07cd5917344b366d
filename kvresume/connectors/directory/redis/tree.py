"""Implements ``Tree`` on Redis, by calls of the Lua script. Ids and keys travel as hex.

Every engine waits while a script runs, so one script does a bounded amount of work, and a long call
takes several. Other engines act between those, and each script leaves them a valid tree.
"""

import itertools
import math
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from typing import Any, TypeVar

import msgspec

from kvresume.bridge.manifest import MAX_MANIFEST_BYTES, MAX_MANIFEST_PAGES, object_id
from kvresume.bridge.messages import Claim, Expect, Forget, Phase
from kvresume.bridge.shares import IDLE_SECONDS, MAX_SHARES
from kvresume.connectors.directory.redis.link import Memory, RedisLink, Reply
from kvresume.connectors.directory.redis.parts import Parts, chunk_field, in_chunks
from kvresume.connectors.directory.tree import (
    GRACE_SECONDS,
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
from kvresume.connectors.health import MAX_PROBE_SECONDS
from kvresume.connectors.log import logger
from kvresume.settings import DEFAULT_STORE_BYTES, size_text
from kvresume.settings.address import RedisAddress

T = TypeVar("T")
LIFE_SECONDS = 30.0
"""An engine that is silent for this long is taken for dead."""
TRASH_SECONDS = 60.0
"""How long an engine has to delete the objects that it unlisted, or to end a write."""
RETURN_SECONDS = MAX_PROBE_SECONDS + 2
BACKLOG_SECONDS = 0.2
"""How long a call goes on with work that can wait. The engine's lookups queue behind it."""
MAX_BLOB_BYTES = 2**20
"""The most record bytes that one script passes on. A larger record takes a plain command."""
_ITEMS_PER_CALL = 256
_MEMORY_RETRY_SECONDS = 60.0
_Brief = tuple[str, int, str, str]


class _Trash(msgspec.Struct):
    ids: list[str] = []
    ranks: int = 0
    pages: int = 0


class RedisTree:
    """For one thread at a time."""

    def __init__(
        self,
        address: RedisAddress,
        owner: str,
        capacity_bytes: int | None,
        step_tokens: int,
        clock: Callable[[], float],
        *,
        may_create: bool,
    ) -> None:
        """A tail can be cut off at multiples of ``step_tokens``, unless that is 0.

        ``capacity_bytes`` is None if the user gave no size. Without ``may_create``, the tree
        records no size in the store.
        """
        self._address = address
        self.link = RedisLink(address)
        self._given_bytes, self._may_create = capacity_bytes, may_create
        self._common: dict[str, Any] = {
            "owner": owner,
            "capacity_bytes": capacity_bytes,
            "default_bytes": DEFAULT_STORE_BYTES,
            "step_tokens": step_tokens,
            "may_create": may_create,
            "pages": address.pages_type,
            "grace_seconds": GRACE_SECONDS,
            "idle_seconds": IDLE_SECONDS,
            "max_shares": MAX_SHARES,
            "life_seconds": LIFE_SECONDS,
            "trash_seconds": TRASH_SECONDS,
        }
        self._clock = clock
        self._wall: WallClock | None = None
        self._created: str | None = None
        self._steady_since: float | None = None
        is_beside_pages = may_create and address.pages_type == RedisAddress.pages_type
        self._measure_at = 0.0 if is_beside_pages and capacity_bytes is None else math.inf
        self._has_told_of_fit = False
        self.used_bytes = 0
        self.capacity_bytes = DEFAULT_STORE_BYTES if capacity_bytes is None else capacity_bytes
        """The size in force, as of the last call."""

    def last_stored(self, keys: Sequence[bytes]) -> tuple[int, Head | None]:
        count, briefs = self._call(tuple[int, list[_Brief]], "last_stored", keys=_hex(keys))
        return count, _head(briefs[0]) if briefs else None

    def ends(self, anchors: Sequence[bytes], max_tokens: int) -> list[int]:
        left, min_tokens, ends = _hex(anchors), 0, []
        while left:
            batch = left[: 2 * _ITEMS_PER_CALL]
            limits = {"min_tokens": min_tokens, "max_tokens": max_tokens}
            found, num_done = self._call(tuple[list[int], int], "ends", anchors=batch, **limits)
            ends += found
            left, min_tokens = left[num_done:], found[-1] + 1 if num_done < len(batch) else 0
        return sorted(ends)

    def ending_at(self, ends: Sequence[End], *, has_state: bool) -> list[Head]:
        encoded = [(anchor.hex(), num_tokens, key.hex()) for anchor, num_tokens, key in ends]
        return [
            _head(brief)
            for batch in _batches(encoded)
            for brief in self._call(list[_Brief], "ending_at", ends=batch, has_state=has_state)
        ]

    def kept_tokens(self, ids: Sequence[bytes]) -> list[int]:
        return [
            count
            for batch in _batches(_hex(ids))
            for count in self._call(list[int], "kept_tokens", ids=batch)
        ]

    def chain(self, manifest_id: bytes) -> list[ChainLink]:
        rows: list[tuple[str, int]] = []
        next_id = manifest_id.hex()
        while next_id:
            fields = {"id": next_id, "below_tokens": rows[-1][1] if rows else None}
            found, next_id = self._call(tuple[list[tuple[str, int]], str], "chain", **fields)
            rows += found
        return linked([(bytes.fromhex(identifier), start) for identifier, start in rows])

    def manifests(self, ids: Sequence[bytes]) -> list[bytes]:
        records = self._records([f"manifest:{one.hex()}" for one in ids], MAX_MANIFEST_BYTES)
        return within_chain_limit(records, len(ids))

    def lease(
        self, holder: int, head: Head, num_tokens: int, claim: Claim, *, needs_state: bool
    ) -> bool:
        wanted = {"id": head.id.hex(), "tokens": num_tokens, "needs_state": needs_state}
        return self._change(bool, "lease", holder=holder, **wanted, **vars(claim)).result

    def release(self, holder: int) -> None:
        self._finish("release", holder=holder)

    def apply_updates(self, updates: Sequence[Expect | Forget]) -> None:
        start = 0
        while batch := updates[start : start + _ITEMS_PER_CALL]:
            start += self._change(int, "apply_updates", updates=[*map(self._encoded, batch)]).result

    def reuse(self, manifest_id: bytes, claim: Claim, before_turn: int, *, is_whole: bool) -> None:
        fields = {"before_turn": before_turn, "is_whole": is_whole, **vars(claim)}
        self._change(bool, "reuse", id=manifest_id.hex(), **fields)

    def reserve(
        self, entry: Entry, claim: Claim, before_turn: int, may_lack_bytes: int
    ) -> Room | None:
        """A refusal that comes after the first script leaves the earlier evictions in place."""
        fields = {"before_turn": before_turn, "may_lack_bytes": may_lack_bytes, **vars(claim)}
        fields |= {"id": entry.id.hex(), "head": _record(entry)}
        fields["tenant_cap_bytes"] = entry.tenant_cap_bytes
        evicted_ids, deadline = [], time.monotonic() + BACKLOG_SECONDS
        while True:
            reply = self._change(tuple[int, str], "reserve", **fields)
            lacking_bytes, half_cut_id = reply.result
            evicted_ids += _ids(reply.unlisted)
            # Once this save fits, later ones can go on evicting towards a lowered cap.
            if not reply.has_more or (lacking_bytes == 0 and time.monotonic() >= deadline):
                return None if lacking_bytes < 0 else Room(lacking_bytes, evicted_ids)
            fields["half_cut_id"] = half_cut_id or None

    def shorten(self, entry: Entry) -> None:
        self._change(bool, "shorten", id=entry.id.hex(), head=_record(entry))

    def publish(
        self,
        manifest_id: bytes,
        manifest: bytes,
        boundaries: Sequence[tuple[bytes, int]],
        objects: Sequence[StoredObject],
    ) -> bool:
        listed = [(one.id.hex(), one.is_state, one.start_tokens, one.size_bytes) for one in objects]
        chunks = in_chunks(Parts(listed, [(key[:16].hex(), end) for key, end in boundaries]))
        if len(manifest) > MAX_BLOB_BYTES:
            self.link.write(f"manifest:{manifest_id.hex()}", manifest)
            manifest = b""
        for number, chunk in enumerate(chunks):
            is_last = chunk is chunks[-1]
            request = {"id": manifest_id.hex(), "parts": chunk, "number": number}
            request |= {"call": "publish", "is_last": is_last}
            if not self._exchange(bool, request, manifest if is_last else b"")[0].result:
                return False
        return True

    def drop(self, manifest_id: bytes) -> list[bytes]:
        line, object_ids = [manifest_id.hex()], []
        while line:
            reply = self._change(list[str], "drop", line=line[-_ITEMS_PER_CALL:])
            line[-_ITEMS_PER_CALL:] = reply.result
            object_ids += _ids(reply.unlisted)
        return object_ids

    def retire(self, manifest_id: bytes) -> list[bytes]:
        return _ids(self._finish("retire", id=manifest_id.hex()).unlisted)

    def expire(self, lifetime_seconds: float) -> list[bytes]:
        reply = self._finish("expire", BACKLOG_SECONDS, lifetime_seconds=lifetime_seconds)
        return _ids(reply.unlisted)

    def keep_up(self) -> None:
        # After an outage every engine looks dead, so each gets a lifetime to show itself.
        since = self._steady_since
        self._keep_up(may_reap=since is not None and time.monotonic() - since > LIFE_SECONDS)

    def probe(self) -> None:
        self._keep_up(may_reap=False)

    def recorded_bytes(self) -> int | None:
        """The ``store_size`` that an engine was last given."""
        record = self.link.read("capacity")
        return int(record) if record and record.isdigit() else None

    def forget_dead_engines(self) -> None:
        """After an outage every engine looks dead until its next probe, so this waits for that."""
        if self._call(bool, "has_silent_engine"):
            time.sleep(RETURN_SECONDS)
        self._finish("keep_up", may_reap=True)

    def empty_trash(self, delete: Callable[[list[bytes]], None], *, is_all: bool) -> None:
        """Hand over unlisted objects that may still exist: those that are due, or all."""
        while taken := dict(
            self._call(list[tuple[str, str]], "take_trash", is_all=is_all, limit=64)
        ):
            records = self._records([f"trash:{name}" for name in taken])
            delete([*itertools.chain.from_iterable(map(_trashed_ids, taken, records))])
            self._call(bool, "settle_trash", entries=list(taken.values()))

    def listing(self) -> Iterator[Listing]:
        rows = self._scan(tuple[str, int, int, int, str, str, str, float, bool], "listing")
        for identifier, row in {row[0]: row for row in rows}.items():  # a scan may repeat one
            salt = bytes.fromhex(row[5]) or None
            yield Listing(bytes.fromhex(identifier), *row[1:5], salt, *row[6:])

    def wanted_ids(self) -> set[bytes]:
        heads = dict(self._scan(tuple[str, bool], "heads"))
        wanted = set(_ids([one for one, is_published in heads.items() if not is_published]))
        left, number = [one for one, is_published in heads.items() if is_published], 0
        while left:  # a checkpoint's chunks end at the first number that it lacks
            records = zip(left, self._records([chunk_field(i, number) for i in left]), strict=True)
            left, number = [], number + 1
            for manifest_id, record in records:
                if record:
                    left.append(manifest_id)
                    wanted.update(_ids(one[0] for one in self.link.decode(record, Parts).objects))
        return wanted

    def close(self) -> None:
        # If this fails, other engines clear up once our heartbeat has expired.
        with closing(self.link), suppress(OSError):
            if self._steady_since is not None:
                self._finish("leave")

    def _keep_up(self, *, may_reap: bool) -> None:
        reply = self._finish("keep_up", BACKLOG_SECONDS, may_reap=may_reap, memory=self._memory())
        is_short = reply.result and reply.capacity_bytes < DEFAULT_STORE_BYTES
        if is_short and not self._has_told_of_fit:
            self._has_told_of_fit = True
            logger.warning(
                "the store keeps to %s, to fit the server's maxmemory on %s",
                size_text(reply.capacity_bytes),
                self._address,
            )

    def _memory(self) -> Memory | None:
        """The server's memory, if the store has its pages there and was given no size."""
        if time.monotonic() < self._measure_at:
            return None
        if self._steady_since is None:
            self.kept_tokens([])  # connects, and raises if the whole server is down
        if not (memory := self.link.memory()):
            self._measure_at = time.monotonic() + _MEMORY_RETRY_SECONDS
        return memory

    def _records(self, fields: Sequence[str], max_bytes: int | None = None) -> Iterator[bytes]:
        """The raw records. One is empty if it is missing, or larger than ``max_bytes``."""
        request = {"call": "records", "max_record_bytes": max_bytes}
        request |= {"max_blob_bytes": MAX_BLOB_BYTES}
        start = 0
        while batch := fields[start : start + _ITEMS_PER_CALL]:
            reply, records = self._exchange(int, request | {"fields": batch})
            if reply.result > MAX_BLOB_BYTES:
                records.append(self.link.read(batch[len(records)]))
            yield from records
            start += len(records)

    def _split(self, manifest_id: str) -> None:
        """Cut a long checkpoint's parts into chunks. Format 1 allows them in one record."""
        if record := self.link.read(chunk_field(manifest_id, 0)):
            chunks = in_chunks(self.link.decode(record, Parts))
            fields = {"id": manifest_id, "last_chunk": len(chunks) - 1}
            for number in [*range(1, len(chunks)), 0]:
                if not self._call(bool, "split", number=number, parts=chunks[number], **fields):
                    return

    def _scan(self, row_type: type[T], call: str) -> Iterator[T]:
        cursor = None
        while cursor != "0":
            cursor, rows = self._call(tuple[str, list[row_type]], call, cursor=cursor or "0")  # type: ignore[valid-type]
            yield from rows

    def _encoded(self, update: Expect | Forget) -> dict[str, Any]:
        if isinstance(update, Forget):
            return {"conversation": update.conversation, "has_ended": update.has_ended}
        epoch = self._wall_clock().epoch
        expected = {
            "is_idle": update.phase is Phase.IDLE,
            "due": epoch + update.due,
            "doubt": update.doubt_seconds,
            "until_": epoch + update.until,
            "kept_until": epoch + update.kept_until,
        }
        return {"conversation": update.conversation, "expected": expected}

    def _wall_clock(self) -> WallClock:
        """The server's clock, so that hosts needn't agree on the time."""
        if self._wall is None:
            self.kept_tokens([])
        assert self._wall
        return self._wall

    def _finish(self, call: str, max_seconds: float = math.inf, **fields: Any) -> Reply[bool]:
        """Repeat a call while it has more to do. The reply has all the objects it unlisted."""
        deadline, reply = time.monotonic() + max_seconds, self._change(bool, call, **fields)
        while reply.has_more and time.monotonic() < deadline:
            unlisted, reply = reply.unlisted, self._change(bool, call, **fields)
            unlisted += reply.unlisted
            reply.unlisted = unlisted
        return reply

    def _change(self, result_type: type[T], call: str, **fields: Any) -> Reply[T]:
        request = {"call": call, "now": self._wall_clock()()} | fields
        reply, _ = self._exchange(result_type, request)
        self._common["joined"] = reply.created
        if reply.unsplit_id:
            self._split(reply.unsplit_id)
        return reply

    def _call(self, result_type: type[T], call: str, **fields: Any) -> T:
        return self._exchange(result_type, {"call": call} | fields)[0].result

    def _exchange(
        self, result_type: type[T], request: dict[str, Any], manifest: bytes = b""
    ) -> tuple[Reply[T], list[bytes]]:
        since, self._steady_since = self._steady_since, None
        reply, records = self.link.call(result_type, self._common | request, manifest)
        self._steady_since = since or time.monotonic()
        self._wall = self._wall or WallClock(self._clock, reply.server_time)
        self.used_bytes, self.capacity_bytes = reply.used_bytes, reply.capacity_bytes
        if self._may_create and self._created is None:
            self._warn_of_cut()
        elif self._may_create and self._created != reply.created:
            logger.warning("%s has lost the directory, which starts empty again", self._address)
        self._created = reply.created
        return reply, records

    def _warn_of_cut(self) -> None:
        if self._given_bytes is not None and self.used_bytes > self._given_bytes:
            logger.warning(
                "store_size is %s, and the store on %s holds %s: about to evict %s",
                size_text(self._given_bytes),
                self._address,
                size_text(self.used_bytes),
                size_text(self.used_bytes - self._given_bytes),
            )


def _batches(items: Sequence[T]) -> list[Sequence[T]]:
    """There is always one batch, so that an empty call still tries the server."""
    return [items[at : at + _ITEMS_PER_CALL] for at in range(0, len(items) or 1, _ITEMS_PER_CALL)]


def _trashed_ids(name: str, record: bytes) -> list[bytes]:
    try:
        trash = msgspec.msgpack.decode(record, type=_Trash)
    except (msgspec.DecodeError, UnicodeError):
        return []  # another engine has settled it, or it is damaged and only collect can help
    object_ids = _ids(trash.ids)
    if 0 < trash.ranks * trash.pages <= MAX_MANIFEST_PAGES:  # a save that never ended
        parts = itertools.product(_ids([name]), range(trash.ranks), range(trash.pages))
        object_ids += itertools.starmap(object_id, parts)
    return object_ids


def _hex(values: Sequence[bytes]) -> list[str]:
    return [value.hex() for value in values]


def _ids(texts: Iterable[str]) -> list[bytes]:
    """Decode ids from hex, leaving out damaged ones."""
    return [bytes.fromhex(text) for text in texts if re.fullmatch("([0-9a-f]{2})+", text)]


def _head(brief: _Brief) -> Head:
    identifier, num_tokens, key, conversation = brief
    return Head(bytes.fromhex(identifier), num_tokens, bytes.fromhex(key), conversation)


def _record(entry: Entry) -> dict[str, Any]:
    return {
        "parent": entry.parent and entry.parent.hex(),
        "start": entry.start_tokens,
        "tokens": entry.end.num_tokens,
        "anchor": entry.end.anchor.hex(),
        "key": entry.end.key.hex(),
        "bytes": entry.size_bytes,
        "has_state": entry.has_state,
        "model": entry.model,
        "salt": entry.salt and entry.salt.hex(),
        "conversation": entry.conversation,
        "ranks": entry.num_ranks,
        "pages": entry.num_pages,
    }
