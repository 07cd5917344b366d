"""What must be left of the connector's scheduler side when no request is."""

import math


def check_side_is_empty(engine):
    side = engine.side
    assert engine.status["enabled"]
    assert engine.status["waiting"] == []
    assert not any(map(len, (side.pins, side.saves, side.restores, side._requests, side.prefills)))
    assert not any(map(len, (side.checkpoints, side.lookups, side.line, side.line._waits)))
    assert not side.ledger
    assert side.restores.num_copies == side.conversations.num_active == 0
    service, directory = side.service, side.service._directory
    assert not any((service._questions, service._leased, service._saves, service._tasks))
    query = "SELECT 1 FROM leases WHERE owner = ?1 UNION SELECT 1 FROM standings WHERE "
    rows = directory._db.execute(query + "(owner, until) = (?1, ?2)", (directory._owner, math.inf))
    assert not rows.fetchall()
    assert not directory._writing
