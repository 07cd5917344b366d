"""With `max_wait: auto`, a request is held for about as long as LRU would have made it wait."""

import pytest

from kvresume.bridge.admission import wait_limit
from kvresume.bridge.admission.wait_limit import MIN_WAIT_SECONDS, Load, lru_wait_seconds
from kvresume.bridge.costs import EngineCosts
from kvresume.settings import parse_settings
from kvresume.tools.simulator.compare import simulate
from kvresume.tools.sizing import Arm, Plan, live_tokens
from kvresume.tools.traces.generator import generate


@pytest.mark.parametrize(
    ("count", "room_blocks", "expected_seconds"),
    [
        (4, 1000, 0),  # the engine is idle at times
        (40, 4001, 68),  # all fit: 39 other turns of 2 s, less the gap
        (40, 3999, 380),  # each is evicted just before its turn
    ],
)
def test_wait_of_equal_conversations(count, room_blocks, expected_seconds):
    loads = [Load(gap_seconds=10, blocks=100, prefill_seconds=8)] * count
    assert lru_wait_seconds(loads, room_blocks, 2) == pytest.approx(expected_seconds, abs=1)


def test_slow_conversations_that_overflow_leave_the_quick_ones_warm():
    quick, slow = Load(10, 100, 8), Load(3000, 100, 8)
    assert lru_wait_seconds([quick] * 4 + [slow] * 100, 1000, 2) == 0


def test_prefill_rate_is_that_of_the_median_token():
    costs, now = EngineCosts(), 0
    for num_tokens, seconds in [(8000, 30), (8000, 0.5), (8000, 0.5), (300, 0.1), (9, 0.1), (0, 9)]:
        costs.step_began(num_tokens, now)
        now += seconds
    costs.step_began(0, now)
    assert costs.prefill_seconds(16_000) == pytest.approx(1)
    assert costs.prompt_seconds == pytest.approx(31.2)


@pytest.mark.parametrize("typed", ["auto", " Auto ", "'AUTO'"])
def test_auto_is_the_default(typed):
    assert parse_settings({"max_wait": typed}).max_wait == parse_settings({}).max_wait == "auto"


def test_limit_is_a_minute_until_the_engine_is_overloaded(start):
    assert start().status["max_wait_seconds"] == MIN_WAIT_SECONDS
    assert start({"max_wait": 7}).status["max_wait_seconds"] == 7


@pytest.mark.slow
@pytest.mark.any_release
def test_simulated_overload_gains_from_waits_that_lru_would_have_had_too(monkeypatch):
    traces, estimates = generate(30, 40_000, seed=0), []

    def estimate(*arguments):
        estimates.append(lru_wait_seconds(*arguments))
        return estimates[-1]

    monkeypatch.setattr(wait_limit, "lru_wait_seconds", estimate)

    def run(arm, **options):
        host_tokens = live_tokens(traces, 20) // 3
        machine = {"gpu_tokens": 100_000, "prefill_tokens_per_second": 2000}
        return simulate(Plan(host_tokens, 20, turns=200, **machine | options), traces, arm, int)

    lru, auto = run(Arm.LRU), run(Arm.KVRESUME)
    minute = run(Arm.KVRESUME, max_wait_seconds=60)
    assert sorted(estimates)[len(estimates) // 2] == pytest.approx(lru.ttft_seconds.p50, rel=0.2)
    assert 2 * MIN_WAIT_SECONDS < auto.worst_wait_seconds <= lru.worst_wait_seconds
    assert auto.turns_per_hour > 1.15 * minute.turns_per_hour
