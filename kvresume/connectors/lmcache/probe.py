"""Tries out the adapter of the ``pages`` setting the way that engines use it."""

import os
import threading
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from typing import TypeGuard

import numpy as np

from kvresume.connectors.health import StoreHealth
from kvresume.connectors.host.buffer import HostBuffer
from kvresume.connectors.host.memory import HostMemory
from kvresume.connectors.lmcache.backend import (
    CANARY_BYTES,
    RESERVED_PREFIX,
    Backend,
    QueryableBackend,
    StoreError,
)
from kvresume.connectors.lmcache.configured import ConfiguredBackend
from kvresume.connectors.lmcache.confirmation import UnexplainedError
from kvresume.connectors.lmcache.objects import ObjectStore, OverdueError, UnusableError
from kvresume.connectors.log import logger

STEP_SECONDS = 5.0
"""The deadline of each call, and so about what a store that hangs adds to start-up."""


def probe_at_start(backend: Backend | None, health: StoreHealth) -> None:
    """Raises ``SettingsError`` if the adapter can't serve us. A store that fails may recover."""
    if not isinstance(backend, ConfiguredBackend):
        return
    try:
        probe(backend)
    except OSError as error:
        if needs_probe(backend):
            health.writes.set_aside(str(error))
        else:
            logger.warning("the adapter of pages could not be tried out: %s", error)


def needs_probe(backend: Backend) -> TypeGuard[ConfiguredBackend]:
    """An adapter that we don't know gets no pages until it has passed."""
    return isinstance(backend, ConfiguredBackend) and not (
        backend.has_passed or isinstance(backend, QueryableBackend)
    )


def probe(backend: ConfiguredBackend) -> None:
    """One instance writes an object and deletes it, and another must see both.

    Raises ``SettingsError`` if the adapter is at fault, and ``OSError`` if its store may be.
    """
    trial = _Trial(backend)
    try:
        trial.run()
    except (UnexplainedError, UnusableError) as error:
        raise backend.unfit(str(error)) from None
    finally:
        trial.close()
    try:
        backend.given.require_all_used()
    except ValueError as error:
        raise backend.invalid(str(error)) from None
    backend.has_passed = True


class _Trial:
    def __init__(self, backend: ConfiguredBackend) -> None:
        self._backend = backend
        self._host = host = scratch_memory()
        self._id = RESERVED_PREFIX + os.urandom(8)
        self._is_stored = False
        self._writer, self._reader = scratch_store(backend, host), scratch_store(backend, host)

    def run(self) -> None:
        self._reader.connect()  # first, as some adapters read their index only when they start
        content = os.urandom(CANARY_BYTES)
        with self._host.scratch(self._id, len(content)) as item:
            item.data[:] = np.frombuffer(content, np.uint8)
            self._writer.write([item])
        self._is_stored = True
        if (found := self._read()) is None:
            raise UnexplainedError("one instance of it can't read what another wrote")
        if found != content:
            raise UnexplainedError("it returns other bytes than were written")
        self._is_stored = False
        self._writer.delete_now([self._id])
        try:
            found = self._read()
        except OverdueError:
            if isinstance(self._backend, QueryableBackend):
                raise
            self._writer.probe_writes(CANARY_BYTES)  # it raises if the whole store hangs
            raise UnexplainedError("a read of a missing object hangs") from None
        if found is not None:
            raise UnexplainedError("an object that it has deleted can still be read")

    def close(self) -> None:
        if self._is_stored:
            with suppress(StoreError):
                self._writer.delete_now([self._id])
        close_soon([self._writer, self._reader])

    def _read(self) -> bytes | None:
        if isinstance(self._backend, QueryableBackend) and not self._reader.has(self._id):
            return None
        with self._host.scratch(self._id, CANARY_BYTES) as item:
            return item.data.tobytes() if self._reader.read([item])[0] else None


def scratch_memory() -> HostMemory:
    return HostMemory(HostBuffer(2**20), time.monotonic, keep_copies=False)


def scratch_store(backend: Backend, host: HostMemory) -> ObjectStore:
    health = StoreHealth()
    health.close()  # so that it logs nothing
    return ObjectStore(backend, f"{uuid.uuid4().hex}.0", host, health, STEP_SECONDS)


def close_soon(stores: Sequence[ObjectStore]) -> None:
    if busy := [store for store in stores if not store.close()]:
        threading.Thread(None, _close_when_free, "kvresume-probe", [busy], daemon=True).start()


def _close_when_free(stores: Sequence[ObjectStore]) -> None:
    """Waiting here also keeps the memory mapped that overdue calls may write to."""
    for store in stores:
        while not store.close():
            time.sleep(1)
