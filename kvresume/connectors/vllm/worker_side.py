"""The connector inside each worker."""

import platform
import socket
from collections.abc import Mapping
from typing import Any

import torch

from kvresume.bridge.keys import digest
from kvresume.bridge.messages import Loaded, WorkerJob, WorkerReport
from kvresume.connectors.pages import GroupCache
from kvresume.connectors.transfers.budget import HostBudget
from kvresume.connectors.transfers.rank import RankTransfers
from kvresume.connectors.vllm import compat
from kvresume.connectors.vllm.wire import RankReady, RankUnable, StepJobs, StepReports
from kvresume.settings import Settings, bad_setting


class _UnknownPagesError(Exception):
    pass


class WorkerSide:
    def __init__(
        self,
        settings: Settings,
        vllm_config: Any,
        kv_cache_config: Any,
        kv_caches: Mapping[str, torch.Tensor],
    ) -> None:
        parallel = vllm_config.parallel_config
        self._rank: int = parallel.rank
        self._jobs: list[WorkerJob] = []
        self._reports: list[WorkerReport] = []
        self.transfers: RankTransfers | None = None
        self.handshake: RankReady | RankUnable
        try:
            groups = [
                _layers(group, kv_caches, kv_cache_config.num_blocks)
                for group in kv_cache_config.kv_cache_groups
            ]
        except _UnknownPagesError as error:
            self.handshake = RankUnable(str(error))
            return
        caches = [
            GroupCache(list(layers.values()), kv_cache_config.num_blocks) for layers in groups
        ]
        page_bytes = tuple(cache.page_bytes for cache in caches)
        budget = HostBudget(settings.host_memory // parallel.world_size, page_bytes)
        if budget.total_bytes < budget.minimum_bytes:
            minimum_mib = -(-budget.minimum_bytes * parallel.world_size // 2**20)
            accepted = f"at least {minimum_mib}MiB for this model"
            raise bad_setting("host_memory", int(settings.host_memory), accepted)
        try:
            self.transfers = RankTransfers(
                self._rank,
                parallel.world_size,
                caches,
                budget,
                keep_copies=settings.host_mode == "cache",
            )
        except MemoryError as error:
            accepted = f"an amount that this host can allocate ({error})"
            raise bad_setting("host_memory", int(settings.host_memory), accepted) from error
        page_format = _page_format(vllm_config, groups, caches[0].device)
        self.handshake = RankReady(self._rank, socket.gethostname(), budget, page_format)

    def begin_step(self, step: StepJobs) -> None:
        if self.transfers and step.jobs:
            self._jobs = step.jobs
            self.transfers.start(step.jobs)

    def end_step(self) -> tuple[set[str], set[str]]:
        """Returns the loads that have ended, and those of them that failed."""
        if self.transfers is None:
            return set(), set()
        jobs, self._jobs = self._jobs, []
        self.transfers.capture(jobs)
        reports = self.transfers.take_reports()
        self._reports += reports
        loads = [report for report in reports if isinstance(report, Loaded)]
        return {load.request_id for load in loads}, {x.request_id for x in loads if not x.ok}

    def take_reports(self) -> StepReports | None:
        reports, self._reports = self._reports, []
        if not (reports and self.transfers):
            return None
        return StepReports(reports, {self._rank: self.transfers.host.used_bytes})

    def close(self) -> None:
        if self.transfers:
            self.transfers.close()
            self.transfers = None


def _layers(
    group: Any, kv_caches: Mapping[str, torch.Tensor], num_blocks: int
) -> dict[str, torch.Tensor]:
    """The group's tensors, provided that a block of each is exactly what its spec describes."""
    layers: dict[int, tuple[str, torch.Tensor]] = {}
    for name, spec in compat.layer_specs(group).items():
        tensor = kv_caches.get(name)
        if not isinstance(tensor, torch.Tensor) or tensor.device.type not in ("cpu", "cuda"):
            raise _UnknownPagesError(f"layer {name} has no KV tensor on a CPU or CUDA device")
        if len(tensor) % num_blocks or tensor.nbytes != num_blocks * spec.page_size_bytes:
            raise _UnknownPagesError(f"the KV tensor of layer {name} is not made of whole pages")
        layers.setdefault(tensor.data_ptr(), (name, tensor))  # layers can share their KV
    return dict(layers.values())


def _page_format(
    vllm_config: Any, groups: list[dict[str, torch.Tensor]], device: torch.device
) -> bytes:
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
                name,
                modules[name].get_attn_backend().get_name() if name in modules else None,
                str(tensor.dtype),
                tuple(tensor.shape[1:]),
                sorted(range(1, tensor.dim()), key=tensor.stride),
            )
            for layers in groups
            for name, tensor in layers.items()
        ],
    )
