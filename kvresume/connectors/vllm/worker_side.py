"""The connector inside each worker."""

import platform
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from kvresume.bridge.keys import digest
from kvresume.bridge.messages import Loaded, UseStore, WorkerJob, WorkerReport
from kvresume.connectors.health import StoreHealth
from kvresume.connectors.lmcache.choice import backend_of
from kvresume.connectors.lmcache.probe import probe_at_start
from kvresume.connectors.lmcache.rank_store import RankStore
from kvresume.connectors.pages.cache import GroupCache, device_of
from kvresume.connectors.pages.check import CopyCheckError
from kvresume.connectors.transfers.rank import RankTransfers
from kvresume.connectors.vllm.groups import (
    UnsupportedError,
    is_replicated,
    is_spread,
    layer_format,
    layer_page_bytes,
    layer_specs,
    pool_tokens,
    ranks_with_same_tokens,
    shard_ranks,
    token_order,
)
from kvresume.connectors.vllm.hosts import SchedulersClock, prove_host, ranks_of_host
from kvresume.connectors.vllm.protocols import CacheConfig, Config
from kvresume.connectors.vllm.wire import RankReady, RankState, StepJobs, StepReports
from kvresume.connectors.vllm.worker_memory import WorkerMemory
from kvresume.settings import Settings


@dataclass(frozen=True)
class _Layer:
    name: str
    spec: Any
    tensor: torch.Tensor


class WorkerSide:
    def __init__(
        self,
        settings: Settings,
        vllm_config: Config,
        kv_cache_config: CacheConfig,
        kv_caches: Mapping[str, torch.Tensor],
        clock: Callable[[], float],
    ) -> None:
        """Raises ``UnsupportedError`` if this rank's pages can't be copied."""
        parallel, num_blocks = vllm_config.parallel_config, kv_cache_config.num_blocks
        self._rank: int = parallel.rank
        self._settings = settings
        self._backend = backend_of(settings)
        self._health = StoreHealth(
            f"rank {self._rank}'s reads from the store are",
            f"rank {self._rank}'s writes to the store are",
        )
        probe_at_start(self._backend, self._health)
        self._jobs: list[WorkerJob] = []
        self._reports: list[WorkerReport] = []
        self._told_causes: tuple[str | None, str | None] = None, None
        self.may_be_polled: bool = parallel.pipeline_parallel_size == 1
        """For its transfers' results, between steps."""

        groups = [_layers(one, kv_caches, num_blocks) for one in kv_cache_config.kv_cache_groups]
        if not any(groups):
            raise UnsupportedError(f"rank {self._rank} has no layer with a KV cache")
        _require_rows_in_place(vllm_config, groups)
        caches = {
            index: GroupCache([layer.tensor for layer in layers], num_blocks)
            for index, layers in enumerate(groups)
            if layers
        }
        page_bytes = [caches[i].page_bytes if i in caches else 0 for i in range(len(groups))]
        replicated = frozenset(i for i in caches if all(is_replicated(x.spec) for x in groups[i]))
        num_pooled_tokens = pool_tokens(layer.spec for layers in groups for layer in layers)
        page_format = _page_format(vllm_config, groups, device_of(caches))
        shares = replicated and settings.host_mode == "cache" and self._backend
        twins = _twins(vllm_config, [groups[i][0] for i in replicated]) if shares else []
        host_ranks, self._schedulers_clock = ranks_of_host(parallel), SchedulersClock(clock)
        try:
            self._memory = memory = WorkerMemory(
                settings,
                vllm_config,
                caches,
                num_blocks,
                self._schedulers_clock,
                num_host_ranks=len(host_ranks),
                peer_ranks=[rank for rank in twins if rank in host_ranks],
            )
        except CopyCheckError as error:
            text = f"rank {self._rank}'s copies fail their check: {error}"
            raise UnsupportedError(text) from error
        budget, buffer = memory.budget, memory.host.buffer
        self._handshake = RankReady(
            self._rank,
            page_bytes,
            budget,
            num_pooled_tokens,
            page_format,
            replicated,
            copies=memory.copies,
            is_pinned=buffer.is_pinned,
            numa_node=buffer.numa_node,
            limited_by=memory.limited_by,
            first_rank_of_host=host_ranks[0],
            proof=prove_host(settings, vllm_config, host_ranks),
        )
        self.transfers = RankTransfers(
            self._rank,
            parallel.world_size,
            caches,
            memory.new_lane,
            memory.host,
            budget,
            clock,
            host_ranks,
        )
        self.transfers.loader.peers = memory.peers

    def shake_hands(self) -> RankReady:
        """vLLM asks for this once every rank has registered its KV cache."""
        self._memory.meet_peers()
        return self._handshake

    def begin_step(self, step: StepJobs) -> None:
        self._jobs = step.jobs
        if step.jobs:
            self._schedulers_clock.set(step.now)
            if isinstance(first := step.jobs[0], UseStore):
                self._use_store(first.owner)
        self.transfers.start(step.jobs)

    def kv_written(self) -> None:
        """The model and its drafter have both queued their writes."""
        jobs, self._jobs = self._jobs, []
        self.transfers.capture(jobs)

    def end_step(self) -> tuple[set[str], set[str]]:
        """Returns the loads that have ended, and those of them that failed."""
        if not self.may_be_polled:  # with a drafter, some pipeline stages never get ``kv_written``
            self.transfers.capture(self._jobs)
        reports = self.transfers.take_reports()
        self._reports += reports
        loads = [report for report in reports if isinstance(report, Loaded)]
        return {load.request_id for load in loads}, {x.request_id for x in loads if not x.ok}

    def take_reports(self) -> StepReports | None:
        reports, self._reports = self._reports, []
        causes = self._health.reads.cause, self._health.writes.cause
        if not reports and causes == self._told_causes:
            return None
        self._told_causes = causes
        return StepReports(
            reports, {self._rank: RankState(self.transfers.host.used_bytes, *causes)}
        )

    def close(self) -> None:
        # Memory that a stuck call may still use is left to the end of the process.
        if self.transfers.close():
            self._memory.close()

    def _use_store(self, owner: str) -> None:
        assert self._backend
        store = RankStore(
            self._backend,
            f"{owner}.{self._rank}",
            self.transfers.host,
            self._health,
            num_cores=self.transfers.num_cores,
            object_bytes=self._memory.budget.largest_object_bytes,
            trash_address=self._settings.address if self._rank == 0 else None,
        )
        self.transfers.use_store(store)


