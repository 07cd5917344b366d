"""The host cache policy: which of the store's objects a rank evicts, and which it prefetches."""

import math
from collections import OrderedDict
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import filterfalse, islice

from kvresume.bridge.host_tenants import HostTenants, Tenant
from kvresume.bridge.manifest import Extent
from kvresume.bridge.messages import Expect, Phase
from kvresume.bridge.shares import IDLE_SECONDS

RECENT_TURNS = 8
"""If none of this many turns needed a load, the GPU holds everyone and nothing is prefetched."""
MAX_BATCH_OBJECTS = 64
_DEAD = -math.inf


@dataclass(eq=False)
class _WorkingSet:
    """The objects that one conversation would resume from."""

    expect: Expect
    tenant: Tenant
    extents: dict[bytes, Extent] = field(default_factory=dict)
    evictable: dict[bytes, None] = field(default_factory=dict)
    """Its objects in the order of their last use, which goes from prefix to tail."""
    absent: dict[bytes, None] = field(default_factory=dict)
    prefetches: bool = False

    def eviction_score(self, now: float) -> float:
        # A running conversation is on the GPU as well as in the store.
        return math.inf if self.expect.phase is Phase.RUNNING else self.expect.eviction_score(now)


class HostCachePolicy:
    """An object belongs to the last conversation that named it. ``HostMemory``'s lock guards it."""

    def __init__(self, tenant_cap_bytes: float) -> None:
        self._tenants = HostTenants(tenant_cap_bytes)
        self._conversations: dict[int, _WorkingSet] = {}
        self._by_object: dict[bytes, _WorkingSet] = {}
        self._unwanted: OrderedDict[bytes, float] = OrderedDict()
        """The objects that no conversation is expected to need, and since when."""
        self._turns_since_load = RECENT_TURNS

    def __contains__(self, object_id: bytes) -> bool:
        return object_id in self._by_object

    # Updates from the scheduler.

    def expect(self, expect: Expect) -> None:
        if (entry := self._conversations.get(expect.conversation)) is None:
            tenant = self._tenants.join(expect.tenant, expect.conversation)
            entry = self._conversations[expect.conversation] = _WorkingSet(expect, tenant)
        entry.expect = expect
        if expect.phase is Phase.RUNNING:
            self._turns_since_load += 1
            entry.prefetches = False
        elif expect.phase is Phase.IDLE:
            entry.prefetches = self._turns_since_load < RECENT_TURNS

    def forget(self, conversation: int, *, has_ended: bool) -> None:
        if entry := self._conversations.pop(conversation, None):
            evictable = entry.evictable if has_ended else reversed(entry.evictable)
            self._unwant(evictable, _DEAD if has_ended else entry.expect.due)
            for object_id in entry.extents:
                del self._by_object[object_id]
            self._tenants.leave(entry.tenant, conversation)

    def keep(
        self, conversation: int, extents: Mapping[bytes, Extent], present: Container[bytes]
    ) -> None:
        """Make these the conversation's objects. Its earlier ones are evicted first.

        A step waits for this, so only objects that change conversations get a loop in Python.
        """
        if (entry := self._conversations.get(conversation)) is None:
            return
        self._unwant(filterfalse(extents.__contains__, entry.evictable), _DEAD)
        for object_id in filterfalse(extents.__contains__, entry.extents):
            del self._by_object[object_id]
        for object_id in filterfalse(entry.extents.__contains__, extents):
            if self.withdraw(object_id):
                entry.evictable[object_id] = None
            self.remove(object_id)
            self._by_object[object_id] = entry
            if object_id in present:
                self._tenants.add(entry.tenant, object_id, extents[object_id].object_bytes)
        entry.extents = dict(extents)
        entry.tenant.note_conversation(len(extents), entry.expect.due)
        entry.evictable = dict.fromkeys(filter(entry.evictable.__contains__, extents))
        entry.absent = dict.fromkeys(filterfalse(present.__contains__, extents))
        entry.prefetches = entry.expect.phase is Phase.WAITING

    def loading(self, conversation: int, *, only_tails: bool) -> None:
        if not only_tails:  # a tail is loaded even when the GPU has room for everyone
            self._turns_since_load = 0
        if entry := self._conversations.get(conversation):
            entry.prefetches = False

    # An object's life.

    def add(self, conversation: int, object_id: bytes, extent: Extent) -> None:
        if entry := self._conversations.get(conversation):
            entry.extents[object_id] = extent
            self._by_object[object_id] = entry
            entry.tenant.note_conversation(len(entry.extents), entry.expect.due)

    def listed(self, object_id: bytes, size_bytes: int) -> None:
        """The object has room, and counts for its conversation's tenant until ``unlisted``."""
        if entry := self._by_object.get(object_id):
            self._tenants.add(entry.tenant, object_id, size_bytes)

    def unlisted(self, object_id: bytes) -> None:
        """Call this only for an object that isn't on offer."""
        self._tenants.remove(object_id)

    def offer(self, object_id: bytes, size_bytes: int, now: float) -> None:
        """Allow the object to be evicted."""
        if entry := self._by_object.get(object_id):
            entry.evictable[object_id] = None
            return
        if object_id not in self._tenants.owners:
            self._tenants.add(self._tenants.nobody, object_id, size_bytes)
        self._unwant([object_id], now)

    def withdraw(self, object_id: bytes) -> bool:
        """Keep an object in use from eviction and prefetch. Returns whether it was evictable."""
        entry = self._by_object.get(object_id)
        if entry:
            entry.absent.pop(object_id, None)
            was_offered = object_id in entry.evictable
            entry.evictable.pop(object_id, None)
        elif was_offered := object_id in self._unwanted:
            del self._unwanted[object_id], self._tenants.owners[object_id].unwanted[object_id]
        return was_offered

    def remove(self, object_id: bytes) -> None:
        self.withdraw(object_id)
        if entry := self._by_object.pop(object_id, None):
            del entry.extents[object_id]

    # The choices.

    def evict(
        self,
        now: float,
        min_score: float,
        for_id: bytes,
        size_bytes: int,
        conversation: int | None = None,
    ) -> bytes | None:
        """Pick an object to make room for another, from a tenant over its share if there is one.

        A prefetch has a ``min_score``, and takes no more than its tenant's share. A save or a
        restore needs its room, so it takes from anyone once its tenant has nothing to evict.
        """
        entry = (
            self._by_object.get(for_id)
            if conversation is None
            else self._conversations.get(conversation)
        )
        taker = entry.tenant if entry else None
        over_share = self._tenants.over_share(taker, size_bytes)
        if over_share and next(iter(self._unwanted.values()), now) < now - IDLE_SECONDS:
            return self._victim(now, min_score, None)
        for tenant in over_share:
            object_id = self._victim(now, min_score, tenant)
            if object_id is not None or (tenant is taker and min_score > -math.inf):
                return object_id
        return self._victim(now, min_score, None)

    def next_absent(self, now: float) -> tuple[float, dict[bytes, Extent]] | None:
        """The lowest score of a conversation that lacks objects, and its next batch of those."""
        self._expire(now)
        entry = min(self.lacking(), key=lambda one: one.eviction_score(now), default=None)
        if entry is None:
            return None
        object_ids = islice(entry.absent, MAX_BATCH_OBJECTS)
        return entry.eviction_score(now), {one: entry.extents[one] for one in object_ids}

    def lacking(self) -> Iterator[_WorkingSet]:
        """The conversations that have objects to prefetch."""
        return (one for one in self._conversations.values() if one.prefetches and one.absent)

    def _victim(self, now: float, min_score: float, tenant: Tenant | None) -> bytes | None:
        """An unwanted object, or else the highest-scoring conversation's tail. None is anyone."""
        unwanted = tenant.unwanted if tenant else self._unwanted
        if not unwanted:
            self._expire(now)
        if unwanted:
            self.withdraw(object_id := next(iter(unwanted)))
            return object_id
        entries: Iterable[_WorkingSet] = self._conversations.values()
        if tenant:
            entries = map(self._conversations.__getitem__, tenant.conversations)
        candidates = (
            one for one in entries if one.evictable and one.expect.eviction_score(now) > min_score
        )
        entry = max(candidates, key=lambda one: one.eviction_score(now), default=None)
        if entry is None:
            return None
        object_id, _ = entry.evictable.popitem()
        entry.absent[object_id] = None
        return object_id

    def _expire(self, now: float) -> None:
        expired = [one.expect for one in self._conversations.values() if one.expect.until < now]
        for expect in sorted(expired, key=lambda expect: expect.until):
            self.forget(expect.conversation, has_ended=False)

    def _unwant(self, object_ids: Iterable[bytes], since: float) -> None:
        """With ``_DEAD`` for ``since``, the objects go first."""
        for object_id in object_ids:
            own = self._tenants.owners[object_id].unwanted
            self._unwanted[object_id], own[object_id] = since, None
            self._unwanted.move_to_end(object_id, last=since != _DEAD)
            own.move_to_end(object_id, last=since != _DEAD)
