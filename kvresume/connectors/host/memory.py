"""The objects in a rank's host memory, with reference counts and eviction."""

import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import msgspec
import xxhash

from kvresume.bridge.host_cache import HostCachePolicy
from kvresume.bridge.manifest import Extent, Page
from kvresume.connectors.host.arena import Arena
from kvresume.connectors.host.buffer import Bytes, HostBuffer

ABSENT = -1
OBJECTS_PER_LOCK = 1024
"""A step may need the lock, and mustn't wait for all of a long restore's objects."""


def checksum(page: Bytes) -> int:
    return xxhash.xxh3_64_intdigest(page.data)


@dataclass(eq=False, slots=True)
class HostObject:
    id: bytes
    offset: int
    data: Bytes
    page_bytes: int
    ref_count: int = 1
    in_store: bool = False
    pages: dict[Page, None] = field(default_factory=dict)
    """The object's pages, with checksums. A restore takes one only if it equals its manifest's."""
    prefetched: bool = False
    """True if the object was prefetched, and no restore has used it yet."""
    read_for: str | None = None
    """The request whose restore counts the object as coming from the store."""

    @property
    def page_offsets(self) -> range:
        return range(0, len(self.data) - self.page_bytes + 1, self.page_bytes)

    def take_checksums(self) -> None:
        data, length = self.data, self.page_bytes
        self.pages = {
            Page(self.id, len(data), start, length, checksum(data[start : start + length])): None
            for start in self.page_offsets
        }

    def list_one_unchecked_page(self) -> None:
        """Skip the checksum, for bytes that never leave host memory."""
        self.pages = {Page(self.id, len(self.data), 0, self.page_bytes, 0): None}


class FoundPages(msgspec.Struct):
    """Where a buffer has the pages that a restore asked for."""

    offsets: list[int]
    """One for each page, or ``ABSENT``."""
    num_read: int = 0
    """How many of the pages came from the store for that restore."""
    num_prefetched: int = 0
    """How many of those were prefetched."""


@dataclass(frozen=True)
class Loan:
    """Pages that stay where they are until they are given back."""

    buffer: HostBuffer
    found: FoundPages
    give_back: Callable[[], None]

    @classmethod
    def of_nothing(cls, buffer: HostBuffer, pages: Sequence[Page]) -> "Loan":
        return cls(buffer, FoundPages([ABSENT] * len(pages)), lambda: None)


