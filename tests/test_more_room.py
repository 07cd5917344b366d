"""The estimates of what more room would save, against a rerun of the traffic with that room.

With ``KVRESUME_SEEDS=2`` it runs that many other seeds in every setting. ``-s`` shows the figures.
"""

import heapq
import itertools
import os
import random

import pytest

from kvresume.bridge.explain import more_room
from kvresume.tools.simulator.disk_engine import DiskEngine
from kvresume.tools.simulator.engine import Setup, SimulatedEngine
from kvresume.tools.simulator.world import World
from tests.rig import layouts
from tests.rig.engine import tokens
from tests.rig.talk import Talk
from tests.rig.upkeep import run_store

PAGE_BYTES = 2**20
MORE_SEEDS = range(100, 100 + int(os.environ.get("KVRESUME_SEEDS", "0")))
TIERS = {
    "memory": ("host_memory", "recompute"),
    "store": ("store_size", "recompute"),
    "host": ("host_memory", "store_read"),
}


def serve_agents(engine, seed, num_agents=12, num_turns=100):
    """Each has a pace of its own, and gives way to a new one after 3 to 12 turns."""
    chance, system = random.Random(seed), tokens(64)

    def new_agent(now):
        prompt = system + tokens(chance.randint(200, 500), chance.random())
        return now + chance.uniform(0, 20), prompt, chance.uniform(10, 40), chance.randint(3, 12)

    agents = sorted(new_agent(0) for _ in range(num_agents))
    for number in range(num_turns):
        due, prompt, gap_seconds, turns_left = heapq.heappop(agents)
        engine.idle(max(due - engine.clock.now, 0))
        request = engine.submit(f"r{number}", prompt, 2)
        while engine.has_work:
            engine.step()
        assert engine.scheduler.reset_prefix_cache()
        prompt = [*request.all_token_ids, *tokens(chance.randint(20, 60), chance.random())]
        later = due + gap_seconds * chance.uniform(0.6, 1.4), prompt, gap_seconds, turns_left - 1
        heapq.heappush(agents, later if turns_left > 1 else new_agent(due))
    status = engine.status
    engine.close()
    return status


def run(tier, layers, pages, seed):
    sizes = {
        "memory": {"store_pages": pages},
        "store": {"store_pages": 64, "disk_pages": pages},
        "host": {"store_pages": pages, "disk_pages": 2**16},
    }[tier]
    setup = Setup(200, layers, page_bytes=PAGE_BYTES, max_tokens=2048, **sizes)
    return serve_agents((DiskEngine if setup.disk_pages else SimulatedEngine)(setup, World()), seed)


@pytest.mark.parametrize(
    ("tier", "layers"),
    [*itertools.product(TIERS, [layouts.full, layouts.recurrent][: 1 + bool(MORE_SEEDS)])],
)
def test_estimate_is_near_what_a_rerun_saves(tier, layers):
    setting, kind = TIERS[tier]

    def missed_tokens(status):
        return (
            sum(status["recomputed"].values()) if kind == "recompute" else status["tokens"]["store"]
        )

    ratios = []
    for seed in MORE_SEEDS or [0]:
        status = run(tier, layers, 120 + 60 * (seed % 2), seed)
        sizes = [x for x in status["more_room"] if (x["setting"], x["kind"]) == (setting, kind)]
        assert len(sizes) == len(more_room.FACTORS)
        for size in sizes if MORE_SEEDS else sizes[1:2]:
            rerun = run(tier, layers, size["bytes"] // PAGE_BYTES, seed)
            ratios.append(size["tokens"] / (missed_tokens(status) - missed_tokens(rerun)))
    print(f"\n{tier}, {layers.__name__}: estimate / rerun", *(f"{one:.2f}" for one in ratios))
    least = 0.33 if kind == "store_read" and layers is layouts.recurrent else 0.5  # as documented
    assert least < min(ratios) <= max(ratios) < 1.6


def test_room_is_no_help_against_deletion(start, store):
    engine = start()
    prompt = engine.stored_turn(tokens(100))
    run_store({"store": str(store)}, "delete", "--all")
    engine.turn(prompt)
    assert (engine.status["recomputed"]["evicted_from_store"], engine.status["more_room"]) == (
        103,
        [],
    )


def test_host_memory_is_no_help_to_a_request_that_asks_for_the_store(start):
    talk = Talk(engine := start(), 8, seed=0)
    for _ in range(3):
        talk.turn(hints={"read_from": "store"})
    assert (engine.status["tokens"]["store"] > 0, engine.status["more_room"]) == (True, [])


def test_timelines_that_move_on_give_the_same_estimate(monkeypatch):
    expected = run("memory", layouts.full, 120, seed=0)["more_room"]
    monkeypatch.setattr(more_room, "MAX_ADMISSIONS", 40)
    assert run("memory", layouts.full, 120, seed=0)["more_room"] == expected
