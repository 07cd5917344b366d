"""Finds the directory's rows that a prompt starts with. Call it inside a transaction."""

import bisect
import sqlite3
from collections.abc import Iterator
from dataclasses import dataclass

from kvresume.bridge.keys import Prefixes
from kvresume.bridge.layout import Layout

_ANCHORS_PER_QUERY = 500


@dataclass(frozen=True)
class Match:
    """A row, and how many tokens the prompt has in common with it."""

    number: int
    num_tokens: int


class Search:
    def __init__(
        self, db: sqlite3.Connection, layout: Layout, prefixes: Prefixes, limit_tokens: int
    ) -> None:
        self._db = db
        self._layout = layout
        self._prefixes = prefixes
        self._limit_tokens = limit_tokens
        self._step = step = layout.boundary_tokens
        # Whoever stores a boundary has all the earlier ones, so they can be bisected.
        self.shared_tokens = step * bisect.bisect_left(
            range(step, limit_tokens + 1, step), True, key=lambda end: not self._at_boundary(end)
        )
        """The prompt's last boundary that is stored."""
        self.boundary = self._at_boundary(self.shared_tokens)

    def past_boundary(self) -> Iterator[Match]:
        """The checkpoints that end from the last stored boundary on, longest first."""
        return self._ending_after(range(self.shared_tokens, self.shared_tokens + 1, self._step))

    def candidates(self) -> Iterator[Match]:
        """Where the prompt may resume, longest first. Only manifests tell if a window is whole."""
        yield from self.past_boundary()
        if self.boundary and not self._layout.has_state:
            yield self.boundary
        if not self._layout.resumes_anywhere:
            anchors = range(0, self.shared_tokens, self._step)
            for start in reversed(range(0, len(anchors), _ANCHORS_PER_QUERY)):
                yield from self._ending_after(anchors[start : start + _ANCHORS_PER_QUERY])

    def _at_boundary(self, num_tokens: int) -> Match | None:
        query = "SELECT checkpoint FROM boundaries WHERE key = ?"
        row = self._db.execute(query, (self._prefixes.key(num_tokens),)).fetchone()
        return Match(row[0], num_tokens) if row else None

    def _ending_after(self, anchors: range) -> Iterator[Match]:
        anchor_keys = dict(zip(anchors, self._prefixes.keys(anchors), strict=True))
        last_tokens = min(anchors[-1] + self._step - 1, self._limit_tokens)
        ends = [
            end
            for (end,) in self._db.execute(
                f"""SELECT DISTINCT num_tokens FROM checkpoints
                WHERE anchor IN ({",".join("?" * len(anchors))})
                AND num_tokens BETWEEN ? AND ? AND writer IS NULL ORDER BY 1""",
                (*anchor_keys.values(), anchors[0], last_tokens),
            )
        ]
        for end, key in reversed(list(zip(ends, self._prefixes.keys(ends), strict=True))):
            row = self._db.execute(
                """SELECT number FROM checkpoints WHERE anchor = ? AND num_tokens = ? AND key = ?
                AND writer IS NULL AND kept_tokens = num_tokens AND has_state = ?""",
                (anchor_keys[end - end % self._step], end, key, self._layout.has_state),
            ).fetchone()
            if row:
                yield Match(row[0], end)
