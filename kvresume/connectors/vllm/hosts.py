"""An engine whose ranks are on several hosts: who is where, and what each host must prove."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from vllm.distributed import parallel_state

from kvresume.connectors.lmcache.choice import backend_of
from kvresume.connectors.lmcache.tokens import leave_token, take_tokens
from kvresume.connectors.log import logger
from kvresume.connectors.vllm.namespace import identify_weights
from kvresume.connectors.vllm.protocols import Config
from kvresume.connectors.vllm.wire import HostProof, RankReady
from kvresume.connectors.weights import memo_folder
from kvresume.settings import Settings


def ranks_of_host(parallel: Any) -> range:
    """In a worker: the engine's ranks on its host. Both of vLLM's executors number them by host."""
    if _is_on_ray(parallel):
        first = parallel.rank - parallel_state.get_world_group().local_rank
        return range(first, first + len(parallel.assigned_physical_gpu_ids))
    first = parallel.rank - parallel.rank % parallel.local_world_size
    return range(first, first + parallel.local_world_size)


def prove_host(settings: Settings, vllm_config: Config, host_ranks: range) -> HostProof | None:
    """In a worker. One rank speaks for each host, unless all are on the scheduler's."""
    parallel, backend = vllm_config.parallel_config, backend_of(settings)
    is_alone = len(host_ranks) == parallel.world_size and not _is_on_ray(parallel)
    if is_alone or backend is None or parallel.rank != host_ranks[0]:
        return None
    weights = identify_weights(vllm_config, memo_folder(settings), settings.weights_id)
    return HostProof(leave_token(backend), weights)


def is_store_shared(settings: Settings, ranks: Sequence[RankReady]) -> bool:
    """In the scheduler. A store that is down gets the benefit of the doubt.

    A wrong guess costs only misses, since no page is used until its checksum holds.
    """
    tokens = {rank.proof.token: rank for rank in ranks if rank.proof and rank.proof.token}
    backend = backend_of(settings) if tokens else None
    if not (backend and (unseen := take_tokens(backend, list(tokens)))):
        return True
    logger.warning(
        "using host memory only: the store is not shared by this engine's hosts, as what rank %s "
        "wrote there can't be found. Set store to Redis, or to a folder that all hosts mount",
        ", ".join(str(tokens[token].rank) for token in unseen),
    )
    return False


@dataclass
class SchedulersClock:
    """The scheduler's time, in a worker. Each host's monotonic clock starts at its own boot."""

    own_clock: Callable[[], float]
    _ahead_seconds: float = 0.0

    def __call__(self) -> float:
        return self.own_clock() + self._ahead_seconds

    def set(self, now: float) -> None:
        self._ahead_seconds = now - self.own_clock()


def _is_on_ray(parallel: Any) -> bool:
    return bool(parallel.distributed_executor_backend == "ray")
