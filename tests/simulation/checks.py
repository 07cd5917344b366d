"""The invariants that docs/simulation.md lists, checked from outside after each step."""

from collections import Counter

from kvresume.bridge.admission.warm_set import MAX_IDLE_PASSES
from kvresume.bridge.messages import Drop
from kvresume.bridge.reasons import Reason
from kvresume.bridge.restore import WITH_BLOCKS, Cause, State
from kvresume.bridge.save import PINNING
from kvresume.connectors.vllm.gate import RECOUNT_PASSES
from tests.rig.leaks import check_side_is_empty
from tests.rig.tenants import counted_bytes
from tests.simulation.room import Room
from tests.simulation.violation import Violation

DEADLOCK_SECONDS = 150
"""Longer than any timeout or injected delay."""
PATIENT_PASSES = RECOUNT_PASSES + 1
_EXCUSES = {
    Reason.CACHE_SKIPPED: {"logprobs"},
    Reason.LOOKUP_TIMEOUT: {"late replies", "lost replies"},
    Reason.DIRECTORY_ERROR: {"directory errors"},
    Reason.CHECKPOINT_GONE: {"evictions", "damage"},
    Reason.DAMAGED_PAGE: {"evictions", "damage"},
    Reason.LOAD_FAILED: {"failed ranks", "outages"},
    Reason.CACHE_RESET: {"resets", "weight updates"},
    Reason.LARGER_THAN_POOL: set(),
    Reason.ENGINE_DECLINED: {"other loads"},
}


