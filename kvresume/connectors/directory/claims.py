"""Which checkpoints each conversation needs, and when it is due."""

import math
import sqlite3
import sys
import threading
from collections.abc import Callable

from kvresume.bridge.messages import Claim, Expect, Forget, Phase
from kvresume.connectors.directory.schema import transaction

RANK = "due + iif(is_idle, 2 * max(:now - due, 0), 0) + doubt_seconds"
"""``Expect.rank`` of a row of ``standings``."""
IS_KEPT = "kept_until > :now"
OWNER_CHECK_SECONDS = 10.0


class Claims:
    def __init__(
        self,
        db: sqlite3.Connection,
        owner: str,
        is_alive: Callable[[str], bool],
        *,
        running_is_spare: bool,
    ) -> None:
        """With ``running_is_spare``, a conversation that is on the GPU ranks behind all others."""
        self._db = db
        self._owner = owner
        self._is_alive = is_alive
        self._owners_checked_at = -math.inf
        self._running_is_spare = running_is_spare
        self._lock = threading.Lock()
        self._news: dict[int, Expect | Forget] = {}
        self._written: set[int] = set()

    def note(self, news: Expect | Forget) -> None:
        """From any thread. However long SQLite is stuck, a conversation has one entry at most."""
        with self._lock:
            if isinstance(news, Expect) or news.conversation in self._written:
                self._news[news.conversation] = news
            else:
                self._news.pop(news.conversation, None)

    def catch_up(self) -> None:
        """Write what was noted, in a transaction of its own. If that fails, it stays noted."""
        with self._lock:
            batch = dict(self._news)
            self._written.update(batch)
        if not batch:
            return
        with transaction(self._db):
            for news in batch.values():
                self._write(news)
        with self._lock:
            for conversation, news in batch.items():
                if self._news[conversation] is news:
                    del self._news[conversation]
                    self._written -= {conversation} if isinstance(news, Forget) else set()

    def expire(self, now: float) -> None:
        self._db.execute("DELETE FROM standings WHERE until < ?", (now,))

    def forget_dead_engines(self, now: float) -> None:
        """Their requests never end, so would outrank everyone. In a transaction of its own."""
        if now - self._owners_checked_at < OWNER_CHECK_SECONDS:
            return
        self._owners_checked_at = now
        with transaction(self._db):
            owners = self._db.execute("SELECT owner FROM leases UNION SELECT owner FROM standings")
            dead = [row for row in owners if not self._is_alive(row[0])]
            self._db.executemany("DELETE FROM leases WHERE owner = ?", dead)
            self._db.executemany("DELETE FROM standings WHERE owner = ?", dead)

    def rank(self, claim: Claim, now: float) -> float:
        row = self._db.execute(
            f"""SELECT iif({IS_KEPT}, -9e999, {RANK}) FROM standings
            WHERE (owner, conversation) = (:owner, :conversation)""",
            {"owner": self._owner, "conversation": claim.conversation, "now": now},
        ).fetchone()
        return row[0] if row else math.inf

    def add(self, claim: Claim, number: int, *, is_own: bool, is_whole: bool) -> None:
        """``is_own`` if the conversation saved it, and ``is_whole`` if it reaches its end."""
        action = "UPDATE SET turn = max(turn, excluded.turn)" if is_own else "NOTHING"
        self._db.execute(
            f"""INSERT INTO claims SELECT owner, conversation, ?, ?, ?, ? FROM standings
            WHERE (owner, conversation) = (?, ?) ON CONFLICT DO {action}""",
            (number, claim.turn, is_own, is_whole, self._owner, claim.conversation),
        )

    def supersede(self, conversation: int, before_turn: int) -> None:
        """End its claims of earlier turns. What it saved then is dead, unless others need it."""
        rows = self._db.execute(
            """DELETE FROM claims WHERE (owner, conversation) = (?, ?) AND turn < ?
            RETURNING checkpoint, is_own""",
            (self._owner, conversation, before_turn),
        ).fetchall()
        self._db.executemany(
            """UPDATE checkpoints SET is_dead = 1
            WHERE number = ? AND NOT EXISTS (SELECT 1 FROM claims WHERE checkpoint = number)""",
            [(number,) for number, is_own in rows if is_own],
        )

    def _write(self, news: Expect | Forget) -> None:
        key = self._owner, news.conversation
        if isinstance(news, Forget):
            if news.has_ended:
                self.supersede(news.conversation, sys.maxsize)
            self._db.execute("DELETE FROM standings WHERE (owner, conversation) = (?, ?)", key)
            return
        due = math.inf if self._running_is_spare and news.phase is Phase.RUNNING else news.due
        self._db.execute(
            """INSERT INTO standings VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7) ON CONFLICT DO
            UPDATE SET (is_idle, due, doubt_seconds, until, kept_until) = (?3, ?4, ?5, ?6, ?7)""",
            (*key, news.phase is Phase.IDLE, due, news.doubt_seconds, news.until, news.kept_until),
        )
