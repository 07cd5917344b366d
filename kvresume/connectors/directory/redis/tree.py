"""The calls of ``Tree``, as calls of the script. Ids and keys travel as hex."""

import itertools
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from typing import Any, TypeVar

from kvresume.address import RedisAddress
from kvresume.bridge.manifest import MAX_MANIFEST_BYTES, MAX_MANIFEST_PAGES, object_id
from kvresume.bridge.messages import Claim, Expect, Forget, Phase
from kvresume.connectors.directory.redis.link import RedisLink
from kvresume.connectors.directory.tree import (
    GRACE_SECONDS,
    MAX_CHAIN_BYTES,
    MAX_EXPIRED,
    End,
    Entry,
    Head,
    Link,
    Listing,
    Room,
    StoredObject,
    WallClock,
    linked,
)
from kvresume.connectors.health import MAX_PROBE_SECONDS
from kvresume.connectors.log import logger

T = TypeVar("T")
LIFE_SECONDS = 30.0
"""An engine that is silent for this long is taken for dead."""
TRASH_SECONDS = 60.0
"""How long an engine has to delete the objects that it unlisted, or to end a write."""
RETURN_SECONDS = MAX_PROBE_SECONDS + 2
_NEWS_PER_CALL = 256
_Brief = tuple[str, int, str, str]


