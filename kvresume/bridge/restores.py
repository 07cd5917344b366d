"""Decides when each request may take blocks, and what is copied into them."""

import itertools
import logging
from collections.abc import Iterator, Sequence
from typing import Any

from kvresume.bridge.accounting import Counters, Reason
from kvresume.bridge.admission import Capacity, RestoreAdmission
from kvresume.bridge.keys import Prompt
from kvresume.bridge.layout import Layout
from kvresume.bridge.lookups import Lookups
from kvresume.bridge.messages import Drop, Load, Loaded, LogLine, Outbox, Segment
from kvresume.bridge.states import Cause, Restore, State, Wait

MAX_COPIES = 16
WAIT_LOG_SECONDS = 30.0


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
        outbox: Outbox,
        counters: Counters,
        *,
        enforce: bool,
        max_wait_seconds: float,
    ) -> None:
        self._layout = layout
        self._admission = admission if enforce else None
        self._shadow = None if enforce else admission
        self._lookups = lookups
        self._outbox = outbox
        self._counters = counters
        self._max_wait_seconds = max_wait_seconds
        self._holders = itertools.count()
        self._restores: dict[str, Restore] = {}
        self._copies: dict[str, Restore] = {}  # a cancelled request stays until its copy ends
        self._kept_for: Restore | None = None  # the overdue waiter that was refused in this pass
        self._confirming = False  # a waiter with room, earlier in this pass, is being revalidated

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._restores

    def __len__(self) -> int:
        return len(self._restores)

    @property
    def num_copies(self) -> int:
        return len(self._copies)

    @property
    def any_held_back(self) -> bool:
        """Some request waits for neither the directory nor its own copy."""
        busy = (State.LOOKING_UP, State.COPYING)
        return any(restore.state not in busy for restore in self._restores.values())

    def begin(
        self, request_id: str, prompt: Prompt, now: float, *, look_up: bool, resumed: bool
    ) -> None:
        restore = Restore(request_id, next(self._holders), prompt, len(prompt.tokens) - 1, resumed)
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
        if restore.state is State.RESERVED and not restore.needs_copy:
            self._unreserve(restore, now)
        if restore.needs_copy and restore.state is not State.RESERVED:
            self._try_to_reserve(restore, now)
        if not restore.needs_copy:
            return 0 if self._may_compute(restore, now) else None
        if restore.state is not State.RESERVED or (
            self._admission and not self._admission.external_boundary_admission_ready(request_id)
        ):
            return None
        restore.offered_tokens = restore.selected_tokens - local_tokens
        return restore.offered_tokens

    def start_copy(
        self, request_id: str, block_ids: Sequence[Sequence[int]], num_tokens: int
    ) -> None:
        """The engine has allocated blocks for ``num_tokens`` of the offer, and waits for them."""
        restore = self._restores[request_id]
        assert 0 < num_tokens <= restore.offered_tokens
        restore.restored_tokens, restore.offered_tokens, restore.loads = num_tokens, 0, []
        segments = list(self._segments(restore, block_ids))
        restore.move(State.COPYING)
        self._lookups.close_question(restore)
        self._copies[request_id] = restore
        self._outbox.workers.append(Load(request_id, segments))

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
            restore.give_up(reason)
            # A store that is failing rather than damaged would fail a shorter checkpoint too.
            # Without a reservation, the engine may never find blocks for a second load.
            restore.max_tokens = damaged.start_tokens if damaged and self._admission else 0
            restore.restored_tokens, restore.loads = 0, []
            self._release_blocks(restore)
            self._lookups.fall_back(restore, reason, now)

    def admitted(self, request_id: str) -> Restore:
        restore = self._restores[request_id]
        if restore.state is State.READY:
            self._end(restore, State.ADMITTED)
        else:
            if restore.needs_copy:
                restore.give_up(Reason.ENGINE_DECLINED)
            local_hit = restore.local_tokens >= max(restore.selected_tokens, restore.lost_tokens, 1)
            self._end(restore, State.LOCAL_HIT if local_hit else State.COMPUTED)
        self._account(restore)
        return restore

    def cancel(self, request_id: str) -> None:
        self._end(self._restores[request_id], State.CANCELLED)

    def tick(self, now: float) -> None:
        """Run the timers. The engine doesn't poll at all while its run slots are full."""
        for restore in self._restores.values():
            self._lookups.tick(restore, now)

    def end_pass(self, now: float) -> None:
        self._kept_for, self._confirming = None, False
        for restore in self._restores.values():
            if restore.state is State.RESERVED and restore.offered_tokens:
                self._unreserve(restore, now)
            if restore.wait and now - restore.wait.logged_at >= WAIT_LOG_SECONDS:
                self._log_wait(restore, restore.wait, now)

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
        return [
            {
                "request_id": restore.request_id,
                "for": wait.cause,
                "seconds": round(now - wait.since, 3),
                "restore_tokens": max(restore.selected_tokens - restore.local_tokens, 0),
                "detail": wait.detail,
            }
            for restore in list(self._restores.values())
            if (wait := restore.wait)
        ]

    def _try_to_reserve(self, restore: Restore, now: float) -> None:
        capacity = self._measure(self._admission, restore)
        if capacity and not capacity.fits_empty_pool:
            restore.give_up(Reason.LARGER_THAN_POOL)
            self._lookups.release(restore)
        elif self._kept_for or (capacity and not capacity.granted):
            self._refuse(restore, capacity, now)
        elif len(self._copies) >= MAX_COPIES:
            restore.confirmed = False
            detail = f"{len(self._copies)} in flight, of at most {MAX_COPIES}"
            self._wait(restore, Cause.COPIES, detail, now)
        elif not restore.confirmed:
            # The room stays its own for the round trip, or it would lose it every time.
            self._confirming = True
            self._lookups.revalidate(restore, now)
        elif not self._confirming:
            capacity = self._measure(self._admission, restore, reserve=True)
            if capacity and not capacity.granted:
                self._refuse(restore, capacity, now)
                return
            shadow = self._measure(self._shadow, restore, reserve=True)
            if shadow and not shadow.granted:
                self._would_wait(restore)
            self._lookups.close_question(restore)
            restore.move(State.RESERVED)

    def _may_compute(self, restore: Restore, now: float) -> bool:
        admission, shadow = self._admission, self._shadow
        if shadow and not shadow.can_admit_external_boundary_request(restore.request_id):
            self._would_wait(restore)
        if admission is None:
            return True
        if not self._kept_for and admission.can_admit_external_boundary_request(restore.request_id):
            return not self._confirming
        if restore.state is not State.LOOKING_UP:
            self._refuse(restore, self._measure(admission, restore), now)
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

    def _refuse(self, restore: Restore, capacity: Capacity | None, now: float) -> None:
        assert capacity
        restore.confirmed = False
        detail = f"{capacity.free_blocks} blocks free, {capacity.needed_blocks} needed"
        if self._kept_for:
            detail += f"; room is kept for request {self._kept_for.request_id!r}"
        self._wait(restore, Cause.GPU_CAPACITY, detail, now)

    def _would_wait(self, restore: Restore) -> None:
        self._counters.shadow_waits += not restore.would_wait
        restore.would_wait = True

    def _unreserve(self, restore: Restore, now: float) -> None:
        self._release_blocks(restore)
        self._wait(restore, Cause.GPU_CAPACITY, "the engine has no blocks for it yet", now)

    def _release_blocks(self, restore: Restore) -> None:
        restore.offered_tokens = 0
        if admission := self._admission or self._shadow:
            admission.release_external_boundary_admission(restore.request_id)

    def _wait(self, restore: Restore, cause: Cause, detail: str, now: float) -> None:
        if restore.state is not State.WAITING:
            restore.move(State.WAITING)
        if restore.first_waited_at is None:
            restore.first_waited_at = now
        if restore.wait is None:
            self._counters.waits += 1
            restore.wait = Wait(cause, since=now, logged_at=now, detail=detail)
            self._log_wait(restore, restore.wait, now)
        else:
            restore.wait.cause, restore.wait.detail = cause, detail
        overdue = now - restore.first_waited_at >= self._max_wait_seconds
        if overdue and self._admission and not self._kept_for:
            self._kept_for = restore

    def _log_wait(self, restore: Restore, wait: Wait, now: float) -> None:
        wait.logged_at = now
        what = "GPU capacity" if wait.cause is Cause.GPU_CAPACITY else "copies"
        num_tokens = max(restore.selected_tokens - restore.local_tokens, 0)
        self._log(
            logging.INFO,
            restore,
            f"waiting for {what}: {wait.detail} "
            f"({num_tokens} tokens to restore, {now - wait.since:.0f} s so far)",
        )

    def _segments(self, restore: Restore, block_ids: Sequence[Sequence[int]]) -> Iterator[Segment]:
        assert restore.checkpoint
        end_tokens = restore.local_tokens + restore.restored_tokens
        for manifest, start, end in restore.checkpoint.spans(restore.local_tokens, end_tokens):
            for index, group in enumerate(manifest.groups):
                blocks = self._layout.blocks(index, start, end)
                own = slice(blocks.start - group.first_block, blocks.stop - group.first_block)
                edges = [start, *self._layout.page_ends(index, start, end)]
                yield Segment(
                    manifest.id,
                    index,
                    block_ids=[block_ids[index][block] for block in blocks],
                    pages=[pages[own] for pages in group.ranks],
                    page_tokens=[after - before for before, after in itertools.pairwise(edges)],
                )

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
            self._log(
                logging.WARNING,
                restore,
                f"admitted without the restore: {restore.reason} "
                f"({lost_tokens} tokens to recompute, {cached_tokens} from cache)",
            )
        if restore.resumed:
            return
        store_tokens = max((load.store_tokens for load in restore.loads), default=0)
        tokens = self._counters.tokens
        tokens.gpu += restore.local_tokens
        tokens.store += store_tokens
        tokens.host += restore.restored_tokens - store_tokens
        tokens.new += len(restore.prompt.tokens) - cached_tokens - lost_tokens
        if restore.reason:
            self._counters.recomputed[restore.reason] += lost_tokens

    def _log(self, level: int, restore: Restore, text: str) -> None:
        self._outbox.log.append(LogLine(level, f"request {restore.request_id!r} {text}"))
