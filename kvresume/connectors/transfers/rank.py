"""Hands a step's jobs to the loader, the saver and the prefetcher, and collects their reports."""

import multiprocessing
import os
import queue
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from kvresume.bridge.messages import (
    CancelStore,
    Capture,
    Delete,
    Erase,
    Expect,
    Forget,
    Keep,
    Load,
    Store,
    WorkerJob,
    WorkerReport,
)
from kvresume.connectors.host.memory import HostMemory
from kvresume.connectors.log import logger
from kvresume.connectors.pages.cache import GroupCache, device_of
from kvresume.connectors.pages.lane import Lane, record_compute_event
from kvresume.connectors.transfers.budget import HostBudget
from kvresume.connectors.transfers.captures import Captures, stages_that_fit
from kvresume.connectors.transfers.eraser import Eraser
from kvresume.connectors.transfers.loader import Loader
from kvresume.connectors.transfers.prefetcher import Prefetcher
from kvresume.connectors.transfers.saver import Saver
from kvresume.connectors.transfers.speeds import Speeds
from kvresume.connectors.transfers.store import PageStore

CLOSE_SECONDS = 3.0
_BINDINGS = {"OMP_PLACES", "KMP_AFFINITY", "GOMP_CPU_AFFINITY"}
"""vLLM sets one of these for a worker that it binds. Any other limit is the user's."""


def spare_cores() -> set[int]:
    """The engine's cores that the calling thread isn't bound to. Unbound, it has none.

    vLLM binds a CPU worker's thread to the cores that it computes on, or to the first of them, and
    keeps one more for a connector. New threads would inherit the binding, and hold up each step.
    Other threads may compute on some of these cores, so it is left to the kernel to find idle ones.
    """
    engine = multiprocessing.parent_process()
    if not (engine and engine.pid and _BINDINGS & os.environ.keys()):
        return set()
    return os.sched_getaffinity(engine.pid) - os.sched_getaffinity(0)


class RankTransfers:
    """For the engine's thread."""

    def __init__(
        self,
        rank: int,
        num_ranks: int,
        caches: Mapping[int, GroupCache],
        new_lane: type[Lane],
        host: HostMemory,
        budget: HostBudget,
        clock: Callable[[], float],
        host_ranks: range | None = None,
    ) -> None:
        """``caches`` is by group, and leaves out those that the rank has no layers of.

        ``host_ranks`` are the ranks on its host, if those aren't all.
        """
        host_ranks = host_ranks or range(num_ranks)
        self._rank = rank
        self._device = device = device_of(caches)
        self._reports: queue.SimpleQueue[WorkerReport] = queue.SimpleQueue()
        self.host = host
        self.store: PageStore | None = None
        speeds, report = Speeds(budget.batch_bytes, clock), self._reports.put
        self.eraser = Eraser(caches, new_lane(device))
        # A lane for each, so that on a GPU none of them queues behind another.
        self.captures = captures = Captures(
            caches, new_lane(device), host, budget.num_slots, stages_that_fit(caches)
        )
        self.loader = Loader(
            rank, host_ranks, caches, new_lane(device), host, budget, speeds, report
        )
        readers = self.loader.readers
        self.saver = Saver(
            rank,
            num_ranks,
            host_ranks,
            caches,
            new_lane(device),
            captures,
            host,
            budget,
            readers,
            report,
        )
        self.prefetcher = Prefetcher(host, budget, speeds, self.loader)
        savers = self.saver.copier, self.saver.writer
        self.pools = *self.loader.pools, *savers, self.prefetcher.thread
        """The threads, in the order in which work flows."""
        spare = spare_cores() if device.type == "cpu" else set()
        for pool in self.pools if spare else ():
            pool.bind(spare)
        self.num_cores = len(spare or os.sched_getaffinity(0))

    def use_store(self, store: PageStore) -> None:
        self.store = self.loader.store = self.saver.store = store
        self.prefetcher.store = store if self.host.keeps_copies else None

    def start(self, jobs: Sequence[WorkerJob]) -> None:
        """Start a step's jobs. Call this before the forward pass, which the copies then overlap.

        Earlier steps wrote all that these jobs read. This step touches none of their blocks, except
        those that are captured here first.
        """
        if not (jobs or self.captures.has_staged):
            return
        self.capture(jobs, before_step=True)
        for job in jobs:
            if isinstance(job, Erase):
                self.eraser.erase(job)
        after = record_compute_event(self._device)
        with _failed_captures_logged():
            self.captures.send_to_slots(after)
        for job in jobs:
            match job:
                case Expect():
                    with self.host.policy() as policy:
                        policy.expect(job)
                case Forget(conversation, has_ended):
                    with self.host.policy() as policy:
                        policy.forget(conversation, has_ended=has_ended)
                case Keep(conversation, extents):
                    self.host.keep(conversation, extents[self._rank])
                case Load():
                    self.loader.submit(job, after)
                case Store():
                    self.saver.submit(job, after, is_doomed=self.eraser.has_failed)
                case CancelStore(save_id):
                    self.saver.cancel(save_id)
                case Delete(object_ids):
                    self.saver.delete(object_ids)
        if self.host.wants_objects():  # waking a thread costs the step a turn at the GIL
            self.prefetcher.wake()

    def capture(self, jobs: Sequence[WorkerJob], *, before_step: bool = False) -> None:
        """Run the captures among the jobs. Call this after the forward pass."""
        for job in jobs:
            if isinstance(job, Capture) and job.before_step == before_step:
                with _failed_captures_logged():
                    self.captures.capture(job)

    def leave_blocks(self) -> None:
        """Give up the saves, and return once no thread is using the GPU's memory."""
        self.saver.cancel_all()
        self.start([])
        self.captures.wait_until_sent()
        for pool in (self.saver.copier, *self.loader.pools):
            pool.wait_until_idle(None)  # each wait of theirs has a deadline

    def take_reports(self) -> list[WorkerReport]:
        return [self._reports.get() for _ in range(self._reports.qsize())]

    def close(self) -> bool:
        """Returns False if a stuck call may still be using host memory."""
        self.prefetcher.store = None
        deadline = time.monotonic() + CLOSE_SECONDS
        stopped = [pool.close(max(deadline - time.monotonic(), 0)) for pool in self.pools]
        self.captures.wait_until_sent()
        if self.store is None:
            return all(stopped)
        return self.store.close(deadline, is_idle=all(stopped))


@contextmanager
def _failed_captures_logged() -> Iterator[None]:
    try:
        yield
    except Exception:  # their saves find the slots empty, and fail
        logger.exception("the step's pages could not be captured")
