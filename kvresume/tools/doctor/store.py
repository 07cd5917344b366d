"""Checks that the store can be used and has room. It creates no store."""

import math
import os
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from kvresume.connectors.directory.redis.link import RedisLink
from kvresume.connectors.directory.sqlite.capacity import auto_bytes, fitted_bytes
from kvresume.connectors.directory.sqlite.hosts import OtherHostError
from kvresume.connectors.directory.sqlite.schema import require_sqlite
from kvresume.connectors.directory.tree import DirectoryError
from kvresume.connectors.disk import free_space, network_system, require_direct_io, usable_bytes
from kvresume.connectors.yardstick import Yardstick
from kvresume.releases import lmcache_problem
from kvresume.settings import DEFAULT_STORE_BYTES, Settings, SettingsError, size_text
from kvresume.settings.address import PASSWORD_VARIABLE, RedisAddress
from kvresume.tools.doctor.facts import Step
from kvresume.tools.doctor.setup import Finding, Level, Setup
from kvresume.tools.launch import prepare_for_lmcache

CHECK = "store"


def check_store(setup: Setup) -> Iterator[Finding]:
    settings = setup.settings
    try:
        if not settings.address:
            require_sqlite()
    except DirectoryError as error:
        fix = "Use a Python with a later SQLite, or set store to a Redis URL."
        yield Finding(CHECK, Level.ERROR, f"Nothing can be stored: {error}.", fix)
        return
    if not (settings.folder or settings.address):
        yield Finding(CHECK, Level.OK, "Checkpoints stay in host memory, and end with the engine.")
    elif setup.facts.step > Step.LMCACHE and not lmcache_problem():  # else it could crash us
        prepare_for_lmcache()
        yardstick = model.yardstick(is_lasting=True) if (model := setup.facts.layout) else None
        try:
            if settings.address:
                yield from _check_server(settings, settings.address, yardstick)
            elif settings.folder:
                yield from _check_folder(settings, settings.folder, yardstick)
        except (OSError, SettingsError) as error:
            fix = "Move it away, or set store to another folder."
            if isinstance(error, OtherHostError):
                fix = "Run this on that host, or once its engines have stopped."
            if settings.address:
                fix = f"Check the server, store, pages, {PASSWORD_VARIABLE} and SSL_CERT_FILE."
            yield Finding(CHECK, Level.ERROR, f"The store can't be used: {error}", fix)


def _check_folder(
    settings: Settings, folder: Path, yardstick: Yardstick | None
) -> Iterator[Finding]:
    from kvresume.connectors.directory.sqlite.folder import FILE_NAME
    from kvresume.tools.upkeep import open_upkeep

    nearest = next(path for path in (folder, *folder.parents) if path.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        text = f"{nearest} isn't a folder that you can write to."
        yield Finding(CHECK, Level.ERROR, text, "Set store to another folder.")
        return
    try:
        if settings.direct_io:
            require_direct_io(nearest)
    except SettingsError as error:
        yield Finding(CHECK, Level.ERROR, f"{error}.", "Turn direct_io off, or use another disk.")
    if system := network_system(nearest):
        text = f"{folder} is on {system}, where SQLite can serve only one host's engines at a time."
        fix = "That suits one engine on several hosts. For a fleet, set store to a Redis URL."
        yield Finding(CHECK, Level.WARNING, text, fix)
    used_bytes, recorded_bytes = 0, None
    if (folder / FILE_NAME).exists():
        with open_upkeep(settings) as upkeep:
            used_bytes, recorded_bytes = upkeep.tree.used_bytes, upkeep.tree.recorded_bytes()
    space = free_space(nearest)
    max_bytes = space.size_bytes + used_bytes if space else math.inf
    if size_bytes := settings.given_store_bytes or 0:
        sized = f"store_size is {size_text(size_bytes)}"
    else:
        wanted_bytes = auto_bytes(yardstick.pool_bytes if yardstick else 0)
        size_bytes = max(recorded_bytes or fitted_bytes(wanted_bytes, max_bytes), used_bytes)
        sized = f"store_size is auto, which comes to about {size_text(size_bytes)}"
    if space is None:
        text = f"{folder} is on a disk that doesn't tell its size, and {sized}."
        yield Finding(CHECK, Level.OK, text)
    elif (room_bytes := usable_bytes(int(max_bytes))) < size_bytes:
        text = f"{folder} has room for {size_text(room_bytes)}, and {sized}."
        text += " The store will evict to fit the disk."
        yield Finding(CHECK, Level.WARNING, text, "Lower store_size, or make room on the disk.")
        size_bytes = room_bytes
    else:
        yield Finding(
            CHECK, Level.OK, f"{folder} has room for {size_text(room_bytes)}, and {sized}."
        )
    if yardstick:
        yield _check_size(size_bytes, yardstick)


def _check_size(size_bytes: int, yardstick: Yardstick) -> Finding:
    text = f"The store's {size_text(size_bytes)} has room for {yardstick.holds(size_bytes)}."
    if cause := yardstick.shortfall(size_bytes):
        text += f" That is too small to help much: {cause}."
        return Finding(
            CHECK, Level.WARNING, text, "Give the store more room, and raise store_size."
        )
    return Finding(CHECK, Level.OK, text)


def _check_server(
    settings: Settings, address: RedisAddress, yardstick: Yardstick | None
) -> Iterator[Finding]:
    from kvresume.tools.upkeep import open_upkeep

    with closing(RedisLink(address)) as link:
        info, memory = link.run(lambda client: client.info()), link.memory()
    version, limit_bytes = str(info["redis_version"]), info.get("maxmemory", 0)
    if int(version.split(".")[0]) < 7:
        text = f"{address} is Redis {version}."
        yield Finding(CHECK, Level.ERROR, text, "Use Redis 7 or later, or Valkey.")
        return
    if info.get("cluster_enabled") and not address.cluster:
        yield Finding(CHECK, Level.ERROR, f"{address} is a cluster.", "Add ?cluster=true to store.")
        return
    if limit_bytes and (policy := info["maxmemory_policy"]).startswith("allkeys"):
        text = f"With {policy}, the server may evict pages or the whole directory."
        yield Finding(CHECK, Level.WARNING, text, "Set its maxmemory-policy to noeviction.")
    if 0 < limit_bytes < (settings.given_store_bytes or 0) and not (
        settings.pages or address.cluster
    ):
        text = f"The server's maxmemory, {size_text(limit_bytes)}, is under store_size."
        yield Finding(CHECK, Level.WARNING, text, "Lower store_size to 3/4 of it, or raise it.")
    with open_upkeep(settings) as upkeep:
        upkeep.probe()
        size_bytes = settings.given_store_bytes or upkeep.tree.recorded_bytes()
        used_bytes = upkeep.tree.used_bytes
    yield Finding(CHECK, Level.OK, f"{address} answers, and a page can be written.")
    if not size_bytes:
        size_bytes = DEFAULT_STORE_BYTES
        if settings.pages is None and memory and memory.limit_bytes:
            size_bytes = (memory.limit_bytes - memory.used_bytes + used_bytes) * 3 // 4
        elif settings.pages is None and 0 < info.get("total_system_memory", 0) < 2 * size_bytes:
            text = f"The server has no maxmemory, so the store may take {size_text(size_bytes)}"
            text += f" of its {size_text(info['total_system_memory'])} of RAM."
            yield Finding(CHECK, Level.WARNING, text, "Set its maxmemory, or set store_size.")
        size_bytes = max(size_bytes, used_bytes)
    if yardstick:
        yield _check_size(size_bytes, yardstick)
