"""vLLM's real scheduler and the connector's real scheduler side, on a virtual clock."""

import copy
import functools
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

from kvresume.connectors.directory import service
from kvresume.connectors.transfers.budget import HostBudget
from kvresume.connectors.vllm import compat, connector
from kvresume.connectors.vllm.wire import RankReady
from sim.directory import Directory, ManualLoop, ManualThread
from sim.pages import ListLayer
from sim.ranks import Rank
from tests.rig import config as configs
from tests.rig import layouts
from tests.rig.core import Core
from tests.rig.model import TagModel


@dataclass(frozen=True)
class Setup:
    blocks: int
    layers: Callable = layouts.full
    settings: dict | None = field(default_factory=dict)
    """None is stock vLLM, with no connector."""
    store_pages: int = 2**20
    asynchronous: bool = False
    ranks: int = 1
    stages: int = 1
    drafts: int = 0
    prefix_caching: bool = True
    max_tokens: int = 256
    tags: bool = True
    """Without them the model reads and writes no pages, which benchmarks have no time for."""
    scheduler: dict = field(default_factory=dict)
    """Fields of vLLM's scheduler config."""


class World:
    """How long things take, for roughly an 8B model on one GPU. Here nothing fails."""

    batch_pages = 16

    def step_seconds(self, num_tokens):
        return 0.02 + num_tokens / 15_000 if num_tokens else 0.002

    def copy_seconds(self, num_pages):
        return 0.0005 + num_pages * 2 * 2**20 / 20e9

    def directory_seconds(self):
        return 0.0005

    def rank_fails(self):
        return False


class BlankModel:
    num_drafts = 0

    def step(self, step, requests):
        ends = (requests[name] for name in step.num_scheduled_tokens)
        return [[1] * (request.num_computed_tokens >= request.num_tokens) for request in ends]


@functools.cache
def _base_config(drafts, prefix_caching, max_tokens):
    """Making one is slow, so each engine changes a copy."""
    options = {"enable_prefix_caching": prefix_caching, "max_model_len": max_tokens}
    if drafts:
        options["speculative_config"] = {"method": "ngram", "num_speculative_tokens": drafts}
    with tempfile.TemporaryDirectory() as folder:
        model = configs.write_model(Path(folder), max_position_embeddings=max_tokens)
        return configs.engine_config(model, {}, ranks=1, stages=1, asynchronous=False, **options)


def configure(setup):
    config = copy.copy(_base_config(setup.drafts, setup.prefix_caching, setup.max_tokens))
    for name in ("cache_config", "scheduler_config", "parallel_config", "kv_transfer_config"):
        setattr(config, name, copy.copy(getattr(config, name)))
    configs.set_modes(config, setup.ranks, setup.stages, setup.asynchronous)
    assert setup.scheduler.keys() <= vars(config.scheduler_config).keys()
    vars(config.scheduler_config).update(setup.scheduler)
    if setup.settings is None:
        config.kv_transfer_config = None
    else:
        settings = {"store": "memory", "status_port": "off"} | setup.settings
        config.kv_transfer_config.kv_connector_extra_config = settings
    return config, *configs.cache_configs(config, setup.layers, setup.blocks, "LBNHC")


class Engine(Core):
    def __init__(self, setup, world):
        self.world = world
        config, cache, rank_configs = configure(setup)
        with mock.patch.object(connector, "SideLoop", ManualLoop):
            super().__init__(config, cache)
        specs = [
            [list(compat.layer_specs(group).values()) for group in rank.kv_cache_groups]
            for rank in rank_configs
        ]
        pool_tokens = compat.pool_tokens(s for rank in specs for group in rank for s in group)
        sizes = [[sum(map(compat.layer_page_bytes, group)) for group in rank] for rank in specs]
        self.ranks = [Rank(i, pages, self.manager, world) for i, pages in enumerate(sizes)]
        layers = [
            ListLayer(index, self.ranks[index].memory, owner, pool_tokens)
            for index, pages in enumerate(sizes)
            for owner, size in zip(
                self.manager.coordinator.single_type_managers, pages, strict=True
            )
            if size
        ]
        tag_model = TagModel(layers, self.manager, b"weights", setup.drafts)
        self.model = tag_model if setup.tags else BlankModel()
        self.directory = None
        if self.connector:
            self._shake_hands(sizes, pool_tokens, setup.store_pages * max(map(max, sizes)))

    @property
    def has_work(self):
        return self.scheduler.has_requests() or bool(self._in_flight)

    @property
    def is_quiet(self):
        busy = any(lane.tasks for rank in self.ranks for lane in rank.lanes)
        return not (self.has_work or busy) and (self.directory is None or self.directory.idle)

    def step(self):
        scheduled = self.dispatch()
        self.pass_time(self.world.step_seconds(scheduled.total_num_scheduled_tokens))
        self.deliver()
        return scheduled

    def drain(self):
        deadline = self.clock.now + 3600
        while not self.is_quiet:
            assert self.clock.now < deadline, self.status
            self.step()

    def pass_time(self, seconds):
        since = self.clock.now
        self.clock.now += seconds
        if self.directory:
            self.directory.run(since, self.clock.now)
        for rank in self.ranks:
            for lane in rank.lanes:
                lane.run(since, self.clock.now)

    def close(self):
        if self.directory:
            self.connector._side_loop.close()
            self.side._store.resources.close()

    def _shake_hands(self, sizes, pool_tokens, host_bytes):
        handshakes = {
            i: RankReady(i, "", pages, HostBudget(host_bytes, pages), pool_tokens, b"")
            for i, pages in enumerate(sizes)
        }
        with mock.patch.object(service, "JobThread", ManualThread):
            self.connector.set_xfer_handshake_metadata(handshakes)
        assert self.status["enabled"], self.status["off_reason"]
        loop = self.connector._side_loop
        self.directory = Directory(loop, self.side.service, self.world.directory_seconds)

    def _start_workers(self, scheduled):
        for rank in self.ranks if self.connector else ():
            rank.start(scheduled.kv_connector_metadata.jobs)

    def _end_workers(self, scheduled):
        if not self.connector:
            return [None]
        return [rank.end_step(scheduled.kv_connector_metadata.jobs) for rank in self.ranks]
