"""Checkpoints: pinned blocks -> host memory -> store."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from kvresume.bridge.manifest import Page, home_rank, object_id, object_writer
from kvresume.bridge.messages import Copied, PartlyCopied, Store, Stored
from kvresume.connectors.host.memory import HostMemory, HostObject
from kvresume.connectors.pages.cache import Batch, GroupCache, integers
from kvresume.connectors.pages.lane import Event, Lane, has_passed
from kvresume.connectors.thread import JobPool, JobThread
from kvresume.connectors.transfers.budget import HostBudget, pages_per_object
from kvresume.connectors.transfers.captures import Captures
from kvresume.connectors.transfers.store import PageStore

CATCH_UP_SECONDS = 1.0
ROOM_SECONDS = 30.0
WRITE_PATIENCE_SECONDS = 0.25
"""How long a write gives way to restores' reads. A save that waited for ever would pin blocks."""
QUEUED_BATCHES = 4
"""On a GPU, queued batches keep the bus busy while the saver makes room or waits for the GIL."""

_Objects = list[tuple[int, HostObject]]
"""Objects, each with its cache group."""


@dataclass(frozen=True)
class _Queued:
    """A batch that the lane may still be copying."""

    done: Event
    report: PartlyCopied
    objects: _Objects


@dataclass
class _Progress:
    job: Store
    pages: list[list[Page]]
    object_ids: list[bytes] = field(default_factory=list)
    queued: list[_Queued] = field(default_factory=list)
    filled: _Objects = field(default_factory=list)
    """The copied objects that the writer has yet to get."""
    written_ids: list[bytes] = field(default_factory=list)
    """The objects that the store may have."""
    failed: bool = False
    is_set_aside: bool = False


