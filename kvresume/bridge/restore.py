"""A request's way from its arrival to its admission, with or without a checkpoint to load.

``MOVES`` is the whole state machine, and ``Restores._move`` is the only code that changes a state.
The directory, the workers and the timers cause events here. ``admission/decision.py`` causes the
events that are about room, by calling the methods under "Admission's events".

A restore that finds the GPU full goes through these states:

    LOOKING_UP -> ANSWERED -> WAITING -> CONFIRMING -> CONFIRMED -> RESERVED -> COPYING -> READY
"""

import itertools
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from enum import StrEnum, auto

from kvresume.bridge.accounting import Counters, Mechanism
from kvresume.bridge.costs import PrefillCost
from kvresume.bridge.keys import Prompt
from kvresume.bridge.layout import Layout, Tables
from kvresume.bridge.loads import segments_of
from kvresume.bridge.manifest import Checkpoint
from kvresume.bridge.messages import Answered, Drop, Load, Loaded, Revalidated, Unanswered
from kvresume.bridge.outbox import LogLine, MeasureHit, Outbox, Purpose
from kvresume.bridge.questions import Questions
from kvresume.bridge.reasons import NO_ANSWER, Reason
from kvresume.bridge.request import Request
from kvresume.bridge.save import Saves

MAX_ATTEMPTS = 4
CONFIRMED_SECONDS = 0.25
"""About a long step, which is how old any answer can be by the time that it is used."""


class State(StrEnum):
    ARRIVED = auto()
    BEHIND_SAVE = auto()  # its lookup waits until its previous turn is published
    LOOKING_UP = auto()
    ANSWERED = auto()  # with a checkpoint or without one
    WAITING = auto()  # admission has refused it, for the cause in ``Restore.wait``
    CONFIRMING = auto()  # it has found room, and asks whether its checkpoint is still listed
    CONFIRMED = auto()
    WAITING_AGAIN = auto()  # it lost that room, and won't be made to confirm twice
    RESERVED = auto()
    COPYING = auto()
    RECALLED = auto()  # a reset took its blocks back, so the copy in flight is of no use
    ORPHANED = auto()  # its request has ended, and its copy hasn't
    READY = auto()  # its pages are on the GPU, and the engine has yet to run it
    ENDED = auto()


class Event(StrEnum):
    AWAIT_SAVE = auto()
    LOOK_UP = auto()  # for the first time, or in place of a checkpoint that was given up
    GIVE_UP = auto()  # it goes on without a checkpoint
    ANSWER = auto()  # also a timeout or an error, since silence isn't loss
    NEW_ANSWER = auto()  # a repeated lookup found a longer or a shorter checkpoint
    NO_ROOM = auto()
    HOLD = auto()  # it has room, and must wait all the same
    CONFIRM = auto()
    RESERVE = auto()
    WITHDRAW = auto()  # the engine didn't hand over the reserved blocks
    COPY = auto()
    COPY_ENDED = auto()
    RECALL = auto()
    ADMIT = auto()
    CANCEL = auto()


S, E = State, Event
_START_OVER = {E.LOOK_UP: S.LOOKING_UP, E.GIVE_UP: S.ANSWERED}
_EXITS = _START_OVER | {E.ADMIT: S.ENDED, E.CANCEL: S.ENDED}


def _answer(state: State) -> dict[Event, State]:
    return {E.ANSWER: state, E.NEW_ANSWER: state}


def _refusal(no_room: State, hold: State) -> dict[Event, State]:
    return {E.NO_ROOM: no_room, E.HOLD: hold}


