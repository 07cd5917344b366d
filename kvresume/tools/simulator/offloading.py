"""vLLM's own ``OffloadingConnector``: its real scheduler side, over simulated copies and files.

It is spared what it can be: a lookup on disk takes no time, and no step waits for a save.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

from vllm.distributed.kv_transfer.kv_connector.v1.offloading.common import OffloadingWorkerMetadata
from vllm.distributed.kv_transfer.kv_connector.v1.offloading_connector import OffloadingConnector
from vllm.v1.kv_offload.base import LookupResult, Medium
from vllm.v1.kv_offload.tiering import base as tiering
from vllm.v1.kv_offload.tiering import spec as tiering_spec
from vllm.v1.outputs import KVConnectorOutput

from kvresume.tools.simulator.disk import Disk, Priority
from kvresume.tools.simulator.engine import Setup, SimulatedEngine, configure, page_sizes
from kvresume.tools.simulator.ranks import Rank, Task
from kvresume.tools.simulator.world import World


class FileTier(tiering.SecondaryTierManager):
    """vLLM's file tier has no cap. This one drops its least recently used file when it is full."""

    medium = Medium.STORAGE

    def __init__(self, *, disk: Callable[[], Disk], capacity_pages: int, **options: Any) -> None:
        super().__init__(**options)
        self._disk = disk()
        self._capacity_pages = capacity_pages
        self._files: OrderedDict[bytes, None] = OrderedDict()
        self._finished: list[Any] = []

    def on_new_request(self, req_context: Any) -> Any:
        if hasattr(tiering, "SecondaryTierRequestContext"):  # from vLLM 0.36
            return super().on_new_request(req_context)
        return tiering.RequestOffloadingContext()

    def lookup(self, key: bytes, req_context: Any) -> Any:
        return LookupResult.HIT if key in self._files else LookupResult.MISS

    def submit_store(self, job: Any) -> None:
        self._submit(job, sum(key not in self._files for key in job.keys))

    def submit_load(self, job: Any) -> None:
        if not hasattr(job, "materialize") or job.materialize():  # from vLLM 0.36
            self._submit(job, len(job.keys))
        else:
            self._end(job.job_id, [])

    def get_finished_jobs(self) -> Iterable[Any]:
        finished, self._finished = self._finished, []
        return finished

    def drain_jobs(self) -> None:
        self._disk.run(0, float("inf"))

    def _submit(self, job: Any, num_pages: int) -> None:
        """Reads and writes have threads of their own, so neither goes first."""
        end = partial(self._end, job.job_id, list(job.keys))
        self._disk.submit(Priority.URGENT, num_pages, end)

    def _end(self, job_id: int, keys: list[bytes]) -> None:
        for key in reversed(keys):  # so a tail goes before its prefix
            self._files[key] = None
            self._files.move_to_end(key)
        while len(self._files) > self._capacity_pages:
            self._files.popitem(last=False)
        self._finished.append(tiering.JobResult(job_id=job_id, success=True))


class _Region:
    """Stands in for the shared memory through which tiers read and write pages."""

    def __init__(self, **options: Any) -> None:
        pass

    def create_kv_memoryview(self) -> memoryview:
        return memoryview(bytearray(1))

    def cleanup(self) -> None:
        pass


class _OffloadingRank(Rank):
    def __init__(self, index: int, page_bytes: list[int], world: World) -> None:
        super().__init__(index, page_bytes, world)
        self._ended: dict[int, str | None] = {}
        """By job: the request, if it was a load."""

    @property
    def has_reports(self) -> bool:
        return bool(self._ended)

    def start(self, jobs: Any) -> None:
        for job_id, job in jobs.load_jobs.items():
            self._loads.tasks.append(self._copy(job_id, job.dst_spec, job.req_id))
        for job_id, job in jobs.store_jobs.items():
            self._saves.tasks.append(self._copy(job_id, job.src_spec, None))

    def end_step(self, jobs: Any) -> Any:
        ended, self._ended = self._ended, {}
        return KVConnectorOutput(
            finished_recving=set(filter(None, ended.values())),
            kv_connector_worker_meta=OffloadingWorkerMetadata(dict.fromkeys(ended, 1)),
        )

    def _copy(self, job_id: int, blocks: Any, request_id: str | None) -> Task:
        yield self._world.copy_seconds(len(blocks.block_ids))
        self._ended[job_id] = request_id


class OffloadingEngine(SimulatedEngine):
    def __init__(self, setup: Setup, world: World, policy: str) -> None:
        """``policy`` is ``lru`` or ``arc``."""
        *_, rank_configs = configure(replace(setup, connector=None))
        settings: dict[str, Any] = {
            "cpu_bytes_to_use": setup.store_pages * max(page_sizes(rank_configs[0])),
            "eviction_policy": policy,
            "offload_prompt_only": False,
        }
        if setup.disk_pages:
            tier = {"type": FileTier.__name__, "module_path": __name__}
            options = {"disk": lambda: self.disk, "capacity_pages": setup.disk_pages}
            settings |= {"spec_name": "TieringOffloadingSpec", "secondary_tiers": [tier | options]}
        with mock.patch.object(tiering_spec, "SharedOffloadRegion", _Region):
            super().__init__(
                replace(setup, connector=OffloadingConnector, settings=settings), world
            )

    def new_rank(self, index: int, page_bytes: list[int]) -> Rank:
        return _OffloadingRank(index, page_bytes, self.world)

    def close(self) -> None:
        self.connector.shutdown()

    def _jobs(self, scheduled: Any) -> Any:
        return scheduled.kv_connector_metadata
