"""The class that vLLM loads. It starts each side, and keeps their faults from reaching vLLM.

``support.py`` checks the parameters of the hooks that restores rest on. The others take any.

vLLM imports this module while it builds its config, and its CPU worker crashes at start-up if
LMCache is loaded by then. So each side, and LMCache with it, is imported only when it starts.
"""

import dataclasses
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from vllm.distributed.kv_transfer.kv_connector.v1 import base

from kvresume.bridge.hints import Report
from kvresume.bridge.messages import Load
from kvresume.bridge.outbox import Outbox
from kvresume.connectors.log import logger
from kvresume.connectors.status.server import StatusServer, status_token
from kvresume.connectors.thread import JobThread
from kvresume.connectors.vllm import compat, groups, neighbours, startup, support
from kvresume.connectors.vllm.groups import UnsupportedError
from kvresume.connectors.vllm.guard import Guard
from kvresume.connectors.vllm.metrics import Meter, PromMetrics, Stats
from kvresume.connectors.vllm.patches import Patches
from kvresume.connectors.vllm.protocols import (
    Blocks,
    CacheConfig,
    Config,
    Manager,
    Pool,
    Request,
    Step,
    WorkerOutput,
)
from kvresume.connectors.vllm.reporting import Reporting
from kvresume.connectors.vllm.wire import RankReady, RankUnable, StepJobs, StepReports
from kvresume.releases import lmcache_problem
from kvresume.settings import Settings, bad_setting, parse_settings

if TYPE_CHECKING:
    from kvresume.connectors.vllm.scheduler_side import SchedulerSide
    from kvresume.connectors.vllm.storage import Storage
    from kvresume.connectors.vllm.worker_side import WorkerSide

T = TypeVar("T")
U = TypeVar("U")
CLOSE_SECONDS = 4.0
Finished = tuple[bool, dict[str, Any] | None]
SupportsHMA: Any = support.base_class("SupportsHMA")
_WITHOUT_US: dict[str, Callable[..., Any]] = {
    "get_num_new_matched_tokens": lambda *_, **__: (0, False),
    "build_connector_meta": lambda *_, **__: StepJobs(),
    "request_finished_all_groups": lambda *_, **__: (False, None),
}
"""The answers of the hooks for which vLLM's base class has none."""


