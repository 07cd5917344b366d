"""A checkpoint's way from pinned GPU blocks to a published manifest.

``MOVES`` is the whole state machine, and ``Saves._move`` is the only code that changes a state.
``checkpoints.py`` chooses where to checkpoint.
"""

import itertools
import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum, StrEnum, auto

from kvresume.bridge.accounting import Counters, SaveOutcome
from kvresume.bridge.keys import Prompt
from kvresume.bridge.layout import Layout, Tables, Writers
from kvresume.bridge.manifest import Page
from kvresume.bridge.messages import (
    Abandon,
    CancelStore,
    Capture,
    Claim,
    Copied,
    Delete,
    PartlyCopied,
    Planned,
    PlanSave,
    Publish,
    SaveEnded,
    Store,
    Stored,
    WorkerJob,
)
from kvresume.bridge.outbox import LogLine, Outbox, Pin, Unpin, UnpinFirst
from kvresume.bridge.request import Request

MAX_SAVES = 512
LOOKUP_PATIENCE_SECONDS = 2.0
"""How old a save may be for the next turn's lookup to wait for it."""
PIN_PATIENCE_SECONDS = 5.0
"""How old a save may be for it to keep blocks that waiting requests need."""
STALL_PATIENCE_SECONDS = 1.0
"""The same for blocks that a running request needs, behind which all others stand still too."""
DIRECTORY_PATIENCE_SECONDS = 60.0
MAX_STEP_SECONDS = 0.25
"""A save moves on only between steps, so a long step or a pause ages it by no more than this."""

_ROUTINE = {
    SaveOutcome.PUBLISHED,
    SaveOutcome.ALREADY_STORED,
    SaveOutcome.OUTRANKED,
    SaveOutcome.UNCACHEABLE,
    SaveOutcome.CACHE_RESET,
    SaveOutcome.SET_ASIDE,  # the tier has logged that
}


class State(StrEnum):
    PLANNING = auto()  # the directory finds the new pages, and makes room for them
    COPYING = auto()  # the ranks copy the pages to host memory
    WRITING = auto()  # the ranks write them to the store
    CANCELLING = auto()  # ranks may still read blocks that get reused, so it is never published
    PUBLISHING = auto()
    ENDED = auto()


class Event(StrEnum):
    PLANNED = auto()
    COPIED = auto()  # by every rank
    STORED = auto()  # by every rank
    ABANDON = auto()
    END = auto()  # the directory has ended it, or no rank works on it any more


S, E = State, Event
MOVES: dict[State, dict[Event, State]] = {
    S.PLANNING: {E.PLANNED: S.COPYING, E.ABANDON: S.ENDED, E.END: S.ENDED},
    S.COPYING: {E.COPIED: S.WRITING, E.ABANDON: S.CANCELLING, E.END: S.ENDED},
    S.WRITING: {E.STORED: S.PUBLISHING, E.ABANDON: S.CANCELLING, E.END: S.ENDED},
    S.CANCELLING: {E.COPIED: S.CANCELLING, E.ABANDON: S.CANCELLING, E.END: S.ENDED},
    S.PUBLISHING: {E.ABANDON: S.PUBLISHING, E.END: S.ENDED},
    S.ENDED: {},
}
PINNING = {S.PLANNING, S.COPYING}


class Tails(Enum):
    """What becomes of the blocks of a checkpoint's states and partly filled pages."""

    PINNED = auto()
    """Nothing writes them again, and the save pins them like any other."""
    REWRITTEN = auto()
    """The request goes on in them, so they are captured at the end of this step."""
    REUSED = auto()
    """A waiting request needs them, so they are captured at the start of the next step."""


