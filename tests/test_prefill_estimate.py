"""Seconds of prefill saved and lost, on a clock whose steps take a known time."""

import pytest

from tests.rig.engine import tokens
from tests.rig.timed import ROOMY, measure_rate, timed_turn


def test_tokens_from_before_the_first_measurement_count_at_that_one(start):
    engine = start(**ROOMY)
    prompt = engine.stored_turn(tokens(100), session_id="talk")
    prompt[40] = 7
    timed_turn(engine, prompt, session_id="talk")
    assert engine.status["prefill_estimate"] == {
        "saved_seconds": 0,
        "lost_seconds": 0,
        "tokens_per_second": None,
    }
    measure_rate(engine, 100)
    assert engine.status["prefill_estimate"] == pytest.approx(
        {"saved_seconds": 0.32, "lost_seconds": 0.71, "tokens_per_second": 100}
    )


def test_gpu_hits_save_nothing_and_a_new_rate_leaves_earlier_seconds_alone(start):
    engine = start(**ROOMY)
    measure_rate(engine, 100)
    prompt = engine.stored_turn(tokens(97))
    for _ in range(2):  # a restore of 100 tokens, and then a hit on the GPU
        timed_turn(engine, prompt)
    assert engine.status["tokens"]["gpu"] > 0
    restored_tokens = engine.status["tokens"]["host"]
    assert engine.status["prefill_estimate"]["saved_seconds"] == pytest.approx(
        restored_tokens / 100
    )
    measure_rate(engine, 200, num_steps=5)
    timed_turn(engine, engine.stored_turn(tokens(97, seed=1)))
    assert engine.status["prefill_estimate"] == pytest.approx(
        {"saved_seconds": restored_tokens / 100 + 0.5, "lost_seconds": 0, "tokens_per_second": 200}
    )


def test_slow_first_step_does_not_set_the_rate(start):
    engine = start(**ROOMY)
    timed_turn(engine, engine.stored_turn(tokens(97)))
    measure_rate(engine, 1, num_steps=1)
    measure_rate(engine, 100, num_steps=2)
    assert engine.status["prefill_estimate"]["saved_seconds"] == pytest.approx(1)
