"""Our messages, wrapped as vLLM carries them between the scheduler and the workers."""

from dataclasses import dataclass, field
from typing import Any

from kvresume.bridge.messages import WorkerJob, WorkerReport
from kvresume.connectors.pages.check import Copies
from kvresume.connectors.transfers.budget import HostBudget
from kvresume.connectors.vllm.support import base_class

KVConnectorMetadata: Any = base_class("KVConnectorMetadata")
WorkerMetadata: Any = base_class("KVConnectorWorkerMetadata")
HandshakeMetadata: Any = base_class("KVConnectorHandshakeMetadata")


@dataclass
class StepJobs(KVConnectorMetadata):
    jobs: list[WorkerJob] = field(default_factory=list)
    now: float = 0.0
    """The scheduler's time, in a step that has jobs."""


@dataclass(frozen=True)
class RankState:
    host_used_bytes: int
    reads_cause: str | None = None
    """Why its reads from the store are set aside."""
    writes_cause: str | None = None


@dataclass
class StepReports(WorkerMetadata):
    reports: list[WorkerReport]
    ranks: dict[int, RankState]

    def aggregate(self, other: "StepReports") -> "StepReports":
        return StepReports(self.reports + other.reports, self.ranks | other.ranks)


@dataclass(frozen=True)
class HostProof:
    """What a host that may not be the scheduler's has found of the store and the weights."""

    token: bytes | None
    """The id of an object that it has written to the store, if it could."""
    weights: list[bytes] | str
    """The digests of its weights, or why they are unknown."""


@dataclass
class RankReady(HandshakeMetadata):
    rank: int
    page_bytes: list[int]
    """By group."""
    budget: HostBudget
    pool_tokens: int
    """How many tokens its layers pool into one entry."""
    page_format: bytes
    """A digest of how this rank's device and attention backends arrange a page."""
    replicated: frozenset[int] = frozenset()
    """The groups whose pages should equal those of its stage's other ranks."""
    copies: Copies | None = None
    """A simulated rank has none."""
    is_pinned: bool = False
    numa_node: int | None = None
    limited_by: str | None = None
    """Whose lack of memory kept ``host_memory: auto`` below what the pool calls for."""
    first_rank_of_host: int = 0
    proof: HostProof | None = None


@dataclass
class RankUnable(HandshakeMetadata):
    reason: str
