"""A disk that reads and writes share."""

import heapq
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum

from kvresume.tools.simulator.ranks import Lane, Task

SLICE_SECONDS = 0.05


class Priority(IntEnum):
    URGENT = 0
    WRITE = 1
    AHEAD = 2
    """No step waits for these, so their ends don't cut a stride short."""


@dataclass(order=True)
class _Transfer:
    priority: Priority
    place: int
    left_pages: int = field(compare=False)
    on_end: Callable[[], None] = field(compare=False)
    on_slice: Callable[[int], None] | None = field(compare=False)


class Disk(Lane):
    """Transfers of one priority take turns, a slice at a time."""

    def __init__(self, page_seconds: float) -> None:
        super().__init__()
        self.page_seconds = page_seconds
        self.slice_pages = max(int(SLICE_SECONDS / page_seconds), 1)
        self._places = itertools.count()
        self._queue: list[_Transfer] = []
        self._current: _Transfer | None = None

    def submit(
        self,
        priority: Priority,
        num_pages: int,
        on_end: Callable[[], None],
        on_slice: Callable[[int], None] | None = None,
    ) -> None:
        """``on_slice`` is told how many more pages have been moved."""
        transfer = _Transfer(priority, next(self._places), num_pages, on_end, on_slice)
        heapq.heappush(self._queue, transfer)
        if not self.tasks:
            self.tasks.append(self._work())

    @property
    def next_event_at(self) -> float:
        transfers = filter(None, [self._current, *self._queue])
        left = (one.left_pages for one in transfers if one.priority is not Priority.AHEAD)
        return (self.due or 0) + min(left, default=math.inf) * self.page_seconds

    def _work(self) -> Task:
        while self._queue:
            transfer = self._current = heapq.heappop(self._queue)
            num_pages = min(transfer.left_pages, self.slice_pages)
            transfer.left_pages -= num_pages
            yield num_pages * self.page_seconds
            self._current = None
            if transfer.on_slice:
                transfer.on_slice(num_pages)
            if transfer.left_pages:
                transfer.place = next(self._places)
                heapq.heappush(self._queue, transfer)
            else:
                transfer.on_end()
