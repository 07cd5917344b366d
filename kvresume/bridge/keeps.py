"""How long clients have asked to keep a conversation."""

import heapq
import math
from collections.abc import Set

from kvresume.bridge.hints import Hints

MAX_NAMED_KEEPS = 16


class Keeps:
    """One conversation's keeps. For the scheduler's thread.

    ``keep_seconds`` lasts until the next turn at most. A named keep, which vLLM's ``kv_hints``
    call a lease, lasts through later turns, until it expires or a request ends it.
    """

    def __init__(self) -> None:
        self._unnamed_until = -math.inf
        self._named_until: dict[str, float] = {}

    def until(self, now: float) -> float:
        """When the last keep expires, or minus infinity if all have."""
        until = max([self._unnamed_until, *self._named_until.values()])
        return until if until > now else -math.inf

    def renew(self, hints: Hints, now: float) -> None:
        """At the end of a turn. A named keep is never shortened."""
        self._unnamed_until = now + hints.keep_seconds
        named = self._named_until
        for name, seconds in hints.retain.items():
            named[name] = max(now + seconds, named.get(name, now))
        longest = heapq.nlargest(MAX_NAMED_KEEPS, named, key=named.__getitem__)
        self._named_until = {name: named[name] for name in longest if named[name] > now}

    def end(self, names: Set[str], now: float) -> set[str]:
        """Returns the names of those that were in force."""
        return {name for name in names if self._named_until.pop(name, now) > now}