@dataclass(eq=False)
class Save:
    id: int
    request: Request
    """It may have ended."""
    prompt: Prompt
    block_ids: list[list[int]]
    """By group, without the captured pages."""
    held_from: list[int]
    """By group: where those blocks start in the block table."""
    slot: int | None
    started_at: float
    """On the saves' own clock, which runs only while the engine steps."""
    writers: Writers
    state: State = State.PLANNING
    outcome: SaveOutcome = SaveOutcome.PUBLISHED
    """What it comes to, unless something else happens."""
    is_whole: bool = True
    """The store has room for all of it."""
    stored_before: list[int] = field(default_factory=list)
    """By group: how many of its blocks the store had already."""
    copied_blocks: dict[tuple[int, int], int] = field(default_factory=dict)
    """How many of the other blocks were copied, by group and rank."""
    copied_ranks: set[int] = field(default_factory=set)
    stored: dict[int, list[list[Page]] | None] = field(default_factory=dict)
    """Each rank's pages, or None if the rank failed."""


def deletion_of(pages: Iterable[Sequence[Page]]) -> Delete:
    return Delete(list({page.object_id for own in pages for page in own}))


class Saves:
    """Moves every save. For the scheduler's thread."""

    def __init__(
        self, layout: Layout, num_slots: int, writers: Writers, outbox: Outbox, counters: Counters
    ) -> None:
        self._layout = layout
        self._writers = writers
        self._outbox = outbox
        self._counters = counters
        self._ids = itertools.count()
        self.pending: dict[int, Save] = {}
        """By id, oldest first."""
        self._num_slots = num_slots
        self._free_slots = list(range(num_slots))
        self._stepped_at = self._stepping_seconds = 0.0

    @property
    def has_spare_slot(self) -> bool:
        """Half of the slots are kept for the ends of prompts, which can't do without one."""
        return 2 * (len(self._free_slots) - 1) >= self._num_slots

    def _move(self, save: Save, event: Event, now: float) -> None:
        before = save.state
        assert event in MOVES[before], f"a save that is {before} can't {event}"
        save.state = after = MOVES[before][event]
        if before in PINNING and after not in PINNING:
            self._outbox.pins.append(Unpin(save.id))
        if save.slot is not None and (event is Event.COPIED or after is State.ENDED):
            self._free_slots.append(save.slot)
            save.slot = None
        if after is State.CANCELLING and before is not after:
            self._outbox.workers.append(CancelStore(save.id))
        if after is State.ENDED:
            del self.pending[save.id]
            self._conclude(save, now)

    def begin(
        self,
        request: Request,
        prompt: Prompt,
        claim: Claim,
        tables: Tables,
        tails: Tails,
        extra_tokens: int,
        now: float,
    ) -> Save | None:
        """Checkpoint all of the prompt.

        If its tails are rewritten and no slot is free, it ends at the last whole page, if it can.
        """
        assert request.run
        layout, groups, num_tokens = self._layout, self._layout.groups, len(prompt.tokens)
        if tails is Tails.REUSED and not self.has_spare_slot:
            tails = Tails.PINNED
        captured = [
            index
            for index, group in enumerate(groups)
            if tails is not Tails.PINNED and (group.is_state or num_tokens % group.block_tokens)
        ]
        lacks_slot = bool(captured) and not self._free_slots
        if len(self.pending) >= MAX_SAVES or (lacks_slot and layout.is_recurrent):
            self._outbox.explain(request.record.save_began)
            self._count(request, SaveOutcome.BACKLOG_FULL, num_tokens, now, is_whole=False)
            return None
        if lacks_slot:
            num_tokens -= num_tokens % layout.boundary_tokens
            prompt, captured = prompt.with_tokens(prompt.tokens[:num_tokens]), []
        held_from = layout.held_from(tables, num_tokens) if num_tokens else None
        if held_from is None:
            return None
        blocks = [
            list(table[first : group.live_blocks(num_tokens).stop])
            for group, table, first in zip(groups, tables, held_from, strict=True)
        ]
        save_id, slot, outbox = next(self._ids), None, self._outbox
        if captured:
            slot = self._free_slots.pop()
            tail_ids = {index: blocks[index].pop() for index in captured}
            outbox.workers.append(Capture(save_id, slot, tail_ids, tails is Tails.REUSED))
        self.pending[save_id] = save = Save(
            save_id, request, prompt, blocks, held_from, slot, self._stepping_seconds, self._writers
        )
        stored_blocks = layout.shared_blocks(held_from, request.run.saved_tokens)
        outbox.pins.append(Pin(save_id, blocks, stored_blocks))
        outbox.directory.append(
            PlanSave(save_id, prompt, claim, held_from, save.writers, extra_tokens)
        )
        outbox.explain(request.record.save_began)
        return save

    # The directory's events.

    def stored_before(self, plan: Planned) -> list[int]:
        """By group: how many of the save's blocks the store has already."""
        pairs = zip(plan.blocks, self.pending[plan.save_id].held_from, strict=True)
        return [blocks.start - first for blocks, first in pairs]

    def planned(self, plan: Planned, now: float) -> None:
        """The caller has made sure that the blocks to be stored are pinned."""
        save = self.pending[plan.save_id]
        self._move(save, Event.PLANNED, now)
        save.is_whole, save.stored_before = plan.is_whole, self.stored_before(plan)
        groups = zip(save.block_ids, save.stored_before, plan.blocks, strict=True)
        new_ids = [ids[first : first + len(blocks)] for ids, first, blocks in groups]
        slot, conversation = save.slot if plan.is_whole else None, save.request.conversation.id
        blank = self._layout.blank_groups(len(save.prompt.tokens))
        self._outbox.workers.append(
            Store(save.id, plan.manifest_id, new_ids, slot, conversation, save.writers, blank)
        )
        for group, num_blocks in enumerate(save.stored_before):
            self._unpin_first(save, group, num_blocks)

    def ended(self, event: SaveEnded, now: float) -> None:
        if save := self.pending.get(event.save_id):
            save.outcome = event.outcome
            self._move(save, Event.END, now)

    # The workers' events.

    def partly_copied(self, report: PartlyCopied) -> None:
        save, group = self.pending[report.save_id], report.group
        save.copied_blocks[group, report.rank] = report.num_blocks
        ranks = (rank for rank, sizes in enumerate(self._layout.page_bytes) if sizes[group])
        copied = min(save.copied_blocks.get((group, rank), 0) for rank in ranks)
        self._unpin_first(save, group, save.stored_before[group] + copied)

    def copied(self, report: Copied, now: float) -> None:
        save = self.pending[report.save_id]
        save.copied_ranks.add(report.rank)
        if len(save.copied_ranks) == self._layout.num_ranks:
            self._move(save, Event.COPIED, now)

    def stored(self, report: Stored, now: float) -> None:
        save = self.pending[report.save_id]
        save.stored[report.rank] = report.pages
        if len(save.stored) < self._layout.num_ranks:
            if report.is_set_aside:
                self.abandon(save, SaveOutcome.SET_ASIDE, now)
            return
        pages = [pages for _, pages in sorted(save.stored.items()) if pages is not None]
        if save.state is not State.CANCELLING:
            if len(pages) < self._layout.num_ranks:
                failed = SaveOutcome.SET_ASIDE if report.is_set_aside else SaveOutcome.WRITE_FAILED
                save.outcome = failed
            elif not self._reconcile(save, pages):
                save.outcome = SaveOutcome.RANKS_DIFFER
            else:
                self._move(save, Event.STORED, now)
                self._outbox.directory.append(Publish(save.id, pages))
                return
        self._outbox.directory.append(Abandon(save.id))
        self._move(save, Event.END, now)

    # The engine's events.

    def abandon(self, save: Save, outcome: SaveOutcome, now: float) -> None:
        """Give the save up, unless it is being published or was given up already."""
        if save.state is State.PLANNING:
            self._outbox.directory.append(Abandon(save.id))
        if save.state not in (State.CANCELLING, State.PUBLISHING):
            save.outcome = outcome
        self._move(save, Event.ABANDON, now)

    def abandon_all(self, outcome: SaveOutcome, now: float) -> None:
        for save in list(self.pending.values()):
            self.abandon(save, outcome, now)

    def end_step(self, now: float) -> None:
        self._stepping_seconds += min(now - self._stepped_at, MAX_STEP_SECONDS)
        self._stepped_at = now
        for save in self._older_than(DIRECTORY_PATIENCE_SECONDS) if self.pending else ():
            if save.state is State.PLANNING:
                self.abandon(save, SaveOutcome.DIRECTORY_ERROR, now)
            elif save.state is State.PUBLISHING:
                save.stored.clear()  # it may yet be listed, so its objects must stay
                self.ended(SaveEnded(save.id, SaveOutcome.DIRECTORY_ERROR), now)

    def late_pins(self, *, stalling: bool) -> list[Save]:
        """The saves that have kept their blocks from other requests for long enough."""
        seconds = STALL_PATIENCE_SECONDS if stalling else PIN_PATIENCE_SECONDS
        return [save for save in self._older_than(seconds) if save.state in PINNING]

    def leave(self) -> list[WorkerJob]:
        """After an internal error: return the jobs that undo the workers' part of every save."""
        saves, self.pending = self.pending.values(), {}
        jobs: list[WorkerJob] = [CancelStore(save.id) for save in saves]
        unlisted = (save for save in saves if save.state is not State.PUBLISHING)
        stored = [pages for save in unlisted for pages in save.stored.values()]
        return [*jobs, *map(deletion_of, filter(None, stored))]

    # A restore's questions.

    def leading_to(self, prompt: Prompt) -> dict[int, int]:
        """The token counts of unpublished checkpoints that the prompt starts with, by save id."""
        # The last token is always computed, and a state can't be wound back for that.
        max_tokens = len(prompt.tokens) - self._layout.has_state
        return {
            save.id: len(save.prompt.tokens)
            for save in self.pending.values()
            if save.state is not State.CANCELLING
            and len(save.prompt.tokens) <= max_tokens
            and prompt.starts_with(save.prompt)
        }

    def is_worth_waiting_for(self, save_id: int) -> bool:
        save = self.pending.get(save_id)
        if save is None or save.state is State.CANCELLING:
            return False
        return self._stepping_seconds - save.started_at <= LOOKUP_PATIENCE_SECONDS

    def _older_than(self, seconds: float) -> list[Save]:
        now, saves = self._stepping_seconds, self.pending.values()
        return list(itertools.takewhile(lambda save: now - save.started_at > seconds, saves))

    def _reconcile(self, save: Save, pages: list[list[list[Page]]]) -> bool:
        """Where ranks share a writer, their checksums must show that they computed the same.

        Past its last token a tail can differ by rank, and then takes the writer's. Returns False
        if more than that differs.
        """
        for rank, writers in enumerate(save.writers or ()):
            for group, writer in enumerate(writers):
                own, written = pages[rank][group], pages[writer][group]
                if own == written:
                    continue
                tail_tokens = len(save.prompt.tokens) % self._layout.groups[group].block_tokens
                only_tail = save.is_whole and tail_tokens and own[:-1] == written[:-1]
                if not only_tail:
                    self._writers = None  # from now on each rank stores its own pages
                if not only_tail or len(own) == 1:  # with no whole page, nothing shows a likeness
                    return False
                pages[rank][group] = written
        return True

    def _unpin_first(self, save: Save, group: int, num_blocks: int) -> None:
        if save.state in PINNING and num_blocks:
            self._outbox.pins.append(UnpinFirst(save.id, group, num_blocks))

    def _conclude(self, save: Save, now: float) -> None:
        self._count(
            save.request, save.outcome, len(save.prompt.tokens), now, is_whole=save.is_whole
        )
        stored = [
            (own, not save.writers or save.writers[rank][group] == rank)
            for rank, groups in save.stored.items()
            for group, own in enumerate(groups or ())
            if own
        ]
        if save.outcome is SaveOutcome.PUBLISHED:
            sizes = (len(own) * own[0].length for own, wrote in stored if wrote)
            self._counters.saved_bytes += sum(sizes)
        elif stored:
            self._outbox.workers.append(deletion_of(own for own, _ in stored))

    def _count(
        self, request: Request, outcome: SaveOutcome, num_tokens: int, now: float, *, is_whole: bool
    ) -> None:
        self._outbox.explain(request.record.save_ended, now, outcome, num_tokens, is_whole=is_whole)
        self._counters.saves[outcome] += 1
        if outcome not in _ROUTINE:
            kind = f"was not checkpointed: {outcome}"
            text = f"request {request.id!r} {kind} ({self._counters.saves[outcome]} so far)"
            self._outbox.log.append(LogLine(logging.WARNING, kind, text, is_summary=True))
