"""LMCache's host buffer (L1), which is pinned when there is a GPU, handed out as plain ranges.

LMCache's own objects are a dozen Python objects each, and every full garbage collection would stop
the engine to go over them all. So they exist only while an adapter reads or writes a range.
"""

import logging
from typing import Any

import numpy as np
import torch
from lmcache.v1.distributed.internal_api import L1MemoryDesc
from lmcache.v1.memory_allocators.mixed_memory_allocator import MixedMemoryAllocator
from lmcache.v1.memory_management import (
    AddressManager,
    MemoryFormat,
    MemoryObjMetadata,
    TensorMemoryObj,
)
from numpy.typing import NDArray

from kvresume.connectors.lmcache.alignment import ALIGN_BYTES, aligned

Bytes = NDArray[np.uint8]
"""Unlike a tensor, it is unknown to the garbage collector, and slicing it keeps the GIL."""


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """A failed allocation is just our cue to evict."""
    return not (str(record.threadName).startswith("kvresume") and "allocate" in str(record.msg))


logging.getLogger("lmcache.v1.memory_management").addFilter(_is_worth_logging)


class Arena:
    """Its caller locks around ``take`` and ``give_back``."""

    def __init__(self, capacity_bytes: int) -> None:
        try:
            self._allocator = MixedMemoryAllocator(capacity_bytes, align_bytes=ALIGN_BYTES)
        except RuntimeError as error:
            raise MemoryError(str(error)) from error
        self._bytes: Bytes = self._allocator.buffer.numpy()
        self._addresses = AddressManager(capacity_bytes, ALIGN_BYTES)
        self._spares: dict[int, list[int]] = {}
        """Freed offsets, by size. LMCache would search all of its gaps for each object."""
        self.description = L1MemoryDesc(
            ptr=self._allocator.buffer.data_ptr(),
            size=capacity_bytes,
            align_bytes=ALIGN_BYTES,
            stable_registration_size=capacity_bytes,
        )
        """For adapters that register this memory with a device."""
        self.used_bytes = 0

    def take(self, size_bytes: int) -> int | None:
        """The offset of a free range, if there is one."""
        size_bytes = aligned(size_bytes)
        offset = self._take_spare(size_bytes) if size_bytes in self._spares else None
        while offset is None:
            try:
                offset, _ = self._addresses.allocate(size_bytes)
            except RuntimeError:
                if not self._spares:
                    return None
                other_bytes = next(iter(self._spares))
                self._addresses.free(self._take_spare(other_bytes), other_bytes)
        self.used_bytes += size_bytes
        return offset

    def give_back(self, offset: int, size_bytes: int) -> None:
        self._spares.setdefault(aligned(size_bytes), []).append(offset)
        self.used_bytes -= aligned(size_bytes)

    def view(self, offset: int, size_bytes: int) -> Bytes:
        return self._bytes[offset : offset + size_bytes]

    def for_adapter(self, offset: int, size_bytes: int, *, is_padded: bool) -> Any:
        """LMCache's ``MemoryObj`` for a range. It has no allocator, so it never frees it."""
        shape = torch.Size([size_bytes])
        metadata = MemoryObjMetadata(
            shape,
            torch.uint8,
            address=offset,
            phy_size=aligned(size_bytes) if is_padded else size_bytes,
            ref_count=1,
            fmt=MemoryFormat.KV_2LTD,
            shapes=[shape],
            dtypes=[torch.uint8],
        )
        return TensorMemoryObj(torch.from_numpy(self.view(offset, size_bytes)), metadata, None)

    def close(self) -> None:
        self._allocator.close()

    def _take_spare(self, size_bytes: int) -> int:
        offset = self._spares[size_bytes].pop()
        if not self._spares[size_bytes]:
            del self._spares[size_bytes]
        return offset
