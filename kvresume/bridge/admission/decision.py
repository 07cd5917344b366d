"""Decides whether a queued request may take GPU blocks now.

To find out why a request waits, read ``Admission._may_go``, which decides each poll.
``fairness.py`` has the reasons for which a request that fits still waits. ``end_pass`` finds two
waits that no poll shows: behind a request that the engine can't skip, and after a load, when
replies have grown into the rest of the prompt's room.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial

from kvresume.bridge.accounting import Counters, Mechanism
from kvresume.bridge.admission import Capacity
from kvresume.bridge.admission.fairness import Fairness
from kvresume.bridge.admission.queue import Queue
from kvresume.bridge.outbox import MeasureHit, Outbox, Purpose
from kvresume.bridge.reasons import Reason
from kvresume.bridge.restore import (
    UNANSWERED,
    WITH_BLOCKS,
    Cause,
    Event,
    Refusal,
    Restore,
    Restores,
    State,
)

MAX_COPIES = 16
MAX_CONFIRMED_EARLY = 8
"""How far down the queue a waiter may be to have its checkpoint confirmed before it has room."""
_WITH_RESERVATION = {State.RESERVED, *WITH_BLOCKS}
_OWN_EVENTS = {Event.NO_ROOM, Event.HOLD, Event.RESERVE, Event.WITHDRAW}
_NO_ROOM, _COPIES = Refusal(Mechanism.WAIT), Refusal(Mechanism.WAIT, Cause.COPIES)
_overdue = partial(Refusal, Mechanism.BARRIER, why="as it is past max_wait")


class Verdict(Enum):
    GO = auto()
    """The engine may allocate the request's blocks, and load its ``missing_tokens``."""
    WAIT = auto()
    """The engine goes on to the next request. ``Restore.wait`` or its state has the cause."""
    STOP = auto()
    """No queued request can go, so the engine ends its pass."""


@dataclass(slots=True)
class Pass:
    """What the requests that the engine has polled in this pass mean for those behind them."""

    front: Restore | None = None
    """The first request that didn't fit, and would go if it did."""
    offer: Restore | None = None
    """The request that was told to go, until the engine gives it blocks or moves on."""
    blocker: Restore | None = None
    """The request polled last, if the engine ends its pass there unless it gets blocks."""
    kept_blocks: int = 0
    """The room of the waiters that are confirming, which they would else lose every time."""
    num_waiting: int = 0
    """How many requests were told to wait since anything last changed."""


