"""Who waits for what, as the log and the status tell it."""

import logging
from collections.abc import Iterable
from typing import Any

from kvresume.bridge.accounting import Counters
from kvresume.bridge.messages import LogLine, Outbox
from kvresume.bridge.rota import Rota
from kvresume.bridge.states import Cause, Restore, State, Wait

LOG_SECONDS = 30.0
_AWAITED = {
    Cause.GPU_CAPACITY: "GPU capacity",
    Cause.COPIES: "copies",
    Cause.WARM_SET: "warm conversations",
}


class Waits:
    """A wait lives on its restore and ends with the state, so no exit can leave one behind."""

    def __init__(self, outbox: Outbox, counters: Counters) -> None:
        self._outbox = outbox
        self._counters = counters
        self._reminders = Rota(LOG_SECONDS)

    def __len__(self) -> int:
        return len(list(self._reminders))

    def wait(self, restore: Restore, cause: Cause, detail: str, now: float) -> None:
        if restore.state not in (State.WAITING, State.READY):
            restore.move(State.WAITING)
        if restore.wait is None or restore.wait.cause is not cause:
            restore.record.note(now, "wait", f"for {_AWAITED[cause]}: {detail}")
        if restore.wait is None:
            self._counters.waits += 1
            restore.wait = Wait(cause, since=now, detail=detail)
            self._reminders.restart(restore, now)
            self.log(restore, restore.wait, now)
        else:
            restore.wait.cause, restore.wait.detail = cause, detail

    def forget(self, restore: Restore) -> None:
        self._reminders.remove(restore)

    def due(self, now: float, among: Iterable[Restore]) -> list[tuple[Restore, Wait]]:
        """The waits to ``log`` again."""
        due = set(self._reminders.take_due(now))
        return [(one, one.wait) for one in among if one in due and one.wait] if due else []

    def log(self, restore: Restore, wait: Wait, now: float) -> None:
        text = (
            f"request {restore.request_id!r} waiting for {_AWAITED[wait.cause]}: {wait.detail} "
            f"({restore.missing_tokens} tokens to restore, {now - wait.since:.0f} s so far)"
        )
        kind = "waiting" if now == wait.since else "still waiting"
        self._outbox.log.append(LogLine(logging.INFO, kind, text))


def describe(restore: Restore, wait: Wait, now: float) -> dict[str, Any]:
    return {
        "request_id": restore.request_id,
        "for": wait.cause,
        "seconds": round(now - wait.since, 3),
        "restore_tokens": restore.missing_tokens,
        "detail": wait.detail,
    }
