"""Objects in LMCache's host memory (L1), which is pinned when there is a GPU."""

import itertools
import logging
import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from lmcache.v1.distributed.api import MemoryLayoutDesc, ObjectKey
from lmcache.v1.distributed.config import L1ManagerConfig, L1MemoryManagerConfig
from lmcache.v1.distributed.l1_manager.factory import create_l1_managers

from kvresume.bridge.shelves import Shelves
from kvresume.connectors.lmcache.alignment import ALIGN_BYTES, aligned


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """A failed allocation is just our cue to evict, and a stuck call leaves objects to the exit."""
    is_ours = str(record.threadName).startswith("kvresume") and "allocate" in str(record.msg)
    return not (is_ours or "garbage collected" in str(record.msg))


logging.getLogger("lmcache.v1.memory_management").addFilter(_is_worth_logging)


@dataclass(eq=False)
class HostObject:
    id: bytes
    key: ObjectKey
    memory: Any
    """LMCache's ``MemoryObj``."""
    data: torch.Tensor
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
        # Named shared memory, the default, would outlive a crash.
        memory = L1MemoryManagerConfig(
            capacity_bytes, use_lazy=False, align_bytes=ALIGN_BYTES, shm_name=""
        )
        try:
            (self._l1,) = create_l1_managers([L1ManagerConfig(memory)])
        except RuntimeError as error:
            raise MemoryError(str(error)) from error
        self.description = self._l1.get_l1_memory_desc()
        """For adapters that register this memory with a device."""
        self._keep_copies = keep_copies
        self._changed = threading.Condition()
        self._serials = itertools.count()
        self._objects: dict[bytes, HostObject] = {}
        self._spares: dict[int, list[HostObject]] = {}
        """Freed ones, by size. LMCache's allocation costs half as much as a copy of 2 MiB."""
        self._clock = clock
        self._shelves = Shelves()
        self._prefetched_bytes = 0
        self.used_bytes = 0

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
        self._l1.close()

    def _reserve(
        self, object_id: bytes, size_bytes: int, now: float, later_than: float
    ) -> HostObject | None:
        while not (size_bytes in self._spares or self._add_spare(size_bytes)):
            if self._spares:
                self._l1.delete([self._take_spare(next(iter(self._spares))).key])
            elif (evicted_id := self._shelves.evict(now, later_than)) is not None:
                self._unlist(evicted_id)
            else:
                return None
        spare = self._take_spare(size_bytes)
        self.used_bytes += aligned(size_bytes)
        return HostObject(object_id, spare.key, spare.memory, spare.data)

    def _add_spare(self, size_bytes: int) -> bool:
        # LMCache's key is a serial, since its object holds many of ours in turn.
        key = ObjectKey(next(self._serials).to_bytes(8), "kvresume", 0)
        layout = MemoryLayoutDesc([torch.Size([size_bytes])], [torch.uint8])
        if (memory := self._l1.reserve_write([key], [False], layout)[key][1]) is None:
            return False
        self._l1.finish_write([key])
        self._spares[size_bytes] = [HostObject(b"", key, memory, memory.tensor)]
        return True

    def _take_spare(self, size_bytes: int) -> HostObject:
        spare = self._spares[size_bytes].pop()
        if not self._spares[size_bytes]:
            del self._spares[size_bytes]
        return spare

    def _unlist(self, object_id: bytes) -> None:
        item = self._objects.pop(object_id, None)
        if item and not item.holds:
            self._free(item)

    def _free(self, item: HostObject) -> None:
        self.was_prefetched(item)
        self._spares.setdefault(len(item.data), []).append(item)
        self.used_bytes -= aligned(len(item.data))
