"""Seeded agents on the real scheduler. The rig checks each page read, and for leaks at the end.

A seed fixes the workload, and not how the background threads interleave with it.
"""

import random

import pytest

from tests.rig import layouts
from tests.rig.engine import tokens


@pytest.mark.parametrize("asynchronous", [False, True])
def test_agents_that_outgrow_the_pool_reuse_every_token(start, asynchronous):
    engine = start(blocks=24, asynchronous=asynchronous)
    running = {engine.add(tokens(100, seed), reply=3): 1 for seed in range(8)}
    reusable = {}
    while running:
        engine.step(seconds=0.02)
        for request in [request for request in running if request.is_finished()]:
            if (turn := running.pop(request)) < 4:
                following = engine.add([*request.all_token_ids, *tokens(13, turn)], reply=3)
                running[following], reusable[following] = turn + 1, request.num_tokens - 1
    assert len(reusable) == 24
    assert {request: engine.cached(request) for request in reusable} == reusable
    assert engine.status["waits"] > 0


@pytest.mark.parametrize("seed", range(4))
def test_aborts_branches_evictions_and_damage(start, store, seed):
    chance = random.Random(seed)
    settings = chance.choice(
        [{"store_size": "2MiB"}, {"host_mode": "buffer"}, {"store": "memory"}, {"max_wait": 1}]
    )
    layers = [layouts.full, layouts.window, layouts.recurrent, layouts.mixture][seed]
    # Left to itself, vLLM can deadlock on the loads of a hybrid.
    admission = chance.choice(["on", "shadow", "off"]) if layers is layouts.full else "on"
    engine = start(
        settings | {"admission": admission},
        layers=layers,
        # vLLM starts only with room for a request of the model's length, in every group.
        blocks=chance.choice([16, 24]) * [1, 3, 2, 3][seed],
        ranks=chance.choice([1, 2]),
        asynchronous=chance.random() < 0.5,
        max_num_batched_tokens=chance.choice([64, 512]),
        scheduling_policy=chance.choice(["fcfs", "priority"]),
    )
    histories, live, ran_tokens = [tokens(40, seed)], [], 0
    for _ in range(300):
        if len(live) < 6 and chance.random() < 0.4:
            history = chance.choice(histories[-8:])
            kept = history if chance.random() < 0.7 else history[: chance.randrange(len(history))]
            prompt = (kept if len(kept) < 180 else []) + tokens(
                chance.randint(1, 40), chance.random()
            )
            live.append(engine.add(prompt, chance.randint(1, 20), priority=chance.randrange(3)))
        if live and chance.random() < 0.05:
            engine.abort(chance.choice(live))
        if chance.random() < 0.03 and (files := sorted(store.glob("pages/*.data"))):
            # Which files exist depends on the threads' timing, so it mustn't steer ``chance``.
            random.Random(len(files)).choice(files).unlink(missing_ok=True)
        # A step that doesn't let the background threads finish sees their answers late.
        engine.step(seconds=chance.choice([0.01, 0.01, 0.5]), settle=chance.random() < 0.7)
        for request in [request for request in live if request.is_finished()]:
            live.remove(request)
            histories.append(list(request.all_token_ids))
            ran_tokens += request.num_prompt_tokens * bool(
                engine.model.computed[request.request_id]
            )
    engine.drain()
    status = engine.status
    assert status["restores"] > 0
    ran_tokens += sum(request.num_prompt_tokens for request in live)
    assert sum(status["tokens"].values()) + sum(status["recomputed"].values()) == ran_tokens
