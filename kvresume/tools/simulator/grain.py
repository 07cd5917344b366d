"""Lets one token id stand for several tokens, the *grain*, which makes a run far quicker.

Most of a run's time goes into copying and hashing prompts, and into their blocks. Pools, chunks
and rates are divided by the grain. Time isn't: a reply still takes a step for each real token.
"""

import statistics
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from unittest import mock

from kvresume.tools.sizing import Plan
from kvresume.tools.traces import Trace

GRAINS = 64, 32, 16, 8, 4, 2
MIN_BLOCK_IDS = 16
MIN_BLOCKS = 64
"""In the mean prompt and in host memory, so that rounding to blocks changes little."""
_THRESHOLDS = "MIN_PREFILL_TOKENS", "REPLY_TOKENS"
"""The connector's token counts that bear on admission. Its others are about chat templates."""


def block_ids(block_tokens: int, grain: int) -> int:
    """How many ids a simulated block has."""
    return max(block_tokens // grain, min(block_tokens, MIN_BLOCK_IDS))


def choose_grain(plan: Plan, traces: Sequence[Trace]) -> int:
    mean_tokens = statistics.fmean(r.prompt_tokens for t in traces for r in t.all_requests())
    spare_tokens = plan.gpu_tokens - max(trace.peak_tokens for trace in traces)
    max_block_tokens = min(min(mean_tokens, plan.host_tokens) / MIN_BLOCKS, spare_tokens / 2)
    for grain in () if plan.exact else GRAINS:
        if grain * block_ids(plan.block_tokens, grain) <= max_block_tokens:
            return grain
    return 1


@contextmanager
def scaled_thresholds(grain: int) -> Iterator[None]:
    """The connector counts ids, so its thresholds must shrink to mean the same tokens."""
    with ExitStack() as stack:
        for name, module in list(sys.modules.items()):
            if name.startswith(("kvresume.bridge.", "kvresume.connectors.")):
                for threshold in vars(module).keys() & _THRESHOLDS:
                    ids = max(getattr(module, threshold) // grain, 1)
                    stack.enter_context(mock.patch.object(module, threshold, ids))
        yield