def _twins(vllm_config: Config, latent_layers: list[_Layer]) -> list[int]:
    """The other ranks whose pages of any of these layers equal this rank's."""
    parallel = vllm_config.parallel_config
    num_shards = min(shard_ranks(vllm_config, layer.spec) for layer in latent_layers)
    ranks = ranks_with_same_tokens(parallel.rank, parallel.tensor_parallel_size, num_shards)
    return [rank for rank in ranks if rank != parallel.rank]


def _layers(group: Any, kv_caches: Mapping[str, torch.Tensor], num_blocks: int) -> list[_Layer]:
    """The group's tensors, provided that a block of each is exactly what its spec describes."""
    layers: dict[int, _Layer] = {}
    for name, spec in layer_specs(group).items():
        tensor = kv_caches.get(name)
        if not isinstance(tensor, torch.Tensor) or tensor.device.type not in ("cpu", "cuda"):
            raise UnsupportedError(f"layer {name} has no KV tensor on a CPU or CUDA device")
        if len(tensor) % num_blocks or tensor.nbytes != num_blocks * layer_page_bytes(spec):
            raise UnsupportedError(f"the KV tensor of layer {name} is not made of whole pages")
        layers.setdefault(tensor.data_ptr(), _Layer(name, spec, tensor))  # layers can share KV
    return list(layers.values())


def _require_rows_in_place(vllm_config: Config, groups: list[list[_Layer]]) -> None:
    modules = vllm_config.compilation_config.static_forward_context
    for layer in (layer for layers in groups for layer in layers):
        if is_spread(layer.spec, layer.tensor, modules.get(layer.name)):
            raise UnsupportedError(f"layer {layer.name} keeps KV in the padding of its pages")


def _page_format(vllm_config: Config, groups: list[list[_Layer]], device: torch.device) -> bytes:
    hardware: object
    if device.type == "cuda":
        hardware = (torch.version.hip is not None, torch.cuda.get_device_capability(device))
    else:  # the CPU backend packs a block to suit the instruction set
        amx = torch.cpu._is_amx_tile_supported()
        hardware = (platform.machine(), torch.backends.cpu.get_cpu_capability(), amx)
    modules = vllm_config.compilation_config.static_forward_context
    return digest(
        hardware,
        [
            (
                layer.name,
                _backend_name(modules.get(layer.name)),
                layer_format(layer.spec),
                str(layer.tensor.dtype),
                tuple(layer.tensor.shape[1:]),
                sorted(range(1, layer.tensor.dim()), key=layer.tensor.stride),
            )
            for layers in groups
            for layer in layers
        ],
        *token_order(vllm_config, (layer.spec for layers in groups for layer in layers)),
    )


def _backend_name(module: Any) -> str | None:
    """The class's, since not every backend implements ``get_name``."""
    return None if module is None else str(module.get_attn_backend().__name__)
