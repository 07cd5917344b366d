"""Background work keeps out of the way of the engine's thread."""

import multiprocessing
import os
import threading
from functools import partial

import pytest

from kvresume.connectors.lmcache.places import Folder
from kvresume.connectors.loop import SideLoop
from kvresume.connectors.transfers import rank
from kvresume.connectors.transfers.cores import spare_cores
from tests.rig import layouts
from tests.rig.engine import tokens

CORES = os.sched_getaffinity(0)
several_cores = pytest.mark.skipif(len(CORES) < 2, reason="there is only one core")


def test_scheduler_leaves_it_to_another_thread_to_wake_the_loop():
    side, wakers, calls = SideLoop(), set(), []
    wake = side.loop.call_soon_threadsafe

    def noting(call):
        wakers.add(threading.current_thread().name)
        wake(call)

    side.loop.call_soon_threadsafe = noting
    for index in range(100):
        side.post(partial(calls.append, index))
    side.close()
    assert (calls, wakers) == (list(range(100)), {"kvresume-courier"})


def test_small_checkpoint_is_one_call_to_the_store(start):
    engine = start(layers=layouts.recurrent, blocks=32)
    engine.step()
    store, sizes = engine.transfers().saver.store, []
    write = store.write
    store.write = lambda items: (sizes.append(len(items)), write(items))
    prompt = engine.stored_turn(tokens(40))
    assert len(sizes) == engine.status["saves"]["published"]
    assert min(sizes) > 1
    assert engine.cached(engine.turn(prompt)) == 43


@pytest.mark.parametrize(
    ("num_cores", "direct_io", "threads"),
    [(1, False, 1), (2, False, 1), (64, False, 4), (2, True, 4)],
)
def test_writes_to_the_page_cache_leave_half_of_the_cores(
    tmp_path, monkeypatch, num_cores, direct_io, threads
):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(num_cores)))
    folder = Folder(tmp_path, direct_io=direct_io)
    assert folder.for_saves()._config("w.0")["num_workers"] == threads
    assert folder._config("w.0")["num_workers"] == 4


def report_spare_cores(own_cores, results):
    os.sched_setaffinity(0, own_cores)
    results.put(spare_cores())


@several_cores
@pytest.mark.parametrize("own_cores", [{min(CORES)}, CORES], ids=["bound", "unbound"])
def test_workers_spare_cores_are_the_rest_of_its_engines(own_cores):
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()
    worker = context.Process(target=report_spare_cores, args=(own_cores, results))
    worker.start()
    worker.join(30)
    assert worker.exitcode == 0
    assert results.get() == CORES - own_cores


@several_cores
def test_engine_in_its_callers_process_keeps_to_the_callers_cores():
    os.sched_setaffinity(0, {min(CORES)})
    try:
        assert spare_cores() == set()
    finally:
        os.sched_setaffinity(0, CORES)


@several_cores
def test_copies_and_the_stores_threads_run_on_the_spare_cores(start, monkeypatch):
    monkeypatch.setattr(rank, "spare_cores", lambda: {max(CORES)})
    earlier = set(threading.enumerate())
    engine = start()
    engine.stored_turn(tokens(40))
    adapters = [t for t in set(threading.enumerate()) - earlier if t.name == "l2-adapter-demux"]
    assert adapters
    for thread in (*adapters, *(own._thread for own in engine.transfers().threads)):
        assert os.sched_getaffinity(thread.native_id) == {max(CORES)}
    assert os.sched_getaffinity(0) == CORES
