"""The lifetime of GLIDE's clients. LMCache's Valkey adapter makes one for each of its threads."""

import os
import threading
from types import SimpleNamespace
from typing import Any

from glide_sync import glide_client
from lmcache.v1.distributed.l2_adapters.valkey.worker_pool import ValkeyWorkerPool

_get_client = ValkeyWorkerPool._get_client
_clients: dict[threading.Thread, Any] = {}
"""A native connection calls back into its client, which must therefore live until it is closed."""
os.register_at_fork(after_in_child=_clients.clear)  # they are the parent's to close


def free_finished_clients() -> None:
    """Close and forget the clients of earlier adapters. Call it before making another.

    An adapter misses some if it fails to start, or is closed while a thread is still connecting.
    GLIDE also gives each client a fork hook, even one that fails, and hooks can't be removed. That
    would keep every client for ever. These need no hook, since their threads don't survive a fork.
    """
    without_hooks = SimpleNamespace(**vars(os) | {"register_at_fork": lambda **hooks: None})
    glide_client.os = without_hooks  # type: ignore[attr-defined, assignment]
    ValkeyWorkerPool._get_client = _get_and_keep_client
    for thread in list(_clients):
        if not thread.is_alive() and (client := _clients.pop(thread, None)):
            client.close()


def _get_and_keep_client(pool: ValkeyWorkerPool) -> Any:
    client = _clients[threading.current_thread()] = _get_client(pool)
    return client