class HostMemory:
    """An object stays while it is referenced, or has no other copy. Any thread may use this."""

    def __init__(
        self,
        buffer: HostBuffer,
        clock: Callable[[], float],
        *,
        keep_copies: bool,
        tenant_cap_bytes: int | None = None,
    ) -> None:
        self.buffer = buffer
        self.keeps_copies = keep_copies
        self._arena = Arena(len(buffer.bytes))
        self._changed = threading.Condition()
        self._objects: dict[bytes, HostObject] = {}
        self._clock = clock
        self._policy = HostCachePolicy(math.inf if tenant_cap_bytes is None else tenant_cap_bytes)
        self._prefetched_bytes = 0

    @property
    def used_bytes(self) -> int:
        return self._arena.used_bytes

    @contextmanager
    def policy(self) -> Iterator[HostCachePolicy]:
        with self._changed:
            yield self._policy

    def keep(self, conversation: int, extents: Mapping[bytes, Extent]) -> None:
        with self._changed:
            self._policy.keep(conversation, extents, self._objects)

    def lend(self, request_id: str, pages: Sequence[Page]) -> Loan:
        """Find and reference a restore's pages. This is its only loop in Python, so it is tight."""
        found, items = FoundPages([]), []
        offsets, find, withdraw = found.offsets, self._objects.get, self._policy.withdraw
        prefetched = set()
        for first in range(0, len(pages), OBJECTS_PER_LOCK):
            with self._changed:
                for page in pages[first : first + OBJECTS_PER_LOCK]:
                    item = find(page.object_id)
                    if item is None or page not in item.pages:
                        offsets.append(ABSENT)
                        continue
                    offsets.append(item.offset + page.offset)
                    items.append(item)
                    item.ref_count += 1
                    withdraw(item.id)
                    if item.prefetched:
                        self._end_prefetch(item)
                        item.read_for = request_id
                        prefetched.add(item)
                    if item.read_for == request_id:
                        found.num_read += 1
                        found.num_prefetched += item in prefetched
        return Loan(self.buffer, found, partial(self.release, items))

    def allocate(self, object_id: bytes, size_bytes: int, wait_seconds: float) -> HostObject | None:
        """A new object of one page, with one reference, or None if no room came free in time."""
        items = self.allocate_pages({object_id: size_bytes}, size_bytes, wait_seconds)
        return items[0] if items else None

    @contextmanager
    def scratch(self, object_id: bytes, size_bytes: int) -> Iterator[HostObject]:
        """An object of zeros that lasts for the block, for a probe or a check."""
        if not (item := self.allocate(object_id, size_bytes, 0)):
            raise OSError("host memory has no room for a probe")
        try:
            item.data.fill(0)
            yield item
        finally:
            self.delete([object_id])
            self.release([item])

    def allocate_pages(
        self,
        sizes: Mapping[bytes, int],
        page_bytes: int,
        wait_seconds: float,
        conversation: int | None = None,
    ) -> list[HostObject]:
        """New objects with one reference each, for as many of the first sizes as fit.

        It waits only for the very first, since waiting with others allocated could deadlock.
        """
        items: list[HostObject] = []
        deadline = time.monotonic() + wait_seconds
        with self._changed:
            now = self._clock()
            for object_id, size_bytes in sizes.items():
                extent = Extent(size_bytes, page_bytes)
                while not (item := self._reserve(object_id, extent, now, -math.inf, conversation)):
                    if items or not self._changed.wait(deadline - time.monotonic()):
                        return items
                    now = self._clock()
                self._policy.withdraw(object_id)
                self._unlist(object_id)  # another thread may have read it too
                self._objects[object_id] = item
                if conversation is not None:
                    self._policy.add(conversation, object_id, extent)
                self._policy.listed(object_id, size_bytes)
                items.append(item)
        return items

    def wants_objects(self) -> bool:
        with self._changed:
            return any(self._policy.lacking())

    def allocate_absent(self, batch_bytes: int, ahead_bytes: int) -> list[HostObject]:
        """Allocate the next objects to prefetch. ``lend`` doesn't see them until ``adopt``.

        Conversations that are due later are evicted for them until ``ahead_bytes`` are prefetched.
        """
        items: list[HostObject] = []
        with self._changed:
            now = self._clock()  # once: scores move with time, and nobody must evict itself
            score, extents = self._policy.next_absent(now) or (math.inf, {})
            for object_id, extent in extents.items():
                size_bytes = extent.object_bytes
                batch_bytes -= size_bytes
                may_evict = self._prefetched_bytes + size_bytes <= ahead_bytes
                if batch_bytes < 0 and items:
                    break
                item = self._reserve(object_id, extent, now, score if may_evict else math.inf)
                if item is None:
                    break
                self._policy.withdraw(object_id)  # so one that can't be read is tried only once
                self._policy.listed(object_id, size_bytes)  # or a batch could exceed its share
                self._prefetched_bytes += size_bytes
                item.prefetched = True
                items.append(item)
        return items

    def adopt(self, items: Sequence[HostObject]) -> None:
        """List and release prefetched objects. One that a restore has read meanwhile is freed."""
        with self._changed:
            for item in items:
                if item.in_store and item.id in self._policy and item.id not in self._objects:
                    self._policy.withdraw(item.id)
                    self._objects[item.id] = item
                    self._policy.listed(item.id, len(item.data))
                elif item.id not in self._objects:
                    self._policy.unlisted(item.id)
            self.release(items)

    def retain(self, item: HostObject) -> None:
        with self._changed:
            item.ref_count += 1
            if self._objects.get(item.id) is item:
                self._policy.withdraw(item.id)

    def release(self, items: Sequence[HostObject]) -> None:
        for first in range(0, len(items), OBJECTS_PER_LOCK):
            with self._changed:
                now = self._clock()
                for item in items[first : first + OBJECTS_PER_LOCK]:
                    assert item.ref_count > 0
                    item.ref_count -= 1
                    if item.ref_count:
                        continue
                    if self._objects.get(item.id) is not item:
                        self._free(item)
                    elif item.in_store and self.keeps_copies:
                        self._policy.offer(item.id, len(item.data), now)
                    elif item.in_store:
                        self.delete([item.id])
                self._changed.notify_all()

    def unlist(self, items: Iterable[HostObject]) -> None:
        """Free these objects at their last release. A newer copy under the same id stays."""
        with self._changed:
            self.delete([item.id for item in items if self._objects.get(item.id) is item])

    def delete(self, object_ids: Iterable[bytes]) -> None:
        """Remove objects by id. One that is still referenced is freed at its last release."""
        with self._changed:
            for object_id in object_ids:
                self._policy.remove(object_id)
                self._unlist(object_id)
            self._changed.notify_all()

    def _reserve(
        self,
        object_id: bytes,
        extent: Extent,
        now: float,
        min_score: float,
        conversation: int | None = None,
    ) -> HostObject | None:
        size_bytes = extent.object_bytes
        while (offset := self._arena.allocate(size_bytes)) is None:
            evicted_id = self._policy.evict(now, min_score, object_id, size_bytes, conversation)
            if evicted_id is None:
                return None
            self._unlist(evicted_id)
        data = self.buffer.bytes[offset : offset + size_bytes]
        return HostObject(object_id, offset, data, extent.page_bytes)

    def _unlist(self, object_id: bytes) -> None:
        self._policy.unlisted(object_id)
        item = self._objects.pop(object_id, None)
        if item and not item.ref_count:
            self._free(item)

    def _end_prefetch(self, item: HostObject) -> None:
        self._prefetched_bytes -= item.prefetched * len(item.data)
        item.prefetched = False

    def _free(self, item: HostObject) -> None:
        self._end_prefetch(item)
        self._arena.free(item.offset, len(item.data))
