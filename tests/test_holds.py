"""Admission by conversation. The store holds 56 pages, and the pool 64 blocks."""

import pytest

from kvresume.bridge.admission.warm_set import MAX_IDLE_PASSES
from tests.rig.talk import Talk

MEMORY = {"store": "memory"}


def crowd(engine, reply=200):
    """Four warm conversations that fill the room and are due at once. The last is running."""
    talks = [Talk(engine, 18, seed) for seed in range(4)]
    for talk in talks * 2:
        talk.turn()
    request = talks[-1].send(reply=reply)
    engine.run_until(lambda: request.num_output_tokens)
    return talks


def test_cold_conversation_is_held_while_warm_ones_go_ahead(tight, log):
    engine = tight(MEMORY)
    talks = crowd(engine)
    cold, warm = Talk(engine, 18, 9).send(), talks[2].send()
    engine.run_until(warm.is_finished)
    assert cold.num_computed_tokens == 0
    assert [(w["request_id"], w["for"]) for w in engine.status["waiting"]] == [
        (cold.request_id, "warm_set")
    ]
    assert engine.status["decisions"]["hold"] == 1
    assert log.lines("waiting for warm conversations")


def test_hold_ends_when_the_engine_would_idle(tight):
    engine = tight(MEMORY)
    running = crowd(engine, reply=20)[-1].request
    cold = Talk(engine, 18, 9).send()
    engine.run_until(running.is_finished)
    assert cold.num_computed_tokens == 0
    engine.step()
    assert cold.num_computed_tokens > 0


def test_warm_waiter_that_cannot_run_holds_nobody_for_long(tight):
    engine = tight(MEMORY)
    talks = crowd(engine, reply=2)
    engine.drain()
    engine.clear_gpu()
    make_room = engine.hog(64 - 16)
    talks[2].send()
    engine.step(3)
    cold = Talk(engine, 15, 9).send()
    engine.run_until(cold.is_finished, limit=MAX_IDLE_PASSES + 8)
    assert engine.status["decisions"]["hold"] == 1
    make_room()


def test_nobody_is_held_past_max_wait(tight):
    engine = tight(MEMORY | {"max_wait": 1.5})
    running = crowd(engine)[-1].request
    cold = Talk(engine, 18, 9).send()
    engine.run_until(lambda: engine.status["waiting"])
    engine.run_until(lambda: cold.num_computed_tokens, seconds=0.05)
    assert 1 < engine.clock.now <= 1.55
    assert not running.is_finished()


@pytest.mark.parametrize(
    ("settings", "pages", "options"),
    [
        ({"host_memory": "4MiB"}, 18, {}),
        ({"admission": "off"}, 18, {}),
        ({}, 18, {"hints": {"save": False}}),
        ({}, 18, {"priority": -1}),
        ({}, 1, {}),
    ],
    ids=["all fit", "off", "not saved", "urgent", "small"],
)
def test_who_is_not_held(tight, settings, pages, options):
    engine = tight(MEMORY | settings, scheduling_policy="priority", blocks=65)
    crowd(engine)
    engine.run_until(Talk(engine, pages, 9).send(**options).is_finished, limit=8)
    assert engine.status["decisions"]["hold"] == 0


def test_shadow_counts_a_hold_and_makes_none(tight):
    engine = tight(MEMORY | {"admission": "shadow"})
    crowd(engine)
    engine.run_until(Talk(engine, 18, 9).send().is_finished, limit=8)
    assert engine.status["decisions"]["hold"] == 1


def test_nobody_is_held_while_no_conversation_comes_back(tight):
    engine = tight(MEMORY)
    for seed in range(12):
        Talk(engine, 18, seed).send(reply=10 + seed)
    engine.drain()
    assert engine.status["decisions"]["hold"] == 0


def test_nobody_is_held_while_the_gpu_has_room_for_all(tight):
    """The store is less than half of the pool."""
    engine = tight({"store_size": "1MiB"}, blocks=120)
    crowd(engine)
    engine.run_until(Talk(engine, 18, 9).send().is_finished, limit=8)
    assert engine.status["decisions"]["hold"] == 0


def test_short_conversation_does_not_take_the_place_that_a_long_one_waits_for(tight):
    engine = tight(MEMORY)
    crowd(engine)
    engine.run_until(Talk(engine, 3, 8).send().is_finished, limit=8)
    long, short = Talk(engine, 18, 9).send(), Talk(engine, 3, 10).send()
    engine.step(8)
    assert [w["request_id"] for w in engine.status["waiting"]] == [
        long.request_id,
        short.request_id,
    ]


def test_places_rotate_while_others_are_held(tight):
    engine = tight(MEMORY)
    old, *_, running = crowd(engine)
    conversations = engine.side.bridge.conversations

    def doubt_after_a_turn():
        engine.run_until(old.send().is_finished)
        return [*conversations._idle.values()][-1].expect.doubt_seconds

    assert doubt_after_a_turn() == 0
    Talk(engine, 18, 9).send()
    engine.run_until(lambda: engine.status["waiting"])
    assert 0 < doubt_after_a_turn() < doubt_after_a_turn()
    assert not running.request.is_finished()


def test_cold_waiter_does_not_keep_others_from_making_way_for_a_warm_one(tight):
    engine = tight(MEMORY)
    talks = crowd(engine)
    engine.run_until(talks[0].send().is_finished)
    engine.step(6)
    make_room = engine.hog(engine.pool.get_num_free_blocks() - 8)
    Talk(engine, 40, 9).send()
    warm = talks[0].send()
    engine.step(4)
    fairness = engine.side.bridge.admission.fairness
    fronts, holds_back = [], fairness.holds_back
    fairness.holds_back = lambda *a: fronts.append(a[2] and a[2].request.id) or holds_back(*a)
    Talk(engine, 1, 10).send()
    engine.run_until(lambda: fronts)
    make_room()
    assert fronts[0] == warm.request_id


@pytest.mark.parametrize(("blocks", "tail_tokens"), [(120, 0), (40, 2)], ids=["small", "large"])
def test_busy_engine_waits_for_a_tail_only_if_the_store_outlasts_the_pool(
    tight, blocks, tail_tokens
):
    engine = tight(MEMORY, blocks=blocks)
    talk = Talk(engine, 5, 1)
    talk.send()
    engine.drain()
    running = Talk(engine, 2, 2).send(reply=40)
    engine.run_until(lambda: running.num_output_tokens)
    gate = engine.gate(engine.directory, "lookup")
    request = talk.send()
    engine.step(3)
    gate.open()
    engine.run_until(request.is_finished, limit=12)
    assert engine.cached(request) == 64 + tail_tokens
    assert engine.status["recomputed"]["cheaper_to_recompute"] == 2 - tail_tokens
