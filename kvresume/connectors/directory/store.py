"""Opens the store that the settings name."""

import sqlite3
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Literal

from kvresume.bridge.layout import Layout
from kvresume.connectors.directory.directory import Directory
from kvresume.connectors.directory.sizes import Sizes
from kvresume.connectors.directory.sqlite.capacity import auto_bytes, room_bytes
from kvresume.connectors.directory.sqlite.folder import FolderTree
from kvresume.connectors.directory.sqlite.schema import FormatError, error_code
from kvresume.connectors.directory.sqlite.tree import SqliteTree
from kvresume.connectors.directory.tree import Tree
from kvresume.connectors.disk import network_system
from kvresume.connectors.health import cause_of
from kvresume.connectors.log import logger
from kvresume.settings import Settings

Clock = Callable[[], float]
Evicted = Callable[[list[bytes]], None]
_LASTING = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


@dataclass(frozen=True)
class OpenStore:
    kind: Literal["memory", "folder", "redis"]
    directory: Directory
    owner: str


def open_store(
    settings: Settings,
    rank_bytes: int,
    layout: Layout,
    model: str,
    clock: Clock,
    evicted: Evicted,
    pool_bytes: int = 0,
) -> OpenStore:
    """A store that is down is opened set aside. Memory replaces a corrupt or newer folder."""
    owner, given_bytes = uuid.uuid4().hex, settings.given_store_bytes
    step_tokens = layout.boundary_tokens * layout.resumes_anywhere
    new_directory = partial(
        Directory,
        model=model,
        tenant_cap_bytes=settings.tenant_cap_bytes,
        lifetime_seconds=settings.store_lifetime,
        evicted=evicted,
    )
    sizes = Sizes(layout, layout.page_bytes)
    if address := settings.address:
        from kvresume.connectors.directory.redis.tree import RedisTree  # only for this store

        tree = RedisTree(address, owner, given_bytes, step_tokens, clock, may_create=True)
        directory = new_directory(
            lambda: tree, sizes, capacity_bytes=tree.capacity_bytes, in_memory=False
        )
        # The link runs an event loop, and in a notebook this thread is running one already.
        with ThreadPoolExecutor(1) as other_thread:
            other_thread.submit(_try_out, directory).result()
        return OpenStore("redis", directory, owner)
    if folder := settings.folder:
        if system := network_system(folder):
            logger.info("%s is on %s, so it serves one host's engines at a time", folder, system)
        capacity_bytes = given_bytes or auto_bytes(pool_bytes)
        new_tree = partial(FolderTree, folder, owner, capacity_bytes, step_tokens, clock)
        open_tree: Callable[[], Tree] = partial(_join, new_tree, is_given=bool(given_bytes))
        directory = new_directory(
            open_tree, sizes, capacity_bytes=capacity_bytes, room_bytes=room_bytes, in_memory=False
        )
        if not (error := _try_out(directory)):
            return OpenStore("folder", directory, owner)
        logger.warning(
            "using host memory only: the store in %s can't be used (%s). It is left as it is; "
            "move it away or set store to another folder",
            folder,
            error,
        )
    # Pages stay in host memory until the directory evicts them.
    capacity_bytes = rank_bytes * layout.num_ranks
    open_tree = partial(SqliteTree, owner, capacity_bytes, step_tokens, clock)
    directory = new_directory(
        open_tree, Sizes.in_memory(layout), capacity_bytes=capacity_bytes, in_memory=True
    )
    _try_out(directory)
    return OpenStore("memory", directory, owner)


def _try_out(directory: Directory) -> Exception | None:
    """Probe the directory, and set it aside if it is down. Returns any error that will last."""
    try:
        directory.probe()
    except (sqlite3.Error, OSError) as error:
        if isinstance(error, FormatError) or error_code(error) in _LASTING:
            directory.close()
            return error
        directory.health.set_aside(cause_of(error))
    return None


def _join(new_tree: Callable[[], FolderTree], *, is_given: bool) -> Tree:
    tree = new_tree()
    try:
        tree.join(is_size_given=is_given)
    except BaseException:
        tree.close()
        raise
    return tree
