"""Arms that take turns, and their medians."""

import statistics
import time


def seconds(action):
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def alternate(arms, rounds):
    """Each arm's results, after a round that isn't counted."""
    results = [[arm() for arm in arms] for _ in range(rounds + 1)]
    return list(zip(*results[1:], strict=True))


def spread(values, digits=2):
    low, middle, high = min(values), statistics.median(values), max(values)
    return f"{middle:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def ratio(dividends, divisors):
    """Round by round."""
    return spread([one / other for one, other in zip(dividends, divisors, strict=True)])


def require(condition, otherwise):
    if not condition:
        raise SystemExit(f"INVALID: {otherwise}")
