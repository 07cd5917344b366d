"""Checks the targets for the default settings, in the simulator. Every figure is simulated."""

import argparse
import functools
from dataclasses import replace
from pathlib import Path

from kvresume.tools.capacity.search import FIRST_GUESS_AGENTS, search
from kvresume.tools.simulator.compare import simulate
from kvresume.tools.sizing import Arm, Plan, live_tokens
from kvresume.tools.traces import TraceError, shorter_than
from kvresume.tools.traces.files import load_traces
from kvresume.tools.traces.generator import generate

MAX_TOKENS = 200_000
OVERFLOW_TARGETS = {1.8: (3.0, 0.88), 3.7: (2.0, 0.65)}
"""By overflow: turns over LRU's, and reuse."""
LIMITS_SECONDS = 5, 15
PEERS = Arm.VLLM_LRU, Arm.VLLM_ARC
MIN_SHARE_OF_ALONE = 0.98


def check(text, is_met):
    print(f"  {text}: {'met' if is_met else 'MISSED'}", flush=True)
    return is_met


def overflow(options, plan, traces, run):
    """48 agents that outgrow host memory, against LRU."""
    for ratio in options.overflows:
        min_gain, min_reuse = OVERFLOW_TARGETS[ratio]
        short = replace(plan, host_tokens=int(live_tokens(traces, plan.agents) / ratio))
        ours, lru = run(short, Arm.KVRESUME), run(short, Arm.LRU)
        print(f"overflow {ratio}: {ours.turns_per_hour:.0f} and {lru.turns_per_hour:.0f} turns/h")
        gain, reuse = ours.turns_per_hour / lru.turns_per_hour, ours.reuse or 0
        wait, lru_wait = ours.worst_wait_seconds, lru.worst_wait_seconds
        change = ours.mean_prompt_tokens / lru.mean_prompt_tokens - 1
        yield check(f"turns over LRU's {gain:.2f}, at least {min_gain}", gain >= min_gain)
        yield check(f"reuse {reuse:.3f}, at least {min_reuse}", reuse >= min_reuse)
        yield check(f"worst wait {wait:.0f} s, at most LRU's {lru_wait:.0f} s", wait <= lru_wait)
        yield check(f"mean prompt {change:+.1%} from LRU's, within 5%", abs(change) <= 0.05)


def capacity(options, plan, traces, run):
    """Agents served within a limit, against the better policy of vLLM's connector."""
    guess = FIRST_GUESS_AGENTS
    for host_gib in options.host_gib:
        for disk_gib in options.disk_gib:
            host, disk = (int(gib * 2**30) // plan.bytes_per_token for gib in (host_gib, disk_gib))
            machine, served = replace(plan, host_tokens=host, disk_tokens=disk), {}
            for arm in (*PEERS, Arm.KVRESUME):
                served[arm] = search(machine, arm, LIMITS_SECONDS, run, guess).agents
                guess = min(served[arm].values())
            print(f"{host_gib:g} GiB of host memory, {disk_gib:g} GiB of disk")
            for limit in LIMITS_SECONDS:
                ours, peers = served[Arm.KVRESUME][limit], [served[arm][limit] for arm in PEERS]
                ratio = f"{ours / max(peers):.2f}" if max(peers) else "n/a"
                text = f"{ours} agents within {limit} s, against LRU {peers[0]} and ARC {peers[1]}"
                yield check(f"{text}, ratio {ratio}", ours >= max(peers))


def sweep(options, plan, traces, run):
    """Throughput against vLLM alone. Over a disk, host memory is a tenth of the pool."""
    plan = replace(plan, host_tokens=plan.gpu_tokens // 10)
    for agents in options.agents:
        base = replace(plan, agents=agents)
        alone = run(base, Arm.VLLM_ALONE)
        print(f"{agents} agents: {alone.turns_per_hour:.0f} turns/h with vLLM alone")
        for pools in options.pools:
            for store in options.stores:
                size = {"memory": "host_tokens", "disk": "disk_tokens"}[store]
                ours = run(replace(base, **{size: int(pools * plan.gpu_tokens)}), Arm.KVRESUME)
                share = ours.turns_per_hour / alone.turns_per_hour
                prompts = ours.mean_prompt_tokens / alone.mean_prompt_tokens
                yield check(
                    f"{store} of {pools:g} pools: {share:.3f} of that, at least "
                    f"{MIN_SHARE_OF_ALONE} (mean prompt {prompts:.3f}, {ours.held_turns} held)",
                    share >= MIN_SHARE_OF_ALONE,
                )


ITEMS = {"overflow": (overflow, Plan.turns), "capacity": (capacity, 600), "sweep": (sweep, 400)}
"""Each with the turns that a run measures."""


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("item", nargs="?", choices=ITEMS, help="default: all")
    add("--traces", type=Path, help="default: made-up ones")
    add("--turns", type=int, help="to measure in each run")
    add("--seed", type=int, default=0)
    add("--max-wait", type=float, help="default: the setting's")
    add("--verbose", action="store_true", help="print each run")
    add("--overflows", type=float, nargs="+", choices=OVERFLOW_TARGETS, default=OVERFLOW_TARGETS)
    add("--host-gib", type=float, nargs="+", default=[64, 128], help="for capacity")
    add("--disk-gib", type=float, nargs="+", default=[0, 1024], help="for capacity")
    add("--agents", type=int, nargs="+", default=[4, 8, 16, 32, 64], help="for the sweep")
    add("--pools", type=float, nargs="+", default=[0.1, 0.5, 1, 3, 10], help="the sweep's stores")
    add("--stores", nargs="+", choices=["memory", "disk"], default=["memory", "disk"])
    return parser.parse_args()


def main():
    options = parse()
    try:
        found = load_traces(options.traces) if options.traces else generate(100, MAX_TOKENS, 0)
        traces = shorter_than(found, MAX_TOKENS)
    except TraceError as error:
        raise SystemExit(error) from None

    @functools.cache
    def run(plan, arm):
        outcome = simulate(plan, traces, arm, lambda: None)
        if options.verbose:
            print(f"    {arm}, {plan.agents} agents: {outcome}", flush=True)
        return outcome

    results = []
    for name in [options.item] if options.item else ITEMS:
        item, turns = ITEMS[name]
        print(f"== {name}, simulated on {len(traces)} conversations. {item.__doc__}", flush=True)
        plan = Plan(0, turns=options.turns or turns, seed=options.seed)
        results += item(options, replace(plan, max_wait_seconds=options.max_wait), traces, run)
    print(f"{sum(results)} of {len(results)} met")
    raise SystemExit(not all(results))


if __name__ == "__main__":
    main()
