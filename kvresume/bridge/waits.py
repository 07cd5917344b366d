"""Who waits, for what, and who may no longer be overtaken."""

import logging
from typing import Any

from kvresume.bridge.accounting import Counters
from kvresume.bridge.messages import LogLine, Outbox
from kvresume.bridge.states import Cause, Restore, State, Wait

LOG_SECONDS = 30.0


class Waits:
    """A wait lives on its restore and ends with the state, so no exit can leave one behind."""

    def __init__(self, max_wait_seconds: float, outbox: Outbox, counters: Counters) -> None:
        self._max_wait_seconds = max_wait_seconds
        self._outbox = outbox
        self._counters = counters

    def wait(self, restore: Restore, cause: Cause, detail: str, now: float) -> None:
        if restore.state not in (State.WAITING, State.READY):
            restore.move(State.WAITING)
        if restore.first_waited_at is None:
            restore.first_waited_at = now
        if restore.wait is None:
            self._counters.waits += 1
            restore.wait = Wait(cause, since=now, logged_at=now, detail=detail)
            self._log(restore, restore.wait, now)
        else:
            restore.wait.cause, restore.wait.detail = cause, detail

    def would_wait(self, restore: Restore) -> None:
        self._counters.shadow_waits += not restore.would_wait
        restore.would_wait = True

    def remind(self, restore: Restore, now: float) -> None:
        if restore.wait and now - restore.wait.logged_at >= LOG_SECONDS:
            self._log(restore, restore.wait, now)

    def is_overdue(self, restore: Restore, now: float) -> bool:
        since = restore.first_waited_at
        return since is not None and now - since >= self._max_wait_seconds

    def _log(self, restore: Restore, wait: Wait, now: float) -> None:
        wait.logged_at = now
        what = "GPU capacity" if wait.cause is Cause.GPU_CAPACITY else "copies"
        text = (
            f"request {restore.request_id!r} waiting for {what}: {wait.detail} "
            f"({restore.missing_tokens} tokens to restore, {now - wait.since:.0f} s so far)"
        )
        self._outbox.log.append(LogLine(logging.INFO, text))


def describe(restore: Restore, wait: Wait, now: float) -> dict[str, Any]:
    return {
        "request_id": restore.request_id,
        "for": wait.cause,
        "seconds": round(now - wait.since, 3),
        "restore_tokens": restore.missing_tokens,
        "detail": wait.detail,
    }
