"""Restores: store -> host memory -> checksum -> reserved blocks, each on its own thread."""

import itertools
import logging
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from functools import partial

import torch
import xxhash

from kvresume.bridge.manifest import Page
from kvresume.bridge.messages import Load, Loaded, Segment
from kvresume.connectors.lmcache.arena import Bytes
from kvresume.connectors.lmcache.host import HostMemory, HostObject
from kvresume.connectors.lmcache.objects import TASK_SECONDS, ObjectStore
from kvresume.connectors.lmcache.places import StoreError
from kvresume.connectors.log import Throttle
from kvresume.connectors.pages import Batch, GroupCache, Mark, device_of, open_lane
from kvresume.connectors.thread import JobThread
from kvresume.connectors.transfers.speeds import Speeds

CHECKERS = 2
"""One core hashes more slowly than a GPU's bus copies."""
BATCHES_IN_FLIGHT = CHECKERS + 2


def checksum(page: Bytes) -> int:
    return xxhash.xxh3_64_intdigest(page.data)


@dataclass(frozen=True)
class _Wanted:
    manifest_id: bytes
    page: Page
    block_id: int


@dataclass
class _Batch:
    """Pages on their way, and the objects that are held for them."""

    cache: GroupCache
    wanted: list[_Wanted] = field(default_factory=list)
    held: dict[bytes, HostObject] = field(default_factory=dict)
    unread: list[HostObject] = field(default_factory=list)
    read: Future[None] | None = None
    """The last read up to this batch. An earlier batch may bring one of its objects."""
    checked: Future[None] | None = None
    pages: list[torch.Tensor] = field(default_factory=list)
    """Those whose checksums hold."""


@dataclass
class _Progress:
    """Of one load. The sets hold object ids."""

    job: Load
    unread_bytes: int
    uncopied_bytes: int
    batches: deque[_Batch] = field(default_factory=deque)
    has_failed: bool = False
    read: set[bytes] = field(default_factory=set)
    prefetched: set[bytes] = field(default_factory=set)


class _DeclinedError(Exception):
    pass


class _DamagedError(Exception):
    def __init__(self, manifest_id: bytes) -> None:
        self.manifest_id = manifest_id


