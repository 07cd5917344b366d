"""A worker whose host memory is a cache over a disk.

The connector's own ``HostMemory`` decides what is evicted and prefetched. This file stands in
for the loader's, the saver's and the prefetcher's threads.
"""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import cast

from kvresume.bridge.costs import MIN_DECLINED_SECONDS
from kvresume.bridge.manifest import Page
from kvresume.bridge.messages import (
    Copied,
    Delete,
    Expect,
    Forget,
    Keep,
    Load,
    Loaded,
    PartlyCopied,
    Store,
    Stored,
    WorkerJob,
)
from kvresume.connectors.host.buffer import HostBuffer
from kvresume.connectors.host.memory import ABSENT, HostMemory, HostObject, Loan
from kvresume.connectors.transfers.budget import HostBudget
from kvresume.connectors.transfers.saver import ROOM_SECONDS
from kvresume.tools.simulator.disk import SLICE_SECONDS, Disk, Priority
from kvresume.tools.simulator.ranks import Rank, Task
from kvresume.tools.simulator.world import World


class DiskRank(Rank):
    def __init__(
        self, index: int, budget: HostBudget, world: World, disk: Disk, clock: Callable[[], float]
    ) -> None:
        super().__init__(index, list(budget.page_bytes), world)
        self._budget = budget
        self._disk = disk
        # A range can be measured and sliced as bytes can, and takes no memory.
        buffer = cast(HostBuffer, SimpleNamespace(bytes=range(budget.object_room_bytes)))
        self.host = HostMemory(buffer, clock, keep_copies=True)
        self._writes: deque[tuple[int, Callable[[], None]]] = deque()
        self._unwritten_bytes = 0
        self._num_restores = 0
        self._is_prefetching = False

    def start(self, jobs: Sequence[WorkerJob]) -> None:
        for job in jobs:
            with self.host.policy() as policy:
                match job:
                    case Expect():
                        policy.expect(job)
                    case Forget(conversation, has_ended):
                        policy.forget(conversation, has_ended=has_ended)
                    case Keep(conversation, extents):
                        self.host.keep(conversation, extents[self._index])
                    case Delete(object_ids):
                        self.host.delete(object_ids)
                    case Load():
                        only_tails = all(len(one.block_ids) == 1 for one in job.segments or ())
                        policy.loading(job.conversation, only_tails=only_tails)
                        self._restore(job)
                    case _:
                        super().start([job])

    def prefetch(self) -> bool:
        if not (self._is_prefetching or self._num_restores):
            batch_bytes = self._disk.slice_pages * max(self._page_bytes)
            if items := self.host.allocate_absent(batch_bytes, self._budget.prefetch_bytes):
                self._is_prefetching = True
                self._disk.submit(Priority.AHEAD, len(items), partial(self._adopt, items))
        return self.host.wants_objects()

    def _adopt(self, items: list[HostObject]) -> None:
        self.host.adopt(_on_disk(items))
        self._is_prefetching = False
        self.prefetch()

    def _restore(self, job: Load) -> None:
        """Pages from the disk are copied as they come, beside those from host memory."""
        pages = [page for segment in job.segments or () for page in segment.pages[self._index]]
        loan = self.host.lend(job.request_id, pages)
        found = loan.found
        absent = deque(p for p, at in zip(pages, found.offsets, strict=True) if at == ABSENT)
        read_seconds = len(absent) * self._disk.page_seconds
        is_slow = read_seconds > max(job.recompute_seconds, MIN_DECLINED_SECONDS)
        if is_slow or job.segments is None:
            loan.give_back()
            self.reports.append(Loaded(job.request_id, self._index, ok=False, declined=is_slow))
            return
        page_bytes, num_read = max(self._page_bytes), len(absent) + found.num_read
        report = Loaded(
            job.request_id,
            self._index,
            ok=True,
            host_bytes=(len(pages) - num_read) * page_bytes,
            store_bytes=num_read * page_bytes,
            prefetched_bytes=found.num_prefetched * page_bytes,
        )
        num_parts = 1 + bool(absent)

        def end_part() -> None:
            nonlocal num_parts
            if not (num_parts := num_parts - 1):
                self._num_restores -= 1
                self.reports.append(report)

        self._num_restores += 1
        self._loads.tasks.append(self._copy_hits(loan, len(pages) - len(absent), end_part))
        if absent:
            self._disk.submit(Priority.URGENT, len(absent), end_part, partial(self._cache, absent))

    def _copy_hits(self, loan: Loan, num_pages: int, on_end: Callable[[], None]) -> Task:
        yield self._world.copy_seconds(num_pages)
        loan.give_back()
        on_end()

    def _cache(self, absent: deque[Page], num_pages: int) -> None:
        read = [absent.popleft() for _ in range(num_pages)]
        self.host.release(_on_disk(self._allocate(read, None)))

    def _allocate(self, pages: Sequence[Page], conversation: int | None) -> list[HostObject]:
        sizes = {page.object_id: page.object_bytes for page in pages}
        return self.host.allocate_pages(sizes, max(self._page_bytes), 0, conversation)

    def _store(self, job: Store) -> Task:
        pages = self._pages(job, self._captured[job.slot] if job.slot is not None else set())
        for group, own in enumerate(pages):
            yield from self._copy_out(job, group, own)
        self._report(Copied(job.save_id, self._index), job)
        self._write([], partial(self._end_save, job, pages))

    def _end_save(self, job: Store, pages: list[list[Page]]) -> None:
        if has_failed := job.save_id in self._cancelled:
            self.host.delete(page.object_id for own in pages for page in own)
        self._report(Stored(job.save_id, self._index, None if has_failed else pages), job)

    def _copy_out(self, job: Store, group: int, pages: list[Page]) -> Task:
        """A save waits for room while the disk is behind, and is given up if none comes."""
        done, waited_seconds = 0, 0.0
        while done < len(pages) and job.save_id not in self._cancelled:
            room_pages = (self._budget.unwritten_bytes - self._unwritten_bytes) // pages[0].length
            batch = pages[done : done + min(room_pages, self._world.batch_pages)]
            if not (items := self._allocate(batch, job.conversation)):
                if (waited_seconds := waited_seconds + SLICE_SECONDS) > ROOM_SECONDS:
                    self._cancelled.add(job.save_id)
                yield SLICE_SECONDS
                continue
            done, waited_seconds = done + len(items), 0
            self._unwritten_bytes += sum(len(item.data) for item in items)
            yield self._world.copy_seconds(len(items))
            num_blocks = min(done, len(job.block_ids[group]))
            self._report(PartlyCopied(job.save_id, self._index, group, num_blocks), job)
            self._write(items, partial(self._written, items))

    def _write(self, items: list[HostObject], on_end: Callable[[], None]) -> None:
        """One thread writes, in order."""
        self._writes.append((len(items), on_end))
        if len(self._writes) == 1:
            self._disk.submit(Priority.WRITE, len(items), self._write_next)

    def _write_next(self) -> None:
        _, on_end = self._writes.popleft()
        on_end()
        if self._writes:
            self._disk.submit(Priority.WRITE, self._writes[0][0], self._write_next)

    def _written(self, items: list[HostObject]) -> None:
        self._unwritten_bytes -= sum(len(item.data) for item in items)
        self.host.release(_on_disk(items))


def _on_disk(items: list[HostObject]) -> list[HostObject]:
    for item in items:
        item.list_one_unchecked_page()
        item.in_store = True
    return items