class Admission:
    """For the scheduler's thread.

    A pass is skipped if every queued request was told to wait in the last one, and nothing has
    called ``invalidate`` since. Restores' moves do, and the engine does when it gains room.
    """

    def __init__(
        self,
        restores: Restores,
        queue: Queue,
        fairness: Fairness,
        outbox: Outbox,
        counters: Counters,
        spare_tail_tokens: Callable[[], int],
    ) -> None:
        """A GPU hit that lacks fewer than ``spare_tail_tokens`` isn't worth a step's wait."""
        self._spare_tail_tokens = spare_tail_tokens
        self._is_busy = False
        self._restores = restores
        self._queue = queue
        self.fairness = fairness
        self._outbox = outbox
        self._counters = counters
        self._ready = restores.by_state[State.READY]
        self._pass = Pass()
        self._settled: Pass | None = None
        self._has_timed_holds = False
        restores.on_move = self._moved

    def invalidate(self) -> None:
        """Something has happened that could let a request go."""
        self._settled, self._pass.num_waiting = None, 0
        self.fairness.invalidate()

    def decide(self, restore: Restore, local_tokens: int, now: float) -> Verdict:
        """The engine polls the request, and has found ``local_tokens`` in its own cache."""
        if restore.state in WITH_BLOCKS:
            return Verdict.WAIT
        self.withdraw_offer(now)
        restore.local_tokens, this_pass = local_tokens, self._pass
        if self._may_go(restore, now):
            this_pass.offer = this_pass.blocker = restore
            return Verdict.GO
        this_pass.blocker = restore if restore.ends_pass else None
        this_pass.num_waiting += restore.state is not State.RESERVED
        return Verdict.WAIT

    def repeat_decision(self, restore: Restore, now: float, *, may_fit: bool) -> Verdict | None:
        """Return WAIT if the request's last refusal still stands, so its poll can be skipped."""
        if restore.ends_pass or not restore.lacks_room:
            return None
        overdue = self.fairness.overdue_waiter(restore, now)
        if may_fit and not (overdue and Mechanism.BARRIER in restore.counted):
            return None
        assert restore.wait
        restore.wait.pass_number = self._queue.num_passes + 1
        if overdue and restore.wait.refusal.waits_for is not overdue:
            restore.wait.refusal = _overdue(waits_for=overdue)
        if not overdue:
            self._lacks_room(restore, now)
        self._pass.num_waiting += 1
        return Verdict.WAIT

    def skip_pass(self) -> bool:
        """Let the last pass stand for this one, or return False if something has changed since."""
        if self._settled:
            self._pass.front = self._settled.front
        return self._settled is not None

    def is_offered(self, restore: Restore) -> bool:
        return self._pass.offer is restore

    def _may_go(self, restore: Restore, now: float) -> bool:
        queue, restores = self._queue, self._restores
        # The directory hasn't answered, and could have more than the GPU has.
        if restore.state in UNANSWERED and restore.local_tokens < restore.max_tokens:
            if not self._lacks_only_a_tail(restore):
                return False
            known_tokens = min(restore.request.conversation.known_tokens, restore.max_tokens)
            restore.miss(Reason.CHEAPER_TO_RECOMPUTE, known_tokens)
        if restore.state is State.RESERVED:
            if restore.missing_tokens:
                return self._can_take_blocks(restore)
            self._withdraw(restore, now)
        capacity = queue.measure(restore) if restore.missing_tokens else None
        if queue.enforces and capacity and not capacity.fits_empty_pool:
            restores.give_up(restore, Reason.LARGER_THAN_POOL, 0, now)
            capacity = None
        # It doesn't fit, or the fairness policy keeps the room for another.
        if not self._has_room(restore, capacity, now):
            return False
        if not restore.missing_tokens:
            return True
        if restores.num_copies >= MAX_COPIES:
            self._refuse(restore, _COPIES, None, now)
            return False
        # It has waited, so its checkpoint may have been dropped since the directory last said.
        is_unconfirmed = restore.state is State.WAITING and now >= restore.confirmed_until
        if queue.enforces and capacity and (is_unconfirmed or restore.state is State.CONFIRMING):
            self._pass.kept_blocks += capacity.needed_blocks
            self.fairness.found_room(restore, has_blocks=False)
            restores.confirm(restore, now)
            return False
        capacity = queue.measure(restore, reserve=True)
        if queue.enforces and capacity and not capacity.granted:
            self._refuse(restore, _NO_ROOM, capacity, now)
            return False
        restores.reserve(restore)
        return self._can_take_blocks(restore)

    def _lacks_only_a_tail(self, restore: Restore) -> bool:
        conversation = restore.request.conversation
        if not (self._is_busy and conversation.turn and restore.local_tokens):
            return False
        lacking_tokens = conversation.known_tokens - restore.local_tokens
        return not conversation.hints.read_from and 0 <= lacking_tokens < self._spare_tail_tokens()

    def _has_room(self, restore: Restore, capacity: Capacity | None, now: float) -> bool:
        """A request with nothing to restore comes without its ``capacity``."""
        queue, kept_blocks, fits = self._queue, self._pass.kept_blocks, True
        if queue.api is None:
            return True
        front = self._pass.front if queue.enforces else None
        if capacity is None:
            fits = queue.api.can_admit_external_boundary_request(restore.request.id)
            capacity = queue.measure(restore) if kept_blocks or front or not fits else None
        fits &= capacity is None or capacity.needed_blocks + kept_blocks <= capacity.free_blocks
        refusal: Refusal | None = _NO_ROOM
        if overdue := self.fairness.overdue_waiter(restore, now):
            refusal = _overdue(waits_for=overdue)
        elif fits:
            refusal = self.fairness.holds_back(restore, capacity, front, now)
        if refusal is None:
            return True
        restore.count(refusal.mechanism if fits else Mechanism.WAIT, self._counters)
        queue.since.setdefault(restore, now)
        if queue.enforces:
            self._refuse(restore, refusal, capacity, now)
        return not queue.enforces

    def _can_take_blocks(self, restore: Restore) -> bool:
        api = self._queue.api if self._queue.enforces else None
        return api is None or api.external_boundary_admission_ready(restore.request.id)

    def _refuse(
        self, restore: Restore, refusal: Refusal, capacity: Capacity | None, now: float
    ) -> None:
        self._restores.refuse(restore, refusal.cause)
        if refusal.cause is Cause.WARM_SET:
            self._has_timed_holds, detail = True, "not all can stay warm"
        elif refusal.cause is Cause.COPIES:
            detail = f"{self._restores.num_copies} in flight, of at most {MAX_COPIES}"
        else:
            capacity = (capacity or self._queue.measure(restore)) if self._queue.enforces else None
            detail = self._shortage(capacity, refusal)
            if not refusal.waits_for:
                self._lacks_room(restore, now)
        self._queue.wait(restore, refusal, detail, now, capacity)

    def _lacks_room(self, restore: Restore, now: float) -> None:
        """Room that was kept for a waiter which would then be held back would just be lost."""
        if self._pass.front is None:
            if self.fairness.would_hold(restore, now):
                self._has_timed_holds = True
            else:
                self._pass.front = restore

    def _shortage(self, capacity: Capacity | None, refusal: Refusal) -> str:
        text = "the engine has no blocks for it yet"
        if capacity:
            text = f"{capacity.free_blocks} blocks free, {capacity.needed_blocks} needed"
        if self._pass.kept_blocks:
            text += f"; {self._pass.kept_blocks} are kept for restores that are about to start"
        if (first := refusal.waits_for) and first.request.restore is first:
            text += f"; request {first.request.id!r} goes first, {refusal.why}"
        return text

    def withdraw_offer(self, now: float) -> None:
        """The engine has moved on, so blocks that it didn't take mustn't be kept from others."""
        restore, self._pass.offer = self._pass.offer, None
        if restore and restore.state is State.RESERVED:
            self._withdraw(restore, now)

    def _withdraw(self, restore: Restore, now: float) -> None:
        self._restores.withdraw(restore)
        if self._queue.enforces:  # it had room
            self._queue.wait(restore, _COPIES, "the engine is starting no more for now", now)
        else:
            self._refuse(restore, _NO_ROOM, None, now)

    def _moved(self, restore: Restore, before: State, event: Event) -> None:
        """Follow a restore's move: its reservation, its place in the queue, and the cached pass."""
        after, api, this_pass = restore.state, self._queue.api, self._pass
        has_left = event is Event.ADMIT or event is Event.CANCEL
        if event is Event.COPY or (event is Event.ADMIT and before is not State.READY):
            this_pass.offer = this_pass.blocker = None
            if self._queue.enforces and this_pass.front:
                restore.count(Mechanism.BACKFILL, self._counters)
            self.fairness.found_room(restore, has_blocks=True)
        has_lost_room = before in _WITH_RESERVATION and after not in _WITH_RESERVATION
        if api is not None and (has_left or has_lost_room):
            api.release_external_boundary_admission(restore.request.id)
        if has_left:
            self._queue.since.pop(restore, None)
        if event is Event.NEW_ANSWER or (after is not before and event not in _OWN_EVENTS):
            self.invalidate()

    # Between polls.

    def end_pass(self, now: float, *, is_idle: bool) -> bool:
        """Return True if some request is held up for lack of blocks."""
        queue, blocker, is_blocked = self._queue, self._pass.blocker, False
        self._is_busy = not is_idle
        if blocker:  # the engine ends its pass at a request that doesn't fit, and polls no more
            capacity = queue.measure(blocker) if queue.enforces else None
            is_blocked = not (capacity and capacity.granted)
            self.withdraw_offer(now)
            if is_blocked:
                self._note_blocked_by(blocker)
        for restore in self._ready:  # it is loaded, and the engine didn't run it
            if not queue.enforces:
                is_blocked = True
            elif self._can_take_blocks(restore):
                restore.wait = None
            else:
                self._refuse(restore, _NO_ROOM, None, now)
        restores = self._restores
        queue.num_passes += self._settled is None
        if self.fairness.end_pass(is_idle=is_idle and not restores.num_copies):
            self.invalidate()
        ended, self._pass = self._pass, Pass()
        if ended.num_waiting and queue.enforces:
            num_unpolled = sum(len(restores.by_state[state]) for state in WITH_BLOCKS)
            if ended.num_waiting == len(restores.queued) - num_unpolled:
                self._settled = ended
        return is_blocked or ended.front is not None

    def _note_blocked_by(self, blocker: Restore) -> None:
        queue = self._queue
        for restore in self._restores.by_state[State.ANSWERED]:
            if restore is blocker:
                continue
            if queue.api is not None and not queue.enforces and not restore.counted:
                fits = (capacity := queue.measure(restore)) and capacity.granted
                restore.count(Mechanism.BACKFILL if fits else Mechanism.WAIT, self._counters)
            if restore.missing_tokens:
                command = MeasureHit(restore.request.id, Purpose.REPORT_WAIT, blocker.request.id)
                self._outbox.measures.append(command)

    def wait_behind(self, restore: Restore, blocker: Restore, now: float) -> None:
        if restore.state is State.ANSWERED:
            refusal = Refusal(Mechanism.WAIT, waits_for=blocker, why="as vLLM can't skip it")
            self._refuse(restore, refusal, None, now)

    def expect_room(self, now: float) -> None:
        """A request has ended, so confirm the checkpoint of the waiter that will get its room."""
        for restore in self._queue.oldest(MAX_CONFIRMED_EARLY) if self._queue.enforces else ():
            is_due = restore.ticket is None and now >= restore.confirmed_until
            if is_due and restore.lacks_room and restore.missing_tokens:
                self._outbox.measures.append(MeasureHit(restore.request.id, Purpose.CONFIRM_EARLY))
                return

    def tick(self, now: float) -> None:
        if self._has_timed_holds:
            self._has_timed_holds = False
            self.invalidate()
        for restore, wait in self._queue.due_for_log(now):
            if self._queue.enforces and wait.refusal.cause is Cause.GPU_CAPACITY:
                wait.detail = self._shortage(self._queue.measure(restore), wait.refusal)
            self._queue.log(restore, wait, now)
