"""The fairness policy: when a request that fits must leave the room to another."""

import itertools
from collections import deque
from collections.abc import Collection
from typing import Protocol

from kvresume.bridge.accounting import Mechanism
from kvresume.bridge.admission import Capacity
from kvresume.bridge.admission.queue import Queue
from kvresume.bridge.admission.wait_limit import WaitLimit
from kvresume.bridge.admission.warm_set import WarmSet
from kvresume.bridge.request import Request
from kvresume.bridge.restore import WITH_BLOCKS, Cause, Refusal, Restore

TICK_SECONDS = 0.25
"""How late a timer may be. Looking at timers in every step would be much of a quiet step's cost."""
MAX_POOL_SHARE = 3 / 4
"""A larger waiter runs nearly alone in any case, and emptying the pool for it early is a loss."""


class Fairness(Protocol):
    """To replace the policy, set ``Admission.fairness``. A policy must let every wait end.

    In each pass the engine polls requests in its own queue order, and only a poll asks the policy.
    A call shouldn't take longer for a longer queue.
    """

    def overdue_waiter(self, restore: Restore, now: float) -> Restore | None:
        """Return a waiter that ``restore`` may not pass, whatever its size. Measure nothing."""

    def holds_back(
        self, restore: Restore, capacity: Capacity | None, front: Restore | None, now: float
    ) -> Refusal | None:
        """Return why a request that fits must wait, if it must.

        ``front`` is this pass's first request that only lacks room. ``capacity`` is given if there
        is one. A refusal for the cause ``WARM_SET`` is reconsidered at each tick.
        """

    def would_hold(self, restore: Restore, now: float) -> bool:
        """Return True if a request that doesn't fit would have to wait even if it did."""

    def found_room(self, restore: Restore, *, has_blocks: bool) -> None:
        """The request has got its blocks, or they are kept for it for the rest of this pass."""

    def invalidate(self) -> None:
        """Something has changed, so forget any sums."""

    def end_pass(self, *, is_idle: bool) -> bool:
        """Return True if earlier refusals must be reconsidered."""


class LimitedBackfill:
    """The default policy. A request that fits passes those that don't, within three limits.

    - Once a waiter is overdue by ``wait_limit``, nobody passes it.
    - Once the first waiter has waited ``make_way_seconds``, those that pass it may take only the
      blocks that it won't need. Otherwise small requests would take each block as it came free,
      and large ones would run last, one at a time, in a pool that they could have shared.
    - A cold conversation waits while running it would push warm ones out.
    """

    def __init__(
        self,
        queue: Queue,
        warm_set: WarmSet,
        requests: Collection[Request],
        pool_blocks: int,
        *,
        make_way_seconds: float,
        wait_limit: WaitLimit,
    ) -> None:
        self._queue = queue
        self._warm_set = warm_set
        self._requests = requests
        self._pool_blocks = pool_blocks
        self._make_way_seconds = make_way_seconds
        self._wait_limit = wait_limit
        # The rest is worked out at most once in a pass, when it is first needed.
        self._overdue: deque[Restore] | None = None  # oldest first, less those that found room
        self._overdue_was_polled = self._front_was_measured = False
        self._spare_blocks: int | None = None

    def overdue_waiter(self, restore: Restore, now: float) -> Restore | None:
        if self._overdue is None:
            since, limit = self._queue.since, now - self._wait_limit.overdue_seconds
            late = itertools.takewhile(lambda waiter: since[waiter] <= limit, since)
            self._overdue = deque(waiter for waiter in late if waiter.state not in WITH_BLOCKS)
        while self._overdue and self.would_hold(self._overdue[0], now):
            self._overdue.popleft()
        first = self._overdue[0] if self._overdue else None
        self._overdue_was_polled |= first is restore
        # Refusing a request that ends the pass would keep the engine from reaching the overdue one.
        hides_it = restore.ends_pass and not self._overdue_was_polled
        return None if first is restore or hides_it or restore.load_failed else first

    def holds_back(
        self, restore: Restore, capacity: Capacity | None, front: Restore | None, now: float
    ) -> Refusal | None:
        request = restore.request
        request.backfilled_blocks = 0
        if self.would_hold(restore, now):
            return Refusal(Mechanism.HOLD, Cause.WARM_SET)
        if front and capacity and request.order > front.request.order:
            spare_blocks = None if _goes_if_it_fits(restore) else self._spare_beside(front, now)
            if spare_blocks is not None and capacity.needed_blocks > spare_blocks:
                why = "as it is past make_way_after"
                return Refusal(Mechanism.MAKE_WAY, waits_for=front, why=why)
            request.backfilled_blocks = capacity.needed_blocks
        return None

    def would_hold(self, restore: Restore, now: float) -> bool:
        conversation = restore.request.conversation
        conversation.hit_tokens = max(restore.selected_tokens, restore.local_tokens)
        until = self._wait_limit.hold_end(restore, now) - TICK_SECONDS
        is_held = (
            now < until
            and not _goes_if_it_fits(restore)
            and not conversation.hints.remote_prefill  # its prefill is paid for, and holds blocks
            and self._warm_set.excludes(conversation, now)
        )
        if is_held and self._queue.enforces:
            self._warm_set.hold(conversation, until)
        return is_held

    def found_room(self, restore: Restore, *, has_blocks: bool) -> None:
        if has_blocks and self._spare_blocks is not None:
            self._spare_blocks -= restore.request.backfilled_blocks
        if self._overdue and self._overdue[0] is restore:
            self._overdue.popleft()
            self._overdue_was_polled = False

    def invalidate(self) -> None:
        self._warm_set.recount()

    def end_pass(self, *, is_idle: bool) -> bool:
        self._overdue = self._spare_blocks = None
        self._overdue_was_polled = self._front_was_measured = False
        return self._warm_set.end_pass(is_idle=is_idle)

    def _spare_beside(self, front: Restore, now: float) -> int | None:
        """What more requests may take, and still leave ``front`` room once those ahead have ended.

        Returns None if backfill isn't limited.
        """
        if self._front_was_measured:
            return self._spare_blocks
        self._front_was_measured = True
        is_due = now - self._queue.since.get(front, now) >= self._make_way_seconds
        capacity = is_due and self._queue.measure(front)
        if capacity and capacity.needed_blocks <= MAX_POOL_SHARE * self._pool_blocks:
            taken_blocks = sum(
                one.backfilled_blocks
                for one in self._requests
                if one.order > front.request.order
                and (one.restore is None or one.restore.state in WITH_BLOCKS)
            )
            self._spare_blocks = self._pool_blocks - capacity.needed_blocks - taken_blocks
        return self._spare_blocks


def _goes_if_it_fits(restore: Restore) -> bool:
    """The request was admitted before, or holding it back would hold up all that are behind it."""
    return restore.ends_pass or restore.request.was_admitted or restore.load_failed
