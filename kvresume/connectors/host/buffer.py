"""Maps host memory, and pins it on the GPU's NUMA node."""

import ctypes
import mmap
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
"""Unlike a tensor, an array is unknown to the garbage collector, and slicing it keeps the GIL."""
T = TypeVar("T")
SYSFS = Path("/sys")
_CLOSE_ON_EXEC = 1
_PORTABLE_AND_MAPPED = 3


class HostBuffer:
    """A mapping of exactly the given size. torch would round pinned memory to a power of two."""

    def __init__(self, size_bytes: int, fd: int = -1) -> None:
        """With ``fd`` the buffer maps that file and owns the descriptor, even if this raises."""
        self.fd = fd
        self.is_pinned = False
        try:
            flags = mmap.MAP_PRIVATE if fd < 0 else mmap.MAP_SHARED
            self._map = mmap.mmap(fd, size_bytes, flags)
        except OSError as error:
            self.close()
            raise MemoryError(error.strerror) from error
        with suppress(OSError):  # the kernel has no huge pages
            self._map.madvise(mmap.MADV_HUGEPAGE)
        self.bytes: Bytes = np.frombuffer(self._map, np.uint8)
        self.tensor = torch.from_numpy(self.bytes)
        self.numa_node: int | None = None

    @classmethod
    def shareable(cls, size_bytes: int) -> "HostBuffer":
        """A buffer that other processes can map. No limit on /dev/shm applies to it."""
        # Through the C library, as portable builds of Python lack ``os.memfd_create``.
        fd = ctypes.CDLL(None, use_errno=True).memfd_create(b"kvresume", _CLOSE_ON_EXEC)
        if fd < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        os.ftruncate(fd, size_bytes)
        return cls(size_bytes, fd)

    def touch(self, start: int, end: int) -> None:
        """Make the kernel back a range with RAM now. It must hold no data yet."""
        self.bytes[start : end : mmap.PAGESIZE] = 0

    def shrink(self, size_bytes: int) -> None:
        """Give up the buffer's untouched end, before it is pinned or shared."""
        self.bytes, self.tensor = self.bytes[:size_bytes], self.tensor[:size_bytes]
        if self.fd >= 0:
            os.ftruncate(self.fd, size_bytes)

    def pin(self, device: torch.device) -> str | None:
        """Pin the buffer for a GPU. Returns the cause if that fails."""
        if device.type != "cuda":
            return None
        self._map.madvise(mmap.MADV_DONTFORK)  # or each fork would copy all of it
        code = run_next_to(device, self._register)
        self.is_pinned = not code
        return f"host memory could not be pinned (CUDA error {code})" if code else None

    def close(self) -> None:
        """Unpin the buffer and close its file. It is unmapped when its last view is freed."""
        if self.is_pinned:
            self.is_pinned = False
            torch.cuda.cudart().cudaHostUnregister(self.tensor.data_ptr())
        if self.fd >= 0:
            os.close(self.fd)
            self.fd = -1

    def _register(self, numa_node: int | None) -> int:
        self.numa_node = numa_node
        start, size_bytes = self.tensor.data_ptr(), self.tensor.nbytes
        return int(torch.cuda.cudart().cudaHostRegister(start, size_bytes, _PORTABLE_AND_MAPPED))


def run_next_to(device: torch.device, call: Callable[[int | None], T]) -> T:
    """Run ``call`` on a GPU's NUMA node, and pass it that node if it is known.

    Linux puts each page on the node of the thread that first touches it, as pinning does.
    """

    def run() -> T:
        torch.cuda.set_device(device)
        gpu: Any = torch.cuda.get_device_properties(device)
        address = f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0"
        return call(move_thread_next_to(address))

    if device.type != "cuda":
        return call(None)
    # On a thread of its own, which takes its affinity and any CUDA error away with it.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(run).result()


def move_thread_next_to(pci_address: str) -> int | None:
    """Bind the calling thread to the device's NUMA node, and return that node if it could.

    ``mbind`` would be more direct, but containers need a capability for it.
    """
    try:
        node = int((SYSFS / "bus/pci/devices" / pci_address / "numa_node").read_text())
        cores = (SYSFS / f"devices/system/node/node{node}").glob("cpu[0-9]*")
        os.sched_setaffinity(0, {int(core.name.removeprefix("cpu")) for core in cores})
    except OSError:  # no node is known, or the container has none of its cores
        return None
    return node
