"""Servers that run only when it is their turn.

A shared machine's speed drifts by more than most differences between engines, and an engine takes
a minute to start. Paused ones can take turns every few seconds, so the drift falls on all alike.
"""

import os
import time
from contextlib import contextmanager, suppress

import psutil

SETTLE_SECONDS = 0.5
"""So that no server is paused in the middle of a call, and each has caught up with its timers."""


def _descendants():
    return set(psutil.Process().children(recursive=True))


class Paused:
    def __init__(self, server, processes):
        self._server = server
        self._processes = processes

    @contextmanager
    def running(self):
        self.resume()
        time.sleep(SETTLE_SECONDS)
        yield self._server
        self.pause()

    def pause(self):
        time.sleep(SETTLE_SECONDS)
        os.sync()  # or the kernel would write its files in another's turn
        for process in self._processes:
            process.suspend()

    def resume(self):
        for process in self._processes:
            with suppress(psutil.NoSuchProcess):
                process.resume()


@contextmanager
def paused(starting):
    """Enters ``starting``, and pauses all the processes that it has started."""
    others = _descendants()
    with starting as server:
        engine = Paused(server, _descendants() - others)
        try:
            engine.pause()
            yield engine
        finally:
            engine.resume()  # so that they can end
