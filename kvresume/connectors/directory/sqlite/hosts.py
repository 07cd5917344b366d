"""Keeps a directory on a network file system to one host at a time.

SQLite's write-ahead log is indexed in shared memory, so two hosts would corrupt it even where
locks work. Each process that has the directory open keeps a file in ``hosts/``, named for its host.
The file counts while it is locked or fresh, since many mounts don't show locks to other hosts. Its
times are all the file server's, so the hosts' clocks play no part.
"""

import fcntl
import os
import re
import threading
import uuid
from contextlib import suppress
from pathlib import Path

from kvresume.bridge.keys import digest
from kvresume.connectors.directory.tree import DirectoryError

RENEW_SECONDS = 2.0
STALE_SECONDS = 30.0
BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
_NAME = r"[0-9a-f]{16}\.[0-9a-f]{32}"


class OtherHostError(DirectoryError):
    """Another host has the directory open."""


class HostLease:
    """For the directory's thread. A thread of its own renews it."""

    def __init__(self, store: Path) -> None:
        """Raises ``OtherHostError``."""
        self._folder = store / "hosts"
        # Two mounts of one share have separate caches, unless the kernel gave them one device.
        self._host = digest(BOOT_ID.read_text(), store.stat().st_dev)[:8].hex()
        self.path = self._folder / f"{self._host}.{uuid.uuid4().hex}"
        self._folder.mkdir(mode=0o700, exist_ok=True)
        self._require_alone()  # first too, or a full disk would hide the other host
        self._descriptor = os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        self._closed = threading.Event()
        self._renewer = threading.Thread(target=self._renew, name="kvresume-lease", daemon=True)
        self._renewer.start()
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX)
            self._require_alone()  # two hosts that start together both give way, and try again
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Call once the directory is closed."""
        self._closed.set()
        self._renewer.join()
        with suppress(OSError):
            self.path.unlink()

    def _renew(self) -> None:
        while not self._closed.wait(RENEW_SECONDS):
            with suppress(OSError):
                os.utime(self._descriptor)
        with suppress(OSError):
            os.close(self._descriptor)

    def _require_alone(self) -> None:
        os.utime(self._folder)  # it also drops this host's cached listing
        now = self._folder.stat().st_mtime
        for path in self._folder.iterdir():
            is_lease = path != self.path and re.fullmatch(_NAME, path.name) and path.is_file()
            if is_lease and _holds(path, now) and not path.name.startswith(self._host):
                raise OtherHostError(
                    f"another host is using {self._folder.parent}, and SQLite on a network file "
                    "system can serve only one. Give each engine its own folder, or use Redis"
                )


def _holds(lease: Path, now: float) -> bool:
    """It also removes a lease that has ended."""
    try:
        with lease.open("rb") as file:  # opening it fetches its times from the server
            if now - os.fstat(file.fileno()).st_mtime < STALE_SECONDS:
                return True
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        lease.unlink()
    except (BlockingIOError, PermissionError):  # the second for an engine of another user
        return True
    except FileNotFoundError:
        pass
    return False
