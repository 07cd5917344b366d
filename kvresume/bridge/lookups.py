"""A restore's questions to the directory: which checkpoint, and is it still there?"""

import itertools
import logging

from kvresume.bridge.accounting import Counters, Reason
from kvresume.bridge.messages import (
    Answered,
    LogLine,
    Lookup,
    Outbox,
    Release,
    Revalidate,
    Revalidated,
    Unanswered,
)
from kvresume.bridge.saves import Saves
from kvresume.bridge.states import Question, Restore, State

MAX_ATTEMPTS = 4
REVALIDATE_SECONDS = 2.0
_NO_ANSWER = {Reason.LOOKUP_TIMEOUT, Reason.DIRECTORY_ERROR}
_PASSING = {*_NO_ANSWER, Reason.NOT_YET_SAVED}


class Lookups:
    """A restore has one open question at most. Answers to earlier ones are ignored."""

    def __init__(
        self, timeout_seconds: float, saves: Saves, outbox: Outbox, counters: Counters
    ) -> None:
        self._timeout_seconds = timeout_seconds
        self._saves = saves
        self._outbox = outbox
        self._counters = counters
        self._tickets = itertools.count()
        self._askers: dict[int, Restore] = {}

    @property
    def num_open(self) -> int:
        return len(self._askers)

    def start(self, restore: Restore, now: float) -> None:
        # An agent can be back before its last turn is published.
        restore.awaited_saves = self._saves.leading_to(restore.prompt)
        self._look_up_after_saves(restore, now)

    def tick(self, restore: Restore, now: float) -> None:
        if restore.awaited_saves:
            self._look_up_after_saves(restore, now)
        elif restore.question:
            if now >= restore.question.deadline:
                self._unanswered(restore, Reason.LOOKUP_TIMEOUT, now)
        elif restore.state in (State.ANSWERED, State.WAITING):
            self._keep_fresh(restore, now)

    def _keep_fresh(self, restore: Restore, now: float) -> None:
        if now - restore.looked_up_at > self._timeout_seconds / 2 and restore.max_tokens:
            too_early = restore.reason in _PASSING and restore.lost_tokens > restore.local_tokens
            if restore.still_misses_tokens() or too_early:
                self._counters.relookups += 1
                self._look_up(restore, now)
        elif now - restore.validated_at >= REVALIDATE_SECONDS and restore.still_misses_tokens():
            self.revalidate(restore, now)

    def revalidate(self, restore: Restore, now: float) -> None:
        if restore.question is None:
            assert restore.checkpoint
            self._counters.revalidations += 1
            ticket = self._ask(restore, now)
            self._outbox.directory.append(Revalidate(restore.holder, ticket, restore.checkpoint.id))

    def replied(self, event: Answered | Revalidated | Unanswered, now: float) -> None:
        restore = self._askers.get(event.ticket)
        if restore is None:
            return
        if isinstance(event, Unanswered):
            self._unanswered(restore, Reason.DIRECTORY_ERROR, now)
            return
        self.close_question(restore)
        restore.validated_at, restore.confirmed = now, True
        if isinstance(event, Revalidated):
            if not event.listed:
                self.fall_back(restore, Reason.CHECKPOINT_GONE, now)
            return
        if restore.reason in _NO_ANSWER and not restore.gave_up:
            restore.reason, restore.lost_tokens = None, 0
        found_tokens = event.checkpoint.num_tokens if event.checkpoint else 0
        if found_tokens < restore.selected_tokens:
            restore.give_up(Reason.CHECKPOINT_GONE)
        restore.checkpoint, restore.looked_up_at = event.checkpoint, now
        restore.shared_tokens = event.shared_tokens
        if restore.state is State.LOOKING_UP:
            restore.move(State.ANSWERED)

    def fall_back(self, restore: Restore, reason: Reason, now: float) -> None:
        """Give up the selected checkpoint and look for another, a bounded number of times."""
        restore.give_up(reason)
        self.release(restore)
        if restore.attempts < MAX_ATTEMPTS and restore.max_tokens > 0:
            restore.attempts += 1
            self._counters.fallbacks += 1
            restore.move(State.LOOKING_UP)
            self._look_up(restore, now)
            return
        restore.max_tokens = 0
        if restore.state is State.COPYING:
            restore.move(State.ANSWERED)

    def release(self, restore: Restore) -> None:
        self.close_question(restore)
        self._outbox.directory.append(Release(restore.holder))

    def close_question(self, restore: Restore) -> None:
        restore.awaited_saves = {}
        if restore.question:
            del self._askers[restore.question.ticket]
            restore.question = None

    def _look_up_after_saves(self, restore: Restore, now: float) -> None:
        if any(map(self._saves.is_worth_waiting_for, restore.awaited_saves)):
            return
        if restore.awaited_saves:
            expected_tokens = min(max(restore.awaited_saves.values()), restore.max_tokens)
            restore.miss(Reason.NOT_YET_SAVED, expected_tokens)
            restore.awaited_saves = {}
        self._look_up(restore, now)

    def _look_up(self, restore: Restore, now: float) -> None:
        self._counters.lookups += 1
        restore.looked_up_at = now
        ticket = self._ask(restore, now)
        self._outbox.directory.append(
            Lookup(restore.holder, ticket, restore.prompt, restore.max_tokens)
        )

    def _ask(self, restore: Restore, now: float) -> int:
        restore.question = Question(next(self._tickets), now + self._timeout_seconds)
        self._askers[restore.question.ticket] = restore
        return restore.question.ticket

    def _unanswered(self, restore: Restore, reason: Reason, now: float) -> None:
        if restore.state is State.LOOKING_UP:
            self.release(restore)
            restore.miss(reason, restore.max_tokens)
            restore.move(State.ANSWERED)
            text = f"request {restore.request_id!r} got no answer from the directory: {reason}"
            self._outbox.log.append(LogLine(logging.WARNING, text))
        else:
            # Silence isn't loss. The selection stands, and its checksums still guard the copy.
            self.close_question(restore)
            restore.looked_up_at = restore.validated_at = now
            restore.confirmed = True
