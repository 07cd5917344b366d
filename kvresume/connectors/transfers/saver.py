"""Checkpoints: pinned blocks -> host memory -> store."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch

from kvresume.bridge.manifest import Page, object_id, object_writer
from kvresume.bridge.messages import Capture, Copied, PartlyCopied, Store, Stored
from kvresume.connectors.lmcache.arena import Bytes
from kvresume.connectors.lmcache.host import HostMemory, HostObject
from kvresume.connectors.lmcache.objects import TASK_SECONDS, ObjectStore
from kvresume.connectors.pages import Batch, GroupCache, Mark, device_of, open_lane
from kvresume.connectors.thread import JobThread
from kvresume.connectors.transfers.budget import HostBudget, pages_per_object
from kvresume.connectors.transfers.loader import checksum

CATCH_UP_SECONDS = 1.0
WRITE_PATIENCE_SECONDS = 0.25
"""How long a batch stands back for restores' reads. A save that waits for ever holds its blocks."""


@dataclass
class _Slot:
    pages: dict[int, Bytes]
    """By group."""
    holds: Capture | None = None


@dataclass(frozen=True)
class _Packed:
    group: int
    item: HostObject
    pages: Sequence[Bytes]

    def checksummed(self) -> list[Page]:
        return [
            Page(self.item.id, len(self.item.data), index * len(page), len(page), checksum(page))
            for index, page in enumerate(self.pages)
        ]


@dataclass
class _Progress:
    job: Store
    pages: list[list[Page]]
    object_ids: list[bytes] = field(default_factory=list)
    filled: list[_Packed] = field(default_factory=list)
    """Those that the writer has yet to get."""
    written_ids: list[bytes] = field(default_factory=list)
    """Those that the store may have."""
    failed: bool = False
    is_set_aside: bool = False


