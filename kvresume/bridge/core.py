"""The bridge's parts put together, and the life of a request from ``arrive`` to ``close``."""

from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass
from typing import Any

from kvresume.bridge.accounting import Counters
from kvresume.bridge.admission import RestoreAdmission
from kvresume.bridge.admission.decision import Admission
from kvresume.bridge.admission.fairness import TICK_SECONDS, LimitedBackfill
from kvresume.bridge.admission.queue import Queue
from kvresume.bridge.admission.wait_limit import FixedLimit, LruLimit, WaitLimit
from kvresume.bridge.admission.warm_set import WarmSet
from kvresume.bridge.checkpoints import Checkpoints, Cut, Ending
from kvresume.bridge.claims import renewed_claims
from kvresume.bridge.conversations import Conversations
from kvresume.bridge.costs import MIN_PREFILL_TOKENS, EngineCosts
from kvresume.bridge.explain.explainer import Explainer
from kvresume.bridge.explain.history import End, History, Record
from kvresume.bridge.explain.more_room import Tier
from kvresume.bridge.explain.prefill import PrefillEstimator
from kvresume.bridge.hints import Hints
from kvresume.bridge.keys import Prompt
from kvresume.bridge.layout import Layout
from kvresume.bridge.messages import (
    Answered,
    Copied,
    Loaded,
    PartlyCopied,
    Revalidated,
    Stored,
    Unanswered,
    WorkerReport,
)
from kvresume.bridge.outbox import MeasureHit, Outbox, Purpose
from kvresume.bridge.points import Points
from kvresume.bridge.questions import Questions
from kvresume.bridge.reasons import Reason
from kvresume.bridge.request import Request, Run
from kvresume.bridge.restore import Restore, Restores, State
from kvresume.bridge.save import Saves, Tails


@dataclass(frozen=True)
class Setup:
    """The engine, the store and the settings, as far as decisions depend on them."""

    layout: Layout
    pool_blocks: int
    capture_slots: int
    can_capture_before_reuse: bool
    """A worker gets a step's jobs before anything writes to a block that the step has reused."""
    min_last_chunk_tokens: int | None
    """How close to a prompt's end the engine can be made to end a step, or None if it can't."""
    has_reply_edges: bool
    """A reply can be checkpointed at a block edge that it has crossed."""
    store_blocks: Callable[[], int]
    tenant_cap_blocks: Callable[[], float]
    store_is_lasting: bool
    """If not, the store is the workers' host memory."""
    workers_keep_copies: bool
    running_is_spare: bool
    """The store evicts a running request's checkpoint first, as it is cheap to save again."""
    enforce_admission: bool
    lookup_timeout_seconds: float
    make_way_seconds: float
    max_wait_seconds: float | None
    """With None, it follows the load."""
    name_seed: bytes
    tiers: Sequence[Tier]