class Saver:
    """One thread copies, and another checksums and writes, so blocks are released sooner."""

    def __init__(
        self,
        rank: int,
        num_ranks: int,
        host_ranks: range,
        caches: Mapping[int, GroupCache],
        lane: Lane,
        captures: Captures,
        host: HostMemory,
        budget: HostBudget,
        readers: JobPool,
        report: Callable[[PartlyCopied | Copied | Stored], None],
    ) -> None:
        self._rank = rank
        self._num_ranks = num_ranks
        self._host_ranks = host_ranks
        self._caches = caches
        self._lane = lane
        self._captures = captures
        self._host = host
        self._budget = budget
        self._readers = readers
        self._report = report
        self._saves: dict[int, _Progress] = {}
        self._unwritten_bytes = 0
        self._written = threading.Condition()
        self.store: PageStore | None = None
        self.copier = JobThread("save")
        self.writer = JobThread("write", self._catch_up, CATCH_UP_SECONDS)

    def submit(self, job: Store, after: Event, *, is_doomed: bool = False) -> None:
        """A save that ``is_doomed`` copies nothing, and reports that it failed."""
        save = self._saves[job.save_id] = _Progress(job, [[] for _ in job.block_ids])
        save.is_set_aside = bool(self.store and self.store.health.writes.cause)
        save.failed = is_doomed or save.is_set_aside
        self.copier.submit(partial(self._copy, save, after))

    def cancel(self, save_id: int) -> None:
        if save := self._saves.get(save_id):
            save.failed = True

    def cancel_all(self) -> None:
        for save_id in list(self._saves):
            self.cancel(save_id)

    def delete(self, object_ids: Sequence[bytes]) -> None:
        """Deletes queue with the saves, so that room is made before the pages that need it come."""
        self.copier.submit(partial(self._host.delete, object_ids))
        self.copier.submit(partial(self.writer.submit, partial(self._delete_own, object_ids)))

    # The copier's thread.

    def _copy(self, save: _Progress, after: Event) -> None:
        try:
            try:
                for group in self._caches:
                    self._copy_blocks(save, group, after)
            finally:
                self._end_queued(save, keep=0)
            if save.job.slot is not None:
                self._copy_slot(save, save.job.slot, after)
        except Exception:
            save.failed = True
            raise
        finally:
            self._report(Copied(save.job.save_id, self._rank))
            # A batch is still queued here only if its CUDA stream has failed.
            save.filled += [one for batch in save.queued for one in batch.objects]
            self._hand_over(save)
            self.writer.submit(partial(self._finish, save))

    def _copy_blocks(self, save: _Progress, group: int, after: Event) -> None:
        cache, block_ids = self._caches[group], integers(save.job.block_ids[group])
        done = 0
        while done < len(block_ids) and (
            items := self._allocate(save, group, len(block_ids) - done)
        ):
            objects = [(group, item) for item in items]
            try:
                offsets = self._page_offsets(items)
                own_ids = block_ids[done : done + len(offsets)]
                batch = Batch(cache, own_ids, self._host.buffer.tensor, integers(offsets))
                event = self._lane.save(batch, after)
            except Exception:
                save.failed = True
                save.filled += objects
                raise
            done += len(offsets)
            report = PartlyCopied(save.job.save_id, self._rank, group, done)
            save.queued.append(_Queued(event, report, objects))
            self._end_queued(save, keep=QUEUED_BATCHES - 1)

    def _page_offsets(self, items: Sequence[HostObject]) -> list[int]:
        if self.store is None:  # an object then has one page, and may be larger than that
            return [item.offset for item in items]
        return [item.offset + offset for item in items for offset in item.page_offsets]

    def _end_queued(self, save: _Progress, *, keep: int) -> None:
        """Pass on the batches that are copied, and wait until at most ``keep`` remain."""
        while save.queued and (len(save.queued) > keep or has_passed(save.queued[0].done)):
            self._lane.wait(save.queued[0].done)
            batch = save.queued.pop(0)
            self._report(batch.report)
            self._add_filled(save, batch.objects)

    def _copy_slot(self, save: _Progress, slot: int, after: Event) -> None:
        pages = self._captures.pages(slot, save.job.save_id, after)
        save.failed |= pages is None
        for group, page in (pages or {}).items():
            for item in self._allocate(save, group, 1):
                np.copyto(item.data[: len(page)], page)
                self._add_filled(save, [(group, item)])

    def _allocate(self, save: _Progress, group: int, num_pages: int) -> list[HostObject]:
        """Objects for up to one batch of pages. If there is room for none, the save fails."""
        sizes = self._object_sizes(self._caches[group].page_bytes, num_pages)
        items = [] if save.failed else self._take(save, group, sizes, 0)
        if not (items or save.failed):
            # Waiting while holding other objects could deadlock with the loader.
            self._end_queued(save, keep=0)
            self._hand_over(save)
            items = self._take(save, group, sizes, ROOM_SECONDS)
        save.failed |= not items
        return items

    def _object_sizes(self, page_bytes: int, num_pages: int) -> list[int]:
        """The sizes of the next batch's objects."""
        if self.store:
            object_bytes = pages_per_object(page_bytes) * page_bytes
            left_bytes = num_pages * page_bytes
        else:  # equal objects can't fragment memory, which matters when nothing may be evicted
            object_bytes = max(self._budget.page_bytes)
            left_bytes = num_pages * object_bytes
        starts = range(0, left_bytes, object_bytes)[: self._budget.batch_bytes // object_bytes]
        return [min(object_bytes, left_bytes - start) for start in starts]

    def _take(
        self, save: _Progress, group: int, sizes: Sequence[int], wait_seconds: float
    ) -> list[HostObject]:
        """Allocate as many objects of these sizes as fit. It waits only for the first."""
        job, limit_bytes = save.job, self._budget.unwritten_bytes
        with self._written:
            self._written.wait_for(
                lambda: self._unwritten_bytes + sizes[0] <= limit_bytes, wait_seconds
            )
            room_bytes = limit_bytes - self._unwritten_bytes
        writer, wanted = self._writer_of(job, group), {}
        for serial, size_bytes in enumerate(sizes, len(save.object_ids)):
            if (room_bytes := room_bytes - size_bytes) < 0:
                break
            wanted[object_id(job.manifest_id, writer, serial)] = size_bytes
        page_bytes = self._caches[group].page_bytes
        items = self._host.allocate_pages(wanted, page_bytes, wait_seconds, job.conversation)
        save.object_ids += [item.id for item in items]
        with self._written:
            self._unwritten_bytes += sum(len(item.data) for item in items)
        return items

    def _add_filled(self, save: _Progress, objects: _Objects) -> None:
        """A turn's few pages go to the store together, as each call takes the GIL from a step."""
        save.filled += objects
        if 2 * sum(len(item.data) for _, item in save.filled) >= self._budget.batch_bytes:
            self._hand_over(save)

    def _hand_over(self, save: _Progress) -> None:
        objects, save.filled = save.filled, []
        if objects:
            self.writer.submit(partial(self._write, save, objects))

    # The writer's thread.

    def _write(self, save: _Progress, objects: _Objects) -> None:
        items = [item for _, item in objects]
        try:
            if save.failed:
                return
            for group, item in objects:
                if group in save.job.blank_groups:
                    item.data.fill(0)
                if self.store:
                    item.take_checksums()
                else:
                    item.list_one_unchecked_page()
                save.pages[group] += item.pages
            if self.store:
                self._write_own(self.store, save, objects)
        except OSError:
            save.failed = save.is_set_aside = True
        except Exception:
            save.failed = True
            raise
        finally:
            self._host.release(items)
            with self._written:
                self._unwritten_bytes -= sum(len(item.data) for item in items)
                self._written.notify_all()

    def _write_own(self, store: PageStore, save: _Progress, objects: _Objects) -> None:
        job = save.job
        if own := [item for group, item in objects if self._writer_of(job, group) == self._rank]:
            self._readers.wait_until_idle(WRITE_PATIENCE_SECONDS)
            save.written_ids += [item.id for item in own]
            store.write(own)
        for _, item in objects:  # no restore asks for it until its writer has succeeded
            item.in_store = True
        if job.writers:
            self._host.unlist(
                item for group, item in objects if not self._is_home(job, group, item)
            )

    def _is_home(self, job: Store, group: int, item: HostObject) -> bool:
        assert job.writers
        writer = self._writer_of(job, group)
        sharers = [rank for rank in self._host_ranks if job.writers[rank][group] == writer]
        return home_rank(item.id, sharers) == self._rank

    def _writer_of(self, job: Store, group: int) -> int:
        return job.writers[self._rank][group] if job.writers else self._rank

    def _finish(self, save: _Progress) -> None:
        del self._saves[save.job.save_id]
        failed = save.failed
        try:
            if failed:
                self._host.delete(save.object_ids)
                self._delete_own(save.written_ids)
        finally:
            pages = None if failed else save.pages
            self._report(Stored(save.job.save_id, self._rank, pages, save.is_set_aside))

    def _catch_up(self) -> None:
        """Retry the deletes that an overdue write or a fault has delayed."""
        if self.store and not self.store.health.writes.cause:
            self.store.delete([])

    def _delete_own(self, object_ids: Sequence[bytes]) -> None:
        # Another engine may have written them, with more ranks than this one has.
        own = [i for i in object_ids if object_writer(i)[1] % self._num_ranks == self._rank]
        if self.store and own:
            self.store.delete(own)
