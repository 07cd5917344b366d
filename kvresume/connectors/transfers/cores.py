"""Where a CPU worker's background threads run."""

import multiprocessing
import os

_BINDINGS = {"OMP_PLACES", "KMP_AFFINITY", "GOMP_CPU_AFFINITY"}
"""vLLM sets one of these for a worker that it binds. Any other limit is the user's."""


def spare_cores() -> set[int]:
    """The engine's cores that the calling thread isn't bound to. Unbound, it has none.

    vLLM binds a CPU worker's thread to the cores that it computes on, or to the first of them, and
    keeps one more for a connector. New threads would inherit the binding, and hold up each step.
    Other threads may compute on some of these cores, so it is left to the kernel to find idle ones.
    """
    engine = multiprocessing.parent_process()
    if not (engine and engine.pid and _BINDINGS & os.environ.keys()):
        return set()
    return os.sched_getaffinity(engine.pid) - os.sched_getaffinity(0)