class Bridge:
    """Owns every request. For the scheduler's thread, which empties ``outbox`` after each event.

    All that it learns of GPU blocks between events comes through the restore-admission ``api``.
    """

    def __init__(
        self,
        setup: Setup,
        api: RestoreAdmission | None,
        outbox: Outbox,
        counters: Counters,
        history: History,
    ) -> None:
        layout, pool_blocks = setup.layout, setup.pool_blocks
        self._setup, self._outbox, self._counters = setup, outbox, counters
        self.requests: dict[str, Request] = {}
        self._ticked_at = 0.0
        self.conversations = Conversations(
            layout,
            setup.store_blocks,
            outbox,
            counters,
            tell_workers=setup.workers_keep_copies,
            name_seed=setup.name_seed,
        )
        # Ranks share a store, but not their host memory.
        writers = layout.writers if setup.store_is_lasting else None
        self.saves = Saves(layout, setup.capture_slots, writers, outbox, counters)
        self.points = Points(layout, setup.min_last_chunk_tokens)
        self.checkpoints = Checkpoints(
            layout,
            self.saves,
            running_is_spare=setup.running_is_spare,
            has_reply_edges=setup.has_reply_edges,
        )
        self.queue = Queue(api, outbox, counters, enforce=setup.enforce_admission)
        self._questions = Questions(setup.lookup_timeout_seconds, outbox, counters)
        self.restores = Restores(
            layout,
            self._questions,
            self.saves,
            outbox,
            counters,
            has_reservations=self.queue.enforces,
        )
        self._behind_saves = self.restores.by_state[State.BEHIND_SAVE]
        spare_blocks = setup.running_is_spare * pool_blocks // 2
        self.costs = EngineCosts()
        self.wait_limit: WaitLimit
        if setup.max_wait_seconds is None:
            self.wait_limit = LruLimit(
                self.queue,
                self.restores.queued.values(),
                self.conversations,
                layout,
                self.costs,
                lambda: max(setup.store_blocks(), pool_blocks),
            )
        else:
            self.wait_limit = FixedLimit(self.queue, setup.max_wait_seconds)
        fairness = LimitedBackfill(
            self.queue,
            WarmSet(
                self.conversations,
                layout,
                lambda: setup.store_blocks() + spare_blocks,
                pool_blocks,
                lambda: setup.tenant_cap_blocks() + spare_blocks,
            ),
            self.requests.values(),
            pool_blocks,
            make_way_seconds=setup.make_way_seconds,
            wait_limit=self.wait_limit,
        )
        self.admission = Admission(
            self.restores, self.queue, fairness, outbox, counters, self._spare_tail_tokens
        )
        evicted = Reason.EVICTED_FROM_STORE if setup.store_is_lasting else Reason.EVICTED_FROM_HOST
        self._explainer = Explainer(layout, history, counters, evicted, setup.tiers)
        self.more_room = self._explainer.more_room
        self._estimator = PrefillEstimator(self.costs, counters)

    def _spare_tail_tokens(self) -> int:
        """A store that is smaller than the pool has seldom kept what the GPU's cache lacks."""
        layout, is_small = self._setup.layout, self._setup.store_blocks() < self._setup.pool_blocks
        is_spare = is_small and layout.resumes_anywhere and self._setup.enforce_admission
        return min(layout.boundary_tokens, MIN_PREFILL_TOKENS) if is_spare else 0

    # A request's life.

    def arrive(
        self,
        request_id: str,
        handle: Any,
        prompt: Prompt,
        hints: Hints,
        priority: int,
        stop_tokens: Set[int],
        client_id: str | None,
        now: float,
    ) -> Request:
        """The caller goes on to ``enqueue`` the request."""
        conversation = self.conversations.arrive(prompt, hints, priority, now)
        record = Record(
            request_id,
            conversation,
            conversation.turn,
            len(prompt.tokens),
            now,
            client_id=client_id,
        )
        turn = conversation.latest
        forecast = self.conversations.habits.forecast(conversation.habit, turn)
        points = self.points.of(prompt, turn, forecast, stop_tokens)
        request = Request(request_id, handle, conversation, record, turn, forecast, points)
        self.requests[request_id] = request
        explainer = self._explainer
        explainer.latest_arrival += 1
        self._outbox.explain(
            explainer.arrived,
            record,
            prompt,
            hints,
            turn.template_tokens,
            stop_tokens,
            explainer.latest_arrival,
        )
        return request

    def preempt(self, request: Request, now: float) -> None:
        """The request has lost its blocks. The caller goes on to ``enqueue`` it again."""
        request.run = None
        self.conversations.wait(request.conversation, now)
        self._outbox.explain(self._explainer.preempted, request.record, now)

    def enqueue(
        self, request: Request, prompt: Prompt, now: float, *, look_up: bool, ends_pass: bool
    ) -> None:
        self.restores.begin(request, prompt, now, look_up=look_up, ends_pass=ends_pass)
        assert request.restore
        # The engine puts a preempted request back ahead of the others.
        arrival = -1 if request.was_admitted else request.restore.holder
        request.order = request.conversation.priority, arrival

    def admit(self, restore: Restore, branch_tokens: int, now: float, *, has_output: bool) -> None:
        """The engine has given the request blocks to run in, or for another connector to load."""
        request = restore.request
        self.restores.admit(restore)
        self.conversations.run(request.conversation, restore.cached_tokens, now)
        prefill_tokens = 0 if has_output else len(restore.prompt.tokens) - restore.cached_tokens
        request.run = Run(
            restore.prompt.namespace,
            now,
            prefill_tokens,
            branch_tokens,
            prompt_seconds=self.costs.prompt_seconds,
            stored_tokens=restore.selected_tokens,
            reply_edge_tokens=len(restore.prompt.tokens),
        )
        request.points += self.points.branch(branch_tokens)
        if not request.was_admitted:
            self._outbox.directory += renewed_claims(
                request, restore.prompt, self.conversations, self._setup.layout
            )
            request.was_admitted = True
            request.restored_tokens = restore.restored_tokens
            request.store_tokens = restore.store_tokens
        self._outbox.explain(self._explainer.admitted, request.record, restore, now)
        self._outbox.explain(self._estimator.update, now)

    def first_token(self, request: Request, now: float) -> None:
        """Time the prefill from its admission, under whatever else the engine was running."""
        self._outbox.explain(request.record.gave_token, now)
        if (run := request.run) and run.prefill_tokens >= MIN_PREFILL_TOKENS:
            self.restores.prefill_cost.measured(run.prefill_tokens, now - run.admitted_at)

    def close(self, request: Request, ending: Ending, end: End, now: float) -> Cut | None:
        """End a request, in whatever state it is. Returns where to checkpoint it."""
        del self.requests[request.id]
        if request.restore:
            self.restores.cancel(request.restore)
        else:
            self.admission.invalidate()
            self.admission.expect_room(now)
        if run := request.run:
            blocks = self._setup.layout.resume_blocks(
                ending.known_tokens, request.conversation.shared_tokens
            )
            prompt_seconds = self.costs.prompt_seconds - run.prompt_seconds
            self.costs.run_ended(
                now - run.admitted_at, prompt_seconds, blocks / self._setup.pool_blocks
            )
        request.turn.replied(ending.reply, ending.kv_tokens)
        self.conversations.end(request.conversation, ending.known_tokens, now)
        self._counters.generated_tokens += len(ending.reply)
        explain, record = self._outbox.explain, request.record
        if request.forecast.reply_trim_tokens is None:
            explain(record.reply_skipped)
        explain(self._explainer.ended, record, end, ending.reply, ending.kv_tokens, now)
        explain(self._estimator.update, now)
        is_wanted = self._setup.can_capture_before_reuse and self.queue.since
        return self.checkpoints.at_end(request, ending, Tails.REUSED if is_wanted else Tails.PINNED)

    # Answers to commands, and time.

    def directory_replied(self, reply: Answered | Revalidated | Unanswered, now: float) -> None:
        restore = self.restores.replied(reply, now)
        if restore and restore.checkpoint and not restore.prompt.client_name:
            request = restore.request
            if request.conversation.turn == 0 and not request.was_admitted:
                self.conversations.inherit_name(request.conversation, restore.checkpoint)

    def worker_reported(self, report: WorkerReport, now: float) -> None:
        match report:
            case PartlyCopied():
                self.saves.partly_copied(report)
            case Copied():
                self.saves.copied(report, now)
            case Stored():
                self.saves.stored(report, now)
            case Loaded():
                self.restores.loaded(report, now)

    def hit_measured(self, command: MeasureHit, local_tokens: int | None, now: float) -> None:
        """``local_tokens`` is None if the engine can't tell."""
        restore = self.restores.queued[command.request_id]
        if local_tokens is not None:
            restore.local_tokens = local_tokens
        if command.purpose is Purpose.REFRESH:
            self.restores.refresh(restore, now)
        elif restore.missing_tokens and command.purpose is Purpose.CONFIRM_EARLY:
            self._questions.revalidate(restore, now)
        elif restore.missing_tokens:
            self.admission.wait_behind(restore, self.restores.queued[command.behind_id], now)

    def run_timers(self, now: float) -> None:
        """Call once in each step."""
        self.saves.end_step(now)
        if self._behind_saves:
            self.restores.follow_saves(now)
        if now - self._ticked_at >= TICK_SECONDS:
            self._ticked_at = now
            self.restores.tick(now)
            if self.wait_limit.tick(now):
                self.admission.invalidate()
            self.admission.tick(now)
