"""Estimates what a larger ``host_memory`` or ``store_size`` would have saved.

To serve a miss, a tier would have had to keep the missed blocks since their last use. So for each
larger size, a timeline holds how much of the extra room is taken at each of the latest admissions.
A miss counts as saved as far as it fits beside the earlier ones for all that time. This is Belady's
policy on the extra room, which eviction by due time comes close to.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from kvresume.bridge.layout import Layout

FACTORS = 1.5, 2, 4
_MIN_USEFUL_SHARE = 0.5
"""Where few requests return, first turns rank last and take little room."""
MAX_ADMISSIONS = 16384
"""A miss of something that was last used before this many admissions isn't counted."""


@dataclass(frozen=True)
class Tier:
    """The callables are safe to call from any thread."""

    setting: Literal["host_memory", "store_size"]
    kind: Literal["recompute", "store_read"]
    """What a miss in it costs."""
    size_bytes: Callable[[], int]
    """As the setting gives it."""
    capacity_blocks: Callable[[], int]
    used_share: Callable[[], float]
    keeps_running: bool
    """It keeps a conversation's checkpoint while the conversation runs."""
    lifetime_seconds: float | None


class MoreRoom:
    """For one tier. The explaining thread writes it, and any thread may ask for a report."""

    def __init__(self, tier: Tier, layout: Layout) -> None:
        self.tier, self._layout = tier, layout
        self._saved_tokens = [0] * len(FACTORS)
        shape = len(FACTORS), 2 * MAX_ADMISSIONS
        self._taken_blocks: NDArray[np.int64] = np.zeros(shape, np.int64)
        self._first = 0
        """The number of the timelines' first admission."""

    def missed(
        self, start: int, end: int, admissions: range, away_seconds: float, return_share: float
    ) -> None:
        """The tier lacked those tokens, which it would have had to keep through ``admissions``.

        ``return_share`` is the share of all requests that continue a conversation.
        """
        tier, layout = self.tier, self._layout
        blocks, capacity_blocks = layout.resume_blocks(end, start), tier.capacity_blocks()
        # Room doesn't help if the tokens expired, or if they were deleted from a half empty tier.
        has_expired = tier.lifetime_seconds is not None and away_seconds > tier.lifetime_seconds
        was_tight = 2 * blocks >= (1 - 2 * tier.used_share()) * capacity_blocks
        if has_expired or not (was_tight and blocks) or len(admissions) > MAX_ADMISSIONS:
            return
        # Eviction can't foresee which turns are last ones, so those get their share of the room.
        useful_blocks = capacity_blocks * max(return_share, _MIN_USEFUL_SHARE)
        self._make_room_for(admissions.stop)
        timelines = self._taken_blocks[
            :, admissions.start - self._first : admissions.stop - self._first
        ]
        for index, (factor, taken) in enumerate(zip(FACTORS, timelines, strict=True)):
            free_blocks = int((factor - 1) * useful_blocks) - int(taken.max(initial=0))
            kept_blocks = max(min(blocks, free_blocks), 0)
            if layout.resumes_anywhere or kept_blocks == blocks:  # else a part is of no use
                taken += kept_blocks
                self._saved_tokens[index] += (end - start) * kept_blocks // blocks

    def report(self) -> list[dict[str, Any]]:
        """Only the sizes that would have saved more than a smaller one."""
        tier, sizes, best_tokens = self.tier, [], 0
        for factor, num_tokens in zip(FACTORS, list(self._saved_tokens), strict=True):
            if num_tokens > best_tokens:
                size = {"setting": tier.setting, "bytes": int(factor * tier.size_bytes())}
                sizes.append(size | {"tokens": num_tokens, "kind": tier.kind})
                best_tokens = num_tokens
        return sizes

    def _make_room_for(self, admission: int) -> None:
        if admission - self._first > 2 * MAX_ADMISSIONS:
            first = admission - MAX_ADMISSIONS
            kept = self._taken_blocks[:, first - self._first :]
            self._taken_blocks = np.pad(kept, ((0, 0), (0, 2 * MAX_ADMISSIONS - kept.shape[1])))
            self._first = first
