"""Turns that take time on the rig's clock, so that the engine measures a rate of prefill."""

import itertools

from tests.rig.engine import tokens

ROOMY = {"blocks": 64, "max_model_len": 1024}
"""The options of an engine that can run a prompt which is long enough to be timed."""
_PROMPT_TOKENS = 300
_seeds = itertools.count(10**6)


def timed_turn(engine, prompt, step_seconds=0.25, **options):
    request = engine.add(prompt, **options)
    engine.run_until(request.is_finished, seconds=step_seconds)
    engine.drain()
    return request


def measure_rate(engine, tokens_per_second, num_steps=3):
    for _ in range(num_steps):
        prompt = tokens(_PROMPT_TOKENS, next(_seeds))
        timed_turn(engine, prompt, _PROMPT_TOKENS / tokens_per_second)
