"""A worker that moves tags, and keeps to the same messages as a real one."""

from collections import deque

from vllm.v1.outputs import KVConnectorOutput

from kvresume.bridge.manifest import Page, object_id
from kvresume.bridge.messages import (
    CancelStore,
    Capture,
    Copied,
    Delete,
    Load,
    Loaded,
    PartlyCopied,
    Store,
    Stored,
)
from kvresume.connectors.vllm.wire import StepReports
from sim.violation import Violation


class Lane:
    """Runs tasks one after another. A task is a generator of the seconds that its parts take."""

    def __init__(self):
        self.tasks = deque()
        self._due = None

    def run(self, since, until):
        while self.tasks and (self._due or since) <= until:
            since, self._due = self._due or since, None
            seconds = next(self.tasks[0], None)
            if seconds is None:
                self.tasks.popleft()
            else:
                self._due = since + seconds


class Rank:
    def __init__(self, index, page_bytes, manager, world):
        self._index = index
        self._page_bytes = page_bytes
        self._manager = manager
        self._blocks = manager.block_pool.blocks
        self._world = world
        self.memory = [None] * len(self._blocks)
        self.objects = {}
        self.missed_pages = 0
        self._slots = {}
        self._cancelled = set()
        self._reports = []
        self.lanes = self._loads, self._saves = Lane(), Lane()

    def start(self, jobs):
        for job in jobs:
            match job:
                case Load():
                    self._loads.tasks.append(self._load(job))
                case Store():
                    self._saves.tasks.append(self._store(job))
                case CancelStore(save_id):
                    self._cancelled.add(save_id)
                case Delete(object_ids):
                    self._saves.tasks.append(self._delete(object_ids))

    def end_step(self, jobs):
        for job in jobs:
            if isinstance(job, Capture):
                self._slots[job.slot] = {g: self.memory[i] for g, i in job.block_ids.items()}
        reports, self._reports = self._reports, []
        loads = [report for report in reports if isinstance(report, Loaded)]
        return KVConnectorOutput(
            finished_recving={load.request_id for load in loads},
            failed_recving={load.request_id for load in loads if not load.ok},
            kv_connector_worker_meta=StepReports(reports, {}) if reports else None,
        )

    def _load(self, job):
        report = Loaded(job.request_id, self._index, ok=True, host_bytes=1)
        for segment in job.segments:
            pages = segment.pages[self._index]
            yield self._world.copy_seconds(len(pages))
            if any(page.object_id not in self.objects for page in pages):
                self.missed_pages += 1
                report = Loaded(job.request_id, self._index, False, 0, 0, segment.manifest_id)
                break
            if self._world.rank_fails():
                report = Loaded(job.request_id, self._index, ok=False)
                break
            own = set(self._manager.get_block_ids(job.request_id)[segment.group])
            for page, block_id in zip(pages, segment.block_ids, strict=bool(pages)):
                if block_id not in own or self._blocks[block_id].ref_cnt != 1:
                    raise Violation("ownership", f"a load wrote block {block_id}, not its own")
                self.memory[block_id] = self.objects[page.object_id]
        self._reports.append(report)

    def _store(self, job):
        copies = [[] for _ in job.block_ids]
        for group, block_ids in enumerate(job.block_ids):
            while self._page_bytes[group] and (done := len(copies[group])) < len(block_ids):
                batch = block_ids[done : done + self._world.batch_pages]
                yield self._world.copy_seconds(len(batch))
                if job.save_id in self._cancelled:
                    break
                if not all(self._blocks[block_id].ref_cnt for block_id in batch):
                    raise Violation("ownership", f"a save read a free block of {batch}")
                copies[group] += [self.memory[block_id] for block_id in batch]
                done += len(batch)
                self._reports.append(PartlyCopied(job.save_id, self._index, group, done))
        for group, page in self._slots[job.slot].items() if job.slot is not None else ():
            copies[group] += [page] * bool(self._page_bytes[group])
        self._reports.append(Copied(job.save_id, self._index))
        yield self._world.copy_seconds(0)
        failed = job.save_id in self._cancelled or self._world.rank_fails()
        pages = None if failed else self._write(job.manifest_id, copies)
        self._reports.append(Stored(job.save_id, self._index, pages))

    def _write(self, manifest_id, copies):
        pages, serial = [[] for _ in copies], 0
        for group, size in enumerate(self._page_bytes):
            for content in copies[group]:
                identifier = object_id(manifest_id, self._index, serial := serial + 1)
                self.objects[identifier] = content
                pages[group].append(Page(identifier, size, 0, size, 0))
        return pages

    def _delete(self, object_ids):
        for identifier in object_ids:
            self.objects.pop(identifier, None)
        yield 0
