"""Shows that two hosts reach the same store: one writes a token, and the other looks for it."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from kvresume.connectors.lmcache.backend import CANARY_BYTES, RESERVED_PREFIX, Backend
from kvresume.connectors.lmcache.objects import ObjectStore
from kvresume.connectors.lmcache.probe import close_soon, scratch_memory, scratch_store


def leave_token(backend: Backend) -> bytes | None:
    """Returns None if the store can't be written to."""
    token = RESERVED_PREFIX + os.urandom(8)
    with suppress(OSError), _opened(backend) as store:
        store.write_zeros(token, CANARY_BYTES)
        return token
    return None


def take_tokens(backend: Backend, tokens: Sequence[bytes]) -> list[bytes]:
    """Delete the tokens, and return those that surely weren't there."""
    unseen = []
    with suppress(OSError), _opened(backend) as store:
        unseen = [token for token in tokens if not store.has(token)]
        store.delete_now([token for token in tokens if token not in unseen])
    return unseen


@contextmanager
def _opened(backend: Backend) -> Iterator[ObjectStore]:
    store = scratch_store(backend, scratch_memory())
    try:
        yield store
    finally:
        close_soon([store])
