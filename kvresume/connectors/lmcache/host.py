"""Objects in LMCache's host memory (L1), which is pinned when there is a GPU."""

import itertools
import logging
import threading
import time
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from lmcache.v1.distributed.api import MemoryLayoutDesc, ObjectKey
from lmcache.v1.distributed.config import L1ManagerConfig, L1MemoryManagerConfig
from lmcache.v1.distributed.l1_manager.factory import create_l1_managers

from kvresume.connectors.lmcache.alignment import ALIGN_BYTES, aligned


def _is_not_our_full_cache(record: logging.LogRecord) -> bool:
    """LMCache warns of each failed allocation, which for us is just the cue to evict."""
    return not (str(record.threadName).startswith("kvresume") and "allocate" in str(record.msg))


logging.getLogger("lmcache.v1.memory_management").addFilter(_is_not_our_full_cache)


@dataclass(eq=False)
class HostObject:
    id: bytes
    key: ObjectKey
    memory: Any
    """LMCache's ``MemoryObj``."""
    data: torch.Tensor
    holds: int = 1
    in_folder: bool = False


class HostMemory:
    """An object stays while it is held, or while this is its only copy.

    LMCache's locks expire silently and its eviction can't be asked for room, so we count holds
    and evict ourselves. All methods may be called from any thread.
    """

    def __init__(self, capacity_bytes: int, *, keep_copies: bool) -> None:
        # Named shared memory, the default, would outlive a crash.
        memory = L1MemoryManagerConfig(
            capacity_bytes, use_lazy=False, align_bytes=ALIGN_BYTES, shm_name=""
        )
        try:
            (self._l1,) = create_l1_managers([L1ManagerConfig(memory)])
        except RuntimeError as error:
            raise MemoryError(str(error)) from error
        self._keep_copies = keep_copies
        self._changed = threading.Condition()
        self._serials = itertools.count()
        self._objects: dict[bytes, HostObject] = {}
        self._evictable: OrderedDict[bytes, HostObject] = OrderedDict()
        self.used_bytes = 0

    def find(self, object_id: bytes) -> HostObject | None:
        """The object, held."""
        with self._changed:
            found = self._objects.get(object_id)
            if found:
                self.hold(found)
            return found

    def allocate(self, object_id: bytes, size_bytes: int, wait_seconds: float) -> HostObject | None:
        """A new object, held, or None if no room came free in time."""
        # LMCache's key is a serial, since a deleted object of the same id may still be held.
        key = ObjectKey(next(self._serials).to_bytes(8), "kvresume", 0)
        layout = MemoryLayoutDesc([torch.Size([size_bytes])], [torch.uint8])
        deadline = time.monotonic() + wait_seconds
        with self._changed:
            while (memory := self._l1.reserve_write([key], [False], layout)[key][1]) is None:
                if self._evictable:
                    self.delete([next(iter(self._evictable))])
                elif not self._changed.wait(deadline - time.monotonic()):
                    return None
            self._l1.finish_write([key])
            self.used_bytes += aligned(size_bytes)
            self._objects[object_id] = HostObject(object_id, key, memory, memory.tensor)
            return self._objects[object_id]

    def hold(self, item: HostObject) -> None:
        with self._changed:
            item.holds += 1
            self._evictable.pop(item.id, None)

    def release(self, items: Iterable[HostObject]) -> None:
        with self._changed:
            for item in items:
                assert item.holds > 0
                item.holds -= 1
                if item.holds:
                    continue
                if self._objects.get(item.id) is not item:
                    self._free(item)
                elif item.in_folder and self._keep_copies:
                    self._evictable[item.id] = item
                elif item.in_folder:
                    self.delete([item.id])
            self._changed.notify_all()

    def delete(self, object_ids: Iterable[bytes]) -> None:
        """The memory of a held object comes free with its last release."""
        with self._changed:
            for object_id in object_ids:
                self._evictable.pop(object_id, None)
                item = self._objects.pop(object_id, None)
                if item and not item.holds:
                    self._free(item)
            self._changed.notify_all()

    def close(self) -> None:
        self._l1.close()

    def _free(self, item: HostObject) -> None:
        self._l1.delete([item.key])
        self.used_bytes -= aligned(len(item.data))