class Loader:
    def __init__(
        self,
        rank: int,
        caches: Mapping[int, GroupCache],
        host: HostMemory,
        batch_bytes: int,
        speeds: Speeds,
        report: Callable[[Loaded], None],
    ) -> None:
        self._rank = rank
        self._caches = caches
        self._host = host
        self._batch_bytes = batch_bytes
        self._speeds = speeds
        self._report = report
        self._log = Throttle()
        self._lane = open_lane(device_of(caches), batch_bytes)
        self.store: ObjectStore | None = None
        self.thread = JobThread("load")
        self.reader = JobThread("read")
        self.checkers = [JobThread("check") for _ in range(CHECKERS)]
        self._next_checkers = itertools.cycle(self.checkers)

    def submit(self, job: Load, after: Mark) -> None:
        only_tails = all(len(segment.block_ids) == 1 for segment in job.segments or ())
        with self._host.shelves() as shelves:
            shelves.loading(job.conversation, only_tails=only_tails)
        self.thread.submit(partial(self._run, job, after))

    def _run(self, job: Load, after: Mark) -> None:
        report = Loaded(job.request_id, self._rank, ok=False)
        try:
            if job.segments is not None:
                if job.from_store:
                    self._forget_copies(job.segments)
                report = self._load(job, job.segments, after)
        except _DeclinedError:
            report = Loaded(job.request_id, self._rank, ok=False, declined=True)
        except _DamagedError as error:
            report = Loaded(job.request_id, self._rank, False, damaged_manifest=error.manifest_id)
        except OSError as error:
            if not (self.store and self.store.health.reads.cause):
                text = f"request {job.request_id!r} could not load its pages: {error}"
                self._log.log(logging.WARNING, "could not load", text, self._speeds.clock())
        finally:
            self._report(report)

    def _forget_copies(self, segments: Sequence[Segment]) -> None:
        if self.store:  # a published page is in it
            self._host.delete({page.object_id for s in segments for page in s.pages[self._rank]})

    def _load(self, job: Load, segments: Sequence[Segment], after: Mark) -> Loaded:
        pages = [page for segment in segments for page in segment.pages[self._rank]]
        unread_bytes = self._host.absent_bytes({p.object_id: p.object_bytes for p in pages})
        progress = _Progress(job, unread_bytes, sum(page.length for page in pages))
        try:
            for group, cache in self._caches.items():
                wanted = [
                    _Wanted(segment.manifest_id, *entry)
                    for segment in segments
                    if segment.group == group
                    for entry in zip(segment.pages[self._rank], segment.block_ids, strict=True)
                ]
                done, batch_pages = 0, self._batch_bytes // cache.page_bytes
                while done < len(wanted):
                    started = self._start(cache, wanted[done : done + batch_pages], progress)
                    done += started
                    if not started or len(progress.batches) == BATCHES_IN_FLIGHT:
                        self._copy_oldest(progress, after)
            while progress.batches:
                self._copy_oldest(progress, after)
        finally:
            progress.has_failed = bool(progress.batches)
            for batch in progress.batches:
                self._release(batch)
        from_store = progress.read | progress.prefetched
        return Loaded(
            job.request_id,
            self._rank,
            ok=True,
            host_bytes=sum(page.length for page in pages if page.object_id not in from_store),
            store_bytes=sum(page.length for page in pages if page.object_id in from_store),
            prefetched_bytes=sum(p.length for p in pages if p.object_id in progress.prefetched),
        )

    def _start(self, cache: GroupCache, wanted: list[_Wanted], progress: _Progress) -> int:
        """Start on as many of these pages as host memory has room for, and return how many."""
        earlier = progress.batches[-1] if progress.batches else None
        batch = _Batch(cache, read=earlier.read if earlier else None)
        progress.batches.append(batch)
        for entry in wanted:
            # Waiting while holding other objects could deadlock with the saver.
            if not self._hold(entry, batch, may_wait=not (earlier or batch.held)):
                break
            batch.wanted.append(entry)
        if not batch.wanted:
            progress.batches.pop()
            return 0
        progress.prefetched.update(i for i, o in batch.held.items() if self._host.was_prefetched(o))
        if batch.unread:
            batch.read = self.reader.call(partial(self._read, batch, progress))
        if earlier:  # else this thread has nothing to copy meanwhile
            batch.checked = next(self._next_checkers).call(partial(self._check, batch))
        return len(batch.wanted)

    def _hold(self, entry: _Wanted, batch: _Batch, *, may_wait: bool) -> bool:
        object_id = entry.page.object_id
        item = batch.held.get(object_id) or self._host.find(object_id)
        if item is None:
            if self.store is None:
                raise _DamagedError(entry.manifest_id)
            wait_seconds = 2 * TASK_SECONDS if may_wait else 0
            item = self._host.allocate(object_id, entry.page.object_bytes, wait_seconds)
            if item is None and may_wait:
                raise StoreError("host memory stayed full of unwritten pages")
            if item is None:
                return False
            batch.unread.append(item)
        batch.held[object_id] = item
        return True

    def _read(self, batch: _Batch, progress: _Progress) -> None:
        assert self.store
        self._decline_if_slower(progress)
        self._speeds.read(self.store, batch.unread)
        progress.read.update(item.id for item in batch.unread)
        progress.unread_bytes -= sum(len(item.data) for item in batch.unread)

    def _check(self, batch: _Batch) -> None:
        if batch.read:
            batch.read.result()
        absent = {item.id for item in batch.unread if not item.in_store}
        for entry in batch.wanted:
            page = entry.page
            data = batch.held[page.object_id].data[page.offset : page.offset + page.length]
            if (
                page.object_id in absent
                or len(data) != batch.cache.page_bytes
                or checksum(data) != page.checksum
            ):
                self._host.delete([page.object_id])
                raise _DamagedError(entry.manifest_id)
            batch.pages.append(torch.from_numpy(data))

    def _copy_oldest(self, progress: _Progress, after: Mark) -> None:
        batch = progress.batches[0]
        if batch.read:
            batch.read.result()
        if not batch.unread:  # the reader has decided for the others
            self._decline_if_slower(progress)
        self._lane.wait(after)  # the previous step's time is not the copy's
        started_at = self._speeds.clock()
        if batch.checked:
            batch.checked.result()
        else:
            self._check(batch)
        block_ids = [entry.block_id for entry in batch.wanted]
        self._lane.load(Batch(batch.cache, block_ids, batch.pages), after)
        copied_bytes = len(block_ids) * batch.cache.page_bytes
        self._speeds.copies.measured(copied_bytes, started_at, self._speeds.clock())
        progress.uncopied_bytes -= copied_bytes
        self._release(progress.batches.popleft())

    def _decline_if_slower(self, progress: _Progress) -> None:
        # What is loaded already is lost with the rest, so the whole recompute counts.
        if progress.has_failed or self._speeds.is_slower(
            progress.unread_bytes, progress.uncopied_bytes, progress.job.recompute_seconds
        ):
            raise _DeclinedError

    def _release(self, batch: _Batch) -> None:
        wait([stage for stage in (batch.read, batch.checked) if stage])
        self._host.delete(item.id for item in batch.unread if not item.in_store)
        self._host.release(batch.held.values())
