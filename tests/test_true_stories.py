"""Explanations of generated traffic, against its true story.

With ``KVRESUME_SEEDS=4`` it plays that many other seeds in every setting. ``-s`` shows the figures.
"""

import copy
import itertools
import os

import pytest

from kvresume.tools.simulator.engine import Setup, SimulatedEngine
from kvresume.tools.simulator.world import World
from tests.rig import layouts
from tests.rig.chat import END
from tests.rig.oracle import Verdict, judge
from tests.rig.stories import Ids, Story, play

MORE_SEEDS = range(200, 200 + int(os.environ.get("KVRESUME_SEEDS", "0")))
STORE_PAGES = {"full": 100, "window": 160, "recurrent": 160}
"""For about three of the six live conversations."""
AMPLE_PAGES = 2**20
SETTINGS = [*(itertools.product if MORE_SEEDS else zip)(Ids, STORE_PAGES)]


def simulate(turns, kind, store_pages, stop_tokens=(END,)):
    setup = Setup(512, getattr(layouts, kind), store_pages=store_pages, max_tokens=2048)
    engine = SimulatedEngine(setup, World())
    results = play(engine, turns, stop_tokens)
    engine.close()
    return results


@pytest.mark.parametrize(("ids", "kind"), SETTINGS)
def test_explanations_are_true(ids, kind):
    verdict = Verdict()
    for seed in MORE_SEEDS or [int(ids is not Ids.SHARED)]:
        turns = list(Story(f"{seed} {ids} {kind}", ids).turns(50))
        stop_tokens = [END] * (seed % 2)  # without one, the template is known only by its habits
        tight, ample = (
            simulate(turns, kind, pages, stop_tokens) for pages in (STORE_PAGES[kind], AMPLE_PAGES)
        )
        judge(turns, tight, ample, verdict, kind, name=f"seed {seed}")
    print(f"\n{ids} ids, {kind}: {verdict}", *verdict.faults, sep="\n")
    assert {"new", "evicted", "history_rewritten", "reply_rewritten"} <= verdict.labels.keys()
    if ids is Ids.NONE:
        assert (verdict.wrong_blames, verdict.false_statements) == (0, 0)
        assert verdict.wrong_tokens <= 0.01 * verdict.tokens
    else:
        assert verdict.faults == []


def test_explanations_are_true_with_real_workers_and_false_ones_are_caught(tight):
    turns = list(Story(3, Ids.OWN, num_agents=4, max_tokens=500).turns(14))
    results, ample = play(tight({"store": "memory"}), turns), simulate(turns, "full", AMPLE_PAGES)

    def judged(results):
        judge(turns, results, ample, verdict := Verdict(), "full")
        return verdict

    assert (judged(results).faults, judged(results).labels["evicted"] > 0) == ([], True)
    for field, value in (("reason", "other_namespace"), ("compared_with", None), ("end", 0)):
        for index in (at for at, one in enumerate(results) if one.explanation["recomputed"]):
            falsified = copy.deepcopy(results)
            span = falsified[index].explanation["recomputed"][0]
            is_changed, span[field] = span[field] != value, value
            assert judged(falsified).wrong_turns == is_changed