class Saver:
    """One thread copies, and another checksums and writes, so blocks are released sooner."""

    def __init__(
        self,
        rank: int,
        num_ranks: int,
        caches: Mapping[int, GroupCache],
        host: HostMemory,
        budget: HostBudget,
        reader: JobThread,
        report: Callable[[PartlyCopied | Copied | Stored], None],
    ) -> None:
        self._rank = rank
        self._num_ranks = num_ranks
        self._caches = caches
        self._host = host
        self._budget = budget
        self._reader = reader
        self._report = report
        self._lane = open_lane(device_of(caches), budget.batch_bytes)
        self._slots = [self._new_slot(index) for index in range(budget.num_slots)]
        self._saves: dict[int, _Progress] = {}
        self._unwritten_bytes = 0
        self._written = threading.Condition()
        self.store: ObjectStore | None = None
        self.copier = JobThread("save")
        self.writer = JobThread("write", self._catch_up, CATCH_UP_SECONDS)

    def capture(self, job: Capture) -> None:
        slot = self._slots[job.slot]
        for group in job.block_ids.keys() & self._caches:
            self._caches[group].capture(job.block_ids[group], torch.from_numpy(slot.pages[group]))
        slot.holds = job

    def submit(self, job: Store, after: Mark) -> None:
        save = self._saves[job.save_id] = _Progress(job, [[] for _ in job.block_ids])
        save.failed = save.is_set_aside = bool(self.store and self.store.health.writes.cause)
        self.copier.submit(partial(self._copy, save, after))

    def cancel(self, save_id: int) -> None:
        if save := self._saves.get(save_id):
            save.failed = True

    def cancel_all(self) -> None:
        for save_id in list(self._saves):
            self.cancel(save_id)

    def delete(self, object_ids: Sequence[bytes]) -> None:
        """In line with the saves, so that room is made before the pages that need it arrive."""
        self.copier.submit(partial(self._host.delete, object_ids))
        self.copier.submit(partial(self.writer.submit, partial(self._delete_own, object_ids)))

    def _catch_up(self) -> None:
        """An overdue write holds host memory, and holds up deletes."""
        if self.store and not self.store.health.writes.cause:
            self.store.delete([])

    def _new_slot(self, index: int) -> _Slot:
        pages = {}
        for group, cache in self._caches.items():
            item = self._host.allocate(f"slot {index} {group}".encode(), cache.page_bytes, 0)
            assert item
            pages[group] = item.data
        return _Slot(pages)

    def _copy(self, save: _Progress, after: Mark) -> None:
        try:
            for group in self._caches:
                self._copy_blocks(save, group, save.job.block_ids[group], after)
            if save.job.slot is not None:
                self._copy_slot(save, self._slots[save.job.slot], after)
        except Exception:
            save.failed = True
            raise
        finally:
            self._report(Copied(save.job.save_id, self._rank))
            self._hand_over(save)
            self.writer.submit(partial(self._finish, save))

    def _copy_blocks(self, save: _Progress, group: int, block_ids: list[int], after: Mark) -> None:
        cache = self._caches[group]
        done = 0
        while done < len(block_ids) and not save.failed:
            objects = list(self._allocate(save, group, len(block_ids) - done))
            pages = [torch.from_numpy(page) for packed in objects for page in packed.pages]
            batch = Batch(cache, block_ids[done : done + len(pages)], pages)
            self._fill(save, objects, partial(self._lane.save, batch, after))
            done += len(pages)
            self._report(PartlyCopied(save.job.save_id, self._rank, group, done))

    def _copy_slot(self, save: _Progress, slot: _Slot, after: Mark) -> None:
        if slot.holds is None or slot.holds.save_id != save.job.save_id:
            save.failed = True
            return
        self._lane.wait(after)  # the capture was queued before it, on the same stream
        for group in slot.holds.block_ids.keys() & self._caches:
            for packed in self._allocate(save, group, 1):
                copy = partial(np.copyto, packed.pages[0], slot.pages[group])
                self._fill(save, [packed], copy)

    def _allocate(self, save: _Progress, group: int, num_pages: int) -> Iterator[_Packed]:
        """Objects for up to one batch of pages. If there is room for none, the save fails."""
        page_bytes, writer = self._caches[group].page_bytes, self._writer_of(save, group)
        object_pages = pages_per_object(page_bytes) if self.store else 1
        batch_bytes = 0
        while num_pages > 0 and not save.failed:
            used_bytes = min(object_pages, num_pages) * page_bytes
            # Equal objects can't fragment memory, which matters when nothing may be evicted.
            size_bytes = used_bytes if self.store else max(self._budget.page_bytes)
            if batch_bytes + size_bytes > self._budget.batch_bytes:
                return
            identifier = object_id(save.job.manifest_id, writer, len(save.object_ids))
            item = self._allocate_one(identifier, size_bytes, 0)
            # Waiting while holding other objects could deadlock with the loader.
            if item is None and not batch_bytes:
                self._hand_over(save)
                item = self._allocate_one(identifier, size_bytes, TASK_SECONDS)
            if item is None:
                save.failed |= batch_bytes == 0
                return
            save.object_ids.append(identifier)
            with self._host.shelves() as shelves:
                shelves.add(save.job.conversation, identifier, size_bytes)
            batch_bytes += size_bytes
            num_pages -= object_pages
            yield _Packed(group, item, list(item.data[:used_bytes].reshape(-1, page_bytes)))

    def _allocate_one(
        self, identifier: bytes, size_bytes: int, wait_seconds: float
    ) -> HostObject | None:
        limit_bytes = self._budget.unwritten_bytes - size_bytes
        with self._written:
            if not self._written.wait_for(
                lambda: self._unwritten_bytes <= limit_bytes, wait_seconds
            ):
                return None
        item = self._host.allocate(identifier, size_bytes, wait_seconds)
        if item:
            with self._written:
                self._unwritten_bytes += size_bytes
        return item

    def _fill(self, save: _Progress, objects: list[_Packed], copy: Callable[[], object]) -> None:
        """A turn's few pages go to the store together, as each call takes the GIL from a step."""
        save.filled += objects
        if objects:
            copy()
        if 2 * sum(len(packed.item.data) for packed in save.filled) >= self._budget.batch_bytes:
            self._hand_over(save)

    def _hand_over(self, save: _Progress) -> None:
        objects, save.filled = save.filled, []
        if objects:
            self.writer.submit(partial(self._write, save, objects))

    def _writer_of(self, save: _Progress, group: int) -> int:
        return save.job.writers[self._rank][group] if save.job.writers else self._rank

    def _write(self, save: _Progress, objects: list[_Packed]) -> None:
        items = [packed.item for packed in objects]
        try:
            for packed in objects:
                save.pages[packed.group] += packed.checksummed()
            if self.store and not save.failed:
                if own := [o.item for o in objects if self._writer_of(save, o.group) == self._rank]:
                    self._reader.wait_until_idle(WRITE_PATIENCE_SECONDS)
                    save.written_ids += [item.id for item in own]
                    self.store.write(own)
                for item in items:  # no restore asks for it until its writer has succeeded
                    item.in_store = True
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

    def _delete_own(self, object_ids: Sequence[bytes]) -> None:
        # Another engine may have written them, with more ranks than this one has.
        own = [i for i in object_ids if object_writer(i)[1] % self._num_ranks == self._rank]
        if self.store and own:
            self.store.delete(own)
