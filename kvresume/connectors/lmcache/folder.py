"""Objects in a folder, through LMCache's native file adapter (L2)."""

import errno
import select
import shutil
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from lmcache.v1.distributed.api import ObjectKey
from lmcache.v1.distributed.key_codec import decode_fs_filename, encode_fs_filename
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

    Each thread has its own, so that reads never queue behind writes.
    """

    def __init__(self, path: Path, owner: str, rank: int, host: HostMemory) -> None:
        self._config = FSNativeL2AdapterConfig(
            str(path), relative_tmp_dir=f"{_UNFINISHED}/{owner}.{rank}", num_read_workers=0
        )
        self._path = path
        self._host = host
        self._undeleted: list[bytes] = []
        self._overdue: tuple[Callable[[], Any], Sequence[HostObject]] | None = None

    @cached_property
    def _adapter(self) -> Any:
        return create_l2_adapter(self._config)

    def read(self, items: Sequence[HostObject]) -> list[bool]:
        """Fill the objects. Returns False for each that is missing, short or unreadable."""
        self.catch_up()
        adapter = self._adapter
        task = adapter.submit_load_task(_keys(items), [item.memory for item in items])
        found = self._finish(
            adapter.get_load_event_fd(), lambda: adapter.query_load_result(task), items
        )
        filled = [found.test(index) for index in range(len(items))]
        for item, is_filled in zip(items, filled, strict=True):
            if not is_filled:
                self._confirm_damage(item)
        return filled

    def write(self, items: Sequence[HostObject]) -> None:
        self.catch_up()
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
        """If the folder is stuck, they go before the next write."""
        self._undeleted += object_ids
        with suppress(FolderError):
            self.catch_up()

    def catch_up(self) -> None:
        """Finish what an overdue call held up. Raises if it is still running."""
        if self._overdue:
            result, items = self._overdue
            if result() is None:
                raise FolderError("the store's folder is still busy with an overdue call")
            self._overdue = None
            self._host.release(items)
        if self._undeleted:
            self._adapter.delete([_key(object_id) for object_id in self._undeleted])
            self._undeleted.clear()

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

    def _confirm_damage(self, item: HostObject) -> None:
        """The adapter reports any error as a miss, even running out of file descriptors."""
        try:
            size_bytes = len((self._path / encode_fs_filename(_key(item.id))).read_bytes())
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.EIO):
                return
            raise FolderError(f"a page can't be read: {error.strerror}") from error
        if size_bytes >= len(item.data):
            raise FolderError("a read failed, though its file is whole")


def sweep(
    path: Path, wanted_ids: Callable[[], Collection[bytes]], is_alive: Callable[[str], bool]
) -> None:
    """Remove what crashed engines left behind. It is safe beside running ones."""
    # A manifest is known before its first object is written, so files must be listed first.
    files = list(path.glob(f"{_KEY_PREFIX}@*.data"))
    wanted = wanted_ids()
    for file in files:
        with suppress(ValueError):  # not a name of ours
            identifier = decode_fs_filename(file.name).chunk_hash
            if identifier not in wanted and object_writer(identifier)[0] not in wanted:
                file.unlink(missing_ok=True)
    for unfinished in path.glob(f"{_UNFINISHED}/*"):
        if not is_alive(unfinished.stem):
            shutil.rmtree(unfinished, ignore_errors=True)


def _key(object_id: bytes) -> ObjectKey:
    return ObjectKey(object_id, _KEY_PREFIX, 0)


def _keys(items: Sequence[HostObject]) -> list[ObjectKey]:
    return [_key(item.id) for item in items]
