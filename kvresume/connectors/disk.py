"""What a disk allows: its room, reported and by trial, direct I/O, and access from other hosts."""

import errno
import os
import re
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from kvresume.connectors.host.arena import ALIGN_BYTES
from kvresume.settings import bad_setting

NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
MIN_MARGIN_BYTES = 512 * 2**10
MAX_MARGIN_BYTES = 2 * 2**30
MOUNTS = Path("/proc/mounts")
_NETWORK_SYSTEMS = (
    r"nfs\d?|cifs|smb.*|lustre|ceph|gpfs|beegfs|wekafs.*|panfs|pvfs2|afs|gfs2|ocfs2|9p|virtiofs"
    r"|fuse(\.(?!fuse-overlayfs).*)?"
)
_TRIAL_FILES = 64
_LEAST_TRIAL_BYTES = 4 * 2**20
"""A smaller trial could be refused because its files are rounded up to whole blocks."""


class Space(NamedTuple):
    size_bytes: int
    num_files: int | None
    """None on a file system that makes inodes as it needs them."""


def free_space(folder: Path) -> Space | None:
    """What is left to a user who isn't root. None if the file system doesn't tell."""
    disk = os.statvfs(folder)
    if not disk.f_blocks:
        return None
    return Space(disk.f_bavail * disk.f_frsize, disk.f_favail if disk.f_files else None)


def network_system(path: Path) -> str | None:
    """The type of the path's file system, if other hosts may have it mounted too."""
    systems = {}
    with suppress(OSError):
        for _, mount, system, *_ in map(bytes.split, MOUNTS.read_bytes().splitlines()):
            name = re.sub(rb"\\([0-7]{3})", lambda octal: bytes([int(octal[1], 8)]), mount)
            systems[Path(os.fsdecode(name))] = os.fsdecode(system)
    path = path.resolve()
    found = next((systems[one] for one in (path, *path.parents) if one in systems), "")
    return found if re.fullmatch(_NETWORK_SYSTEMS, found) else None


def usable_bytes(max_bytes: int) -> int:
    """How much a store may take of the ``max_bytes`` that it could. About a tenth stays free."""
    return max(max_bytes - min(max(max_bytes // 10, MIN_MARGIN_BYTES), MAX_MARGIN_BYTES), 0)


def refusal(folder: Path, size_bytes: int, num_files: int) -> OSError | None:
    """The disk's error, if it has no room for this many bytes in this many files."""
    try:
        with ExitStack() as files:
            for _ in range(num_files):
                file = files.enter_context(tempfile.TemporaryFile(dir=folder))
                os.posix_fallocate(file.fileno(), 0, max(size_bytes // num_files, 1))
    except OSError as error:
        if error.errno in NO_ROOM:
            return OSError(error.errno, error.strerror, str(folder))
    return None


def quota_left_bytes(folder: Path) -> int | None:
    """How much the disk grants, if that is far less than it reports, as under a user's quota."""
    # Half, so that the trial itself doesn't fill a disk whose figures are true.
    size_bytes = min(_reported_bytes(folder) // 2, MAX_MARGIN_BYTES)
    if size_bytes < _LEAST_TRIAL_BYTES or not refusal(folder, size_bytes, _TRIAL_FILES):
        return None
    size_bytes //= 2
    while size_bytes and refusal(folder, size_bytes, _TRIAL_FILES):
        size_bytes = size_bytes // 2 if size_bytes >= MIN_MARGIN_BYTES else 0
    # Somebody may have filled the disk meanwhile, and that is no quota.
    is_explained = _reported_bytes(folder) < 2 * max(size_bytes, _LEAST_TRIAL_BYTES)
    return None if is_explained else size_bytes


def _reported_bytes(folder: Path) -> int:
    """The bytes that a trial may use: 0 if the disk reports too few inodes for one."""
    space = free_space(folder) or Space(2 * MAX_MARGIN_BYTES, None)
    has_inodes = space.num_files is None or space.num_files >= 2 * _TRIAL_FILES
    return space.size_bytes if has_inodes else 0


def require_direct_io(folder: Path) -> None:
    """Raise if every direct write would fail. A full or read-only disk passes: it may recover."""
    if ALIGN_BYTES % (block_bytes := os.statvfs(folder).f_bsize):
        # LMCache's file adapter wants each object's address aligned to that.
        cause = f"has blocks of {block_bytes} bytes, and {ALIGN_BYTES} is the most"
        raise bad_setting("direct_io", True, f"false, as the store's file system {cause}")
    try:
        with tempfile.NamedTemporaryFile(dir=folder) as file:
            os.close(os.open(file.name, os.O_WRONLY | os.O_DIRECT))
    except OSError as error:
        if error.errno == errno.EINVAL:
            accepted = "false, as the store's file system has no O_DIRECT"
            raise bad_setting("direct_io", True, accepted) from None