class Checks:
    """What only admission promises is raised if the engine enforces it, and otherwise noted."""

    def __init__(self, engine, faults):
        self._engine = engine
        self._scheduler = engine.scheduler
        self._side = side = engine.side
        self._faults = faults
        self._limit = side.bridge.wait_limit
        self._make_way_after = engine.connector.settings.make_way_after
        self._groups = side._engine.layout.groups
        self.noted = Counter()
        self._moved_at = 0.0
        self._prompt_tokens = {}
        """Of each running request, when it was last admitted."""
        self._counted_tokens = {}
        self._waiting_since = {}
        self._fitting, self._fit_for = [], Counter()
        self._refused = None
        self._idle_passes = 0
        self._pending = None
        """Raised after the step, as the connector would catch it."""
        self._watch(side.bridge.queue, "wait", self._held)
        self._watch(engine.manager, "allocate_slots", self._allocated)
        self._watch(engine.scheduler, "_preempt_request", self._preempted)
        self._watch(engine.connector, "update_state_after_alloc", self._got_blocks)
        self._watch(side.storage.service, "send", self._sent)

    def before_step(self):
        self._fitting = self._find_fitting() if self._side.bridge.queue.enforces else []

    def after_step(self, step):
        refused, self._refused = self._refused, None
        if self._pending:
            raise self._pending
        if reason := self._engine.connector._guard.off_reason:
            raise Violation("internal error", reason)
        self._check_references()
        self._check_windows()
        self._check_caps()
        self._check_room_is_used(step, refused)
        busy = step.num_scheduled_tokens or self._side.bridge.restores.num_copies
        self._idle_passes = 0 if busy or self._scheduler.running else self._idle_passes + 1
        now = self._engine.clock.now
        if step.num_scheduled_tokens or not self._scheduler.has_unfinished_requests():
            self._moved_at = now
        if now - self._moved_at > DEADLOCK_SECONDS:
            raise Violation("deadlock", self._engine.status["waiting"])

    def at_end(self):
        engine, status = self._engine, self._engine.status
        if engine.pool.get_num_free_blocks() != engine.pool.num_gpu_blocks - 1:
            raise Violation("leak", "blocks are still held")
        try:
            check_side_is_empty(engine)
        except AssertionError as error:
            raise Violation("leak", "the connector still has entries") from error
        listed = self._side.storage.service._directory.tree.wanted_ids()
        stored = {identifier for rank in engine.ranks for identifier in rank.objects}
        if not self._faults & {"damage", "late replies", "lost replies"} and stored != listed:
            raise Violation("leak", f"{len(stored)} pages are stored and {len(listed)} listed")
        if not self._faults & {"damage", "evictions"} and any(r.missed_pages for r in engine.ranks):
            raise Violation("lost page", "a selected checkpoint lacked a page")
        counted = sum(status["tokens"].values()) + sum(status["recomputed"].values())
        counted += status["other_connector_tokens"]
        if counted != sum(self._counted_tokens.values()):
            raise Violation("accounting", f"{counted} prompt tokens were counted")
        for reason, excuses in _EXCUSES.items():
            if status["recomputed"][reason] and not excuses & self._faults:
                raise Violation("needless recompute", reason)
        # The ledger measures our checkpoint, and another connector's may need more blocks.
        if status["engine_refusals"] and "other loads" not in self._faults:
            raise Violation("refused by vLLM", "the ledger granted what vLLM then refused")

    def _broken(self, kind, detail):
        if self._side.bridge.queue.enforces:
            raise Violation(kind, detail)
        self.noted[kind] += 1

    @staticmethod
    def _watch(owner, name, watcher):
        method = getattr(owner, name)
        setattr(owner, name, lambda *args, **options: watcher(method, *args, **options))

    def _held(self, hold, restore, refusal, *arguments):
        now = self._engine.clock.now
        since = self._waiting_since.setdefault(restore.request.id, now)
        if refusal.cause is Cause.WARM_SET and now - since >= self._limit.max_seconds:
            self._pending = Violation("held too long", restore.request.id)
        if refusal.cause is Cause.WARM_SET and self._is_idle():
            self._pending = Violation("held on an idle engine", restore.request.id)
        hold(restore, refusal, *arguments)

    def _sent(self, send, commands):
        is_intact = not self._faults & {"damage", "evictions"}
        if is_intact and any(isinstance(command, Drop) for command in commands):
            self._pending = Violation("lost data", "a checkpoint with all its pages was dropped")
        send(commands)

    def _is_idle(self):
        statuses = {request.status.name for request in self._scheduler.requests.values()}
        restores = self._side.bridge.restores.queued.values()
        is_working = statuses & {"RUNNING", "WAITING_FOR_REMOTE_KVS"} or any(
            restore.state in WITH_BLOCKS for restore in restores
        )
        return not is_working and self._idle_passes > MAX_IDLE_PASSES

    def _allocated(self, allocate, request, *arguments, **options):
        blocks = allocate(request, *arguments, **options)
        self._refused = request if blocks is None else None
        return blocks

    def _preempted(self, preempt, victim, *arguments, **options):
        """A refusal comes just before, unless this is a reset."""
        if request := self._refused:
            if request.num_computed_tokens < self._prompt_tokens[request.request_id]:
                self._broken("preemption for a prompt", request.request_id)
            pins = self._side.pins._counts
            if any(0 < n == self._engine.pool.blocks[i].ref_cnt for i, n in pins.items()):
                raise Violation("preemption for a pin", victim.request_id)
            self.noted["preemption"] += 1
        self._waiting_since.pop(victim.request_id, None)
        preempt(victim, *arguments, **options)

    def _got_blocks(self, update, request, blocks, external_tokens):
        request_id, now = request.request_id, self._engine.clock.now
        restores = self._side.bridge.restores.queued
        restore = restores.get(request_id)  # none after another connector's load
        if (
            restore
            and restore.state not in WITH_BLOCKS
            and not (restore.ends_pass or restore.load_failed)
        ):
            own = min(self._waiting_since.get(request_id, now), now - self._limit.overdue_seconds)
            for other_id, since in self._waiting_since.items():
                other = restores.get(other_id)
                # One that has room again is being confirmed, and nobody takes that room.
                claims = other and other.state is State.CONFIRMING
                if other and since < own and other.state not in WITH_BLOCKS and not claims:
                    self._broken("overdue waiter overtaken", f"{other_id} by {request_id}")
        if not external_tokens:
            self._prompt_tokens[request_id] = request.num_tokens
            self._counted_tokens[request_id] = request.num_prompt_tokens
            self._waiting_since.pop(request_id, None)
        update(request, blocks, external_tokens)

    def _check_references(self):
        """Each block's count is that of the tables, saves and steps in flight that have it."""
        engine, side = self._engine, self._side
        holders = [
            block.block_id
            for owner in engine.manager.coordinator.single_type_managers
            for table in owner.req_to_blocks.values()
            for block in table
        ]
        holders += [b.block_id for _, blocks in self._scheduler.deferred_frees for b in blocks]
        holders += [block.block_id for block in side.resets.restore_blocks.pinned]
        pinning = [save.id for save in side.bridge.saves.pending.values() if save.state in PINNING]
        if pinning != list(side.pins._saves):
            raise Violation("leak", f"saves {pinning} pin, and not {list(side.pins._saves)}")
        expected = Counter(holders + [block.block_id for block in side.pins._pinned_by(pinning)])
        for block in engine.pool.blocks[1:]:
            if block.ref_cnt != expected.get(block.block_id, 0):
                raise Violation("ownership", f"block {block.block_id} has {block.ref_cnt} holders")

    def _check_windows(self):
        owners = self._engine.manager.coordinator.single_type_managers
        for group, owner in zip(self._groups, owners, strict=True):
            for request_id, table in owner.req_to_blocks.items() if group.max_blocks else ():
                if sum(not block.is_null for block in table) > group.max_blocks:
                    raise Violation("outside its reservation", f"{request_id} in {group}")

    def _check_caps(self):
        directory = self._side.storage.service._directory
        if (cap_bytes := directory.tenant_cap_bytes) is not None:
            held_bytes = max(counted_bytes(directory.tree).values(), default=0)
            if held_bytes > cap_bytes:
                raise Violation("over its cap", f"{held_bytes} bytes of {cap_bytes}")

    def _find_fitting(self):
        """The waiters that were refused room, although vLLM's own sums say that they fit."""
        bridge, now = self._side.bridge, self._engine.clock.now
        waiters = [one for one in bridge.restores.queued.values() if one.lacks_room]
        if not waiters or any(
            now - at >= self._limit.overdue_seconds for at in bridge.queue.since.values()
        ):
            return []
        room = Room(self._engine)
        return [one for one in waiters if room.fits(one) and not self._is_making_way(one, room)]

    def _is_making_way(self, restore, room):
        """With those that passed an earlier waiter, it would leave that one too little room."""
        now, bridge = self._engine.clock.now, self._side.bridge
        front = restore.wait.refusal.waits_for
        if now - bridge.queue.since.get(front, now) < self._make_way_after:
            return False
        order = front.request.order
        passers = (bridge.requests[one.request_id] for one in room.with_blocks)
        taken = sum(one.backfilled_blocks for one in passers if one.order > order)
        needed = room.needed_blocks(restore) + taken + room.needed_blocks(front)
        return order < restore.request.order and needed >= self._engine.pool.num_gpu_blocks

    def _check_room_is_used(self, step, refused):
        """vLLM ends its pass at another connector's load that it has ``refused``.

        At the limit on loads in flight that later releases have, it polls no request that may load.
        """
        scheduler, restores = self._scheduler, self._side.bridge.restores.queued.values()
        could_admit = (
            len(scheduler.running) < scheduler.max_num_running_reqs
            and step.total_num_scheduled_tokens < scheduler.max_num_scheduled_tokens - 16
            and getattr(scheduler, "_admits_inflight_kv_load", lambda: True)()
            and not (self._engine.other and refused and self._engine.other.has_offer(refused))
            and not any(one.ends_pass or one.state is State.CONFIRMING for one in restores)
        )
        left = [restore for restore in self._fitting if could_admit and restore.lacks_room]
        self._fit_for = Counter({restore: self._fit_for[restore] + 1 for restore in left})
        for restore, passes in self._fit_for.items():
            if passes > PATIENT_PASSES:
                raise Violation("wasted room", f"{restore.request.id} fits, and waits")
