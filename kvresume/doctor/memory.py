"""Checks ``host_memory`` against what the host has and what the model needs."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from kvresume.connectors.transfers.budget import HostBudget
from kvresume.doctor.finding import Finding, Level
from kvresume.doctor.setup import Setup
from kvresume.settings import MEMORY_STORE, size_text

CHECK = "memory"
# By the controller in /proc/self/cgroup: the mount, the limit, and what can't be reclaimed.
_CGROUPS = {
    "": ("sys/fs/cgroup", "memory.max", ("anon", "shmem")),
    "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes", ("total_rss", "total_shmem")),
}


@dataclass(frozen=True)
class _Room:
    owner: str
    total_bytes: int
    free_bytes: int


def check_host_memory(setup: Setup, root: Path = Path("/")) -> Iterator[Finding]:
    engines = setup.facts.layout.local_engines if setup.facts.layout else 1
    needed_bytes = setup.settings.host_memory * engines
    needs = f"host_memory takes {size_text(needed_bytes)}"
    if engines > 1:
        needs += f" over {engines} data-parallel engines"
    rooms = [_host(root), *_cgroups(root)]
    smallest = min(rooms, key=lambda room: room.total_bytes)
    fullest = min(rooms, key=lambda room: room.free_bytes)
    free = f"{fullest.owner} has {size_text(fullest.free_bytes)} free"
    lower = f"Lower host_memory to {max(fullest.free_bytes // 2 // engines // 2**20, 1)}MiB or so"
    if needed_bytes >= smallest.total_bytes:
        text = f"{needs}, and {smallest.owner} has {size_text(smallest.total_bytes)} in all."
        yield Finding(CHECK, Level.ERROR, text, f"{lower}, or give the engine more memory.")
    elif needed_bytes > fullest.free_bytes:
        fix = f"{lower}, unless what uses the memory now is the engine that you will replace."
        yield Finding(CHECK, Level.WARNING, f"{needs}, and {free}.", fix)
    else:
        yield Finding(CHECK, Level.OK, f"{needs}, and {free}.")


def check_model_memory(setup: Setup) -> Iterator[Finding]:
    if (model := setup.facts.layout) is None:
        return
    settings, layout = setup.settings, model.layout
    share_bytes = settings.host_memory // layout.num_ranks
    budgets = [HostBudget(share_bytes, list(filter(None, sizes))) for sizes in layout.page_bytes]
    minimum_bytes = max(budget.minimum_bytes for budget in budgets) * layout.num_ranks
    minimum = f"{-(-minimum_bytes // 2**20)}MiB"
    if settings.host_memory < minimum_bytes:
        text = f"host_memory is under this model's minimum, {minimum}."
        yield Finding(CHECK, Level.ERROR, text, f"Set host_memory to {minimum} or more.")
        return
    blocks = [len(group.live_blocks(model.max_tokens)) for group in layout.groups]
    longest_bytes = sum(
        count * size
        for sizes in layout.page_bytes
        for count, size in zip(blocks, sizes, strict=True)
    )
    text = (
        f"This model's minimum is {minimum}. A conversation of its full {model.max_tokens:,} "
        f"tokens takes up to {size_text(longest_bytes)}."
    )
    if settings.store == MEMORY_STORE and longest_bytes > sum(b.object_room_bytes for b in budgets):
        fix = "Raise host_memory, or set a store: host memory alone can't keep one that long."
        yield Finding(CHECK, Level.WARNING, text, fix)
    else:
        yield Finding(CHECK, Level.OK, text)


def _numbers(file: Path) -> dict[str, int]:
    lines = map(str.split, file.read_text().splitlines())
    return {name.rstrip(":"): int(number) for name, number, *_ in lines}


def _host(root: Path) -> _Room:
    kib = _numbers(root / "proc/meminfo")
    return _Room("this host", kib["MemTotal"] * 1024, kib["MemAvailable"] * 1024)


def _cgroups(root: Path) -> Iterator[_Room]:
    """Any ancestor may have the limit. A container sees its own group as the mount's top."""
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controller, path = line.split(":", 2)
        if controller not in _CGROUPS:
            continue
        mount, limit_name, held_names = _CGROUPS[controller]
        own = Path(path.lstrip("/"))
        for folder in (root / mount / group for group in (own, *own.parents)):
            file = folder / limit_name
            if file.exists() and (limit := file.read_text().strip()) != "max":
                stat = folder / "memory.stat"
                used = _numbers(stat) if stat.exists() else {}
                held_bytes = sum(used.get(name, 0) for name in held_names)
                yield _Room("this cgroup", int(limit), max(int(limit) - held_bytes, 0))
