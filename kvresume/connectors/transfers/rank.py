"""Hands a step's jobs to the loader, the saver and the prefetcher, and collects their reports."""

import os
import queue
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from kvresume.bridge.messages import (
    CancelStore,
    Capture,
    Delete,
    DropCopies,
    Expect,
    Forget,
    Keep,
    Load,
    Store,
    UseStore,
    WorkerJob,
    WorkerReport,
)
from kvresume.connectors.health import Health
from kvresume.connectors.lmcache.host import HostMemory
from kvresume.connectors.lmcache.objects import ObjectStore, StoreHealth
from kvresume.connectors.lmcache.places import place_of
from kvresume.connectors.log import logger
from kvresume.connectors.pages import GroupCache, device_of, mark_compute_stream
from kvresume.connectors.transfers.budget import HostBudget
from kvresume.connectors.transfers.caretaker import Caretaker
from kvresume.connectors.transfers.cores import spare_cores
from kvresume.connectors.transfers.loader import Loader
from kvresume.connectors.transfers.prefetcher import Prefetcher
from kvresume.connectors.transfers.saver import Saver
from kvresume.connectors.transfers.speeds import Speeds
from kvresume.settings import Settings

CLOSE_SECONDS = 3.0


class RankTransfers:
    def __init__(
        self,
        rank: int,
        num_ranks: int,
        caches: Mapping[int, GroupCache],
        budget: HostBudget,
        clock: Callable[[], float],
        settings: Settings,
    ) -> None:
        """``caches`` is by group, and leaves out those that the rank has no layers of."""
        self._rank = rank
        self._device = device_of(caches)
        self._reports: queue.SimpleQueue[WorkerReport] = queue.SimpleQueue()
        self._place = place_of(settings)
        self._address = settings.address
        self._budget = budget
        self._keep_copies = settings.host_mode == "cache"
        self.host = HostMemory(budget.total_bytes, clock, keep_copies=self._keep_copies)
        self.health = StoreHealth(
            Health(f"rank {rank}'s reads from the store are"),
            Health(f"rank {rank}'s writes to the store are"),
        )
        self._caretaker: Caretaker | None = None
        speeds = Speeds(budget.batch_bytes, clock)
        self.loader = Loader(rank, caches, self.host, budget.batch_bytes, speeds, self._reports.put)
        self.saver = Saver(
            rank, num_ranks, caches, self.host, budget, self.loader.reader, self._reports.put
        )
        self.prefetcher = Prefetcher(self.host, budget, speeds, self.loader.thread)
        self.threads = (
            self.loader.thread,
            self.loader.reader,
            *self.loader.checkers,
            self.saver.copier,
            self.saver.writer,
            self.prefetcher.thread,
        )
        spare = spare_cores() if self._device.type == "cpu" else set()
        if spare:
            for thread in self.threads:
                thread.bind(spare)
        self._num_cores = len(spare or os.sched_getaffinity(0))

    def start(self, jobs: Sequence[WorkerJob]) -> None:
        """Call on the engine's thread before the forward pass, which the copies then overlap.

        Earlier steps wrote all that these jobs read, and this step touches none of their blocks.
        """
        after = mark_compute_stream(self._device)
        for job in jobs:
            match job:
                case UseStore(owner):
                    self._use_store(owner)
                case Expect():
                    with self.host.shelves() as shelves:
                        shelves.expect(job)
                case Forget(conversation, has_ended):
                    with self.host.shelves() as shelves:
                        shelves.forget(conversation, has_ended=has_ended)
                case Keep(conversation, sizes):
                    self.host.keep(conversation, sizes[self._rank])
                case Load():
                    self.loader.submit(job, after)
                case Store():
                    self.saver.submit(job, after)
                case CancelStore(save_id):
                    self.saver.cancel(save_id)
                case Delete(object_ids):
                    self.saver.delete(object_ids)
                case DropCopies(object_ids):
                    self.host.delete(object_ids)
        if self.host.wants_objects():  # waking a thread costs the step a turn at the GIL
            self.prefetcher.wake()

    def capture(self, jobs: Sequence[WorkerJob]) -> None:
        """Call on the engine's thread after the forward pass."""
        try:
            for job in jobs:
                if isinstance(job, Capture):
                    self.saver.capture(job)
        except Exception:
            # The saves find their slots empty, and fail.
            logger.exception("the step's pages could not be captured")

    def leave_blocks(self) -> None:
        """Give up the saves, and return once no thread is using the KV cache."""
        self.saver.cancel_all()
        for thread in (self.saver.copier, self.loader.thread):
            thread.wait_until_idle(None)  # each wait of theirs has a deadline

    def take_reports(self) -> list[WorkerReport]:
        return [self._reports.get() for _ in range(self._reports.qsize())]

    def close(self) -> None:
        self.prefetcher.stop()
        deadline = time.monotonic() + CLOSE_SECONDS
        stopped = [thread.close(max(deadline - time.monotonic(), 0)) for thread in self.threads]
        if self._caretaker:
            stopped.append(self._caretaker.close(max(deadline - time.monotonic(), 0)))
        self.health.reads.close()
        self.health.writes.close()
        stores = (self.loader.store, self.saver.store, self.prefetcher.store)
        # Memory that a stuck call may still write is left to the end of the process.
        if all(stopped) and all(store.close() for store in stores if store):
            self.host.close()

    def _use_store(self, owner: str) -> None:
        place, writer = self._place, f"{owner}.{self._rank}"
        assert place
        store = partial(ObjectStore, writer=writer, host=self.host, health=self.health)
        self.loader.store = store(place)
        self.saver.store = store(place.for_saves(self._num_cores))
        self.prefetcher.store = store(place) if self._keep_copies else None
        address = self._address if self._rank == 0 else None
        readers = [one for one in (self.loader.store, self.prefetcher.store) if one]
        self._caretaker = Caretaker(
            store(place), readers, self.saver.store, self._budget.largest_object_bytes, address
        )
