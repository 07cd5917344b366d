"""What each tenant has in a rank's host memory, and which of them hold more than their share."""

import math
from collections import OrderedDict
from dataclasses import dataclass, field

from kvresume.bridge.shares import IDLE_SECONDS, MAX_SHARES, Use, exceeded_shares

_RECOUNTS = 256
"""How often the largest tenants are sought anew, while all of the memory is replaced once."""


@dataclass(eq=False)
class Tenant:
    key: bytes
    conversations: dict[int, None] = field(default_factory=dict)
    object_bytes: dict[bytes, int] = field(default_factory=dict)
    size_bytes: int = 0
    unwanted: OrderedDict[bytes, None] = field(default_factory=OrderedDict)
    """Its part of the policy's unwanted objects, in the same order."""
    longest_objects: int = 0
    longest_at: float = -math.inf

    def note_conversation(self, num_objects: int, at: float) -> None:
        if num_objects >= self.longest_objects or at > self.longest_at + IDLE_SECONDS:
            self.longest_objects, self.longest_at = num_objects, at

    def use(self, more_bytes: int) -> Use:
        longest_bytes = self.size_bytes * self.longest_objects // max(len(self.object_bytes), 1)
        return Use(self.size_bytes + more_bytes, longest_bytes)


class HostTenants:
    """A tenant lasts while it has a conversation or an object. ``HostMemory``'s lock guards it."""

    def __init__(self, cap_bytes: float) -> None:
        self._cap_bytes = cap_bytes
        self._tenants: dict[bytes, Tenant] = {}
        self.owners: dict[bytes, Tenant] = {}
        self.nobody = Tenant(b"nobody")
        """It has the objects whose conversation was forgotten before they came, and no share."""
        self._total_bytes = 0
        self._largest: list[Tenant] = []
        self._bytes_to_recount = 0

    def join(self, key: bytes, conversation: int) -> Tenant:
        tenant = self._tenants[key] = self._tenants.get(key) or Tenant(key)
        tenant.conversations[conversation] = None
        return tenant

    def leave(self, tenant: Tenant, conversation: int) -> None:
        del tenant.conversations[conversation]
        self._drop_if_empty(tenant)

    def add(self, tenant: Tenant, object_id: bytes, size_bytes: int) -> None:
        """Call neither this nor ``remove`` for an object that is among the unwanted."""
        self.remove(object_id)
        self.owners[object_id], tenant.object_bytes[object_id] = tenant, size_bytes
        tenant.size_bytes += size_bytes
        self._total_bytes += size_bytes
        self._bytes_to_recount -= size_bytes

    def remove(self, object_id: bytes) -> None:
        if tenant := self.owners.pop(object_id, None):
            size_bytes = tenant.object_bytes.pop(object_id)
            tenant.size_bytes -= size_bytes
            self._total_bytes -= size_bytes
            self._bytes_to_recount -= size_bytes
            self._drop_if_empty(tenant)

    def over_share(self, taker: Tenant | None, size_bytes: int) -> list[Tenant]:
        """Who should make room for an object of ``taker``'s in full memory, largest first."""
        if len(self._tenants) < 2:
            return []
        total_bytes = self._total_bytes
        if self._bytes_to_recount <= 0:
            self._bytes_to_recount = total_bytes // _RECOUNTS
            least_bytes = total_bytes // (2 * MAX_SHARES)
            self._largest = [one for one in self._tenants.values() if one.size_bytes > least_bytes]
        uses = {one: one.use(size_bytes * (one is taker)) for one in self._largest}
        shares = exceeded_shares(uses, total_bytes + size_bytes, total_bytes, self._cap_bytes)
        return sorted(shares, key=uses.__getitem__, reverse=True)

    def _drop_if_empty(self, tenant: Tenant) -> None:
        if not (tenant.conversations or tenant.object_bytes or tenant is self.nobody):
            del self._tenants[tenant.key]
