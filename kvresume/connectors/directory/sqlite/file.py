"""Opens the SQLite file privately, and notices when it or its journal is deleted or replaced."""

import fcntl
import os
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import tenacity

from kvresume.connectors.directory.sqlite.hosts import HostLease
from kvresume.connectors.directory.sqlite.schema import (
    BUSY_SECONDS,
    FormatError,
    connect,
    connect_to_read,
    require_sqlite,
)
from kvresume.connectors.disk import network_system
from kvresume.connectors.lmcache.folder import make_private

_flock_patiently = tenacity.retry(
    retry=tenacity.retry_if_exception_type(BlockingIOError),
    stop=tenacity.stop_after_delay(BUSY_SECONDS),
    wait=tenacity.wait_fixed(0.01),
    reraise=True,
)(fcntl.flock)


class Watch:
    """Notices that files were deleted or replaced. Any thread may ask.

    The files must stay open, or new ones could reuse their inodes. With ``keeps_open`` it sees to
    that itself, and leaves out the paths that aren't folders.
    """

    def __init__(self, paths: Sequence[Path], *, keeps_open: bool = False) -> None:
        paths = [path for path in paths if not keeps_open or path.is_dir()]
        self._descriptors = [os.open(path, os.O_PATH) for path in paths if keeps_open]
        self._identities = {path: _identity(path) for path in paths}

    def changed(self) -> list[Path]:
        return [path for path, known in self._identities.items() if _identity(path) != known]

    def close(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.pop())


def _identity(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    return status.st_dev, status.st_ino


class DirectoryFile:
    """The SQLite file and at most one connection to it, for the directory's thread."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._journal = Path(f"{path}-wal")
        self._companions = [self._journal, Path(f"{path}-shm")]
        self._db: sqlite3.Connection | None = None
        self._lease: HostLease | None = None
        self.watch: Watch | None = None
        """None unless the file is open for writing."""

    @property
    def is_open(self) -> bool:
        """Whether the connection can write, and its files are still the folder's."""
        return self.watch is not None and not self.watch.changed()

    def open(self, journal_bytes: int) -> sqlite3.Connection:
        require_sqlite()
        self.close()
        if network_system(self.path.parent):
            self._lease = HostLease(self.path.parent)
        if not os.path.lexists(self.path):
            self._create()
        if not self.path.is_file() or (self.path.is_symlink() and not self.path.stat().st_size):
            raise FormatError(f"its {self.path.name} is not a file of ours")
        self._db = connect(self.path, journal_bytes)
        paths = [self.path, *self._companions]
        self.watch = Watch([*paths, self._lease.path] if self._lease else paths)
        with suppress(OSError):
            make_private(paths)  # a copied store may have lost its modes
        return self._db

    def open_to_read(self) -> sqlite3.Connection:
        """Open the file read-only, on a disk that is too full for ``open``."""
        self.close()
        if self.path.exists():
            self._db = connect_to_read(self.path, has_journal=self.journal_bytes() > 0)
        else:
            self._db = connect(None, 0)
        return self._db

    def journal_bytes(self) -> int:
        try:
            return self._journal.stat().st_size
        except FileNotFoundError:
            return 0

    def empty_journal(self) -> bool:
        """Truncate the write-ahead log. Returns whether that freed any room."""
        before_bytes = self.journal_bytes()
        if self._db and self.is_open:
            with suppress(sqlite3.OperationalError):
                self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        return self.journal_bytes() < before_bytes

    def start_afresh(self) -> None:
        """Replace the file with an empty one, which takes no room."""
        self.close()
        self.path.unlink(missing_ok=True)
        self._create()

    def close(self) -> None:
        # Whoever opens a file that has replaced ours must not apply our journal to it. SQLite
        # itself deletes nothing once its file has moved.
        with suppress(OSError):
            if self.watch and self.path in self.watch.changed():
                with self._folder_locked():
                    for path in set(self._companions).difference(self.watch.changed()):
                        path.unlink(missing_ok=True)
        db, self._db, self.watch = self._db, None, None
        if db:
            db.close()
        lease, self._lease = self._lease, None
        if lease:
            lease.close()

    def _create(self) -> None:
        with self._folder_locked():
            if not os.path.lexists(self.path):
                for path in self._companions:  # another engine may still have a deleted file's
                    path.unlink(missing_ok=True)
                self.path.touch(mode=0o600, exist_ok=False)  # its companions get the same mode

    @contextmanager
    def _folder_locked(self) -> Iterator[None]:
        """Engines that notice a loss together must not delete each other's new journal."""
        descriptor = os.open(self.path.parent, os.O_RDONLY | os.O_DIRECTORY)
        try:
            _flock_patiently(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            yield
        finally:
            os.close(descriptor)
