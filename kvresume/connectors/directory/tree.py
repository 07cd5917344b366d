"""What a directory needs of its database: a tree of checkpoints, changed one atomic call at a time.

Other engines use it between any two calls, so a call that changes it first checks what it relies
on. Calls block, and must come from one thread at a time.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import NamedTuple, Protocol

from kvresume.bridge.messages import Claim, Expect, Forget

GRACE_SECONDS = 300.0
"""A superseded checkpoint may serve a fork for this long, so older ones are evicted first."""
MAX_CHAIN_BYTES = 256 * 2**20
MAX_EXPIRED = 256
"""The most checkpoints that one call expires. Every engine waits for that call."""


class DirectoryError(OSError):
    """The database failed or can't be used. Its text is fit for a log."""


class NoStoreError(DirectoryError):
    pass


@dataclass(frozen=True)
class Head:
    """A published checkpoint."""

    id: bytes
    num_tokens: int
    key: bytes
    conversation: str


class End(NamedTuple):
    anchor: bytes
    """The prefix key at the last block boundary before this end."""
    num_tokens: int
    key: bytes


class ChainLink(NamedTuple):
    """A checkpoint's position in a chain."""

    id: bytes
    parent: bytes | None
    start_tokens: int


def linked(rows: Sequence[tuple[bytes, int]]) -> list[ChainLink]:
    """Chain up ids and starts, given newest first. The last gets no parent, even a lost one."""
    parents = [identifier for identifier, _ in rows[1:]]
    return [
        ChainLink(identifier, parent, start_tokens)
        for (identifier, start_tokens), parent in zip_longest(rows, parents)
    ]


def within_chain_limit(manifests: Iterable[bytes], count: int) -> list[bytes]:
    """Read ``count`` manifests. All are returned empty once their sum passes the limit."""
    found, size_bytes = [], 0
    for manifest in manifests:
        if (size_bytes := size_bytes + len(manifest)) > MAX_CHAIN_BYTES:
            return [b""] * count
        found.append(manifest)
    return found


class StoredObject(NamedTuple):
    id: bytes
    is_state: bool
    start_tokens: int
    size_bytes: int


@dataclass(frozen=True)
class Entry:
    """A checkpoint that is about to be written."""

    id: bytes
    parent: bytes | None
    start_tokens: int
    end: End
    size_bytes: int
    has_state: bool
    model: str
    salt: bytes | None
    conversation: str
    num_ranks: int
    num_pages: int
    """The pages on each rank, which is also the most objects that a rank writes."""
    tenant_cap_bytes: int | None = None
    """The most that its tenant may hold. One that holds more shrinks by this entry's size."""


@dataclass(frozen=True)
class Room:
    """What an eviction achieved."""

    lacking_bytes: int
    evicted_ids: list[bytes]


@dataclass(frozen=True)
class Listing:
    """A published checkpoint, as ``kvresume store`` sees it. Times are seconds since 1970."""

    id: bytes
    start_tokens: int
    kept_tokens: int
    size_bytes: int
    model: str
    salt: bytes | None
    conversation: str
    used_at: float
    is_leased: bool


class Tree(Protocol):
    used_bytes: int
    """The store's size, as of the last call that changed it."""
    capacity_bytes: int
    """The size now in force, which other engines and the disk can change."""

    def last_stored(self, keys: Sequence[bytes]) -> tuple[int, Head | None]:
        """How many of a prompt's boundaries are stored, and a checkpoint that has the last."""

    def ends(self, anchors: Sequence[bytes], max_tokens: int) -> list[int]:
        """The token counts at which checkpoints with these anchors end, in ascending order."""

    def ending_at(self, ends: Sequence[End], *, has_state: bool) -> list[Head]:
        """The resumable checkpoints at these ends, at most one for each, in the same order."""

    def kept_tokens(self, ids: Sequence[bytes]) -> list[int]:
        """The tokens that eviction has left each checkpoint, or 0 if it isn't listed."""

    def chain(self, manifest_id: bytes) -> list[ChainLink]:
        """The links from this checkpoint back to its root."""

    def manifests(self, ids: Sequence[bytes]) -> list[bytes]:
        """The encoded manifests. A missing or oversized one is empty."""

    def lease(
        self, holder: int, head: Head, num_tokens: int, claim: Claim, *, needs_state: bool
    ) -> bool:
        """Lease, touch and claim a checkpoint. Returns False if it is gone or too short."""

    def release(self, holder: int) -> None: ...

    def apply_updates(self, updates: Sequence[Expect | Forget]) -> None:
        """Record conversations' expected return times, or forget them."""

    def reuse(self, manifest_id: bytes, claim: Claim, before_turn: int, *, is_whole: bool) -> None:
        """Claim a stored checkpoint, and end the conversation's claims of earlier turns."""

    def reserve(
        self, entry: Entry, claim: Claim, before_turn: int, may_lack_bytes: int
    ) -> Room | None:
        """List a checkpoint as unpublished, claim it as ``reuse`` does, and evict to fit it.

        It is refused if more than ``may_lack_bytes`` can't be freed, or with None if its parent is
        gone. A refusal evicts nothing, unless Redis needs several scripts to decide.
        """

    def shorten(self, entry: Entry) -> None:
        """Give an unpublished checkpoint this end and size."""

    def publish(
        self,
        manifest_id: bytes,
        manifest: bytes,
        boundaries: Sequence[tuple[bytes, int]],
        objects: Sequence[StoredObject],
    ) -> bool:
        """Make a checkpoint visible. Returns False if it was dropped meanwhile."""

    # These three return the ids of the objects that they unlisted.

    def drop(self, manifest_id: bytes) -> list[bytes]:
        """Remove a checkpoint, published or not, and all that extend it."""

    def retire(self, manifest_id: bytes) -> list[bytes]:
        """Remove the pages of a checkpoint that no other builds on, unless it is leased."""

    def expire(self, lifetime_seconds: float) -> list[bytes]:
        """Retire some checkpoints that nobody has used for this long. Call again for more."""

    def keep_up(self) -> None:
        """Send this engine's heartbeat, and clear up after dead engines."""

    def probe(self) -> None:
        """Raises unless the tree can be written to."""

    def listing(self) -> Iterator[Listing]: ...

    def wanted_ids(self) -> set[bytes]:
        """The ids of the listed objects, and of the checkpoints that are being written."""

    def close(self) -> None: ...


class WallClock:
    """Seconds since 1970 that follow the engine's clock, and never repeat."""

    def __init__(self, clock: Callable[[], float], wall_now: float) -> None:
        self._clock = clock
        self.epoch = wall_now - clock()
        self._last = -math.inf

    def __call__(self) -> float:
        self._last = max(self.epoch + self._clock(), self._last + 2e-6)
        return self._last
