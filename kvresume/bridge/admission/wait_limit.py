"""How long a request may wait: the setting ``max_wait``, or with ``auto`` about its wait under LRU.

Under overload no policy can keep every wait below a fixed time, and the longer a cold conversation
is held, the more turns are served. So ``auto`` holds it for as long as LRU would have made it wait.
"""

import bisect
import itertools
import math
import statistics
from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Protocol

from kvresume.bridge.admission.queue import Queue
from kvresume.bridge.conversations import Conversations
from kvresume.bridge.costs import EngineCosts
from kvresume.bridge.layout import Layout
from kvresume.bridge.restore import Restore

MIN_WAIT_SECONDS = 60.0
ESTIMATE_SECONDS = 5.0
"""How often the limit is worked out, while any request waits."""
OVER_USUAL, OVER_PRESENT = 1.05, 1.1
"""The estimate is of LRU's mean wait, and its longest are a fifth longer. The limit is the lesser
of these multiples of the estimate's running mean and of its present value."""
DRAIN_RUNS = 0.75
"""How long a released request waits for room, as a share of a long request's time on the GPU."""
MAX_LOADS = 256
"""More live conversations than this are sampled."""
_MEAN_ESTIMATES = 256
_ROUNDS = 8


class WaitLimit(Protocol):
    max_seconds: float
    """The limit, as ``/status`` shows it."""
    overdue_seconds: float
    """Nobody passes a request that has waited this long, unless it is held."""

    def hold_end(self, restore: Restore, now: float) -> float:
        """When the request may no longer be held for warm conversations."""

    def tick(self, now: float) -> bool:
        """Return True if a limit has changed."""


class FixedLimit:
    def __init__(self, queue: Queue, seconds: float) -> None:
        self._queue = queue
        self.max_seconds = self.overdue_seconds = seconds

    def hold_end(self, restore: Restore, now: float) -> float:
        return self._queue.since.get(restore, now) + self.max_seconds

    def tick(self, now: float) -> bool:
        return False


@dataclass(frozen=True)
class Load:
    """What one conversation asks of the engine."""

    gap_seconds: float
    blocks: float
    prefill_seconds: float
    """To compute all of its prompt that it shares with no other."""


def lru_wait_seconds(loads: Sequence[Load], room_blocks: int, warm_turn_seconds: float) -> float:
    """The wait in a first-come queue over a cache that evicts its least recently used blocks.

    A conversation comes round once in its gap plus the wait, and misses if the others have used
    more than the room since. Misses lengthen the wait, and a longer wait causes more misses. This
    starts from no wait, and so finds the shortest one at which the engine keeps up.
    """
    loads, wait_seconds = sorted(loads, key=lambda load: load.gap_seconds), 0.0
    for _ in range(_ROUNDS):
        periods = [load.gap_seconds + wait_seconds + warm_turn_seconds for load in loads]
        costs = [
            warm_turn_seconds + load.prefill_seconds * (used_blocks > room_blocks)
            for load, used_blocks in zip(loads, _blocks_used_in(periods, loads), strict=True)
        ]

        def keeps_up(seconds: int, costs: list[float] = costs) -> bool:
            pairs = zip(costs, loads, strict=True)
            return sum(cost / (load.gap_seconds + seconds + cost) for cost, load in pairs) <= 1

        needed_seconds = bisect.bisect_left(range(math.ceil(sum(costs))), True, key=keeps_up)
        if needed_seconds <= wait_seconds:
            break
        wait_seconds = needed_seconds
    return wait_seconds


def _blocks_used_in(periods: Sequence[float], loads: Sequence[Load]) -> list[float]:
    """In each of these ascending periods: all of the quicker loads, and a share of the slower."""
    quicker = itertools.accumulate(load.blocks for load in loads)
    rates = [load.blocks / period for load, period in zip(loads, periods, strict=True)]
    slower = [*itertools.accumulate(reversed(rates[1:]), initial=0.0)][::-1]
    return [a + period * b for a, period, b in zip(quicker, periods, slower, strict=False)]


class LruLimit:
    """Nobody waits longer than a minute or than they would under LRU, whichever is more."""

    def __init__(
        self,
        queue: Queue,
        queued: Collection[Restore],
        conversations: Conversations,
        layout: Layout,
        costs: EngineCosts,
        room_blocks: Callable[[], int],
    ) -> None:
        """``room_blocks`` is what an LRU cache of the same size would hold."""
        self._queue, self._queued = queue, queued
        self._conversations = conversations
        self._layout = layout
        self._costs = costs
        self._room_blocks = room_blocks
        self._estimated_at = -math.inf
        self._estimates: deque[float] = deque(maxlen=_MEAN_ESTIMATES)
        self.max_seconds = self.overdue_seconds = self._hold_seconds = MIN_WAIT_SECONDS

    def hold_end(self, restore: Restore, now: float) -> float:
        return restore.request.record.arrived_at + self._hold_seconds

    def tick(self, now: float) -> bool:
        if not self._queue.since or now - self._estimated_at < ESTIMATE_SECONDS:
            return False
        if now - self._estimated_at > MIN_WAIT_SECONDS:  # they were of an earlier overload
            self._estimates.clear()
        self._estimated_at, present = now, self._estimate(now)
        if present > MIN_WAIT_SECONDS:
            self._estimates.append(present)
        usual = statistics.fmean(self._estimates or [0])
        self.max_seconds = max(min(OVER_USUAL * usual, OVER_PRESENT * present), MIN_WAIT_SECONDS)
        self._hold_seconds = self.max_seconds - self._backlog_seconds()
        return True

    def _estimate(self, now: float) -> float:
        costs, returns, live = (
            self._costs,
            self._conversations.returns,
            self._conversations.live(now),
        )
        turn_seconds = costs.reply_seconds + costs.prefill_seconds(returns.growth_tokens)
        if not (turn_seconds and returns.has_returns):
            return 0.0
        sample, loads = live[:: len(live) // MAX_LOADS + 1], []
        weight = len(live) / len(sample)
        for one in sample:
            own_tokens = max(one.num_tokens - one.shared_tokens, 0)
            blocks = weight * self._layout.resume_blocks(one.num_tokens, one.shared_tokens)
            seconds = weight * costs.prefill_seconds(own_tokens)
            loads.append(Load(returns.gap_seconds(one.gaps), blocks, seconds))
        return lru_wait_seconds(loads, self._room_blocks(), weight * turn_seconds)

    def _backlog_seconds(self) -> float:
        """How much earlier than its limit the oldest must go, for all behind it to keep theirs."""
        costs, waiters = self._costs, [one for one in self._queued if not one.request.was_admitted]
        ahead_seconds = backlog_seconds = 0.0
        for restore in waiters:
            later_seconds = restore.request.record.arrived_at - waiters[0].request.record.arrived_at
            backlog_seconds = max(backlog_seconds, ahead_seconds - later_seconds)
            cached_tokens = max(restore.selected_tokens, restore.local_tokens)
            ahead_seconds += costs.prefill_seconds(len(restore.prompt.tokens) - cached_tokens)
            ahead_seconds += costs.reply_seconds
        return backlog_seconds + DRAIN_RUNS * costs.long_run_seconds
