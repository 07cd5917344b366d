"""How much host memory a rank takes under ``host_memory: auto``.

Engines in separate containers can't talk to each other, so neither of the two rules needs them to:

1. A rank plans for at most half of its part of the spare memory, with one part for each GPU of
   the machine. However the engines' starts overlap, their plans then fit together.
2. A rank takes its memory step by step, and stops when none is spare. That covers what the first
   rule can't count: CPU engines, engines that share a GPU, and other programs.
"""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from kvresume.connectors.host import limits
from kvresume.connectors.host.limits import HOST, MemoryLimit, memory_limits
from kvresume.settings import MEMORY_STORE, Settings

MAX_PINNED_BYTES = 128 * 2**30
"""The most that one rank pins, its peers' shares included. Start-up takes longer with each byte."""
MIN_RESERVE_BYTES = 512 * 2**20
CACHE_POOLS = 4
BUFFER_POOLS = 0.25
_USEFUL_MINIMUMS = 8
"""With fewer times the model's minimum, copies would queue for room even beside a tiny pool."""
_MIB = 2**20
_GPU_CLASSES = {"0x10de": ("0x0300", "0x0302"), "0x1002": ("0x0300", "0x0380", "0x1200")}
"""By PCI vendor, NVIDIA and AMD: how the class of a GPU starts."""


@dataclass(frozen=True)
class Needs:
    """What one rank knows of itself."""

    pool_bytes: int
    minimum_bytes: int
    local_ranks: int
    """The ranks on this host, of the engine and of its data-parallel siblings."""
    has_gpu: bool
    num_peers: int = 0
    """The other ranks whose shares it maps, since their pages equal its own."""
    later_bytes: int = 0
    """The host memory that vLLM may yet take for each rank."""


@dataclass(frozen=True)
class Share:
    size_bytes: int
    limited_by: str | None = None
    """The owner of the memory limit that kept it below what the pool calls for."""


def plan_share(settings: Settings, needs: Needs) -> Share:
    """The share is never under the minimum. ``has_room_for`` says if even that is too much."""
    shares = [Share(_wanted_bytes(settings, needs))]
    for limit in memory_limits():
        num_gpus = _count_gpus(limit) if needs.has_gpu else 0
        part_bytes = _spare_bytes(limit) // max(needs.local_ranks, num_gpus)
        shares.append(Share((part_bytes - needs.later_bytes) // 2 // _MIB * _MIB, limit.owner))
    least = min(shares, key=lambda share: share.size_bytes)
    return Share(max(least.size_bytes, needs.minimum_bytes), least.limited_by)


def short_of(size_bytes: int) -> str | None:
    """The owner of a limit that hasn't this much to spare now."""
    return next((one.owner for one in memory_limits() if _spare_bytes(one) < size_bytes), None)


def has_room_for(minimum_bytes: int) -> bool:
    """A model's minimum may come out of the reserve, if it leaves as much again."""
    return all(limit.free_bytes >= 2 * minimum_bytes for limit in memory_limits())


def _wanted_bytes(settings: Settings, needs: Needs) -> int:
    if settings.host_mode == "buffer":
        num_pools = BUFFER_POOLS
    elif needs.has_gpu or settings.store == MEMORY_STORE:
        num_pools = CACHE_POOLS
    else:  # a CPU engine's pool is host memory too, so more would be better spent there
        num_pools = 1
    mapped_bytes = min(int(num_pools * needs.pool_bytes), MAX_PINNED_BYTES)
    size_bytes = max(mapped_bytes // (1 + needs.num_peers), _USEFUL_MINIMUMS * needs.minimum_bytes)
    return -(-size_bytes // _MIB) * _MIB


def _spare_bytes(limit: MemoryLimit) -> int:
    return limit.free_bytes - max(limit.total_bytes // 20, MIN_RESERVE_BYTES)


def _count_gpus(limit: MemoryLimit) -> int:
    """The GPUs whose engines may draw on the limit, whatever ``CUDA_VISIBLE_DEVICES`` says.

    A container sees all of the host's PCI devices, and can open only the GPUs that it was given.
    """
    devices = limits.ROOT / "dev"
    num_open = max(
        sum(os.access(file, os.R_OK) for file in devices.glob(pattern))
        for pattern in ("nvidia[0-9]*", "dri/renderD*")
    )
    if limit.owner != HOST:
        return num_open
    return max(num_open, sum(map(_is_gpu, (limits.ROOT / "sys/bus/pci/devices").glob("*"))))


def _is_gpu(device: Path) -> bool:
    with suppress(OSError):
        classes = _GPU_CLASSES.get((device / "vendor").read_text().strip(), ())
        return (device / "class").read_text().startswith(classes)
    return False
