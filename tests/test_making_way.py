"""Requests that have passed a waiter don't keep it out for long."""

import pytest

from tests.rig.config import BLOCK
from tests.rig.engine import tokens
from tests.test_queue import decisions, started

POOL = {"blocks": 32, "max_model_len": 512}


def add(engine, num_blocks, seed, **fields):
    """It needs exactly that many blocks, and runs for 30 steps."""
    request = engine.add(tokens(num_blocks * BLOCK - 30, seed), reply=30, **fields)
    engine.step(2)
    return request


def passed_waiter(engine, *, restored=False):
    """Of 32 blocks it needs 20, and a request that passed it has 8. A hog has 14 more."""
    if restored:
        engine.stored_turn(tokens(15 * BLOCK, seed=1))
    make_room = engine.hog(14)
    large = add(engine, 20, seed=1, priority=1)
    assert started(add(engine, 8, seed=2, priority=1))
    assert not started(large)
    return large, make_room


def kept_out_by_passers(engine, **options):
    large, make_room = passed_waiter(engine, **options)
    assert started(add(engine, 6, seed=3, priority=1))
    make_room()
    return large


@pytest.mark.parametrize("restored", [False, True])
def test_passers_stop_when_they_would_keep_the_waiter_out(start, restored):
    engine = start(**POOL)
    large = kept_out_by_passers(engine, restored=restored)
    engine.step(seconds=5)
    small = add(engine, 3, seed=4)
    assert [started(large), started(small)] == [False, False]
    engine.step(seconds=31)  # the reminder in the log keeps the reason
    detail = engine.status["waiting"][1]["detail"]
    assert detail.endswith(f"{large.request_id!r} goes first, as it is past make_way_after")
    assert decisions(engine)["make_way"] == 1
    for seed in range(5, 20):  # one for every two steps would keep it out until max_wait
        add(engine, 3, seed)
    assert started(large)
    engine.drain()
    assert engine.restored[large.request_id] == restored * 15 * BLOCK
    assert small.num_output_tokens == 30


@pytest.mark.parametrize(("settings", "seconds"), [({}, 4), ({"make_way_after": 60}, 59)])
def test_nobody_makes_way_before_it_is_time(start, settings, seconds):
    engine = start(settings, **POOL)
    kept_out_by_passers(engine)
    engine.step(seconds=seconds)
    assert started(add(engine, 3, seed=4))


def test_passers_may_take_what_the_waiter_leaves_of_the_pool(start):
    """It leaves 12 blocks, and they have 8."""
    engine = start(**POOL)
    _, make_room = passed_waiter(engine)
    engine.step(seconds=5)
    later = [engine.add(tokens(n * BLOCK - 30, seed=n), reply=30) for n in (5, 4, 3)]
    engine.step(2)
    assert [started(request) for request in later] == [False, True, False]
    make_room()


def test_room_is_kept_while_an_ended_passers_save_pins_its_blocks(start):
    engine = start(**POOL, enable_prefix_caching=False)  # so it pins them all
    make_room = engine.hog(14)
    large, passer = add(engine, 20, seed=1), add(engine, 14, seed=2)
    make_room()
    engine.step(seconds=5)
    small = [add(engine, 3, seed) for seed in range(3, 9)]
    engine.run_until(
        lambda: not (engine.status["saves_pending"] or engine.side.bridge._questions.askers)
    )
    planning = engine.gate(engine.directory, "plan")
    engine.run_until(passer.is_finished)
    engine.step(2)
    assert [started(one) for one in (large, *small)] == [False, *[True] * 4, False, False]
    planning.open()
    engine.step(4)
    assert started(large)


def test_nobody_makes_way_for_a_waiter_that_would_share_little_of_the_pool(start):
    engine = start(**POOL)
    make_room = engine.hog(8)
    add(engine, 25, seed=1)
    assert started(add(engine, 8, seed=2))
    make_room()
    engine.step(seconds=50)
    assert started(add(engine, 3, seed=3))


def test_more_urgent_request_does_not_make_way(start):
    engine = start(scheduling_policy="priority", **POOL)
    kept_out_by_passers(engine)
    engine.step(seconds=5)
    assert not started(add(engine, 3, seed=4, priority=1))
    assert started(add(engine, 3, seed=5, priority=0))


def test_room_is_used_again_when_the_waiter_is_aborted(start):
    engine = start(**POOL)
    large = kept_out_by_passers(engine)
    engine.step(seconds=5)
    small = add(engine, 3, seed=4)
    assert not started(small)
    engine.abort(large)
    engine.step(2)
    assert started(small)


class FirstComeFirstServed:
    """A fairness policy with no backfill."""

    def __init__(self, queue):
        self._queue = queue

    def overdue_waiter(self, restore, now):
        first = next((one for one in self._queue.since if one.lacks_room), restore)
        return None if first is restore else first

    def holds_back(self, restore, capacity, front, now):
        return None

    def would_hold(self, restore, now):
        return False

    def found_room(self, restore, *, has_blocks):
        pass

    def invalidate(self):
        pass

    def end_pass(self, *, is_idle):
        return False


@pytest.mark.parametrize("replaced", [False, True])
def test_fairness_policy_can_be_replaced(start, replaced):
    engine = start()
    if replaced:
        engine.side.bridge.admission.fairness = FirstComeFirstServed(engine.side.bridge.queue)
    make_room = engine.hog(12)
    large, small = engine.add(tokens(100)), engine.add(tokens(20, seed=1))
    engine.step(10)
    assert (large.is_finished(), small.is_finished()) == (False, not replaced)
    make_room()
    engine.drain()
    assert (large.is_finished(), small.is_finished()) == (True, True)
