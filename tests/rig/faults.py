"""Ways to hold up or break a real call."""

import itertools
import threading


class Gate:
    """Holds a background thread at a method until it is opened."""

    def __init__(self, owner, name, after_calls=0):
        self.blocked_thread = None
        self._open = threading.Event()
        method, calls = getattr(owner, name), itertools.count()

        def gated(*arguments, **options):
            if next(calls) >= after_calls and not self._open.is_set():
                self.blocked_thread = threading.current_thread()
                assert self._open.wait(60)
            return method(*arguments, **options)

        setattr(owner, name, gated)

    def open(self):
        self.blocked_thread = None
        self._open.set()


def set_aside(engine):
    engine.step()
    return {tier: cause for tier, cause in engine.status["store"]["set_aside"].items() if cause}


def raises(error):
    def fail(*_, **__):
        raise error

    return fail
