"""Does kvresume cost steps when the pool has room for all agents, and the store doesn't?

Both arms get the same prompts and gaps, and their steps are padded to the same pace. Which requests
share a step still depends on timing, so the verdict is on the sum of all runs, with its error.
"""

import argparse
import asyncio
import dataclasses
import json
import math
import random
import statistics
from functools import partial

from e2e.models import FULL
from kvresume.bridge.accounting import Mechanism
from kvresume.tools import launch
from kvresume.tools.bench.agents import TokenAgent, Workload
from kvresume.tools.bench.driver import all_of, take_turn
from kvresume.tools.bench.report import reuse_of
from kvresume.tools.client import connect
from perf import engines
from perf.figures import require
from perf.usage import EMPTY_STEPS, LATE_SECONDS, MODEL_STEPS

AGENTS = 16
GAP_SECONDS = (0.5, 1.5)
POOL_BLOCKS = 240
MAX_STEPS_RATIO = 1.02
MAX_LATE_SHARE = 0.02
ALONE, OURS = "vLLM alone", "kvresume"
HELD = "requests held back"


async def agents_with_gaps(url, seed):
    load = Workload(seed, agents=AGENTS)
    async with connect(url, None, 600) as client:

        async def converse(index):
            agent, gaps, turns = TokenAgent(load, index), random.Random(f"gaps {seed} {index}"), []
            for _ in range(load.turns):
                await asyncio.sleep(gaps.uniform(*GAP_SECONDS))
                turns.append(await take_turn(client, agent, "tiny", load.reply_tokens))
            return turns

        by_agent = await all_of([converse(index) for index in range(load.agents)])
    later = [turn for turns in by_agent for turn in turns[1:]]
    return {
        "reuse": reuse_of(later),
        "mean seconds of a later turn": statistics.fmean(turn.seconds for turn in later),
    }


def count_held(status_port):
    status = json.loads(launch.fetch(f"http://127.0.0.1:{status_port}/status"))
    require(status["enabled"], "checkpoints are off")
    return {HELD: status["decisions"].get(Mechanism.HOLD, 0)}


def ratio_of_sums(ours, theirs):
    """With its standard error, from how the pairs of runs scatter around it."""
    ratio = sum(ours) / sum(theirs)
    residuals = [one - ratio * other for one, other in zip(ours, theirs, strict=True)]
    return ratio, statistics.stdev(residuals) * math.sqrt(len(ours)) / sum(theirs)


def verdicts(results):
    """Yields a line for each target, and one for the steps in which the model doesn't run."""
    held, steps, empty, late, seconds = (
        results[f"{figure}, {agents_with_gaps.__name__}"]
        for figure in (HELD, MODEL_STEPS, EMPTY_STEPS, LATE_SECONDS, "seconds")
    )
    yield f"{HELD}: {sum(held[OURS]):.0f}, target 0: {'MISSED' if any(held[OURS]) else 'met'}"
    ratio, error = ratio_of_sums(steps[OURS], steps[ALONE])
    verdict = "met" if ratio <= MAX_STEPS_RATIO else "MISSED"
    if any(sum(late[arm]) > MAX_LATE_SHARE * sum(seconds[arm]) for arm in (OURS, ALONE)):
        verdict += ", but the machine was too busy to keep the pace"
    elif abs(ratio - MAX_STEPS_RATIO) < 2 * error:
        verdict += ", within the noise"
    yield (
        f"{MODEL_STEPS}: {sum(steps[OURS]):,.0f} against {sum(steps[ALONE]):,.0f}, "
        f"{ratio:.3f} ± {error:.3f} times {ALONE}, target {MAX_STEPS_RATIO}: {verdict}"
    )
    yield f"{EMPTY_STEPS}: {sum(empty[OURS]):,.0f} against {sum(empty[ALONE]):,.0f}"


def main():
    parser = argparse.ArgumentParser(prog="python -m perf.steps", description=__doc__)
    parser.add_argument("--rounds", type=int, default=2, help="each starts fresh engines")
    parser.add_argument("--runs", type=int, default=8, help="of each arm in a round")
    parser.add_argument("--unpaced", action="store_true", help="don't pad the steps")
    options = parser.parse_args()
    if options.rounds < 1 or options.runs < 2:
        parser.error("a standard error needs a round of two runs")
    status_port = launch.free_port()
    ours = partial(engines.kvresume, host_mib=20, store_size="24MiB", status_port=status_port)
    case = engines.Case(
        dataclasses.replace(FULL, pool_blocks=POOL_BLOCKS),
        [agents_with_gaps],
        {ALONE: engines.alone, OURS: ours},
        runs=options.runs,
        counters={OURS: partial(count_held, status_port)},
        is_paced=not options.unpaced,
        rotates_arms=False,
    )
    results = engines.compare(case, options.rounds)
    engines.show(results)
    print(*verdicts(results), sep="\n")


if __name__ == "__main__":
    main()
