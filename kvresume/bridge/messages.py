"""The plain messages between the bridge, the directory and the workers."""

import math
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import msgspec

from kvresume.bridge.accounting import SaveOutcome
from kvresume.bridge.keys import Prompt
from kvresume.bridge.layout import Writers
from kvresume.bridge.manifest import Checkpoint, Extent, Page


class _ManyPages:
    """vLLM pickles messages within a step, and pickle is slow over a long prompt's pages."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _decode, (type(self), msgspec.msgpack.encode(self))


def _decode(kind: type, encoded: bytes) -> Any:
    return msgspec.msgpack.decode(encoded, type=kind)


# To every tier that evicts: the directory, and workers that keep copies in host memory.


class Phase(StrEnum):
    WAITING = "waiting"
    RUNNING = "running"
    IDLE = "idle"


@dataclass(frozen=True)
class Expect:
    """When a conversation will next need its checkpoint. Times are the host's monotonic ones."""

    conversation: int
    phase: Phase
    due: float
    """When its request arrived, or is likely to. The queue is served in about that order."""
    doubt_seconds: float = 0.0
    until: float = math.inf
    """After this it is taken to have ended."""
    kept_until: float = -math.inf
    tenant: bytes = b""
    """The same for all conversations of one salt. Only this engine can tell which salt."""

    def eviction_score(self, now: float) -> float:
        """The highest is evicted first. One that is late is likely to stay away as long again."""
        late_seconds = max(now - self.due, 0) if self.phase is Phase.IDLE else 0
        return self.due + 2 * late_seconds + self.doubt_seconds


@dataclass(frozen=True)
class Forget:
    conversation: int
    has_ended: bool
    """For certain, so what it alone used goes first."""


# To the directory, which starts them in order.


@dataclass(frozen=True)
class Claim:
    """Who needs a checkpoint: a conversation, until it saves a later turn. None lasts for all."""

    conversation: int
    turn: int | None


@dataclass(frozen=True)
class Lookup:
    """Find the longest checkpoint, mark it as used and lease it to ``holder``."""

    holder: int
    ticket: int
    prompt: Prompt
    claim: Claim
    max_tokens: int
    known: Checkpoint | None = None
    """The last answer, which needn't be read again if it is still the best."""


@dataclass(frozen=True)
class Revalidate:
    holder: int
    ticket: int
    manifest_id: bytes


@dataclass(frozen=True)
class Release:
    """End the holder's leases, and its question if that is still open."""

    holder: int


@dataclass(frozen=True)
class Drop:
    """Unlist a damaged manifest and all that extend it."""

    manifest_id: bytes


@dataclass(frozen=True)
class PlanSave:
    """Find which pages of the prompt are new, and make room for them."""

    save_id: int
    prompt: Prompt
    claim: Claim
    held_from: list[int]
    """By group: the first position in its block table that can be saved."""
    writers: Writers = None
    extra_tokens: int = 0


@dataclass(frozen=True)
class Retain:
    """Claim the checkpoints that end at these token counts of the prompt, and mark them as used."""

    prompt: Prompt
    ends: list[int]
    claim: Claim
    before_turn: int
    """The conversation's claims of earlier turns end."""


@dataclass(frozen=True)
class Publish:
    save_id: int
    pages: list[list[list[Page]]]
    """By rank, then by group."""


@dataclass(frozen=True)
class Abandon:
    save_id: int


DirectoryCommand = (
    Expect | Forget | Lookup | Revalidate | Release | Drop | Retain | PlanSave | Publish | Abandon
)

# From the directory.


@dataclass(frozen=True)
class Answered:
    ticket: int
    checkpoint: Checkpoint | None
    shared_tokens: int = 0
    """How far the prompt follows a stored one. A window or a state may be lacking there."""


@dataclass(frozen=True)
class Revalidated:
    ticket: int
    listed: bool


@dataclass(frozen=True)
class Unanswered:
    """The directory failed. That says nothing about what it holds."""

    ticket: int
    is_set_aside: bool = False


