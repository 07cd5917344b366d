"""How much memory this process may take: its host's, its cgroups' and its NUMA nodes'.

Free memory includes the page cache, which the kernel gives up on demand. It excludes pinned
memory and shared memory, such as the files in /dev/shm.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

ROOT = Path("/")
HOST = "this host"


@dataclass(frozen=True)
class MemoryLimit:
    owner: str
    total_bytes: int
    free_bytes: int


class _Controller(NamedTuple):
    """The names in one version of cgroups. The last two are of figures in ``memory.stat``."""

    mount: str
    limit_files: tuple[str, ...]
    usage_file: str
    held: tuple[str, ...]
    reclaimable: tuple[str, ...]


_V1 = _Controller(
    "sys/fs/cgroup/memory",
    ("memory.limit_in_bytes",),
    "memory.usage_in_bytes",
    ("total_rss", "total_shmem"),
    ("total_active_file", "total_inactive_file"),
)
_V2 = _Controller(
    "sys/fs/cgroup",
    ("memory.max", "memory.high"),  # past the second, the kernel stalls the process
    "memory.current",
    ("anon", "shmem"),
    ("active_file", "inactive_file", "slab_reclaimable"),
)


def memory_limits() -> list[MemoryLimit]:
    kib = _numbers(ROOT / "proc/meminfo")
    host = MemoryLimit(HOST, kib["MemTotal"] * 1024, kib["MemAvailable"] * 1024)
    limits = *_cgroups(), *_bound_nodes()
    return [host, *(limit for limit in limits if 0 < limit.total_bytes < host.total_bytes)]


def _cgroups() -> Iterator[MemoryLimit]:
    """Any ancestor may have the limit. A container sees its own group as the mount's top."""
    for controllers, path in re.findall(r"(?m)^\d+:(.*?):/(.*)", _text(ROOT / "proc/self/cgroup")):
        if controllers and "memory" not in controllers.split(","):
            continue
        names, own = _V1 if controllers else _V2, Path(path)
        for folder in (ROOT / names.mount / group for group in (own, *own.parents)):
            stat = _numbers(folder / "memory.stat")
            limits = [_number(folder / name) for name in names.limit_files]
            limits.append(stat.get("hierarchical_memory_limit", 0))  # of ancestors out of sight
            if limit_bytes := min(filter(None, limits), default=0):
                cache_bytes = sum(stat.get(name, 0) for name in names.reclaimable)
                held_bytes = max(
                    _number(folder / names.usage_file) - cache_bytes,
                    sum(stat.get(name, 0) for name in names.held),
                )
                yield MemoryLimit("this cgroup", limit_bytes, max(limit_bytes - held_bytes, 0))


def _bound_nodes() -> Iterator[MemoryLimit]:
    """A cpuset, or ``numactl --membind``, keeps the process from the other nodes' memory."""
    bindings = re.findall(r"Mems_allowed_list:\s*(\S+)", _text(ROOT / "proc/self/status"))
    with suppress(OSError), (ROOT / "proc/self/numa_maps").open("rb", buffering=0) as maps:
        # Only its start, since the kernel walks the pages of each mapping that it lists.
        bindings += re.findall(r"^\w+ bind[^: ]*:([\d,-]+)", maps.read(64).decode(errors="ignore"))
    folder = ROOT / "sys/devices/system/node"
    for nodes in map(_members, bindings):
        if nodes >= _members(_text(folder / "has_memory")):
            continue
        kib = [_numbers(folder / f"node{node}/meminfo") for node in nodes]
        free = "MemFree", "Active(file)", "Inactive(file)"
        yield MemoryLimit(
            "this NUMA binding",
            sum(node.get("MemTotal", 0) for node in kib) * 1024,
            sum(node.get(name, 0) for node in kib for name in free) * 1024,
        )


def _members(ranges: str) -> set[int]:
    """Of a list such as ``0-2,4``."""
    found = re.findall(r"(\d+)(?:-(\d+))?", ranges)
    return {one for first, last in found for one in range(int(first), int(last or first) + 1)}


def _text(file: Path) -> str:
    try:
        return file.read_text(errors="replace")
    except OSError:  # this kernel or sandbox has no such file
        return ""


def _number(file: Path) -> int:
    """0 for ``max``, or if there is no such file."""
    return int(text) if (text := _text(file).strip()).isdecimal() else 0


def _numbers(file: Path) -> dict[str, int]:
    found = re.findall(r"(?m)([^\s:]+):? +(\d+)(?: kB)?$", _text(file))
    return {name: int(number) for name, number in found}
