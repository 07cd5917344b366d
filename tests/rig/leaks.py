"""What must be left of the connector's scheduler side when no request is."""

import math
import sqlite3
from contextlib import closing

from tests.rig.faults import eventually

TENANTS = """SELECT coalesce(salt, x''), sum(bytes), sum(kept_tokens - start_tokens)
    FROM checkpoints GROUP BY 1"""


def check_side_is_empty(engine):
    side = engine.side
    assert engine.status["enabled"]
    assert engine.status["waiting"] == []
    bridge = side.bridge
    assert not any((bridge.requests, bridge.saves.pending, bridge.conversations._active))
    # The rest only index those.
    assert not any((bridge.restores.queued, *bridge.restores.by_state.values(), bridge.queue.since))
    questions = bridge._questions
    assert not any((questions.askers, questions._relookups, questions._revalidations))
    assert not any(
        (
            side.pins._saves,
            side.ledger and side.ledger._entries,
            side.progress.prefilling,
            side.resets.restore_blocks.copies,
        )
    )
    service, directory = side.storage.service, side.storage.service._directory
    assert not any((service._asked, service._saves, service._released))
    if directory.health.cause:
        return
    assert not any((directory._writing, directory._holders, directory._released))
    if engine.status["store"]["kind"] != "redis":
        query = "SELECT 1 FROM leases WHERE owner = ?1 UNION SELECT 1 FROM standings WHERE "
        query += "(owner, until) = (?1, ?2)"
        assert not directory.tree._db.execute(query, (directory.tree._owner, math.inf)).fetchall()
        check_directory(directory)


def check_store_was_left(engine):
    """After an internal error: its heartbeat has stopped, and others see nothing of it."""
    storage = engine.side.storage
    eventually(lambda: not any(thread.is_alive() for thread in storage.service.thread._threads))
    if storage.store.kind == "folder":
        query = """SELECT owner FROM leases UNION SELECT owner FROM standings
            UNION SELECT writer FROM checkpoints"""
        with closing(sqlite3.connect(engine.connector.settings.folder / "directory.sqlite")) as db:
            assert (storage.store.owner,) not in db.execute(query).fetchall()


def check_directory(directory):
    """Its sums are right, and no checkpoint has lost what another extends."""
    faults = [
        "SELECT 1 FROM totals WHERE bytes != (SELECT coalesce(sum(bytes), 0) FROM checkpoints)",
        """SELECT 1 FROM checkpoints c WHERE writer IS NULL AND bytes
            != (SELECT coalesce(sum(bytes), 0) FROM objects WHERE checkpoint = c.number)""",
        """SELECT 1 FROM checkpoints c WHERE kept_tokens < shared_tokens OR shared_tokens
            != (SELECT coalesce(max(start_tokens), 0) FROM checkpoints WHERE parent = c.number)""",
        "SELECT 1 FROM checkpoints WHERE parent NOT IN (SELECT number FROM checkpoints)",
        """SELECT 1 FROM boundaries b JOIN checkpoints ON checkpoint = number
            WHERE b.num_tokens > kept_tokens""",
        f"SELECT * FROM tenants EXCEPT {TENANTS}",
        f"{TENANTS} EXCEPT SELECT * FROM tenants",
        "PRAGMA foreign_key_check",
    ]
    assert [query for query in faults if directory.tree._db.execute(query).fetchone()] == []
