"""A thread that runs calls in order."""

import queue
import threading
from collections.abc import Callable

from kvresume.connectors.log import logger


class JobThread:
    """Unlike an executor's threads, it doesn't keep the process alive when a disk hangs.

    Its callers bound the queue.
    """

    def __init__(self, name: str) -> None:
        self._jobs: queue.Queue[Callable[[], None] | None] = queue.Queue()
        self._thread = threading.Thread(target=self._run, name=f"kvresume-{name}", daemon=True)
        self._thread.start()

    @property
    def idle(self) -> bool:
        return self._jobs.unfinished_tasks == 0

    def submit(self, job: Callable[[], None]) -> None:
        self._jobs.put(job)

    def close(self, timeout_seconds: float) -> bool:
        """Finish the queued calls. Returns False if time ran out."""
        self._jobs.put(None)
        self._thread.join(timeout_seconds)
        return not self._thread.is_alive()

    def _run(self) -> None:
        while job := self._jobs.get():
            try:
                job()
            except Exception:
                logger.exception("a background job failed")
            self._jobs.task_done()
