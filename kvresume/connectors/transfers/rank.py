"""Hands a step's jobs to the loader and the saver, and collects their reports."""

import queue
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from kvresume.bridge.messages import (
    CancelStore,
    Capture,
    Delete,
    Load,
    Store,
    UseFolder,
    WorkerJob,
    WorkerReport,
)
from kvresume.connectors.lmcache.folder import PageFolder
from kvresume.connectors.lmcache.host import HostMemory
from kvresume.connectors.log import logger
from kvresume.connectors.pages import GroupCache, device_of, mark_compute_stream
from kvresume.connectors.transfers.budget import HostBudget
from kvresume.connectors.transfers.loader import Loader
from kvresume.connectors.transfers.saver import Saver

CLOSE_SECONDS = 3.0


class RankTransfers:
    def __init__(
        self,
        rank: int,
        num_ranks: int,
        caches: Mapping[int, GroupCache],
        budget: HostBudget,
        *,
        keep_copies: bool,
    ) -> None:
        """``caches`` is by group, and leaves out those that the rank has no layers of."""
        self._rank = rank
        self._device = device_of(caches)
        self._reports: queue.SimpleQueue[WorkerReport] = queue.SimpleQueue()
        self.host = HostMemory(budget.total_bytes, keep_copies=keep_copies)
        self.loader = Loader(rank, caches, self.host, budget.batch_bytes, self._reports.put)
        self.saver = Saver(rank, num_ranks, caches, self.host, budget, self._reports.put)
        self.threads = (self.loader.thread, self.saver.copier, self.saver.writer)

    def start(self, jobs: Sequence[WorkerJob]) -> None:
        """Call on the engine's thread before the forward pass, which the copies then overlap.

        Earlier steps wrote all that these jobs read, and this step touches none of their blocks.
        """
        after = mark_compute_stream(self._device)
        for job in jobs:
            match job:
                case UseFolder(path, owner):
                    self.loader.folder = PageFolder(Path(path), owner, self._rank, self.host)
                    self.saver.folder = PageFolder(Path(path), owner, self._rank, self.host)
                case Load():
                    self.loader.submit(job, after)
                case Store():
                    self.saver.submit(job, after)
                case CancelStore(save_id):
                    self.saver.cancel(save_id)
                case Delete(object_ids):
                    self.saver.delete(object_ids)

    def capture(self, jobs: Sequence[WorkerJob]) -> None:
        """Call on the engine's thread after the forward pass."""
        try:
            for job in jobs:
                if isinstance(job, Capture):
                    self.saver.capture(job)
        except Exception:
            # The saves find their slots empty, and fail.
            logger.exception("the step's pages could not be captured")

    def take_reports(self) -> list[WorkerReport]:
        return [self._reports.get() for _ in range(self._reports.qsize())]

    def close(self) -> None:
        deadline = time.monotonic() + CLOSE_SECONDS
        stopped = [thread.close(max(deadline - time.monotonic(), 0)) for thread in self.threads]
        folders = (self.loader.folder, self.saver.folder)
        # Memory that a stuck call may still write is left to the end of the process.
        if all(stopped) and all(folder.close() for folder in folders if folder):
            self.host.close()
