"""Carries out the bridge's commands on the directory's thread, and answers with events."""

import os
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

from kvresume.bridge.accounting import SaveOutcome
from kvresume.bridge.keys import Prefixes, Prompt
from kvresume.bridge.layout import Layout
from kvresume.bridge.manifest import MANIFEST_ID_BYTES
from kvresume.bridge.messages import (
    Abandon,
    Answered,
    DirectoryCommand,
    DirectoryEvent,
    Drop,
    Expect,
    Forget,
    Keep,
    Lookup,
    Planned,
    PlanSave,
    Publish,
    Release,
    Retain,
    Revalidate,
    Revalidated,
    SaveEnded,
    Unanswered,
)
from kvresume.connectors.directory.calls import Calls
from kvresume.connectors.directory.directory import Directory, Overlap, Plan
from kvresume.connectors.thread import JobThread


class Watcher(Protocol):
    """Its calls come on the directory's thread."""

    def stored(self, prompt: Prompt, prefixes: Prefixes) -> None: ...

    def keep_up(self) -> None: ...


@dataclass
class _Save:
    """A save that is planned, and waits for its pages."""

    prompt: Prompt
    prefixes: Prefixes
    plan: Plan
    followers: dict[int, PlanSave] = field(default_factory=dict)
    """The saves that start with the same new page. They wait, so as to extend this one."""


