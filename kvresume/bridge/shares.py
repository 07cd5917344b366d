"""Each tenant's fair share of a tier that is short of room. A tenant is one ``cache_salt``.

The room is divided max-min, with two exceptions for clients that give each conversation or request
a salt of its own. Such salts would otherwise be evicted by their size, and not by when they are due
back, and would between them squeeze any real tenant down to one conversation.

- A tenant always has an allowance of one conversation and a little more.
- All tenants that are within their allowance count as one, and have no shares of their own.

So only a few tenants ever have a share. ``redis/shares.lua`` has the same rules.
"""

import math
from collections.abc import Hashable, Mapping
from typing import NamedTuple, TypeVar

T = TypeVar("T", bound=Hashable)
MAX_SHARES = 32
"""An allowance is at least this part of the room, so only this many tenants need looking at."""
IDLE_SECONDS = 3600.0
"""A share doesn't protect what has been unused for longer, so a tenant that has left loses it."""


class Use(NamedTuple):
    """What a tenant holds, in the unit of the room."""

    size: int
    longest_size: int
    """The part of that which its longest conversation takes."""


def exceeded_shares(
    uses: Mapping[T, Use], total_size: int, room_size: int, cap_size: float = math.inf
) -> dict[T, int]:
    """The share of each tenant that holds more than that, in the order of ``uses``.

    ``uses`` needs only the largest tenants. ``total_size`` is what all tenants hold.
    """
    allowances = {
        tenant: min(use.longest_size + room_size // MAX_SHARES, room_size * 3 // 4)
        for tenant, use in uses.items()
    }
    large = [use.size for tenant, use in uses.items() if use.size > allowances[tenant]]
    level = _level([*(min(size, cap_size) for size in large), total_size - sum(large)], room_size)
    shares = {tenant: min(max(level, allowances[tenant]), cap_size) for tenant in uses}
    return {tenant: int(share) for tenant, share in shares.items() if uses[tenant].size > share}


def _level(demands: list[float], room_size: float) -> float:
    """The size to which the largest demands must be cut for all to fit."""
    for num_left, demand in zip(range(len(demands), 0, -1), sorted(demands), strict=True):
        if demand * num_left > room_size:
            return room_size // num_left
        room_size -= demand
    return math.inf
