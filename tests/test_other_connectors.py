"""Beside another connector, under vLLM's MultiConnector with its default failure policy."""

import math

import pytest

from tests.rig.config import BLOCK
from tests.rig.engine import tokens
from tests.rig.faults import raises
from tests.rig.other import OtherLoad
from tests.test_checkpoints import manifests


@pytest.fixture(params=[0, 1], ids=["other first", "ours first"])
def engine(start, request):
    return start(other_index=request.param)


def claim_next(engine, load):
    loads = [load]
    engine.other.claim = lambda request: loads.pop() if loads else None
    return load


def test_load_that_the_client_walks_away_from_is_not_stored(engine, store):
    load = claim_next(engine, OtherLoad(69, steps=math.inf, fails=True))
    request = engine.add(tokens(70))
    engine.run_until(lambda: load.request)
    engine.abort(request)
    engine.step(5)
    load.steps = 1
    engine.drain()
    assert manifests(store) == []
    assert engine.cached(engine.turn(tokens(70))) == 0


@pytest.mark.parametrize("steps", [0, 3], ids=["synchronous", "asynchronous"])
def test_finished_load_is_neither_erased_nor_left_unstored(engine, steps):
    claim_next(engine, OtherLoad(4 * BLOCK, steps))
    request = engine.turn(tokens(70))
    assert engine.cached(request) == 4 * BLOCK
    engine.clear_gpu()
    assert engine.cached(engine.turn([*request.all_token_ids, 1])) == 73


def test_tail_that_another_connector_began_is_not_stored(engine):
    engine.stored_turn(tokens(200, seed=1))
    claim_next(engine, OtherLoad(69))
    assert engine.cached(engine.turn(engine.stored_turn(tokens(70)))) == 4 * BLOCK


def test_failed_load_is_computed_and_counted_once(engine):
    claim_next(engine, OtherLoad(69, fails=True))
    assert engine.cached(engine.turn(tokens(70))) == 0
    status = engine.status
    assert (status["other_connector_tokens"], status["tokens"]["new"]) == (69, 1)
    assert (status["preempted_tokens"], sum(status["recomputed"].values())) == (69, 0)


def test_step_whose_synchronous_load_failed_is_not_stored(engine):
    claim_next(engine, OtherLoad(4 * BLOCK, steps=0, fails=True))
    engine.saved_pages.checks_tokens = False
    prompt = engine.stored_turn(tokens(70))
    assert engine.status["saves"]["other_load_failed"] == 1
    assert engine.cached(engine.turn(prompt)) == 73


def test_restore_that_fails_does_not_fail_its_request(engine):
    prompt = engine.stored_turn(tokens(70))
    engine.transfers().loader._lane.load = raises(OSError("injected"))
    assert engine.cached(engine.turn(prompt)) == 0


def test_reset_that_its_load_makes_vllm_refuse_sets_the_store_aside(engine, log):
    prompt = engine.stored_turn(tokens(70))
    load = claim_next(engine, OtherLoad(32, steps=math.inf))
    engine.add(tokens(40, seed=1))
    engine.run_until(lambda: load.request)
    with pytest.raises(RuntimeError, match="Failed to reset"):
        engine.scheduler.reset_prefix_cache(reset_running_requests=True, reset_connector=True)
    assert log.warnings("a cache reset was refused")
    load.steps = 1
    engine.drain()
    assert engine.cached(engine.turn(prompt)) == 0
    engine.clear_gpu()
    assert engine.cached(engine.turn(prompt)) == 73