class KVResumeConnector(base.KVConnectorBase_V1, SupportsHMA):
    # A simulation replaces these.
    clock: Callable[[], float] = staticmethod(time.monotonic)
    new_thread: Callable[[str], Any] = JobThread

    def __init__(
        self, vllm_config: Config, role: Any, kv_cache_config: CacheConfig, *more: Any
    ) -> None:
        super().__init__(vllm_config, role, kv_cache_config, *more)
        is_scheduler = role.name != "WORKER"
        self._config, self._cache_config = vllm_config, kv_cache_config
        self._guard = Guard(logs=is_scheduler)
        self._manager: Manager | None = None
        self._pool: Pool | None = None
        self._is_only_connector = self._has_own_handshake = True
        self._storage: Storage | None = None
        self._patches: Patches | None = None
        self._outbox, self.settings = Outbox(), Settings()
        self.reporting = Reporting(type(self).new_thread("explain"), self._guard.failed_to_report)
        counters, history = self.reporting.counters, self.reporting.history
        self._meter = Meter(counters, history) if is_scheduler else None
        self.status_server = StatusServer(
            self.report_status, self.reporting.catch_up, counters, history, lambda: self.clock()
        )
        self.scheduler_side: SchedulerSide | None = None
        self.worker_side: WorkerSide | None = None
        self._support = support.check_engine()
        self._withdraw(self._support.unused_hooks)
        with self._guard.inspecting():
            transfer_config = vllm_config.kv_transfer_config
            self.settings = parse_settings(transfer_config.kv_connector_extra_config)
            outermost = neighbours.outermost_connector(self)  # vLLM goes by that one's config
            self._is_only_connector = outermost is self
            # Beside another connector, the role is that of a prefill or a decode engine.
            if self._is_only_connector and transfer_config.kv_role != "kv_both":
                raise bad_setting("kv_role", transfer_config.kv_role, "'kv_both'")
            if is_scheduler:
                self._start_status_server()
            if clash := neighbours.handshake_clash(
                outermost._kv_transfer_config, KVResumeConnector
            ):
                self._has_own_handshake = False
                raise UnsupportedError(clash)
            if missing := [*self._support.for_checkpoints, *_NEW_ABSTRACT_METHODS]:
                raise UnsupportedError(f"this vLLM is missing APIs: {', '.join(missing)}")
            if problem := lmcache_problem():
                raise UnsupportedError(problem)
            groups.require_supported(vllm_config, kv_cache_config)
            if is_scheduler:
                startup.recompute_failed_loads(outermost._kv_transfer_config)
                startup.warn_of_embedding_inputs(vllm_config, outermost._kv_transfer_config)

    def _withdraw(self, hooks: list[str]) -> None:
        """Leave the hooks to vLLM's base class, which takes whatever this release passes."""
        for name in hooks:
            if replacement := _WITHOUT_US.get(name) or getattr(super(), name, None):
                setattr(self, name, replacement)

    def report_status(self) -> dict[str, Any]:
        """What ``GET /status`` returns. Safe to call from any thread."""
        status = {
            "enabled": self._side is not None,
            "off_reason": self._guard.off_reason,
            **dataclasses.asdict(self.reporting.counters),
            "waiting": [],
        }
        if side := self._side:
            status |= side.status()
        return status

    def shutdown(self, *_: Any, **__: Any) -> None:
        worker_side, self.worker_side = self.worker_side, None
        try:
            if worker_side:
                worker_side.close()
            self.status_server.close()
            if self._storage:
                self._storage.service.close(CLOSE_SECONDS)
            self.reporting.thread.close(CLOSE_SECONDS)
        except Exception:
            logger.exception("shutdown was not clean")

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    @property
    def has_unordered_loads(self) -> bool:
        """A load waits for an event in the compute stream, so no step need wait for its drafter."""
        return False

    @property
    def supports_transfer_polling(self) -> bool:
        return self.worker_side is not None and self.worker_side.may_be_polled

    @property
    def _side(self) -> "SchedulerSide | None":
        """The scheduler's side, while checkpoints are on."""
        return None if self._guard.off_reason else self.scheduler_side

    # The scheduler's start-up.

    def _start_status_server(self) -> None:
        startup.prepare_folder(self.settings)
        host, port = self.settings.status_host, self.settings.status_port
        if port is not None:
            # Each data-parallel rank is an engine with a scheduler, and so a status, of its own.
            port = port and port + self._config.parallel_config.data_parallel_index
            self.status_server.start(host, port, status_token(host))

    def bind_kv_cache_manager(self, kv_cache_manager: Manager) -> None:
        with self._guard.inspecting():
            self._pool = kv_cache_manager.block_pool
            self._manager = kv_cache_manager if hasattr(kv_cache_manager, "get_blocks") else None

    def bind_gpu_block_pool(self, gpu_block_pool: Pool) -> None:
        self._pool = gpu_block_pool

    def set_xfer_handshake_metadata_pp_aware(
        self, metadata: Mapping[Any, RankReady | RankUnable]
    ) -> None:
        """The last step of start-up: only the workers know what a page really looks like."""
        if self._guard.off_reason or self.scheduler_side:
            return
        with self._guard.inspecting():
            from kvresume.connectors.vllm.scheduler_side import SchedulerSide
            from kvresume.connectors.vllm.storage import Storage

            engine = startup.engine_of(
                self._config,
                self._cache_config,
                metadata.values(),
                self._pool,
                self._manager,
                self._support.for_reservations,
                is_only_connector=self._is_only_connector,
            )
            settings, thread = self.settings, type(self).new_thread("directory")
            self._storage = storage = Storage(settings, engine, thread, self.clock)
            self._guard.when_turned_off = self._step_aside
            self._patches = Patches(engine.pool, self._guard.failed)
            self.scheduler_side = SchedulerSide(
                settings, engine, storage, self._patches, self.reporting, self._outbox, self.clock
            )

    def _step_aside(self) -> None:
        """Leave vLLM as it would be without us, and the store as if this engine had stopped.

        Loads in flight still end, as the workers report them to vLLM themselves.
        """
        assert self._storage
        self._storage.service.close(0)
        if self._patches:
            self._patches.remove()
        if self.scheduler_side:
            self.scheduler_side.step_aside()
        else:
            self._outbox.workers.clear()

    # The scheduler's calls.

    def reset_cache(self) -> bool:
        self._guarded(lambda side: side.resets.connector_reset(), None)
        return True

    def on_new_request(self, request: Request) -> None:
        if self.scheduler_side is None:
            self._guard.refuse("vLLM didn't pass on the workers' handshake")
        self._guarded(lambda side: side.arrived(request), None)

    def may_load_async(self, request: Request, *_: Any, **__: Any) -> bool:
        return self._guarded(lambda side: not compat.skips_cache(request), False)

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        answer = self._guarded(lambda side: side.matched_tokens(request, num_computed_tokens), 0)
        return answer, bool(answer)

    def get_loaded_kv_cache_group_ids(self, request: Request) -> tuple[int, ...]:
        """Rings too. vLLM could otherwise zero their blocks under the copy."""
        return self.scheduler_side.loaded_groups(request) if self.scheduler_side else ()

    def get_external_cache_hit_sources(
        self, request: Request, num_external_tokens: int, *_: Any, **__: Any
    ) -> Any:
        if side := self._side:
            try:
                hints = side.bridge.requests[request.request_id].conversation.hints
                return self.reporting.hit_sources(num_external_tokens, side.storage, hints)
            except Exception as error:
                self._guard.failed_to_report(error)
        return {}

    def update_state_after_alloc(
        self, request: Request, blocks: Blocks, num_external_tokens: int
    ) -> None:
        jobs = self._outbox.workers
        num_jobs = len(jobs)
        self._guarded(lambda side: side.allocated(request, blocks, num_external_tokens), None)
        if num_external_tokens and not any(isinstance(job, Load) for job in jobs[num_jobs:]):
            jobs.append(Load(request.request_id, None))  # vLLM waits until a load fails

    def build_connector_meta(self, scheduler_output: Step) -> StepJobs:
        self._guarded(lambda side: side.end_pass(scheduler_output), None)
        jobs, self._outbox.workers = self._outbox.workers, []
        return StepJobs(jobs, self.clock()) if jobs else StepJobs()

    def update_connector_output(self, connector_output: WorkerOutput) -> None:
        self._guarded(lambda side: side.worker_reports(connector_output), None)
        if self._guard.off_reason and self.scheduler_side:
            with suppress(Exception):  # it has been logged, if it is what turned checkpoints off
                self.scheduler_side.clear_up(connector_output)

    def request_finished(
        self, request: Request, block_ids: list[int], *_: Any, **__: Any
    ) -> Finished:
        return self.request_finished_all_groups(request, (block_ids,))

    def request_finished_all_groups(
        self, request: Request, block_ids: tuple[list[int], ...]
    ) -> Finished:
        # vLLM frees the request's blocks at once. Our pins keep those that a save still reads.
        report = self._guarded(lambda side: side.finished(request, block_ids), Report())
        return False, report.as_params()

    def has_pending_block_frees(self) -> bool:
        return self._guarded(lambda side: side.will_free_blocks(), False)

    def has_pending_push_work(self) -> bool:
        return self._guarded(lambda side: side.needs_steps(), bool(self._outbox.workers))

    def get_kv_connector_stats(self, *_: Any, **__: Any) -> Stats | None:
        if self._meter is None:  # a worker's
            return None
        side, now = self._side, self.clock()
        try:
            # An engine that goes idle takes no step with which a later report could go.
            if now >= self._meter.due or (side and side.is_idle):
                return self._meter.take(now, side)
        except Exception as error:
            self._guard.failed_to_report(error)
        return None

    @classmethod
    def build_kv_connector_stats(
        cls, data: dict[str, Any] | None = None, *_: Any, **__: Any
    ) -> Stats:
        return Stats(data or {})

    @classmethod
    def build_prom_metrics(cls, *arguments: Any, **options: Any) -> PromMetrics | None:
        try:
            return PromMetrics(*arguments, **options)
        except Exception as error:
            logger.warning("no metrics, as this vLLM makes them in another way: %r", error)
            return None

    def take_events(self, *_: Any, **__: Any) -> list[Any]:
        announcer = self.scheduler_side and self.scheduler_side.storage.announcer
        return announcer.take() if announcer else []

    def _guarded(self, call: Callable[["SchedulerSide"], T], when_off: U) -> T | U:
        if self._guard.off_reason or self.scheduler_side is None:
            return when_off
        try:
            return call(self.scheduler_side)
        except Exception as error:
            self._guard.failed(error)
            return when_off

    # The workers' calls.

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        if self._guard.off_reason:
            return
        with self._guard.inspecting():
            from kvresume.connectors.vllm.worker_side import WorkerSide

            earlier, self.worker_side = self.worker_side, None
            if earlier:
                earlier.close()
            self.worker_side = WorkerSide(
                self.settings, self._config, self._cache_config, kv_caches, self.clock
            )

    def unregister_kv_caches(self, *_: Any, **__: Any) -> None:
        """vLLM is about to unmap them. An engine in its caller's process hasn't drained us."""
        if self.worker_side:
            self.worker_side.transfers.leave_blocks()

    def get_handshake_metadata(self) -> RankReady | RankUnable | None:
        if not self._has_own_handshake:
            return None
        with self._guard.inspecting():
            if self.worker_side:
                return self.worker_side.shake_hands()
        # The scheduler may not know: it sees one layer of each group.
        return RankUnable(self._guard.off_reason or "vLLM didn't register its KV cache")

    def bind_connector_metadata(self, connector_metadata: StepJobs) -> None:
        super().bind_connector_metadata(connector_metadata)
        if self.worker_side:
            self.worker_side.begin_step(connector_metadata)

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        """Every runner gets here after the forward pass, also in steps that have none."""
        ended, failed = self.worker_side.end_step() if self.worker_side else (set(), set())
        return base.KVConnectorTransferResults(finished_recving=ended, failed_recving=failed)

    def build_connector_worker_meta(self) -> StepReports | None:
        return self.worker_side.take_reports() if self.worker_side else None

    def start_load_kv(self, *_: Any, **__: Any) -> None:
        """Loads start with the step's other jobs, when its metadata is bound."""

    def wait_for_layer_load(self, *_: Any, **__: Any) -> None:
        """A request runs only when all its layers are loaded."""

    def save_kv_layer(self, *_: Any, **__: Any) -> None:
        """Pages are saved with all their layers together."""

    def wait_for_save(self) -> None:
        """Saves read pinned blocks or captured pages, so no step waits for them."""
        if self.worker_side:
            self.worker_side.kv_written()


# vLLM couldn't even create a connector that lacks a method which a new release has made abstract.
_NEW_ABSTRACT_METHODS = [f"a default for {name}" for name in KVResumeConnector.__abstractmethods__]
KVResumeConnector.__abstractmethods__ = frozenset()
