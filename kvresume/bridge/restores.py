"""Decides when each request may take blocks, and whether it restores into them."""

import itertools
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from kvresume.bridge.accounting import Counters, Reason
from kvresume.bridge.admission import Capacity, RestoreAdmission
from kvresume.bridge.keys import Prompt
from kvresume.bridge.layout import Layout
from kvresume.bridge.loads import segments_of
from kvresume.bridge.lookups import Lookups
from kvresume.bridge.messages import Drop, Load, Loaded, LogLine, Outbox
from kvresume.bridge.states import Cause, Restore, State
from kvresume.bridge.waits import Waits, describe

MAX_COPIES = 16


@dataclass
class _Pass:
    """What the requests polled so far mean for those behind them."""

    kept_for: Restore | None = None
    """An overdue waiter was refused, so nobody else may take blocks."""
    confirming: bool = False
    """A waiter has room, and is being revalidated."""
    offered: Restore | None = None
    """The engine was told to go ahead with it, and has not given it blocks."""
    short_of_blocks: bool = False


class Restores:
    """Holds one ``Restore`` for each request that has not been admitted yet.

    In each scheduling pass the engine polls waiting requests in queue order, reports those that
    got blocks, and ends the pass.
    """

    def __init__(
        self,
        layout: Layout,
        admission: RestoreAdmission | None,
        lookups: Lookups,
        waits: Waits,
        outbox: Outbox,
        counters: Counters,
        *,
        enforce: bool,
    ) -> None:
        self._layout = layout
        self._admission = admission if enforce else None
        self._shadow = None if enforce else admission
        self._lookups = lookups
        self._waits = waits
        self._outbox = outbox
        self._counters = counters
        self._holders = itertools.count()
        self._restores: dict[str, Restore] = {}
        self._copies: dict[str, Restore] = {}  # a cancelled request stays until its copy ends
        self._pass = _Pass()

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._restores

    def __len__(self) -> int:
        return len(self._restores)

    @property
    def num_copies(self) -> int:
        return len(self._copies)

    def begin(
        self,
        request_id: str,
        prompt: Prompt,
        now: float,
        *,
        look_up: bool,
        resumed: bool,
        local_hit: Callable[[], int] | None,
    ) -> None:
        max_tokens = len(prompt.tokens) - 1
        restore = Restore(request_id, next(self._holders), prompt, max_tokens, resumed, local_hit)
        self._restores[request_id] = restore
        if look_up:
            self._lookups.start(restore, now)
        else:
            restore.miss(Reason.CACHE_SKIPPED, restore.max_tokens)
            restore.max_tokens = 0
            restore.move(State.ANSWERED)

    def poll(self, request_id: str, local_tokens: int, now: float) -> int | None:
        """How many tokens to load beyond the GPU's own hit, or None to ask again."""
        restore = self._restores[request_id]
        if restore.state in (State.COPYING, State.READY):
            return None
        restore.local_tokens = local_tokens
        if restore.state is State.LOOKING_UP and local_tokens < restore.max_tokens:
            return None
        if restore.state is State.RESERVED and not restore.missing_tokens:
            self._unreserve(restore, now)
        if restore.missing_tokens and restore.state is not State.RESERVED:
            self._try_to_reserve(restore, now)
        if restore.missing_tokens:
            may_go = restore.state is State.RESERVED and self._has_its_blocks(restore)
        else:
            may_go = self._may_compute(restore, now)
        if not may_go:
            if self._admission and self._waits.is_overdue(restore, now):
                self._pass.kept_for = self._pass.kept_for or restore
            return None
        self._pass.offered, restore.offered_tokens = restore, restore.missing_tokens
        return restore.offered_tokens

    def shared_tokens(self, request_id: str) -> int:
        return self._restores[request_id].shared_tokens

    def start_copy(
        self,
        request_id: str,
        block_ids: Sequence[Sequence[int]],
        num_tokens: int,
        *,
        from_store: bool,
    ) -> None:
        """The engine has allocated blocks for ``num_tokens`` of the offer, and waits for them."""
        restore = self._restores[request_id]
        assert restore.checkpoint
        assert 0 < num_tokens <= restore.offered_tokens
        restore.restored_tokens, restore.offered_tokens, restore.loads = num_tokens, 0, []
        taken = replace(restore.checkpoint, num_tokens=restore.local_tokens + num_tokens)
        segments = list(segments_of(taken, restore.local_tokens, block_ids, self._layout))
        restore.move(State.COPYING)
        self._lookups.close_question(restore)
        self._copies[request_id], self._pass.offered = restore, None
        self._outbox.workers.append(Load(request_id, segments, from_store))

    def loaded(self, report: Loaded, now: float) -> None:
        restore = self._copies[report.request_id]
        restore.loads.append(report)
        if len(restore.loads) < self._layout.num_ranks:
            return
        del self._copies[restore.request_id]
        assert restore.checkpoint
        damaged_ids = {load.damaged_manifest for load in restore.loads}
        damaged = next((m for m in restore.checkpoint.chain if m.id in damaged_ids), None)
        if damaged:
            self._outbox.directory.append(Drop(damaged.id))
        if restore.state is State.CANCELLED:
            self._lookups.release(restore)
        elif all(load.ok for load in restore.loads):
            self._counters.restores += 1
            self._lookups.release(restore)
            restore.move(State.READY)
        else:
            reason = Reason.DAMAGED_PAGE if damaged else Reason.LOAD_FAILED
            shorter_tokens = restore.selected_tokens - 1
            restore.give_up(reason)
            # A store that is failing rather than damaged would fail a shorter checkpoint too.
            # Without a reservation, the engine may never find blocks for a second load.
            restore.max_tokens = max(shorter_tokens, 0) if damaged and self._admission else 0
            restore.restored_tokens, restore.loads = 0, []
            self._release_blocks(restore)
            self._lookups.fall_back(restore, reason, now)

    def admitted(self, request_id: str, gpu_tokens: int) -> Restore:
        """``gpu_tokens`` is the GPU's hit if that ends inside a block, which polls leave out."""
        restore = self._restores[request_id]
        if restore.state is State.READY:
            self._end(restore, State.ADMITTED)
        else:
            restore.local_tokens = max(restore.local_tokens, gpu_tokens)
            if restore.missing_tokens:
                restore.give_up(Reason.ENGINE_DECLINED)
            local_hit = restore.local_tokens >= max(restore.selected_tokens, restore.lost_tokens, 1)
            self._end(restore, State.LOCAL_HIT if local_hit else State.COMPUTED)
        self._pass.offered = None
        self._account(restore)
        return restore

    def cancel(self, request_id: str) -> None:
        self._end(self._restores[request_id], State.CANCELLED)

    def tick(self, now: float) -> None:
        """Run the timers. The engine doesn't poll at all while its run slots are full."""
        for restore in self._restores.values():
            self._lookups.tick(restore, now)
            self._waits.remind(restore, now)

    def end_pass(self, now: float) -> bool:
        """Returns whether some request is held up for lack of blocks."""
        head = self._pass.offered
        capacity = self._measure(self._admission, head) if head else None
        # The engine ends its pass at a request that doesn't fit, and polls none behind it.
        blocked = head is not None and not (capacity and capacity.granted)
        self._pass.short_of_blocks |= blocked
        for restore in self._restores.values():
            if restore.state is State.RESERVED and restore.offered_tokens:
                self._unreserve(restore, now)
            elif restore.state is State.READY:
                self._check_ready(restore, now)
            elif blocked and restore.state is State.ANSWERED and restore.still_misses_tokens():
                self._refuse(restore, self._measure(self._admission, restore), now, behind=head)
        ended, self._pass = self._pass, _Pass()
        return ended.short_of_blocks

    def reset(self, namespace: bytes, now: float) -> None:
        """Forget every answer, and ask again under the new namespace."""
        for restore in self._restores.values():
            if restore.state in (State.COPYING, State.READY):
                restore.max_tokens = 0  # too late to stop, but there will be no second attempt
                continue
            restore.give_up(Reason.CACHE_RESET)
            restore.prompt = restore.prompt.under(namespace)
            self._release_blocks(restore)
            self._lookups.release(restore)
            if restore.max_tokens:
                if restore.state is not State.LOOKING_UP:
                    restore.move(State.LOOKING_UP)
                self._lookups.start(restore, now)

    def waiters(self, now: float) -> list[dict[str, Any]]:
        """Safe to call from another thread."""
        restores = list(self._restores.values())
        return [describe(restore, wait, now) for restore in restores if (wait := restore.wait)]

    def _try_to_reserve(self, restore: Restore, now: float) -> None:
        capacity = self._measure(self._admission, restore)
        if capacity and not capacity.fits_empty_pool:
            restore.give_up(Reason.LARGER_THAN_POOL)
            self._lookups.release(restore)
        elif self._pass.kept_for or (capacity and not capacity.granted):
            self._refuse(restore, capacity, now, behind=self._pass.kept_for)
        elif len(self._copies) >= MAX_COPIES:
            restore.confirmed = False
            detail = f"{len(self._copies)} in flight, of at most {MAX_COPIES}"
            self._waits.wait(restore, Cause.COPIES, detail, now)
        elif not restore.confirmed:
            # The room stays its own for the round trip, or it would lose it every time.
            self._pass.confirming = True
            self._lookups.revalidate(restore, now)
        elif not self._pass.confirming:
            self._reserve(restore, now)

    def _reserve(self, restore: Restore, now: float) -> None:
        capacity = self._measure(self._admission or self._shadow, restore, reserve=True)
        if capacity and not capacity.granted:
            if self._admission:
                self._refuse(restore, capacity, now)
                return
            self._waits.would_wait(restore)
        self._lookups.close_question(restore)
        restore.move(State.RESERVED)

    def _check_ready(self, restore: Restore, now: float) -> None:
        """It is loaded and wasn't run. Running replies may have grown into its blocks."""
        if self._admission is None:
            self._pass.short_of_blocks = True
        elif self._has_its_blocks(restore):
            restore.wait = None
        else:
            self._refuse(restore, self._measure(self._admission, restore), now)

    def _has_its_blocks(self, restore: Restore) -> bool:
        admission = self._admission
        return admission is None or admission.external_boundary_admission_ready(restore.request_id)

    def _may_compute(self, restore: Restore, now: float) -> bool:
        admission, shadow, kept_for = self._admission, self._shadow, self._pass.kept_for
        if shadow and not shadow.can_admit_external_boundary_request(restore.request_id):
            self._waits.would_wait(restore)
        if admission is None:
            return True
        if not kept_for and admission.can_admit_external_boundary_request(restore.request_id):
            return not self._pass.confirming
        if restore.state is not State.LOOKING_UP:
            self._refuse(restore, self._measure(admission, restore), now, behind=kept_for)
        return False

    @staticmethod
    def _measure(
        admission: RestoreAdmission | None, restore: Restore, *, reserve: bool = False
    ) -> Capacity | None:
        if admission is None:
            return None
        return admission.reserve_external_boundary_checkpoint(
            restore.request_id, restore.selected_tokens, reserve_admission=reserve
        )

    def _refuse(
        self, restore: Restore, capacity: Capacity | None, now: float, behind: Restore | None = None
    ) -> None:
        detail = "the engine has no blocks for it yet"
        if capacity:
            detail = f"{capacity.free_blocks} blocks free, {capacity.needed_blocks} needed"
            restore.confirmed = False  # only the admission API can tell when room appears
        if behind:
            detail += f"; request {behind.request_id!r} goes first"
        else:
            self._pass.short_of_blocks = True
        self._waits.wait(restore, Cause.GPU_CAPACITY, detail, now)

    def _unreserve(self, restore: Restore, now: float) -> None:
        self._release_blocks(restore)
        self._refuse(restore, None, now)

    def _release_blocks(self, restore: Restore) -> None:
        restore.offered_tokens = 0
        if admission := self._admission or self._shadow:
            admission.release_external_boundary_admission(restore.request_id)

    def _end(self, restore: Restore, state: State) -> None:
        del self._restores[restore.request_id]
        self._release_blocks(restore)
        # A copy in flight keeps the lease, and one that succeeded has released it.
        if restore.state not in (State.COPYING, State.READY):
            self._lookups.release(restore)
        restore.move(state)

    def _account(self, restore: Restore) -> None:
        cached_tokens = restore.local_tokens + restore.restored_tokens
        lost_tokens = max(restore.lost_tokens - cached_tokens, 0)
        if lost_tokens and restore.gave_up:
            text = (
                f"request {restore.request_id!r} admitted without the restore: {restore.reason} "
                f"({lost_tokens} tokens to recompute, {cached_tokens} from cache)"
            )
            self._outbox.log.append(LogLine(logging.WARNING, text))
        if restore.resumed:
            return
        tokens = self._counters.tokens
        tokens.gpu += restore.local_tokens
        tokens.store += restore.store_tokens
        tokens.host += restore.restored_tokens - restore.store_tokens
        tokens.new += len(restore.prompt.tokens) - cached_tokens - lost_tokens
        if restore.reason:
            self._counters.recomputed[restore.reason] += lost_tokens
