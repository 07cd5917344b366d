"""Admission by conversation: when not all can stay warm, the cold ones are held back."""

from collections.abc import Callable
from dataclasses import dataclass, field

from kvresume.bridge.conversations import Conversation, Conversations
from kvresume.bridge.layout import Layout
from kvresume.bridge.messages import Phase
from kvresume.bridge.shares import MAX_SHARES, Use, exceeded_shares

GROWTH_TURNS = 4
"""A conversation is given room for this many more turns, or a full set would overflow at once."""
SOON_SECONDS = 2.0
BUSY_POOL_SHARE = 0.5
"""Warm conversations that would use less of the pool than this are not worth waiting for."""
MAX_IDLE_PASSES = 32
"""A warm waiter counts as work only while it may be about to run."""
SMALL_POOL_SHARE = 1 / 64
"""A request that is smaller displaces too little to be held."""
_RANK_SECONDS = 5.0
"""The end of a hold moves with the load. The store is told only of a larger change."""


@dataclass
class _Census:
    """The sums over all warm conversations."""

    blocks: int = 0
    grown_blocks: int = 0
    """The same, after a few more turns."""
    soon_blocks: int = 0
    """The blocks of the conversations that have a request, or are about to."""
    has_work: bool = False
    least_urgent: float = float("-inf")
    by_tenant: dict[bytes, Use] = field(default_factory=dict)
    """Each tenant's part of ``grown_blocks``."""
    largest: dict[bytes, Use] = field(default_factory=dict)
    """The same, for the few tenants that may be over a share."""

    def use_of(self, tenant: bytes, more_blocks: int) -> Use:
        """With one more conversation."""
        blocks, longest_blocks = self.by_tenant.get(tenant, (0, 0))
        return Use(blocks + more_blocks, max(longest_blocks, more_blocks))


class WarmSet:
    def __init__(
        self,
        conversations: Conversations,
        layout: Layout,
        room_blocks: Callable[[], int],
        pool_blocks: int,
        cap_blocks: Callable[[], float],
    ) -> None:
        """``room_blocks`` is what the store keeps warm, and any part of the pool that adds.

        ``cap_blocks`` is the same for one tenant.
        """
        self._cap_blocks = cap_blocks
        self._conversations = conversations
        self._layout = layout
        self._room_blocks = room_blocks
        self._pool_blocks = pool_blocks
        self._census: _Census | None = None
        self._idle_passes = 0
        self._held: dict[bytes | None, dict[Conversation, int]] = {}
        """The turn for which each was held, oldest first. Those that wait only for their tenant's
        cap queue under that tenant, where they delay no other. All the rest queue under None."""
        self._queue_key: bytes | None = None

    def end_pass(self, *, is_idle: bool) -> bool:
        """Returns whether holds must be reconsidered, as the engine has nothing else to do."""
        self._idle_passes = self._idle_passes + 1 if is_idle else 0
        return self._idle_passes == MAX_IDLE_PASSES

    def recount(self) -> None:
        self._census = None
        for key in list(self._held):
            self._first_held(key)  # which forgets those that have gone

    def excludes(self, conversation: Conversation, now: float) -> bool:
        """Whether running the conversation now would push out those that keep the engine busy."""
        conversations = self._conversations
        new_blocks = self._layout.resume_blocks(conversation.num_tokens, conversation.hit_tokens)
        if (
            conversation.is_warm
            or not conversation.hints.stores
            or new_blocks < SMALL_POOL_SHARE * self._pool_blocks
            or not conversations.returns.has_returns
        ):
            return False
        if conversation in conversations.warm:  # it has lost its place
            del conversations.warm[conversation]
            self.recount()
        census = self._census = self._census or self._count(now)
        # The GPU's own cache keeps a pool of them warm, however small the store is.
        is_short = census.blocks + self._blocks(conversation, 0) > self._pool_blocks
        blocks, tenant = self._blocks(conversation, GROWTH_TURNS), conversation.tenant
        is_full = is_short and census.grown_blocks + blocks > self._room_blocks()
        is_capped = is_short and census.use_of(tenant, blocks).size > self._cap_blocks()
        # Places go in order, or short conversations would take each one as it came free.
        is_capped |= self._first_held(tenant) not in (None, conversation)
        is_full |= self._first_held(None) not in (None, conversation)
        self._queue_key = tenant if is_capped else None
        return (
            census.has_work
            and census.soon_blocks >= BUSY_POOL_SHARE * self._pool_blocks
            and conversation.priority >= census.least_urgent
            and (is_capped or (is_full and not self._has_share_left(census, tenant, blocks)))
        )

    def hold(self, conversation: Conversation, until: float) -> None:
        """For the conversation that ``excludes`` has just excluded."""
        other_key = conversation.tenant if self._queue_key is None else None
        self._held.get(other_key, {}).pop(conversation, None)
        held = self._held.setdefault(self._queue_key, {})
        is_new = held.get(conversation) != conversation.turn
        if is_new:
            held.pop(conversation, None)
            held[conversation] = conversation.turn
        if is_new or abs(conversation.expect.due - until) > _RANK_SECONDS:
            self._conversations.hold(conversation, until)

    def _has_share_left(self, census: _Census, tenant: bytes, blocks: int) -> bool:
        """Whether the store would take these blocks from another tenant, one over its share."""
        uses = census.largest | {tenant: census.use_of(tenant, blocks)}
        room_blocks = min(self._room_blocks(), census.grown_blocks)
        over = exceeded_shares(uses, census.grown_blocks + blocks, room_blocks, self._cap_blocks())
        return bool(over) and tenant not in over

    def _first_held(self, key: bytes | None) -> Conversation | None:
        held = self._held.get(key)
        while held:
            first, turn = next(iter(held.items()))
            if first.turn == turn and first.expect.phase is Phase.WAITING:
                return first
            del held[first]
        self._held.pop(key, None)
        return None

    def _blocks(self, conversation: Conversation, more_turns: int) -> int:
        growth_tokens = more_turns * self._conversations.returns.growth_tokens
        num_tokens = conversation.num_tokens + growth_tokens
        return self._layout.resume_blocks(num_tokens, conversation.shared_tokens)

    def _count(self, now: float) -> _Census:
        census, warm = _Census(), self._conversations.warm
        for conversation in list(warm):
            expect = conversation.expect
            if expect.until < now:
                del warm[conversation]
                continue
            blocks = self._blocks(conversation, GROWTH_TURNS)
            census.blocks += self._blocks(conversation, 0)
            census.grown_blocks += blocks
            census.by_tenant[conversation.tenant] = census.use_of(conversation.tenant, blocks)
            census.least_urgent = max(census.least_urgent, conversation.priority)
            if expect.phase is not Phase.IDLE or expect.eviction_score(now) <= now + SOON_SECONDS:
                census.soon_blocks += blocks
            census.has_work |= expect.phase is Phase.RUNNING or (
                expect.phase is Phase.WAITING
                and conversation.is_warm
                and self._idle_passes < MAX_IDLE_PASSES
            )
        least_blocks = census.grown_blocks // MAX_SHARES
        census.largest = {t: use for t, use in census.by_tenant.items() if use.size > least_blocks}
        return census