_RESERVE, _CONFIRM = {E.RESERVE: S.RESERVED}, {E.CONFIRM: S.CONFIRMING}
MOVES: dict[State, dict[Event, State]] = {
    S.ARRIVED: _START_OVER | {E.AWAIT_SAVE: S.BEHIND_SAVE},
    # A request that the GPU's own cache covers is decided on before it has an answer.
    S.BEHIND_SAVE: _EXITS | _refusal(S.BEHIND_SAVE, S.BEHIND_SAVE),
    S.LOOKING_UP: _EXITS | _answer(S.ANSWERED) | _refusal(S.LOOKING_UP, S.LOOKING_UP),
    S.ANSWERED: _EXITS | _answer(S.ANSWERED) | _refusal(S.WAITING, S.WAITING) | _RESERVE,
    S.WAITING: _EXITS | _answer(S.WAITING) | _refusal(S.WAITING, S.WAITING) | _CONFIRM | _RESERVE,
    S.CONFIRMING: _EXITS | _answer(S.CONFIRMED) | _refusal(S.WAITING_AGAIN, S.WAITING) | _CONFIRM,
    S.CONFIRMED: _EXITS | _answer(S.CONFIRMED) | _refusal(S.WAITING_AGAIN, S.WAITING) | _RESERVE,
    S.WAITING_AGAIN: (
        _EXITS | _answer(S.WAITING_AGAIN) | _refusal(S.WAITING_AGAIN, S.WAITING_AGAIN) | _RESERVE
    ),
    S.RESERVED: _EXITS | {E.WITHDRAW: S.CONFIRMED, E.COPY: S.COPYING},
    S.COPYING: _START_OVER | {E.COPY_ENDED: S.READY, E.RECALL: S.RECALLED, E.CANCEL: S.ORPHANED},
    S.RECALLED: _START_OVER | {E.CANCEL: S.ORPHANED},
    S.ORPHANED: {E.COPY_ENDED: S.ENDED},
    S.READY: _EXITS | {E.NO_ROOM: S.READY},  # running replies can grow into the rest of its prompt
    S.ENDED: {},
}
UNANSWERED = {S.BEHIND_SAVE, S.LOOKING_UP}
REFUSED = {S.WAITING, S.WAITING_AGAIN}
WITH_BLOCKS = {S.COPYING, S.RECALLED, S.READY}
"""The engine has given the request blocks, and doesn't poll it."""
_IN_ONE_WAIT = {*REFUSED, S.CONFIRMING, S.CONFIRMED, S.RESERVED}


class Cause(StrEnum):
    GPU_CAPACITY = "gpu_capacity"
    COPIES = "copies"
    WARM_SET = "warm_set"


@dataclass(frozen=True)
class Refusal:
    mechanism: Mechanism
    cause: Cause = Cause.GPU_CAPACITY
    waits_for: "Restore | None" = None
    why: str = ""
    """Why ``waits_for`` goes first, for the log."""


@dataclass
class Wait:
    refusal: Refusal
    detail: str
    since: float
    logged_at: float
    pass_number: int = 0
    """The engine's last pass through the queue in which it was refused."""
    needed_blocks: int | None = None
    """As last measured."""


