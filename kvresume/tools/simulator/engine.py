"""An engine whose workers, directory thread and model are simulated."""

import copy
import functools
import json
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kvresume.connectors.transfers.budget import HostBudget
from kvresume.connectors.transfers.prefetcher import RETRY_SECONDS
from kvresume.connectors.vllm.connector import KVResumeConnector
from kvresume.connectors.vllm.groups import layer_page_bytes, layer_specs, pool_tokens
from kvresume.connectors.vllm.wire import RankReady
from kvresume.tools.simulator import config as configs
from kvresume.tools.simulator.core import Core
from kvresume.tools.simulator.directory import ManualConnector, ManualThread
from kvresume.tools.simulator.disk import Disk
from kvresume.tools.simulator.ranks import Lane, Rank
from kvresume.tools.simulator.world import World


@dataclass(frozen=True)
class Setup:
    blocks: int
    layers: configs.Layers = configs.full
    connector: type | None = ManualConnector
    settings: dict[str, Any] = field(default_factory=dict)
    store_pages: int = 2**20
    """How many pages host memory holds."""
    disk_pages: int = 0
    page_bytes: int | None = None
    """The size that the connector is told a page has. By default, that of ``layers``."""
    merged_blocks: int = 1
    """How many of a real engine's blocks one block stands for."""
    block_tokens: int = 16
    asynchronous: bool = False
    ranks: int = 1
    stages: int = 1
    context_ranks: int = 1
    """Under decode context parallelism, an attention block spans this many ``block_tokens``."""
    drafts: int = 0
    prefix_caching: bool = True
    max_tokens: int = 256
    scheduler: dict[str, Any] = field(default_factory=dict)
    """Fields of vLLM's scheduler config."""


@dataclass(frozen=True)
class _Budget(HostBudget):
    merged_blocks: int

    @property
    def slot_bytes(self) -> int:
        """A slot holds a real engine's pages, so larger blocks take no more of host memory."""
        return super().slot_bytes // self.merged_blocks


class BlankModel:
    """It reads and writes no pages."""

    def step(self, step: Any, requests: dict[str, Any]) -> list[list[int]]:
        ends = (requests[name] for name in step.num_scheduled_tokens)
        return [[1] * (request.num_computed_tokens >= request.num_tokens) for request in ends]


@functools.cache
def _base_config(block_tokens: int, drafts: int, prefix_caching: bool, max_tokens: int) -> Any:
    """Making one is slow, so each engine changes a copy."""
    options: dict[str, Any] = {"enable_prefix_caching": prefix_caching, "max_model_len": max_tokens}
    if drafts:
        options["speculative_config"] = {"method": "ngram", "num_speculative_tokens": drafts}
    with tempfile.TemporaryDirectory() as folder:
        model = configs.MODEL_CONFIG | {"max_position_embeddings": max_tokens}
        Path(folder, "config.json").write_text(json.dumps(model))
        return configs.engine_config(Path(folder), {}, block_size=block_tokens, **options)


def configure(setup: Setup) -> tuple[Any, Any, list[Any]]:
    """The engine's config, the scheduler's cache config, and each rank's."""
    base = _base_config(setup.block_tokens, setup.drafts, setup.prefix_caching, setup.max_tokens)
    config = copy.copy(base)
    for name in ("cache_config", "scheduler_config", "parallel_config", "kv_transfer_config"):
        setattr(config, name, copy.copy(getattr(config, name)))
    configs.set_modes(config, setup.ranks, setup.stages, setup.asynchronous, setup.context_ranks)
    assert setup.scheduler.keys() <= vars(config.scheduler_config).keys()
    vars(config.scheduler_config).update(setup.scheduler)
    if setup.connector:
        transfer = config.kv_transfer_config
        transfer.kv_connector = setup.connector.__name__
        transfer.kv_connector_module_path = setup.connector.__module__
        is_ours = issubclass(setup.connector, KVResumeConnector)
        defaults = {"store": "memory", "status_port": "off"} if is_ours else {}
        transfer.kv_connector_extra_config = defaults | setup.settings
    else:
        config.kv_transfer_config = None
    return config, *configs.cache_configs(config, setup.layers, setup.blocks, "LBNHC")


def page_sizes(rank_config: Any) -> list[int]:
    """By group."""
    groups = rank_config.kv_cache_groups
    return [sum(map(layer_page_bytes, layer_specs(group).values())) for group in groups]


class SimulatedEngine(Core):
    def __init__(self, setup: Setup, world: World) -> None:
        self._setup, self.world = setup, world
        self.disk = Disk(world.disk_page_seconds) if setup.disk_pages else None
        config, cache, rank_configs = configure(setup)
        super().__init__(config, cache, BlankModel())
        specs = [
            [list(layer_specs(group).values()) for group in rank.kv_cache_groups]
            for rank in rank_configs
        ]
        self.pool_tokens = pool_tokens(s for rank in specs for group in rank for s in group)
        self.page_bytes = [
            [setup.page_bytes or size for size in page_sizes(rank)] for rank in rank_configs
        ]
        self.ranks = [self.new_rank(index, sizes) for index, sizes in enumerate(self.page_bytes)]
        self.lanes: list[Lane] = [lane for rank in self.ranks for lane in rank.lanes]
        self.lanes += filter(None, [self.disk])
        self.directory: ManualThread | None = None
        if isinstance(self.connector, ManualConnector):
            self._shake_hands()

    def host_budget(self, page_bytes: list[int]) -> HostBudget:
        host_bytes = self._setup.store_pages * max(map(max, self.page_bytes))
        return _Budget(host_bytes, page_bytes, self._setup.merged_blocks)

    def new_rank(self, index: int, page_bytes: list[int]) -> Rank:
        return Rank(index, page_bytes, self.world)

    @property
    def has_work(self) -> bool:
        return bool(self.scheduler.has_requests() or self._in_flight)

    def step(self) -> Any:
        scheduled = self.dispatch()
        self.pass_time(self.world.step_seconds(scheduled.total_num_scheduled_tokens))
        self.deliver()
        return scheduled

    def idle(self, seconds: float) -> None:
        """Take no step for that long. The prefetcher has its own timer."""
        while seconds > RETRY_SECONDS and any(rank.prefetch() for rank in self.ranks):
            self.pass_time(RETRY_SECONDS)
            seconds -= RETRY_SECONDS
        self.pass_time(seconds)

    def pass_time(self, seconds: float) -> None:
        for rank in self.ranks:
            rank.prefetch()
        since = self.clock.now
        self.clock.now += seconds
        for lane in (*filter(None, [self.directory]), *self.lanes):
            lane.run(since, self.clock.now)

    def close(self) -> None:
        if self.directory:
            self.side.storage.service.close(0)

    def _shake_hands(self) -> None:
        handshakes = {
            i: RankReady(i, sizes, self.host_budget(sizes), self.pool_tokens, b"")
            for i, sizes in enumerate(self.page_bytes)
        }
        self.connector.set_xfer_handshake_metadata_pp_aware(handshakes)
        assert self.status["enabled"], self.status["off_reason"]
        self.directory = thread = self.side.storage.service.thread
        thread.job_seconds = self.world.directory_seconds

    def _jobs(self, scheduled: Any) -> Any:
        return scheduled.kv_connector_metadata.jobs

    def _start_workers(self, scheduled: Any) -> None:
        for rank in self.ranks if self.connector else ():
            rank.start(self._jobs(scheduled))

    def _end_workers(self, scheduled: Any) -> list[Any]:
        if not self.connector:
            return [None]
        return [rank.end_step(self._jobs(scheduled)) for rank in self.ranks]
