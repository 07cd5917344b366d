"""Periodic timers whose cost is that of the ones that are due."""

from collections import OrderedDict
from collections.abc import Iterator

from kvresume.bridge.states import Restore


class Rota:
    def __init__(self, period_seconds: float, max_per_second: float = float("inf")) -> None:
        self._period_seconds = period_seconds
        self._max_per_second = max_per_second
        self._started_at: OrderedDict[Restore, float] = OrderedDict()

    def __iter__(self) -> Iterator[Restore]:
        return iter(self._started_at)

    def restart(self, restore: Restore, now: float) -> None:
        self._started_at[restore] = now
        self._started_at.move_to_end(restore)

    def remove(self, restore: Restore) -> None:
        self._started_at.pop(restore, None)

    def take_due(self, now: float) -> list[Restore]:
        """Their timers start again."""
        period_seconds = max(self._period_seconds, len(self._started_at) / self._max_per_second)
        due = []
        for restore, started_at in self._started_at.items():
            if now - started_at < period_seconds:
                break
            due.append(restore)
        for restore in due:
            self.restart(restore, now)
        return due
