"""The objects in host memory: who holds them, and which make room for others."""

import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from kvresume.bridge.shelves import Shelves
from kvresume.connectors.lmcache.arena import Arena, Bytes


@dataclass(eq=False, slots=True)
class HostObject:
    id: bytes
    offset: int
    data: Bytes
    holds: int = 1
    in_store: bool = False
    prefetched: bool = False
    """It was read ahead, and no restore has used it yet."""


class HostMemory:
    """An object stays while it is held, or while this is its only copy.

    LMCache's locks expire silently and its eviction can't be asked for room, so we count holds
    and evict ourselves. All methods may be called from any thread.
    """

    def __init__(
        self, capacity_bytes: int, clock: Callable[[], float], *, keep_copies: bool
    ) -> None:
        self.arena = Arena(capacity_bytes)
        self._keep_copies = keep_copies
        self._changed = threading.Condition()
        self._objects: dict[bytes, HostObject] = {}
        self._clock = clock
        self._shelves = Shelves()
        self._prefetched_bytes = 0

    @property
    def used_bytes(self) -> int:
        return self.arena.used_bytes

    @contextmanager
    def shelves(self) -> Iterator[Shelves]:
        with self._changed:
            yield self._shelves

    def keep(self, conversation: int, sizes: Mapping[bytes, int]) -> None:
        with self._changed:
            self._shelves.keep(conversation, sizes, self._objects)

    def absent_bytes(self, sizes: Mapping[bytes, int]) -> int:
        with self._changed:
            return sum(size for object_id, size in sizes.items() if object_id not in self._objects)

    def find(self, object_id: bytes) -> HostObject | None:
        """The object, held."""
        with self._changed:
            found = self._objects.get(object_id)
            if found:
                self.hold(found)
            return found

    def allocate(self, object_id: bytes, size_bytes: int, wait_seconds: float) -> HostObject | None:
        """A new object, held, or None if no room came free in time."""
        deadline = time.monotonic() + wait_seconds
        with self._changed:
            while (item := self._reserve(object_id, size_bytes, self._clock(), -math.inf)) is None:
                if not self._changed.wait(deadline - time.monotonic()):
                    return None
            self._shelves.withdraw(object_id)
            self._unlist(object_id)  # the prefetcher may have brought it meanwhile
            self._objects[object_id] = item
            return item

    def wants_objects(self) -> bool:
        with self._changed:
            return self._shelves.has_absent()

    def allocate_absent(self, batch_bytes: int, ahead_bytes: int) -> list[HostObject]:
        """Room for what the next conversation lacks. ``find`` doesn't see it until ``adopt``.

        Conversations that are due later are evicted for it until ``ahead_bytes`` are read ahead.
        """
        items: list[HostObject] = []
        with self._changed:
            now = self._clock()  # once: ranks move with time, and it mustn't outrank itself
            rank, sizes = self._shelves.next_absent(now) or (math.inf, {})
            for object_id, size_bytes in sizes.items():
                batch_bytes -= size_bytes
                may_evict = self._prefetched_bytes + size_bytes <= ahead_bytes
                if batch_bytes < 0 and items:
                    break
                item = self._reserve(object_id, size_bytes, now, rank if may_evict else math.inf)
                if item is None:
                    break
                self._shelves.withdraw(object_id)  # so one that can't be read is tried only once
                self._prefetched_bytes += size_bytes
                item.prefetched = True
                items.append(item)
        return items

    def adopt(self, items: Sequence[HostObject]) -> None:
        """Ends their hold. One that a restore has read meanwhile isn't needed."""
        with self._changed:
            for item in items:
                if item.in_store and item.id in self._shelves and item.id not in self._objects:
                    self._shelves.withdraw(item.id)
                    self._objects[item.id] = item
            self.release(items)

    def was_prefetched(self, item: HostObject) -> bool:
        """True only the first time."""
        with self._changed:
            prefetched, item.prefetched = item.prefetched, False
            self._prefetched_bytes -= prefetched * len(item.data)
            return prefetched

    def hold(self, item: HostObject) -> None:
        with self._changed:
            item.holds += 1
            if self._objects.get(item.id) is item:
                self._shelves.withdraw(item.id)

    def release(self, items: Iterable[HostObject]) -> None:
        with self._changed:
            for item in items:
                assert item.holds > 0
                item.holds -= 1
                if item.holds:
                    continue
                if self._objects.get(item.id) is not item:
                    self._free(item)
                elif item.in_store and self._keep_copies:
                    self._shelves.offer(item.id)
                elif item.in_store:
                    self.delete([item.id])
            self._changed.notify_all()

    def delete(self, object_ids: Iterable[bytes]) -> None:
        """The memory of a held object comes free with its last release."""
        with self._changed:
            for object_id in object_ids:
                self._shelves.remove(object_id)
                self._unlist(object_id)
            self._changed.notify_all()

    def close(self) -> None:
        self.arena.close()

    def _reserve(
        self, object_id: bytes, size_bytes: int, now: float, later_than: float
    ) -> HostObject | None:
        while (offset := self.arena.take(size_bytes)) is None:
            if (evicted_id := self._shelves.evict(now, later_than)) is None:
                return None
            self._unlist(evicted_id)
        return HostObject(object_id, offset, self.arena.view(offset, size_bytes))

    def _unlist(self, object_id: bytes) -> None:
        item = self._objects.pop(object_id, None)
        if item and not item.holds:
            self._free(item)

    def _free(self, item: HostObject) -> None:
        self.was_prefetched(item)
        self.arena.give_back(item.offset, len(item.data))
