"""A thread that runs calls in order."""

import os
import queue
import threading
from collections.abc import Callable, Collection
from concurrent.futures import Future
from functools import partial

from kvresume.connectors.log import logger


class JobThread:
    """Unlike an executor's threads, it doesn't keep the process alive when a disk hangs.

    Its callers bound the queue.
    """

    def __init__(
        self,
        name: str,
        when_idle: Callable[[], None] = lambda: None,
        idle_seconds: float | None = None,
    ) -> None:
        self._when_idle = when_idle
        self._idle_seconds = idle_seconds
        self._jobs: queue.Queue[Callable[[], None] | None] = queue.Queue()
        self._thread = threading.Thread(target=self._run, name=f"kvresume-{name}", daemon=True)
        self._thread.start()

    @property
    def idle(self) -> bool:
        return self._jobs.unfinished_tasks == 0

    def bind(self, cores: Collection[int]) -> None:
        """The threads that it starts inherit that."""
        self.submit(partial(os.sched_setaffinity, 0, cores))

    def submit(self, job: Callable[[], None]) -> None:
        self._jobs.put(job)

    def call(self, job: Callable[[], None]) -> Future[None]:
        """Its error goes to the caller."""
        outcome: Future[None] = Future()

        def run() -> None:
            try:
                job()
            except Exception as error:
                outcome.set_exception(error)
            else:
                outcome.set_result(None)

        self.submit(run)
        return outcome

    def wait_until_idle(self, timeout_seconds: float | None) -> None:
        with self._jobs.all_tasks_done:
            self._jobs.all_tasks_done.wait_for(lambda: self.idle, timeout_seconds)

    def close(self, timeout_seconds: float | None) -> bool:
        """Finish the queued calls. Returns False if time ran out."""
        self._jobs.put(None)
        self._thread.join(timeout_seconds)
        return not self._thread.is_alive()

    def _run(self) -> None:
        while job := self._next_job():
            _guarded(job)
            self._jobs.task_done()

    def _next_job(self) -> Callable[[], None] | None:
        while True:
            try:
                return self._jobs.get(timeout=self._idle_seconds)
            except queue.Empty:
                _guarded(self._when_idle)


def _guarded(job: Callable[[], None]) -> None:
    try:
        job()
    except Exception:
        logger.exception("a background job failed")
