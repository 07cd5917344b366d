"""A worker that has no pages, and keeps to the messages and the timing of a real one."""

import itertools
import math
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from vllm.v1.outputs import KVConnectorOutput

from kvresume.bridge.manifest import Page, object_id
from kvresume.bridge.messages import (
    CancelStore,
    Capture,
    Copied,
    Load,
    Loaded,
    PartlyCopied,
    Segment,
    Store,
    Stored,
    WorkerJob,
    WorkerReport,
)
from kvresume.connectors.vllm.wire import StepReports
from kvresume.tools.simulator.world import World

Task = Iterator[float]
"""It yields the seconds that each of its parts takes."""


class Lane:
    """Runs tasks one after another."""

    def __init__(self) -> None:
        self.tasks: deque[Task] = deque()
        self.due: float | None = None

    @property
    def next_event_at(self) -> float:
        """The earliest time at which it may have something to report."""
        return (self.due or 0) if self.tasks else math.inf

    def run(self, since: float, until: float) -> None:
        while self.tasks and (self.due or since) <= until:
            since, self.due = self.due or since, None
            seconds = next(self.tasks[0], None)
            if seconds is None:
                self.tasks.popleft()
            else:
                self.due = since + seconds


class Rank:
    def __init__(self, index: int, page_bytes: list[int], world: World) -> None:
        self._index = index
        self._page_bytes = page_bytes
        self._world = world
        self._captured: dict[int, set[int]] = {}
        """By slot: the groups of the pages that it has."""
        self._cancelled: set[int] = set()
        self.reports: list[WorkerReport] = []
        self._loads, self._saves = Lane(), Lane()
        self.lanes = self._loads, self._saves

    @property
    def has_reports(self) -> bool:
        return bool(self.reports)

    def prefetch(self) -> bool:
        """Start to read ahead, where there is a disk. Returns whether more is wanted."""
        return False

    def start(self, jobs: Sequence[WorkerJob]) -> None:
        for job in jobs:
            match job:
                case Capture(slot=slot, block_ids=block_ids):
                    self._captured[slot] = set(block_ids)
                case Load():
                    self._loads.tasks.append(self._load(job))
                case Store():
                    self._saves.tasks.append(self._store(job))
                case CancelStore(save_id):
                    self._cancelled.add(save_id)

    def end_step(self, jobs: Sequence[WorkerJob]) -> Any:
        reports, self.reports = self.reports, []
        loads = [report for report in reports if isinstance(report, Loaded)]
        return KVConnectorOutput(
            finished_recving={load.request_id for load in loads},
            failed_recving={load.request_id for load in loads if not load.ok},
            kv_connector_worker_meta=StepReports(reports, {}) if reports else None,
        )

    def _load(self, job: Load) -> Task:
        yield from (seconds for _, seconds in self._timed(job.segments or []) if seconds)
        self.reports.append(Loaded(job.request_id, self._index, ok=True, host_bytes=1))

    def _timed(self, segments: list[Segment]) -> Iterator[tuple[Segment, float]]:
        """The first segment of each batch takes the time of all of it."""
        sizes, end = [len(segment.pages[self._index]) for segment in segments], 0
        for index, segment in enumerate(segments):
            num_pages, is_first = 0, index == end
            while is_first and end < len(sizes) and num_pages < self._world.batch_pages:
                num_pages, end = num_pages + sizes[end], end + 1
            yield segment, self._world.copy_seconds(num_pages) if is_first else 0

    def _store(self, job: Store) -> Task:
        step = self._world.batch_pages
        captured = self._captured[job.slot] if job.slot is not None else set()
        for group, block_ids in enumerate(job.block_ids):
            for start in range(0, len(block_ids), step) if self._page_bytes[group] else ():
                end = min(start + step, len(block_ids))
                yield self._world.copy_seconds(end - start)
                if job.save_id in self._cancelled:
                    break
                self._report(PartlyCopied(job.save_id, self._index, group, end), job)
        self._report(Copied(job.save_id, self._index), job)
        yield self._world.copy_seconds(0)
        pages = None if job.save_id in self._cancelled else self._pages(job, captured)
        self._report(Stored(job.save_id, self._index, pages), job)

    def _report(self, report: WorkerReport, job: Store) -> None:
        self.reports.append(report)

    def _pages(self, job: Store, captured: set[int]) -> list[list[Page]]:
        ids = (object_id(job.manifest_id, self._index, n) for n in itertools.count(1))
        return [
            [Page(next(ids), size, 0, size, 0) for _ in range(len(blocks) + (group in captured))]
            if size
            else []
            for group, (size, blocks) in enumerate(
                zip(self._page_bytes, job.block_ids, strict=True)
            )
        ]
