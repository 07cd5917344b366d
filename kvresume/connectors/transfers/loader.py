"""Restores: store -> host memory -> reserved blocks.

A restore is cut into batches, which run in any order, beside those of other restores:

- One thread sorts its pages into those that host memory has, and the others.
- The copiers move the former. They never wait for the store, and hash nothing.
- Each reader takes a batch of the latter from the store, checks it, and copies it.

Whichever thread ends a restore's last batch reports it.
"""

import itertools
import logging
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial

from kvresume.bridge.manifest import Page
from kvresume.bridge.messages import Load, Loaded
from kvresume.connectors.host.memory import HostMemory, HostObject, Loan
from kvresume.connectors.host.peers import Peer
from kvresume.connectors.log import Throttle
from kvresume.connectors.pages.cache import Batch, GroupCache, device_of, integers
from kvresume.connectors.pages.lane import Event, Lane
from kvresume.connectors.thread import JobPool, JobThread
from kvresume.connectors.transfers.budget import HostBudget
from kvresume.connectors.transfers.speeds import Speeds
from kvresume.connectors.transfers.store import PageStore, read_checksummed
from kvresume.connectors.transfers.wanted import Wanted, wanted_by

CUDA_COPIERS = 3
"""Each copier keeps a batch queued, so that the bus has work while the others wait for the GIL."""
ROOM_SECONDS = 60.0


@dataclass(eq=False)
class _Restore:
    """The loader's lock guards what several threads change."""

    job: Load
    after: Event
    size_bytes: int = 0
    unread_bytes: int = 0
    uncopied_bytes: int = 0
    store_bytes: int = 0
    prefetched_bytes: int = 0
    num_parts: int = 1
    """How many of the restore's jobs have yet to end: the sorting, and each batch."""
    num_hit_parts: int = 1
    """How many of those use the loans."""
    loans: list[Loan] = field(default_factory=list)
    error: Exception | None = None


class _DeclinedError(Exception):
    pass


class _DamagedError(Exception):
    def __init__(self, page: Page) -> None:
        self.page = page


