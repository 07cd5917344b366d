"""Objects in a folder, through LMCache's native file adapter (L2)."""

import select
import shutil
import time
from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from lmcache.v1.distributed.api import ObjectKey
from lmcache.v1.distributed.key_codec import decode_fs_filename
from lmcache.v1.distributed.l2_adapters import create_l2_adapter
from lmcache.v1.distributed.l2_adapters.fs_native_l2_adapter import FSNativeL2AdapterConfig
from lmcache.v1.platform import consume_fd

from kvresume.bridge.manifest import object_writer
from kvresume.connectors.lmcache.host import HostMemory, HostObject

TASK_SECONDS = 30.0
_KEY_PREFIX = "kvresume"
_UNFINISHED = "unfinished"


class FolderError(OSError):
    """The folder failed, which doesn't mean that anything in it is damaged."""


class PageFolder:
    """Blocking reads and writes for one thread.

    The loader and the writer each have their own, so that reads never queue behind writes.
    """

    def __init__(self, path: Path, owner: str, rank: int, host: HostMemory) -> None:
        self._config = FSNativeL2AdapterConfig(
            str(path), relative_tmp_dir=f"{_UNFINISHED}/{owner}.{rank}", num_read_workers=0
        )
        self._host = host
        self._overdue: tuple[Callable[[], Any], Sequence[HostObject]] | None = None

    @cached_property
    def _adapter(self) -> Any:
        return create_l2_adapter(self._config)

    def read(self, items: Sequence[HostObject]) -> list[bool]:
        """Fill the objects. Returns which of them were there in full."""
        self._collect_overdue()
        adapter = self._adapter
        task = adapter.submit_load_task(_keys(items), [item.memory for item in items])
        found = self._finish(
            adapter.get_load_event_fd(), lambda: adapter.query_load_result(task), items
        )
        return [found.test(index) for index in range(len(items))]

    def write(self, items: Sequence[HostObject]) -> None:
        self._collect_overdue()
        adapter = self._adapter
        task = adapter.submit_store_task(_keys(items), [item.memory for item in items])
        result = self._finish(
            adapter.get_store_event_fd(),
            lambda: adapter.pop_completed_store_tasks().get(task),
            items,
        )
        if not result.is_successful():
            raise FolderError("the store's folder refused a write: is it full or read-only?")

    def delete(self, object_ids: Collection[bytes]) -> None:
        self._collect_overdue()
        self._adapter.delete([_key(object_id) for object_id in object_ids])

    def close(self) -> bool:
        """Returns False if a task may still be using host memory."""
        if self._overdue:
            return False
        if "_adapter" in vars(self):
            self._adapter.close()
        return True

    def _finish(self, event_fd: int, result: Callable[[], Any], items: Sequence[HostObject]) -> Any:
        poller = select.poll()
        poller.register(event_fd, select.POLLIN)
        deadline = time.monotonic() + TASK_SECONDS
        while (outcome := result()) is None:
            if not poller.poll(max(deadline - time.monotonic(), 0) * 1000):
                # Tasks can't be cancelled, so their memory mustn't be reused until they end.
                for item in items:
                    self._host.hold(item)
                self._overdue = (result, items)
                raise FolderError(f"the store's folder didn't answer in {TASK_SECONDS:g} s")
            consume_fd(event_fd)
        return outcome

    def _collect_overdue(self) -> None:
        if self._overdue:
            result, items = self._overdue
            if result() is None:
                raise FolderError("the store's folder is still busy with an overdue call")
            self._overdue = None
            self._host.release(items)


def sweep(
    path: Path, known_manifests: Callable[[], Collection[bytes]], is_alive: Callable[[str], bool]
) -> None:
    """Remove what crashed engines left behind. It is safe beside running ones."""
    # A manifest is known before its first object is written, so files must be listed first.
    files = list(path.glob(f"{_KEY_PREFIX}@*.data"))
    known = known_manifests()
    for file in files:
        if object_writer(decode_fs_filename(file.name).chunk_hash)[0] not in known:
            file.unlink(missing_ok=True)
    for unfinished in path.glob(f"{_UNFINISHED}/*"):
        if not is_alive(unfinished.stem):
            shutil.rmtree(unfinished, ignore_errors=True)


def _key(object_id: bytes) -> ObjectKey:
    return ObjectKey(object_id, _KEY_PREFIX, 0)


def _keys(items: Sequence[HostObject]) -> list[ObjectKey]:
    return [_key(item.id) for item in items]
