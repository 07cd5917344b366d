"""Conversations on the rig, for tests of what stays stored."""

from tests.rig.config import BLOCK
from tests.rig.engine import tokens

ROOM_PAGES = 56
"""For objects, in the 1 MiB of host memory that the ``tight`` fixture gives."""


def hinted(hints):
    return {"extra_args": {"kv_transfer_params": {"kvresume": hints}}}


class Talk:
    """Its first turn leaves ``pages`` pages, and each later one adds three tokens."""

    def __init__(self, engine, pages, seed, prefix=(), **fields):
        self._engine = engine
        self._fields = fields
        self.prompt = [*prefix, *tokens((pages - 1) * BLOCK + 1, seed)]
        self.request = None

    def send(self, hints=None, reply=2, **fields):
        if self.request:
            self.prompt = [*self.request.all_token_ids, 7]
        sampling = hinted(hints) if hints else None
        self.request = self._engine.add(
            self.prompt, reply, sampling=sampling, **self._fields | fields
        )
        return self.request

    def turn(self, after_seconds=0, hints=None):
        """Returns the pages of its earlier turns that it had to recompute. The GPU has none."""
        engine = self._engine
        engine.clock.now += after_seconds
        reusable_tokens = self.request.num_tokens - 1 if self.request else 0
        self.send(hints)
        engine.drain()
        engine.clear_gpu()
        return max(-((engine.cached(self.request) - reusable_tokens) // BLOCK), 0)