@dataclass(frozen=True)
class Planned:
    save_id: int
    manifest_id: bytes
    blocks: list[range]
    """By group: the positions in its block table that are to be stored."""
    is_whole: bool
    """If not, there is room only up to a boundary, and captured pages are left out."""


@dataclass(frozen=True)
class SaveEnded:
    save_id: int
    outcome: SaveOutcome


@dataclass(frozen=True)
class Evicted:
    object_ids: list[bytes]


@dataclass(frozen=True)
class Keep(_ManyPages):
    """The objects of the checkpoint that a conversation has selected. It goes on to the workers."""

    conversation: int
    extents: list[dict[bytes, Extent]]
    """By rank, then by object id."""


DirectoryEvent = Answered | Revalidated | Unanswered | Planned | SaveEnded | Evicted | Keep

# To every worker, with the next step.


@dataclass(frozen=True)
class UseStore:
    """Sent first. Without it there is only host memory. vLLM may log jobs, so it has no address."""

    owner: str


@dataclass(frozen=True)
class Capture:
    """Copy pages into a slot, before the model writes their blocks again."""

    save_id: int
    slot: int
    block_ids: dict[int, int]
    """By group."""
    before_step: bool = False
    """Earlier steps wrote them, and this one may reuse their blocks. Else this one writes them."""


@dataclass(frozen=True)
class Erase:
    """Fill blocks with zeros, after the captures that precede the step and before its writes."""

    block_ids: list[list[int]]
    """By group."""


@dataclass(frozen=True)
class Store:
    save_id: int
    manifest_id: bytes
    block_ids: list[list[int]]
    """By group. The pages captured in ``slot`` come after these."""
    slot: int | None
    conversation: int
    writers: Writers = None
    blank_groups: tuple[int, ...] = ()
    """Nothing reads these groups' pages, so zeros are stored in their place."""


@dataclass(frozen=True)
class CancelStore:
    save_id: int


@dataclass(frozen=True)
class Segment(_ManyPages):
    """Consecutive pages of one group from one manifest, and the blocks that they go into."""

    manifest_id: bytes
    group: int
    block_ids: list[int]
    pages: list[tuple[Page, ...]]
    """By rank."""


@dataclass(frozen=True)
class Load:
    request_id: str
    segments: list[Segment] | None
    """None fails the load, which is the only way to make the engine stop waiting for it."""
    from_store: bool = False
    """Read the store even where host memory has a copy."""
    conversation: int = -1
    recompute_seconds: float = math.inf
    """A rank declines the load if it would take longer."""


@dataclass(frozen=True)
class Delete:
    object_ids: list[bytes]


WorkerJob = (
    Expect | Forget | Keep | UseStore | Capture | Erase | Store | CancelStore | Load | Delete
)

# From each worker. A Store gets a Copied and then a Stored, and a Load a Loaded, however they end.


@dataclass(frozen=True)
class PartlyCopied:
    """The rank no longer reads the first ``num_blocks`` of a Store's blocks of a group."""

    save_id: int
    rank: int
    group: int
    num_blocks: int


@dataclass(frozen=True)
class Copied:
    """The rank no longer reads the save's blocks or its slot."""

    save_id: int
    rank: int


@dataclass(frozen=True)
class Stored(_ManyPages):
    save_id: int
    rank: int
    pages: list[list[Page]] | None
    """By group. None if the rank failed, in which case it has removed its objects."""
    is_set_aside: bool = False


@dataclass(frozen=True)
class Loaded:
    """The rank no longer writes the request's blocks."""

    request_id: str
    rank: int
    ok: bool
    host_bytes: int = 0
    store_bytes: int = 0
    """Of the pages that were read from the store for it."""
    damaged_manifest: bytes | None = None
    prefetched_bytes: int = 0
    """The part of those that was read ahead."""
    declined: bool = False


WorkerReport = PartlyCopied | Copied | Stored | Loaded
