"""Finds the number of agents at which the 90th percentile of time to first token passes a limit."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from kvresume.tools.sizing import MAX_AGENTS, Arm, Outcome, Plan

FIRST_GUESS_AGENTS = 8
ADDED_DISK_RATIO = 8
"""The disk that is tried where a plan has none, over its host memory."""
Simulate = Callable[[Plan, Arm], Outcome]


@dataclass
class Curve:
    """One arm on one machine."""

    arm: Arm
    runs: dict[int, Outcome] = field(default_factory=dict)
    """By the number of agents."""
    agents: dict[float, int] = field(default_factory=dict)
    """By limit in seconds: the most agents that were served within it."""


@dataclass(frozen=True)
class Machine:
    name: str
    host_memory_bytes: int
    disk_bytes: int
    curves: list[Curve]


def compare_machines(
    plan: Plan, arms: Sequence[Arm], limits_seconds: Sequence[float], simulate: Simulate
) -> list[Machine]:
    """The planned machine, then with more memory, then with a disk or a larger one."""
    machines, guess = [], FIRST_GUESS_AGENTS
    for name, variant in _variants(plan):
        curves = []
        for arm in filter(variant.supports, arms):
            curves.append(search(variant, arm, limits_seconds, simulate, guess))
            guess = min(curves[-1].agents.values())
        sizes = (n * plan.bytes_per_token for n in (variant.host_tokens, variant.disk_tokens))
        machines += [Machine(name, next(sizes), next(sizes), curves)] if curves else []
    return machines


def search(
    plan: Plan,
    arm: Arm,
    limits_seconds: Sequence[float],
    simulate: Simulate,
    guess: int = FIRST_GUESS_AGENTS,
) -> Curve:
    """An answer of n was within its limit, as was every run with fewer agents, and n + 1 wasn't."""
    curve = Curve(arm)
    for limit_seconds in sorted(limits_seconds):
        step = max(guess // 8, 1)
        while True:
            late = (n for n, run in curve.runs.items() if run.ttft_seconds.p90 > limit_seconds)
            high = min(late, default=MAX_AGENTS + 1)
            low = max((n for n in curve.runs if n < high), default=0)
            if high - low == 1:
                break
            if not curve.runs:
                agents = max(guess, 1)
            elif low and high <= MAX_AGENTS:
                agents = (low + high) // 2
            else:
                agents = min(low + step, MAX_AGENTS) if low else max(high - step, 1)
                step *= 2
            curve.runs[agents] = simulate(replace(plan, agents=agents), arm)
        curve.agents[limit_seconds] = low
    curve.runs = dict(sorted(curve.runs.items()))
    return curve


def _variants(plan: Plan) -> Iterator[tuple[str, Plan]]:
    yield "as given", plan
    yield "twice the memory", replace(plan, host_tokens=2 * plan.host_tokens)
    if plan.disk_tokens:
        yield "twice the disk", replace(plan, disk_tokens=2 * plan.disk_tokens)
    else:
        yield "with a disk", replace(plan, disk_tokens=ADDED_DISK_RATIO * plan.host_tokens)
