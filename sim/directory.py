"""Stand-ins for the directory's loop and thread, which run only when the simulation says so."""

import asyncio
from collections import deque


class ManualLoop:
    def __init__(self):
        self.loop = asyncio.new_event_loop()

    def run(self, coroutine, timeout_seconds):
        coroutine.close()  # only shutdown comes here, and the simulation has its own

    def turn(self):
        while self.loop._ready:
            self.loop.stop()
            self.loop.run_forever()

    def close(self):
        self.turn()
        while tasks := asyncio.all_tasks(self.loop):  # a cancelled one can start another
            for task in tasks:
                task.cancel()
            self.turn()
        self.loop.close()


class ManualThread:
    def __init__(self, name):
        self.jobs = deque()

    def submit(self, job):
        self.jobs.append(job)


class Directory:
    """The real service over real SQLite. Each call takes ``delay()`` seconds."""

    def __init__(self, side_loop, service, delay):
        self._side_loop = side_loop
        self._jobs = service.thread.jobs
        self._delay = delay
        self._due = None

    @property
    def idle(self):
        return not (self._jobs or self._side_loop.loop._ready)

    def run(self, since, until):
        self._side_loop.turn()
        while self._jobs:
            if self._due is None:
                self._due = since + self._delay()
            if self._due > until:
                return
            since, self._due = self._due, None
            self._jobs.popleft()()
            self._side_loop.turn()
