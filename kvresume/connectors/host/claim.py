"""Takes a rank's share of host memory under ``host_memory: auto``, for as long as any is spare."""

from collections.abc import Callable

import torch

from kvresume.connectors.host.buffer import HostBuffer, run_next_to
from kvresume.connectors.host.share import Share, has_room_for, short_of
from kvresume.settings import size_text

STEP_BYTES = 64 * 2**20
"""Ranks that look at the same moment can each take this much out of the reserve."""


def claim(
    share: Share, minimum_bytes: int, new_buffer: Callable[[int], HostBuffer], device: torch.device
) -> tuple[HostBuffer, Share]:
    """Return a buffer that is all in RAM, where later engines see it as used, and what it got.

    Raises ``MemoryError`` if there is no room even for the minimum.
    """
    if not has_room_for(minimum_bytes):
        raise MemoryError(f"too little is free for this model's {size_text(minimum_bytes)}")
    buffer, share = _map(share, minimum_bytes, new_buffer)
    try:
        share = run_next_to(device, lambda _: _fill(buffer, share, minimum_bytes))
        buffer.shrink(share.size_bytes)
    except BaseException:
        buffer.close()
        raise
    return buffer, share


def _map(
    share: Share, minimum_bytes: int, new_buffer: Callable[[int], HostBuffer]
) -> tuple[HostBuffer, Share]:
    """``ulimit -v`` or strict overcommit can refuse a mapping although the memory is free."""
    size_bytes = max(share.size_bytes, minimum_bytes)  # the plan may be another pipeline stage's
    try:
        return new_buffer(size_bytes), Share(size_bytes, share.limited_by)
    except MemoryError:
        if size_bytes == minimum_bytes:
            raise
    # A quarter, so that the engine is left some of what the kernel would still grant.
    return _map(Share(size_bytes // 4, "this process"), minimum_bytes, new_buffer)


def _fill(buffer: HostBuffer, share: Share, minimum_bytes: int) -> Share:
    buffer.touch(0, minimum_bytes)
    for start in range(minimum_bytes, share.size_bytes, STEP_BYTES):
        end = min(start + STEP_BYTES, share.size_bytes)
        if owner := short_of(end - start):
            return Share(start, owner)
        buffer.touch(start, end)
    return share
