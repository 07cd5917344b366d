"""Where a CPU worker's background threads run."""

import multiprocessing
import os


def spare_cores() -> set[int]:
    """The engine's cores that the calling thread isn't bound to. Unbound, it has none.

    vLLM binds a CPU worker's thread to the cores that it computes on, or to the first of them, and
    keeps one more for a connector. New threads would inherit the binding, and hold up each step.
    """
    engine = multiprocessing.parent_process()
    if engine is None or engine.pid is None:  # any other parent may have cores that aren't ours
        return set()
    return os.sched_getaffinity(engine.pid) - os.sched_getaffinity(0)