@dataclass(eq=False, slots=True)
class Restore:
    request: Request
    holder: int
    """The name of its leases. A request id could come back while a release is queued."""
    prompt: Prompt
    max_tokens: int
    """The most that a checkpoint may supply. The last token is computed, for its logits."""
    ends_pass: bool
    """The engine can't skip it, as with prompt logprobs, so refusing it holds up all behind it."""
    state: State = State.ARRIVED

    awaited_saves: dict[int, int] = field(default_factory=dict)
    """The token counts of the unpublished saves that its first lookup waits for, by save id."""
    attempts: int = 1
    ticket: int | None = None
    """The number of its open question to the directory."""
    deadline: float = math.inf
    looked_up_at: float = 0.0
    checkpoint: Checkpoint | None = None
    confirmed_until: float = -math.inf
    """If it finds room before this time, its last revalidation serves as the confirmation."""
    shared_tokens: int = 0
    """How far its prompt follows a stored one."""

    local_tokens: int = 0
    """Its hit in the GPU's prefix cache, when that was last measured."""
    partial_hit_tokens: int = 0
    """That hit with the part of a block that it ends in, which polls leave out."""
    wait: Wait | None = None
    counted: set[Mechanism] = field(default_factory=set)
    restored_tokens: int = 0
    other_tokens: int = 0
    """What another connector is to load for it. It is known only at admission."""
    loads: list[Loaded] = field(default_factory=list)
    load_failed: bool = False
    """The engine may count a failed load against a limit until the request runs."""

    reason: Reason | None = None
    lost_tokens: int = 0
    """The length of the longest checkpoint that it may have missed for ``reason``."""
    gave_up: bool = False

    @property
    def selected_tokens(self) -> int:
        checkpoint = self.checkpoint  # read once, since the status thread gets here too
        return min(checkpoint.num_tokens, self.max_tokens) if checkpoint else 0

    @property
    def missing_tokens(self) -> int:
        """What its checkpoint has beyond the tokens that are on the GPU."""
        return max(self.selected_tokens - self.cached_tokens, 0)

    @property
    def cached_tokens(self) -> int:
        return self.local_tokens + self.restored_tokens + self.other_tokens

    @property
    def store_tokens(self) -> int:
        """The restored tokens' share by the bytes that came from the store, rounded up."""
        store_bytes = sum(load.store_bytes for load in self.loads)
        all_bytes = store_bytes + sum(load.host_bytes for load in self.loads)
        return -(-self.restored_tokens * store_bytes // all_bytes) if all_bytes else 0

    @property
    def foreign_tokens(self) -> int:
        """Up to here, the last page that it loads holds the tokens of another prompt."""
        last = self.checkpoint.chain[-1] if self.checkpoint else None
        if last and last.extra_tokens and self.selected_tokens + 1 >= last.num_tokens:
            return last.num_tokens + last.extra_tokens
        return 0

    @property
    def lacks_room(self) -> bool:
        wait = self.wait if self.state in REFUSED else None
        return wait is not None and wait.refusal.cause is Cause.GPU_CAPACITY

    def count(self, mechanism: Mechanism, counters: Counters) -> None:
        """Count a mechanism that has changed the decision about this request, once."""
        counters.decisions[mechanism] += mechanism not in self.counted
        self.counted.add(mechanism)

    def miss(self, reason: Reason, num_tokens: int) -> None:
        """Name the reason why up to ``num_tokens`` will be recomputed. The longest loss stands."""
        if num_tokens >= self.lost_tokens:
            self.reason, self.lost_tokens = reason, num_tokens

    def lose_checkpoint(self, reason: Reason) -> None:
        if self.checkpoint:
            self.miss(reason, self.selected_tokens)
            self.checkpoint, self.gave_up = None, True


class Restores:
    """Moves every restore. For the scheduler's thread."""

    def __init__(
        self,
        layout: Layout,
        questions: Questions,
        saves: Saves,
        outbox: Outbox,
        counters: Counters,
        *,
        has_reservations: bool,
    ) -> None:
        self._layout = layout
        self._questions = questions
        self._saves = saves
        self._outbox = outbox
        self._counters = counters
        self._has_reservations = has_reservations
        self._holders = itertools.count()
        self.prefill_cost = PrefillCost()
        self.on_move: Callable[[Restore, State, Event], None] = lambda *_: None
        """It is called after each move, with the state before it."""
        # Two indexes, which only ``_move`` and ``begin`` write.
        self.queued: dict[str, Restore] = {}
        self.by_state: dict[State, dict[Restore, None]] = {state: {} for state in State}
        self._copying = [self.by_state[one] for one in (S.COPYING, S.RECALLED, S.ORPHANED)]

    @property
    def num_copies(self) -> int:
        return sum(map(len, self._copying))

    def _move(self, restore: Restore, event: Event) -> None:
        before = restore.state
        assert event in MOVES[before], f"a restore that is {before} can't {event}"
        restore.state = after = MOVES[before][event]
        if after is not before:
            self.by_state[before].pop(restore, None)
            if after is not State.ENDED:
                self.by_state[after][restore] = None
            if after not in _IN_ONE_WAIT:
                restore.wait = None
        if event is Event.ADMIT or event is Event.CANCEL:
            del self.queued[restore.request.id]
            restore.request.restore = None
        self.on_move(restore, before, event)

    # The engine's events.

    def begin(
        self, request: Request, prompt: Prompt, now: float, *, look_up: bool, ends_pass: bool
    ) -> None:
        max_tokens = max(len(prompt.tokens) - self._layout.min_run_tokens, 0)
        restore = Restore(request, next(self._holders), prompt, max_tokens, ends_pass)
        request.restore = self.queued[request.id] = restore
        if not look_up:
            restore.miss(Reason.CACHE_SKIPPED, max_tokens)
            restore.max_tokens = 0
            self._move(restore, Event.GIVE_UP)
            return
        # An agent can be back before its last turn is published.
        restore.awaited_saves = self._saves.leading_to(prompt)
        detail = "once its last turn is stored" if restore.awaited_saves else ""
        self._note(restore, now, "lookup", detail)
        if not self._look_up_after_saves(restore, now):
            self._move(restore, Event.AWAIT_SAVE)

    def start_copy(self, restore: Restore, tables: Tables, num_tokens: int, now: float) -> None:
        """The engine has allocated blocks for ``num_tokens`` of the offer, and waits for them."""
        assert restore.checkpoint
        assert 0 < num_tokens <= restore.missing_tokens
        restore.restored_tokens = num_tokens
        taken = replace(restore.checkpoint, num_tokens=restore.cached_tokens)
        segments = list(segments_of(taken, restore.local_tokens, tables, self._layout))
        self._move(restore, Event.COPY)
        self._note(restore, now, "copy", f"{num_tokens} tokens")
        conversation = restore.request.conversation
        from_store = bool(conversation.hints.read_from)
        limit_seconds = math.inf if from_store else self.prefill_cost.seconds(num_tokens)
        self._outbox.workers.append(
            Load(restore.request.id, segments, from_store, conversation.id, limit_seconds)
        )

    def admit(self, restore: Restore) -> None:
        if restore.state is not State.READY:
            if not restore.other_tokens:  # vLLM drops such a hit for a load
                restore.local_tokens = max(restore.local_tokens, restore.partial_hit_tokens)
            if restore.missing_tokens:
                restore.lose_checkpoint(Reason.ENGINE_DECLINED)
        self._end(restore, Event.ADMIT)
        if restore.gave_up and (lost_tokens := restore.lost_tokens - restore.cached_tokens) > 0:
            text = (
                f"request {restore.request.id!r} admitted without the restore: {restore.reason} "
                f"({lost_tokens} tokens to recompute, {restore.cached_tokens} from cache)"
            )
            self._outbox.log.append(LogLine(logging.WARNING, "admitted without the restore", text))

    def cancel(self, restore: Restore) -> None:
        self._end(restore, Event.CANCEL)

    def recall(self, now: float) -> None:
        """The engine has taken back the blocks of every restore that hasn't run."""
        for restore in list(self.by_state[State.READY]):
            self.give_up(restore, Reason.CACHE_RESET, restore.max_tokens, now)
        for restore in list(self.by_state[State.COPYING]):
            self._move(restore, Event.RECALL)

    def reset(self, namespace: bytes, now: float) -> None:
        """Forget every answer, and ask again under the new namespace."""
        for restore in self.queued.values():
            if restore.state in (State.COPYING, State.READY):
                restore.max_tokens = 0  # too late to stop, but there will be no second attempt
                continue
            restore.prompt = restore.prompt.under(namespace)
            if restore.state is not State.RECALLED:  # that one asks when its copy has ended
                restore.lose_checkpoint(Reason.CACHE_RESET)
                self._start_over(restore, "", now)

    # Admission's events.

    def refuse(self, restore: Restore, cause: Cause) -> None:
        self._move(restore, Event.NO_ROOM if cause is Cause.GPU_CAPACITY else Event.HOLD)

    def confirm(self, restore: Restore, now: float) -> None:
        self._questions.revalidate(restore, now)
        self._move(restore, Event.CONFIRM)

    def reserve(self, restore: Restore) -> None:
        self._questions.close(restore)
        self._move(restore, Event.RESERVE)

    def withdraw(self, restore: Restore) -> None:
        self._move(restore, Event.WITHDRAW)

    def give_up(self, restore: Restore, reason: Reason, max_tokens: int, now: float) -> None:
        """Drop the selected checkpoint, and look for one of up to ``max_tokens``, a few times."""
        restore.lose_checkpoint(reason)
        self._note(restore, now, "gave up", reason)
        restore.request.conversation.hit_tokens = 0
        if restore.state in WITH_BLOCKS:
            restore.restored_tokens, restore.loads, restore.load_failed = 0, [], True
        # Without a reservation, the engine may never find blocks for a second load.
        may_load = self._has_reservations or not restore.load_failed
        restore.max_tokens = max_tokens if may_load and restore.attempts < MAX_ATTEMPTS else 0
        if restore.max_tokens:
            restore.attempts += 1
            self._counters.fallbacks += 1
        self._start_over(restore, "for a shorter checkpoint", now)

    # The directory's and the workers' events.

    def replied(self, reply: Answered | Revalidated | Unanswered, now: float) -> Restore | None:
        """Returns the restore that asked, unless it has stopped waiting for this reply."""
        restore = self._questions.askers.get(reply.ticket)
        if restore is None:
            return None
        if isinstance(reply, Answered):
            self._answered(restore, reply, now)
        elif isinstance(reply, Unanswered):
            self._unanswered(restore, Reason.DIRECTORY_ERROR, now, warn=not reply.is_set_aside)
        elif reply.listed:
            self._questions.answered(restore, now, was_revalidated=True)
            restore.confirmed_until = now + CONFIRMED_SECONDS
            self._move(restore, Event.ANSWER)
        else:
            restore.count(Mechanism.REVALIDATION, self._counters)
            self.give_up(restore, Reason.CHECKPOINT_GONE, restore.max_tokens, now)
        return restore

    def loaded(self, report: Loaded, now: float) -> None:
        copies = itertools.chain(*self._copying)
        restore = next(one for one in copies if one.request.id == report.request_id)
        loads = restore.loads
        loads.append(report)
        if len(loads) < self._layout.num_ranks:
            return
        assert restore.checkpoint
        damaged_ids = {load.damaged_manifest for load in loads}
        damaged = next((m for m in restore.checkpoint.chain if m.id in damaged_ids), None)
        if damaged:
            self._outbox.directory.append(Drop(damaged.id))
            for other in self.queued.values():  # they may have selected it too
                other.confirmed_until = -math.inf
        if restore.state is State.RECALLED:
            self.give_up(restore, Reason.CACHE_RESET, restore.max_tokens, now)
        elif restore.state is State.ORPHANED or all(load.ok for load in loads):
            self._copy_ended(restore, now)
        else:
            reason = Reason.DAMAGED_PAGE if damaged else Reason.LOAD_FAILED
            if all(load.ok or load.declined for load in loads):
                reason = Reason.CHEAPER_TO_RECOMPUTE
            # A store that is failing rather than damaged would fail a shorter checkpoint too.
            self.give_up(restore, reason, max(restore.selected_tokens - 1, 0) * bool(damaged), now)

    # Timers. The engine doesn't poll at all while its run slots are full.

    def follow_saves(self, now: float) -> None:
        for restore in list(self.by_state[State.BEHIND_SAVE]):
            self._look_up_after_saves(restore, now)

    def tick(self, now: float) -> None:
        for restore in self._questions.timed_out(now):
            self._unanswered(restore, Reason.LOOKUP_TIMEOUT, now, warn=True)
        for restore in filter(_may_ask, self._questions.due(now)):
            if restore.checkpoint:
                self._outbox.measures.append(MeasureHit(restore.request.id, Purpose.REFRESH))
            else:
                self.refresh(restore, now)

    def refresh(self, restore: Restore, now: float) -> None:
        """Repeat a queued request's lookup, or revalidate its checkpoint, if either could help."""
        is_old = now - restore.looked_up_at >= self._questions.relookup_seconds
        if is_old and restore.max_tokens:
            was_too_early = restore.reason in (*NO_ANSWER, Reason.NOT_YET_SAVED)
            if restore.missing_tokens or (
                was_too_early and restore.lost_tokens > restore.local_tokens
            ):
                self._counters.relookups += 1
                self._questions.look_up(restore, now)
        elif restore.missing_tokens:
            self._questions.revalidate(restore, now)

    def _look_up_after_saves(self, restore: Restore, now: float) -> bool:
        """Returns False if a save is still worth waiting for."""
        if any(map(self._saves.is_worth_waiting_for, restore.awaited_saves)):
            return False
        if restore.awaited_saves:  # a checkpoint that is as long makes this reason void
            expected_tokens = min(max(restore.awaited_saves.values()), restore.max_tokens)
            restore.miss(Reason.NOT_YET_SAVED, expected_tokens)
        self._questions.look_up(restore, now)
        self._move(restore, Event.LOOK_UP)
        return True

    def _start_over(self, restore: Restore, detail: str, now: float) -> None:
        self._questions.release(restore)
        if restore.max_tokens:
            self._note(restore, now, "lookup", detail)
            self._questions.look_up(restore, now)
        self._move(restore, Event.LOOK_UP if restore.max_tokens else Event.GIVE_UP)

    def _answered(self, restore: Restore, answer: Answered, now: float) -> None:
        self._questions.answered(restore, now)
        if restore.reason in NO_ANSWER and not restore.gave_up:  # a repeated lookup got through
            restore.reason, restore.lost_tokens = None, 0
        found_tokens = answer.checkpoint.num_tokens if answer.checkpoint else 0
        is_new = found_tokens != restore.selected_tokens
        if restore.state is State.LOOKING_UP:
            if restore.attempts > 1 and found_tokens:
                restore.count(Mechanism.FALLBACK, self._counters)
            text = f"a checkpoint of {found_tokens} tokens" if found_tokens else "no checkpoint"
            self._note(restore, now, "answer", text)
        elif is_new:
            restore.count(Mechanism.RELOOKUP, self._counters)
        if found_tokens < restore.selected_tokens:
            restore.lose_checkpoint(Reason.CHECKPOINT_GONE)
        restore.checkpoint, restore.shared_tokens = answer.checkpoint, answer.shared_tokens
        restore.request.conversation.hit_tokens = found_tokens
        self._move(restore, Event.NEW_ANSWER if is_new else Event.ANSWER)

    def _unanswered(self, restore: Restore, reason: Reason, now: float, *, warn: bool) -> None:
        """A checkpoint that was selected stands, and its checksums still guard the copy."""
        if restore.state is State.LOOKING_UP:
            self._questions.release(restore)
            restore.miss(reason, restore.max_tokens)
            self._note(restore, now, "no answer", reason)
            if warn:
                text = f"request {restore.request.id!r} got no answer from the directory: {reason}"
                self._outbox.log.append(LogLine(logging.WARNING, "got no answer", text))
        self._questions.answered(restore, now)
        self._move(restore, Event.ANSWER)

    def _copy_ended(self, restore: Restore, now: float) -> None:
        self._questions.release(restore)
        self._move(restore, Event.COPY_ENDED)
        if restore.state is State.READY:
            self._counters.restores += 1
            self._counters.prefetched_bytes += sum(load.prefetched_bytes for load in restore.loads)
            self._note(restore, now, "copied", f"{restore.store_tokens} of them from the store")

    def _end(self, restore: Restore, event: Event) -> None:
        # A copy in flight keeps the lease, and one that succeeded has released it.
        if restore.state not in WITH_BLOCKS:
            self._questions.release(restore)
        self._move(restore, event)

    def _note(self, restore: Restore, now: float, event: str, detail: str) -> None:
        self._outbox.explain(restore.request.record.note, now, event, detail)


def _may_ask(restore: Restore) -> bool:
    return restore.ticket is None and Event.ANSWER in MOVES[restore.state]