class Loader:
    """The engine's thread calls ``submit``, and the rest runs on the loader's own threads."""

    def __init__(
        self,
        rank: int,
        host_ranks: range,
        caches: Mapping[int, GroupCache],
        lane: Lane,
        host: HostMemory,
        budget: HostBudget,
        speeds: Speeds,
        report: Callable[[Loaded], None],
    ) -> None:
        self._rank = rank
        self._homes = host_ranks if host.keeps_copies else range(rank, rank + 1)
        self._caches = caches
        self._lane = lane
        self._host = host
        self._batch_bytes = budget.batch_bytes
        self._speeds = speeds
        self._report = report
        self._log = Throttle()
        self._lock = threading.Lock()
        self._copied_bytes = 0
        self.store: PageStore | None = None
        self.peers: dict[int, Peer] = {}
        self.sorter = JobThread("sort")
        self.copiers = JobPool("load", CUDA_COPIERS if device_of(caches).type == "cuda" else 1)
        self.readers = JobPool("read", budget.num_readers)
        self.pools = self.sorter, self.copiers, self.readers  # in the order in which work flows

    @property
    def idle(self) -> bool:
        return all(pool.idle for pool in self.pools)

    def submit(self, job: Load, after: Event) -> None:
        only_tails = all(len(segment.block_ids) == 1 for segment in job.segments or ())
        with self._host.policy() as policy:
            policy.loading(job.conversation, only_tails=only_tails)
        restore = _Restore(job, after)
        self.sorter.submit(partial(self._run, restore, self._sort, uses_loans=True))

    # The sorter's thread.

    def _sort(self, restore: _Restore) -> None:
        hits: list[Batch] = []
        misses: list[Wanted] = []
        for wanted in wanted_by(self._rank, restore.job.segments or (), self._caches, self._homes):
            restore.loans.append(loan := self._borrow(wanted, restore))
            found, missing = wanted.split(loan)
            hits += found
            misses += missing.read_batches(self._batch_bytes)
            restore.size_bytes += wanted.size_bytes
            restore.unread_bytes += missing.size_bytes
        restore.uncopied_bytes = restore.size_bytes
        # As in fair queueing: a short restore goes ahead of a long one, which still gets its turn.
        due = self._copied_bytes + restore.size_bytes
        for wanted in misses:
            self._start(self.readers, restore, partial(self._read, wanted), due)
        self._lane.wait(restore.after)  # so that no copier waits while others have work for it
        for batch in hits:
            self._start(self.copiers, restore, partial(self._copy_hits, batch), due)

    def _start(
        self, pool: JobPool, restore: _Restore, part: Callable[[_Restore], None], due: int
    ) -> None:
        uses_loans = pool is self.copiers
        with self._lock:
            restore.num_parts += 1
            restore.num_hit_parts += uses_loans
        pool.submit(partial(self._run, restore, part, uses_loans=uses_loans), due)

    # The copiers' and the readers' threads.

    def _copy_hits(self, batch: Batch, restore: _Restore) -> None:
        self._decline_if_slower(restore)
        self._copy(batch, restore)

    def _read(self, wanted: Wanted, restore: _Restore) -> None:
        self._decline_if_slower(restore)
        with self._lock:
            restore.unread_bytes -= wanted.size_bytes
        loan = self._borrow(wanted, restore)  # another restore may have read some meanwhile
        try:
            hits, wanted = wanted.split(loan)
            for batch in hits:
                self._copy(batch, restore)
        finally:
            loan.give_back()
        while wanted.pages:
            with self._fetched(wanted, restore.job) as items:
                batch = self._checked(wanted, items)
                self._copy(batch, restore)
            with self._lock:
                restore.store_bytes += batch.size_bytes
            wanted = wanted.only(range(len(batch.block_ids), len(wanted.pages)))

    @contextmanager
    def _fetched(self, wanted: Wanted, job: Load) -> Iterator[dict[bytes, HostObject]]:
        """Read the first objects of these pages, as many as host memory has room for."""
        if self.store is None:
            raise _DamagedError(wanted.pages[0])
        sizes = {page.object_id: page.object_bytes for page in wanted.pages}
        items = self._host.allocate_pages(sizes, wanted.cache.page_bytes, ROOM_SECONDS)
        if not items:
            raise OSError("host memory stayed full of unwritten pages")
        try:
            for item in items:
                item.read_for = job.request_id
            read_checksummed(self.store, items, self._speeds)
            yield {item.id: item for item in items}
        finally:
            is_home = wanted.home == self._rank
            self._host.unlist(item for item in items if not (is_home and item.in_store))
            self._host.release(items)

    def _checked(self, wanted: Wanted, items: Mapping[bytes, HostObject]) -> Batch:
        """The batch that copies these objects' pages. Raises unless their checksums match."""
        offsets = []
        for page in itertools.takewhile(lambda page: page.object_id in items, wanted.pages):
            item = items[page.object_id]
            if page not in item.pages:
                item.in_store = False  # so it isn't kept
                raise _DamagedError(page)
            offsets.append(item.offset + page.offset)
        block_ids = integers(wanted.block_ids[: len(offsets)])
        return Batch(wanted.cache, block_ids, self._host.buffer.tensor, integers(offsets))

    def _copy(self, batch: Batch, restore: _Restore) -> None:
        self._lane.wait(restore.after)  # the previous step's time is not the copy's
        with self._speeds.copies.timing(batch.size_bytes):
            self._lane.wait(self._lane.load(batch, restore.after))
        with self._lock:
            restore.uncopied_bytes -= batch.size_bytes
            self._copied_bytes += batch.size_bytes

    def _decline_if_slower(self, restore: _Restore) -> None:
        # What is loaded already is lost with the rest, so the whole recompute counts.
        limit_seconds = restore.job.recompute_seconds
        if self._speeds.is_slower(restore.unread_bytes, restore.uncopied_bytes, limit_seconds):
            raise _DeclinedError

    # Any of the loader's threads.

    def _borrow(self, wanted: Wanted, restore: _Restore) -> Loan:
        lender = self._host if wanted.home == self._rank else self.peers.get(wanted.home)
        if lender is None or (restore.job.from_store and self.store):
            return Loan.of_nothing(self._host.buffer, wanted.pages)
        loan = lender.lend(restore.job.request_id, wanted.pages)
        with self._lock:
            restore.store_bytes += loan.found.num_read * wanted.cache.page_bytes
            restore.prefetched_bytes += loan.found.num_prefetched * wanted.cache.page_bytes
        return loan

    def _run(
        self, restore: _Restore, part: Callable[[_Restore], None], *, uses_loans: bool
    ) -> None:
        """After one part has failed, those that haven't started are skipped."""
        try:
            if restore.error is None:
                part(restore)
        except Exception as error:
            restore.error = restore.error or error
            if not isinstance(error, _DeclinedError | _DamagedError | OSError):
                raise
        finally:
            with self._lock:
                restore.num_parts -= 1
                restore.num_hit_parts -= uses_loans
                loans = restore.loans if uses_loans and not restore.num_hit_parts else []
                if not restore.num_parts:
                    self._report(self._outcome(restore))
            for loan in loans:
                loan.give_back()

    def _outcome(self, restore: _Restore) -> Loaded:
        job, error = restore.job, restore.error
        failed = Loaded(job.request_id, self._rank, ok=False)
        if job.segments is None:
            return failed
        match error:
            case None:
                return replace(
                    failed,
                    ok=True,
                    host_bytes=restore.size_bytes - restore.store_bytes,
                    store_bytes=restore.store_bytes,
                    prefetched_bytes=restore.prefetched_bytes,
                )
            case _DeclinedError():
                return replace(failed, declined=True)
            case _DamagedError():
                segment = next(s for s in job.segments if error.page in s.pages[self._rank])
                return replace(failed, damaged_manifest=segment.manifest_id)
            case OSError() if not (self.store and self.store.health.reads.cause):
                text = f"request {job.request_id!r} could not load its pages: {error}"
                self._log.log(logging.WARNING, "could not load", text, self._speeds.clock())
        return failed