class RedisTree:
    def __init__(
        self,
        address: RedisAddress,
        owner: str,
        capacity_bytes: int,
        step_tokens: int,
        clock: Callable[[], float],
        *,
        may_create: bool,
    ) -> None:
        """A tail can be cut off at multiples of ``step_tokens``, unless that is 0."""
        self._address = address
        self.link = RedisLink(address)
        self._owner = owner
        self._common = {
            "owner": owner,
            "capacity_bytes": capacity_bytes,
            "step_tokens": step_tokens,
            "may_create": may_create,
            "pages": address.pages_type,
            "grace_seconds": GRACE_SECONDS,
            "life_seconds": LIFE_SECONDS,
            "trash_seconds": TRASH_SECONDS,
        }
        self._clock = clock
        self._wall: WallClock | None = None
        self._created: str | None = None
        self._steady_since: float | None = None
        self.used_bytes = 0

    def last_stored(self, keys: Sequence[bytes]) -> tuple[int, Head | None]:
        count, briefs = self._call(tuple[int, list[_Brief]], "last_stored", keys=_hex(keys))
        return count, _head(briefs[0]) if briefs else None

    def ends(self, anchors: Sequence[bytes], max_tokens: int) -> list[int]:
        return sorted(self._call(list[int], "ends", anchors=_hex(anchors), max_tokens=max_tokens))

    def ending_at(self, ends: Sequence[End], *, has_state: bool) -> list[Head]:
        places = [(anchor.hex(), num_tokens, key.hex()) for anchor, num_tokens, key in ends]
        return [
            *map(_head, self._call(list[_Brief], "ending_at", ends=places, has_state=has_state))
        ]

    def kept_tokens(self, ids: Sequence[bytes]) -> list[int]:
        return self._call(list[int], "kept_tokens", ids=_hex(ids))

    def chain(self, manifest_id: bytes) -> list[Link]:
        rows = self._call(list[tuple[str, int]], "chain", id=manifest_id.hex())
        return linked([(bytes.fromhex(identifier), start) for identifier, start in rows])

    def manifests(self, ids: Sequence[bytes]) -> list[bytes]:
        limits = {"max_manifest_bytes": MAX_MANIFEST_BYTES, "max_chain_bytes": MAX_CHAIN_BYTES}
        are_sent, found = self._exchange(bool, {"call": "manifests", "ids": _hex(ids)} | limits)
        return found if are_sent else [b""] * len(ids)

    def lease(
        self, holder: int, head: Head, num_tokens: int, claim: Claim, *, needs_state: bool
    ) -> bool:
        wanted = {"id": head.id.hex(), "tokens": num_tokens, "needs_state": needs_state}
        return self._change(bool, "lease", holder=holder, **wanted, **vars(claim))

    def release(self, holder: int) -> None:
        self._change(bool, "release", holder=holder)

    def tell(self, news: Sequence[Expect | Forget]) -> None:
        for start in range(0, len(news), _NEWS_PER_CALL):
            batch = news[start : start + _NEWS_PER_CALL]
            self._change(bool, "tell", news=[self._told(one) for one in batch])

    def reuse(self, manifest_id: bytes, claim: Claim, before_turn: int, *, is_whole: bool) -> None:
        fields = {"before_turn": before_turn, "is_whole": is_whole, **vars(claim)}
        self._change(bool, "reuse", id=manifest_id.hex(), **fields)

    def reserve(self, entry: Entry, claim: Claim, before_turn: int, may_lack: int) -> Room | None:
        fields = {"before_turn": before_turn, "may_lack": may_lack, **vars(claim)}
        lacking_bytes, evicted = self._change(
            tuple[int, list[str]], "reserve", id=entry.id.hex(), head=_record(entry), **fields
        )
        return None if lacking_bytes < 0 else Room(lacking_bytes, _ids(evicted))

    def shorten(self, entry: Entry) -> None:
        self._change(bool, "shorten", id=entry.id.hex(), head=_record(entry))

    def publish(
        self,
        manifest_id: bytes,
        manifest: bytes,
        boundaries: Sequence[tuple[bytes, int]],
        objects: Sequence[StoredObject],
    ) -> bool:
        parts = {
            # Half a key finds a chain, whose manifests then show the whole one.
            "boundaries": [(key[:16].hex(), num_tokens) for key, num_tokens in boundaries],
            "objects": [(identifier.hex(), *rest) for identifier, *rest in objects],
        }
        request = {"call": "publish", "id": manifest_id.hex(), "parts": parts}
        return self._exchange(bool, request, manifest)[0]

    def drop(self, manifest_id: bytes) -> list[bytes]:
        return _ids(self._change(list[str], "drop", id=manifest_id.hex()))

    def retire(self, manifest_id: bytes) -> list[bytes]:
        return _ids(self._change(list[str], "retire", id=manifest_id.hex()))

    def expire(self, lifetime_seconds: float) -> list[bytes]:
        fields = {"lifetime_seconds": lifetime_seconds, "limit": MAX_EXPIRED}
        return _ids(self._change(list[str], "expire", **fields))

    def keep_up(self) -> None:
        # After an outage every engine looks dead, so each gets a lifetime to show itself.
        since = self._steady_since
        may_reap = since is not None and time.monotonic() - since > LIFE_SECONDS
        self._change(bool, "keep_up", may_reap=may_reap)

    def probe(self) -> None:
        self._change(bool, "keep_up", may_reap=False)

    def forget_dead_engines(self) -> None:
        """After an outage every engine looks dead until its next probe, so this waits for that."""
        if self._call(bool, "has_silent_engine"):
            time.sleep(RETURN_SECONDS)
        while self._change(bool, "keep_up", may_reap=True):
            pass

    def empty_trash(self, delete: Callable[[list[bytes]], None], *, is_all: bool) -> None:
        """Hand over unlisted objects that may still exist: those that are due, or all."""
        row_type = tuple[str, list[str], int, int]
        while taken := self._call(list[row_type], "take_trash", is_all=is_all, limit=64):
            object_ids = []
            for name, listed, num_ranks, num_pages in taken:
                object_ids += _ids(listed)
                if 0 < num_ranks * num_pages <= MAX_MANIFEST_PAGES:  # a save that never ended
                    parts = itertools.product(_ids([name]), range(num_ranks), range(num_pages))
                    object_ids += itertools.starmap(object_id, parts)
            delete(object_ids)
            self._call(bool, "settle_trash", names=[name for name, *_ in taken])

    def listing(self) -> Iterator[Listing]:
        rows = self._scan(tuple[str, int, int, int, str, str, str, float, bool], "listing")
        for identifier, row in {row[0]: row for row in rows}.items():  # a scan may repeat one
            salt = bytes.fromhex(row[5]) or None
            yield Listing(bytes.fromhex(identifier), *row[1:5], salt, *row[6:])

    def wanted_ids(self) -> set[bytes]:
        return {one for ids in self._scan(list[str], "wanted_ids") for one in _ids(ids)}

    def close(self) -> None:
        # What a failure leaves ends with this engine's lifetime.
        with closing(self.link), suppress(OSError):
            while self._steady_since is not None and self._call(bool, "leave"):
                pass

    def _scan(self, row_type: type[T], call: str) -> Iterator[T]:
        cursor = None
        while cursor != "0":
            cursor, rows = self._call(tuple[str, list[row_type]], call, cursor=cursor or "0")  # type: ignore[valid-type]
            yield from rows

    def _told(self, news: Expect | Forget) -> dict[str, Any]:
        if isinstance(news, Forget):
            return {"conversation": news.conversation, "has_ended": news.has_ended}
        epoch = self._wall_clock().epoch
        standing = {
            "is_idle": news.phase is Phase.IDLE,
            "due": epoch + news.due,
            "doubt": news.doubt_seconds,
            "until_": epoch + news.until,
            "kept_until": epoch + news.kept_until,
        }
        return {"conversation": news.conversation, "standing": standing}

    def _wall_clock(self) -> WallClock:
        """The server's, so that hosts needn't agree on the time."""
        if self._wall is None:
            self.kept_tokens([])
        assert self._wall
        return self._wall

    def _change(self, result_type: type[T], call: str, **fields: Any) -> T:
        return self._call(result_type, call, now=self._wall_clock()(), **fields)

    def _call(self, result_type: type[T], call: str, **fields: Any) -> T:
        return self._exchange(result_type, {"call": call} | fields)[0]

    def _exchange(
        self, result_type: type[T], request: dict[str, Any], manifest: bytes = b""
    ) -> tuple[T, list[bytes]]:
        since, self._steady_since = self._steady_since, None
        reply, manifests = self.link.call(result_type, self._common | request, manifest)
        self._steady_since = since or time.monotonic()
        self._wall = self._wall or WallClock(self._clock, reply.server_time)
        self.used_bytes = reply.used_bytes
        if self._common["may_create"] and self._created not in (None, reply.created):
            logger.warning("%s has lost the directory, which starts empty again", self._address)
        self._created = reply.created
        return reply.result, manifests


def _hex(values: Sequence[bytes]) -> list[str]:
    return [value.hex() for value in values]


def _ids(texts: Sequence[str]) -> list[bytes]:
    """A damaged one is left out."""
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