class DirectoryService:
    """``send`` and ``close`` are for the scheduler's thread, and the rest for the directory's."""

    def __init__(
        self,
        directory: Directory,
        prefixes_of: Callable[[Prompt], Prefixes | None],
        thread: JobThread,
        reply: Callable[[DirectoryEvent], None],
        cached_layout: Layout | None,
        watcher: Watcher | None,
    ) -> None:
        """``prefixes_of`` returns None for a prompt that mustn't be cached.

        ``cached_layout`` is given if workers keep copies, and so need to know who uses which.
        """
        self._directory = directory
        self._prefixes_of = prefixes_of
        self.thread = thread
        self._reply = reply
        self._cached_layout = cached_layout
        self._watcher = watcher
        self._asked: set[int] = set()
        """The holders that may have leases."""
        self._released: deque[int] = deque()
        self._saves: dict[int, _Save] = {}
        self._is_closed = False
        self.calls = Calls(directory, thread, self._keep_up)

    def send(self, commands: Sequence[DirectoryCommand]) -> None:
        """It doesn't block. While the directory is set aside, what needs it fails at once."""
        calls, is_set_aside = self.calls, self._is_set_aside
        for command in commands:
            match command:
                case Lookup() | Revalidate() if is_set_aside:
                    self._reply(Unanswered(command.ticket, is_set_aside))
                case Lookup(holder) | Revalidate(holder):
                    self._asked.add(holder)
                    calls.cancel(("question", holder))
                    calls.submit(("question", holder), partial(self._answer, command))
                case Release(holder):
                    calls.cancel(("question", holder))
                    if holder in self._asked:
                        self._asked.remove(holder)
                        self._released.append(holder)
                        calls.submit("catch up", self._catch_up)
                case Expect() | Forget():
                    self._directory.updates.add(command)
                    calls.submit("catch up", self._catch_up)
                case Drop(manifest_id):
                    calls.submit(command, partial(calls.tell, self._directory.drop, manifest_id))
                case Retain(claim=claim) if not is_set_aside:
                    calls.submit(("retain", claim), partial(self._retain, command))
                case PlanSave(save_id) | Publish(save_id) if is_set_aside:
                    self._reply(SaveEnded(save_id, SaveOutcome.SET_ASIDE))
                    if isinstance(command, Publish):
                        self.send([Abandon(save_id)])
                case PlanSave(save_id):
                    calls.submit(("plan", save_id), partial(self._plan, command))
                case Publish(save_id):
                    calls.submit(("publish", save_id), partial(self._publish, command))
                case Abandon(save_id) if not calls.cancel(("plan", save_id)):
                    calls.submit(command, partial(self._abandon, save_id))

    def close(self, timeout_seconds: float) -> None:
        """Give up the unpublished saves, and close the directory unless a call is stuck."""
        if not self._is_closed:
            self._is_closed = True
            self.calls.stop_upkeep()
            self.calls.submit("close", self._close)
        self.thread.close(timeout_seconds)

    def _close(self) -> None:
        try:
            for save_id in list(self._saves):
                self._abandon(save_id)
        finally:
            self._directory.close()

    def _keep_up(self) -> None:
        self._directory.keep_up()
        if self._watcher:
            self._watcher.keep_up()

    def _catch_up(self) -> None:
        holders = [self._released.popleft() for _ in range(len(self._released))]
        self.calls.tell(self._directory.release, *holders)

    def _answer(self, question: Lookup | Revalidate) -> None:
        reply: DirectoryEvent | None = None
        try:
            if isinstance(question, Revalidate):
                listed = self.calls.ask(self._directory.is_listed, question.manifest_id)
                reply = Revalidated(question.ticket, listed)
            else:
                reply = self._look_up(question)
        finally:
            self._reply(reply or Unanswered(question.ticket, self._is_set_aside))

    def _look_up(self, lookup: Lookup) -> Answered:
        prefixes = self._prefixes(lookup.prompt)
        if prefixes is None:
            return Answered(lookup.ticket, None)
        arguments = lookup.holder, prefixes, lookup.claim, lookup.max_tokens, lookup.known
        checkpoint, shared_tokens = self.calls.ask(self._directory.lookup, *arguments)
        if self._cached_layout and checkpoint and checkpoint is not lookup.known:
            extents = checkpoint.kept_objects(self._cached_layout)
            self._reply(Keep(lookup.claim.conversation, extents))
        return Answered(lookup.ticket, checkpoint, shared_tokens)

    def _retain(self, command: Retain) -> None:
        if prefixes := self._prefixes(command.prompt):
            self.calls.ask(self._directory.retain, prefixes, command)

    def _plan(self, command: PlanSave) -> None:
        save_id, manifest_id = command.save_id, os.urandom(MANIFEST_ID_BYTES)
        try:
            prefixes = self._prefixes(command.prompt)
            if prefixes is None:
                self._reply(SaveEnded(save_id, SaveOutcome.UNCACHEABLE))
                return
            plan = self.calls.ask(self._directory.plan, manifest_id, prefixes, command)
            if isinstance(plan, Overlap):
                (first,) = (x for x in self._saves.values() if x.plan.first_key == plan.first_key)
                first.followers[save_id] = command
                return
        except Exception:
            self._failed(save_id)
            self.calls.tell(self._directory.abandon, manifest_id)  # it may have taken effect
            raise
        if isinstance(plan, Plan):
            self._saves[save_id] = _Save(command.prompt, prefixes, plan)
            is_whole = plan.entry.end.num_tokens == prefixes.num_tokens
            self._reply(Planned(save_id, manifest_id, plan.blocks, is_whole))
        else:
            self._ended(save_id, plan, command.prompt, prefixes)

    def _publish(self, command: Publish) -> None:
        save = self._saves[command.save_id]
        try:
            listed = self.calls.ask(
                self._directory.publish, save.plan, save.prefixes, command.pages
            )
        except Exception:
            self._failed(command.save_id)
            raise
        else:
            outcome = SaveOutcome.PUBLISHED if listed else SaveOutcome.PARENT_GONE
            self._ended(command.save_id, outcome, save.prompt, save.prefixes)
        finally:
            self._abandon(command.save_id)

    def _ended(self, save_id: int, outcome: SaveOutcome, prompt: Prompt, keys: Prefixes) -> None:
        try:
            if self._watcher and outcome in (SaveOutcome.PUBLISHED, SaveOutcome.ALREADY_STORED):
                self.calls.ask(self._watcher.stored, prompt, keys)
        finally:
            self._reply(SaveEnded(save_id, outcome))

    def _failed(self, save_id: int) -> None:
        outcome = SaveOutcome.SET_ASIDE if self._is_set_aside else SaveOutcome.DIRECTORY_ERROR
        self._reply(SaveEnded(save_id, outcome))

    def _abandon(self, save_id: int) -> None:
        """Forget a save. If it isn't published, the room that it had planned is given back."""
        self.calls.cancel(("plan", save_id))  # it may have been a follower until just now
        for other in self._saves.values():
            other.followers.pop(save_id, None)
        if save := self._saves.pop(save_id, None):
            for follower in save.followers.values():
                self.calls.submit(("plan", follower.save_id), partial(self._plan, follower))
            self.calls.tell(self._directory.abandon, save.plan.entry.id)

    def _prefixes(self, prompt: Prompt) -> Prefixes | None:
        if self._is_closed:
            return None
        self._directory.health.require()
        return self._prefixes_of(prompt)

    @property
    def _is_set_aside(self) -> bool:
        return self._directory.health.cause is not None
