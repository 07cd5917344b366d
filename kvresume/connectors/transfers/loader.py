"""Restores: folder -> host memory -> checksum -> reserved blocks."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
import xxhash

from kvresume.bridge.manifest import Page
from kvresume.bridge.messages import Load, Loaded, Segment
from kvresume.connectors.lmcache.folder import TASK_SECONDS, FolderError, PageFolder
from kvresume.connectors.lmcache.host import HostMemory, HostObject
from kvresume.connectors.log import logger
from kvresume.connectors.pages import Batch, GroupCache, Mark, device_of, open_lane
from kvresume.connectors.thread import JobThread
from kvresume.connectors.transfers.speeds import Speeds


def checksum(page: torch.Tensor) -> int:
    return xxhash.xxh3_64_intdigest(page.numpy().data)


@dataclass(frozen=True)
class _Wanted:
    manifest_id: bytes
    page: Page
    block_id: int


@dataclass
class _Progress:
    """Of one load. The sets hold object ids."""

    unread_bytes: int
    uncopied_bytes: int
    read: set[bytes] = field(default_factory=set)
    prefetched: set[bytes] = field(default_factory=set)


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
        self._lane = open_lane(device_of(caches), batch_bytes)
        self.folder: PageFolder | None = None
        self.thread = JobThread("load")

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
        except _DamagedError as error:
            report = Loaded(job.request_id, self._rank, False, damaged_manifest=error.manifest_id)
        except FolderError as error:
            logger.warning("request %r could not load its pages: %s", job.request_id, error)
        finally:
            self._report(report)

    def _forget_copies(self, segments: Sequence[Segment]) -> None:
        if self.folder:  # a published page is in it
            self._host.delete({page.object_id for s in segments for page in s.pages[self._rank]})

    def _load(self, job: Load, segments: Sequence[Segment], after: Mark) -> Loaded:
        pages = [page for segment in segments for page in segment.pages[self._rank]]
        unread_bytes = self._host.absent_bytes({p.object_id: p.object_bytes for p in pages})
        progress = _Progress(unread_bytes, sum(page.length for page in pages))
        for group, cache in self._caches.items():
            wanted = [
                _Wanted(segment.manifest_id, *entry)
                for segment in segments
                if segment.group == group
                for entry in zip(segment.pages[self._rank], segment.block_ids, strict=True)
            ]
            batch_pages = self._batch_bytes // cache.page_bytes
            done = 0
            while done < len(wanted):
                # What is loaded already is lost with the rest, so the whole recompute counts.
                if self._speeds.is_slower(
                    progress.unread_bytes, progress.uncopied_bytes, job.recompute_seconds
                ):
                    return Loaded(job.request_id, self._rank, ok=False, declined=True)
                done += self._load_batch(cache, wanted[done : done + batch_pages], progress, after)
        from_store = progress.read | progress.prefetched
        return Loaded(
            job.request_id,
            self._rank,
            ok=True,
            host_bytes=sum(page.length for page in pages if page.object_id not in from_store),
            store_bytes=sum(page.length for page in pages if page.object_id in from_store),
            prefetched_bytes=sum(p.length for p in pages if p.object_id in progress.prefetched),
        )

    def _load_batch(
        self, cache: GroupCache, wanted: list[_Wanted], progress: _Progress, after: Mark
    ) -> int:
        """Load as many of these pages as host memory has room for, and return how many."""
        held: dict[bytes, HostObject] = {}
        unread: list[HostObject] = []
        try:
            wanted = wanted[: self._hold(wanted, held, unread)]
            progress.prefetched.update(i for i in held if self._host.was_prefetched(held[i]))
            if unread:
                assert self.folder
                self._speeds.read(self.folder, unread)
                progress.read.update(item.id for item in unread)
                progress.unread_bytes -= sum(len(item.data) for item in unread)
            started_at = self._speeds.clock()
            absent = {item.id for item in unread if not item.in_folder}
            pages = []
            for entry in wanted:
                page = entry.page
                data = held[page.object_id].data[page.offset : page.offset + page.length]
                if (
                    page.object_id in absent
                    or len(data) != cache.page_bytes
                    or checksum(data) != page.checksum
                ):
                    self._host.delete([page.object_id])
                    raise _DamagedError(entry.manifest_id)
                pages.append(data)
            self._lane.load(Batch(cache, [entry.block_id for entry in wanted], pages), after)
            copied_bytes = len(wanted) * cache.page_bytes
            self._speeds.copies.measured(copied_bytes, started_at, self._speeds.clock())
            progress.uncopied_bytes -= copied_bytes
            return len(wanted)
        finally:
            self._host.delete(item.id for item in unread if not item.in_folder)
            self._host.release(held.values())

    def _hold(
        self, wanted: list[_Wanted], held: dict[bytes, HostObject], unread: list[HostObject]
    ) -> int:
        for count, entry in enumerate(wanted):
            object_id = entry.page.object_id
            if object_id in held:
                continue
            item = self._host.find(object_id)
            if item is None:
                if self.folder is None:
                    raise _DamagedError(entry.manifest_id)
                # Waiting while holding other objects could deadlock with the saver.
                wait_seconds = 0 if held else 2 * TASK_SECONDS
                item = self._host.allocate(object_id, entry.page.object_bytes, wait_seconds)
                if item is None and held:
                    return count
                if item is None:
                    raise FolderError("host memory stayed full of unwritten pages")
                unread.append(item)
            held[object_id] = item
        return len(wanted)
