"""Who may take blocks: whoever fits, in queue order, until a waiter has waited too long."""

import itertools
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from kvresume.bridge.accounting import Counters, Mechanism
from kvresume.bridge.admission import Capacity, RestoreAdmission
from kvresume.bridge.passers import Passers, rank
from kvresume.bridge.states import HOLDING, Cause, Restore, State
from kvresume.bridge.waits import Waits
from kvresume.bridge.warm import WarmSet

TICK_SECONDS = 0.25
"""How late a timer may be. Looking at them in every step would be much of a quiet step's cost."""
MAX_REMINDED = 30
"""Only the oldest waiters are measured and logged again. The log would leave out any more."""


@dataclass(slots=True)
class _Pass:
    """What the requests polled so far mean for those behind them."""

    overdue: deque[Restore] | None = None
    """Oldest first, less those that have found room. It is listed on first use."""
    overdue_was_polled: bool = False
    claimed_blocks: int = 0
    """For waiters that have room, and are being revalidated."""
    num_passed_over: int = 0
    """Since the last event that could change an answer."""
    front: Restore | None = None
    """The first that didn't fit."""
    front_was_measured: bool = False
    spare_blocks: int | None = None
    """What it leaves to further passers, if they are limited."""


class Line:
    """Unless it is to ``enforce`` its decisions, it only counts them."""

    def __init__(
        self,
        admission: RestoreAdmission | None,
        passers: Passers,
        warm_set: WarmSet,
        waits: Waits,
        counters: Counters,
        *,
        make_way_seconds: float,
        max_wait_seconds: float,
        enforce: bool,
    ) -> None:
        """After the first wait, passers must leave room. After the second, nobody passes."""
        self.admission = admission
        self.enforces = enforce and admission is not None
        self._max_wait_seconds = max_wait_seconds
        self._make_way_seconds = make_way_seconds
        self.passers = passers
        self._warm_set = warm_set
        self._has_holds = False
        self._waits = waits
        self._counters = counters
        self._since: dict[Restore, float] = {}  # oldest first; a failed load keeps its place
        self._pass = _Pass()
        self._settled: _Pass | None = None

    def __len__(self) -> int:
        return len(self._since)

    def oldest(self, count: int) -> Iterator[Restore]:
        return itertools.islice(self._since, count)

    def measure(self, restore: Restore, *, reserve: bool = False) -> Capacity | None:
        if self.admission is None:
            return None
        return self.admission.reserve_external_boundary_checkpoint(
            restore.request_id, restore.selected_tokens, reserve_admission=reserve
        )

    def lets_through(self, restore: Restore, capacity: Capacity | None, now: float) -> bool:
        """A request with nothing to restore comes without its ``capacity``."""
        if self.admission is None:
            return True
        restore.makes_way_for, restore.passing_blocks = None, 0
        claimed_blocks, front, fits = self._pass.claimed_blocks, self._pass.front, True
        if capacity is None:
            fits = self.admission.can_admit_external_boundary_request(restore.request_id)
            capacity = self.measure(restore) if claimed_blocks or front or not fits else None
        fits &= capacity is None or capacity.needed_blocks + claimed_blocks <= capacity.free_blocks
        behind = self._goes_first(restore, now)
        if fits and not behind:
            return not (self._holds_back(restore, now) or self._makes_way(restore, capacity, now))
        restore.count(Mechanism.BARRIER if fits else Mechanism.WAIT, self._counters)
        self._since.setdefault(restore, now)
        if self.enforces:
            self.refuse(restore, capacity or self.measure(restore), now, behind)
        return not self.enforces

    def still_holds(self, restore: Restore, now: float, *, may_fit: bool) -> bool:
        """Whether a waiter would be refused again, as far as that is known without measuring."""
        if restore.state is not State.WAITING or restore.has_room:
            return False
        behind = self._goes_first(restore, now)
        if may_fit and not (behind and Mechanism.BARRIER in restore.counted):
            return False
        if not behind:
            self._found_no_room(restore)
        self.pass_over()
        return True

    def refuse(
        self, restore: Restore, capacity: Capacity | None, now: float, behind: Restore | None = None
    ) -> None:
        if capacity:  # only the admission API can tell when room appears
            restore.lost_room |= restore.has_room and restore.wait is not None
            restore.has_room = restore.confirmed = False
        if not behind:
            self._found_no_room(restore)
        self.hold(restore, Cause.GPU_CAPACITY, _shortage(capacity, behind), now)

    def hold(self, restore: Restore, cause: Cause, detail: str, now: float) -> None:
        self._since.setdefault(restore, now)
        if restore.state is not State.LOOKING_UP:
            self._waits.wait(restore, cause, detail, now)

    def pass_over(self) -> None:
        self._pass.num_passed_over += 1

    def claim(self, restore: Restore, capacity: Capacity | None) -> None:
        """Keep its room for this pass, or it would lose it during every round trip."""
        self._pass.claimed_blocks += capacity.needed_blocks if capacity else 0
        self._served(restore)

    def got_blocks(self, restore: Restore) -> None:
        if self.enforces and self._pass.front:
            restore.count(Mechanism.BACKFILL, self._counters)
        if restore.passing_blocks:
            self.passers.add(restore, restore.passing_blocks)
            if self._pass.spare_blocks is not None:
                self._pass.spare_blocks -= restore.passing_blocks
            restore.passing_blocks = 0
        self._served(restore)

    def gave_back(self, request_id: str) -> None:
        """The request has no blocks any more."""
        self.passers.remove(request_id)
        self.unsettle()

    def leave(self, restore: Restore) -> None:
        self._since.pop(restore, None)
        restore.makes_way_for = None
        self._waits.forget(restore)
        self.unsettle()

    def tick(self, now: float) -> None:
        if self._has_holds:  # time alone can end one
            self._has_holds = False
            self.unsettle()
        for restore, wait in self._waits.due(now, self.oldest(MAX_REMINDED)):
            if self.enforces and wait.cause is Cause.GPU_CAPACITY:
                front = restore.makes_way_for if restore.makes_way_for in self._since else None
                behind = self._goes_first(restore, now) or front
                wait.detail = _shortage(self.measure(restore), behind)
            self._waits.log(restore, wait, now)

    def unsettle(self) -> None:
        """Something has happened that could let a request through."""
        self._settled, self._pass.num_passed_over = None, 0
        self._warm_set.recount()

    def repeats_last_pass(self) -> bool:
        """Whether every queued request was passed over, and would be again."""
        if self._settled:
            self._pass.front = self._settled.front
        return self._settled is not None

    def end_pass(self, num_queued: int, *, is_idle: bool) -> bool:
        """Returns whether some request is held up for lack of blocks."""
        if self._warm_set.end_pass(is_idle=is_idle):
            self.unsettle()
        ended, self._pass = self._pass, _Pass()
        if self.enforces and 0 < num_queued == ended.num_passed_over:
            self._settled = ended
        return ended.front is not None

    def _holds_back(self, restore: Restore, now: float) -> bool:
        """It fits, and may have to leave the room to conversations that are warm."""
        if not self._is_too_cold(restore, now):
            return False
        restore.count(Mechanism.HOLD, self._counters)
        if self.enforces:
            restore.has_room, restore.confirmed = True, False
            self._has_holds = True
            self._warm_set.hold(restore.conversation, self._held_until(restore, now))
            self.hold(restore, Cause.WARM_SET, "not all can stay warm", now)
        return self.enforces

    def _is_too_cold(self, restore: Restore, now: float) -> bool:
        restore.conversation.hit_tokens = max(restore.selected_tokens, restore.local_tokens)
        return (
            now < self._held_until(restore, now)
            and not _goes_if_it_fits(restore)
            and self._warm_set.excludes(restore.conversation, now)
        )

    def _held_until(self, restore: Restore, now: float) -> float:
        return self._since.get(restore, now) + self._max_wait_seconds - TICK_SECONDS

    def _makes_way(self, restore: Restore, capacity: Capacity | None, now: float) -> bool:
        """It fits, and may have to leave the room to the first waiter."""
        front = self._pass.front
        if not (self.enforces and front and capacity) or rank(restore) <= rank(front):
            return False
        spare_blocks = None if _goes_if_it_fits(restore) else self._spare_blocks(front, now)
        if spare_blocks is None or capacity.needed_blocks <= spare_blocks:
            restore.passing_blocks = capacity.needed_blocks
            return False
        restore.count(Mechanism.MAKE_WAY, self._counters)
        restore.makes_way_for = front
        self.refuse(restore, capacity, now, front)
        return True

    def _spare_blocks(self, front: Restore, now: float) -> int | None:
        state = self._pass
        if not state.front_was_measured:
            state.front_was_measured = True
            is_due = now - self._since.get(front, now) >= self._make_way_seconds
            # Room that is kept for a waiter which would then be held back is just lost.
            is_kept = is_due and not self._is_too_cold(front, now)
            if is_kept and (capacity := self.measure(front)):
                state.spare_blocks = self.passers.spare_blocks(front, capacity.needed_blocks)
        return state.spare_blocks

    def _found_no_room(self, restore: Restore) -> None:
        self._pass.front = self._pass.front or restore

    def _goes_first(self, restore: Restore, now: float) -> Restore | None:
        state = self._pass
        if state.overdue is None:
            limit = now - self._max_wait_seconds
            late = itertools.takewhile(lambda waiter: self._since[waiter] <= limit, self._since)
            state.overdue = deque(waiter for waiter in late if waiter.state not in HOLDING)
        first = state.overdue[0] if state.overdue else None
        state.overdue_was_polled |= first is restore
        # Holding a request that ends the pass would keep the engine from reaching the overdue one.
        hides_it = restore.ends_pass and not state.overdue_was_polled
        return None if first is restore or hides_it or restore.had_blocks else first

    def _served(self, restore: Restore) -> None:
        self.unsettle()
        if self._pass.overdue and self._pass.overdue[0] is restore:
            self._pass.overdue.popleft()
            self._pass.overdue_was_polled = False


def _goes_if_it_fits(restore: Restore) -> bool:
    """It was admitted before, or holding it would hold up all behind it."""
    return restore.ends_pass or restore.resumed or restore.had_blocks


def _shortage(capacity: Capacity | None, behind: Restore | None) -> str:
    text = "the engine has no blocks for it yet"
    if capacity:
        text = f"{capacity.free_blocks} blocks free, {capacity.needed_blocks} needed"
    return f"{text}; request {behind.request_id!r} goes first" if behind else text
