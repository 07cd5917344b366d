"""What each tenant holds in the SQLite directory. Triggers keep the table ``tenants`` current."""

import math
import sqlite3

from kvresume.bridge.shares import MAX_SHARES, Use, exceeded_shares

UNSALTED = b""
"""The tenant of the requests that have no salt. Every other tenant is its salt's digest."""


def tenant_bytes(db: sqlite3.Connection, tenant: bytes) -> int:
    row = db.execute("SELECT bytes FROM tenants WHERE salt = ?", (tenant,)).fetchone()
    return int(row[0]) if row else 0


def tenants_over_share(
    db: sqlite3.Connection, excess_bytes: float, cap_bytes: float = math.inf
) -> dict[bytes, int]:
    """Their shares, largest tenant first, in a store that must lose ``excess_bytes``."""
    (total_bytes,) = db.execute("SELECT bytes FROM totals").fetchone()
    room_bytes = int(max(total_bytes - excess_bytes, 0))
    rows = db.execute(
        """SELECT salt, bytes, tokens,
            (SELECT max(kept_tokens) FROM checkpoints c WHERE c.salt IS nullif(t.salt, x''))
        FROM tenants t WHERE bytes > ? AND bytes < ? ORDER BY bytes DESC, salt DESC LIMIT ?""",
        (min(room_bytes // MAX_SHARES, cap_bytes), total_bytes, MAX_SHARES),
    )
    uses = {
        tenant: Use(size_bytes, int(size_bytes * ((longest_tokens or 0) / max(num_tokens, 1))))
        for tenant, size_bytes, num_tokens, longest_tokens in rows
    }
    return exceeded_shares(uses, total_bytes, room_bytes, cap_bytes)
