"""The admission queue: who waits, since when and for what, as the log tells it."""

import itertools
import logging
from collections import Counter
from collections.abc import Iterator

from kvresume.bridge.accounting import Counters
from kvresume.bridge.admission import Capacity, RestoreAdmission
from kvresume.bridge.outbox import LogLine, Outbox
from kvresume.bridge.restore import UNANSWERED, Cause, Refusal, Restore, Wait

LOG_SECONDS = 30.0
MAX_REMINDED = 30
"""Only the oldest waiters are measured and logged again. The log would leave out any more."""
_AWAITED = {
    Cause.GPU_CAPACITY: "GPU capacity",
    Cause.COPIES: "copies",
    Cause.WARM_SET: "warm conversations",
}


class Queue:
    """For the scheduler's thread. ``waiters.py`` reads it from the status thread."""

    def __init__(
        self, api: RestoreAdmission | None, outbox: Outbox, counters: Counters, *, enforce: bool
    ) -> None:
        self.api = api
        self.enforces = enforce and api is not None
        """If not, decisions are only counted, and the engine alone admits."""
        self._outbox = outbox
        self._counters = counters
        self.since: dict[Restore, float] = {}
        """When each was first refused, oldest first. One whose load fails keeps its place."""
        self.num_passes = 0
        """The passes that have ended, without those for which an earlier one stood."""

    def oldest(self, count: int) -> Iterator[Restore]:
        return itertools.islice(self.since, count)

    def measure(self, restore: Restore, *, reserve: bool = False) -> Capacity | None:
        if self.api is None:
            return None
        return self.api.reserve_external_boundary_checkpoint(
            restore.request.id, restore.selected_tokens, reserve_admission=reserve
        )

    def wait(
        self,
        restore: Restore,
        refusal: Refusal,
        detail: str,
        now: float,
        capacity: Capacity | None = None,
    ) -> None:
        """Start or update a wait. It lives on the restore, and ends when that moves on."""
        self.since.setdefault(restore, now)
        if restore.state in UNANSWERED:
            return
        wait = restore.wait
        if wait is None or wait.refusal.cause is not refusal.cause:
            text = f"for {_AWAITED[refusal.cause]}: {detail}"
            self._outbox.explain(restore.request.record.note, now, "wait", text)
        if wait is None:
            self._counters.waits += 1
            restore.wait = wait = Wait(refusal, detail, since=now, logged_at=now)
            self.log(restore, wait, now)
        wait.refusal, wait.detail, wait.pass_number = refusal, detail, self.num_passes + 1
        wait.needed_blocks = capacity.needed_blocks if capacity else None

    def due_for_log(self, now: float) -> list[tuple[Restore, Wait]]:
        limit, oldest = now - LOG_SECONDS, self.oldest(MAX_REMINDED)
        return [(one, wait) for one in oldest if (wait := one.wait) and wait.logged_at <= limit]

    def log(self, restore: Restore, wait: Wait, now: float) -> None:
        wait.logged_at, awaited = now, _AWAITED[wait.refusal.cause]
        text = (
            f"request {restore.request.id!r} waiting for {awaited}: {wait.detail} "
            f"({restore.missing_tokens} tokens to restore, {now - wait.since:.0f} s so far)"
        )
        kind = "waiting" if now == wait.since else "still waiting"
        self._outbox.log.append(LogLine(logging.INFO, kind, text))

    def num_waiting(self) -> Counter[Cause]:
        return Counter(restore.wait.refusal.cause for restore in self.since if restore.wait)
