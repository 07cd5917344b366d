"""Lets one token id stand for several tokens, the *grain*, which makes a run far quicker.

Most of a run's time goes into copying and hashing prompts, and into their blocks. Pools, chunks
and rates are divided by the grain. Time isn't: a reply still takes a step for each real token.
"""

import statistics
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from unittest import mock

from kvresume.tools.sizing import Plan
from kvresume.tools.traces import Trace

GRAINS = 64, 32, 16, 8, 4, 2
MIN_BLOCK_IDS = 16
MIN_BLOCKS = 64
"""In the mean prompt, for each group with a window, so that rounding to blocks changes little."""
MIN_STORE_BLOCKS = 32
_THRESHOLDS = "MIN_PREFILL_TOKENS", "REPLY_TOKENS"
"""The connector's token counts that bear on admission. Its others are about chat templates."""


@dataclass(frozen=True)
class Grain:
    tokens: int
    real_block_tokens: int

    @property
    def block_ids(self) -> int:
        real_tokens = self.real_block_tokens
        return max(real_tokens // self.tokens, min(real_tokens, MIN_BLOCK_IDS))

    @property
    def block_tokens(self) -> int:
        return self.block_ids * self.tokens

    def real_hit(self, hit_tokens: int, reusable_tokens: int) -> int:
        """A hit that only the larger block cut short would have gone on in a real engine."""
        whole_tokens = reusable_tokens - reusable_tokens % self.real_block_tokens
        is_cut = hit_tokens and 0 < whole_tokens - hit_tokens < self.block_tokens
        return whole_tokens if is_cut else hit_tokens


def choose_grain(plan: Plan, traces: Sequence[Trace]) -> Grain:
    mean_tokens = statistics.fmean(r.prompt_tokens for t in traces for r in t.all_requests())
    num_windows = plan.hybrid_ratio if plan.window_tokens else 0
    spare_tokens = plan.max_request_tokens - max(trace.peak_tokens for trace in traces)
    max_block_tokens = min(
        mean_tokens / MIN_BLOCKS / max(num_windows, 1),
        min(plan.host_tokens, plan.disk_tokens or plan.host_tokens) / MIN_STORE_BLOCKS,
        spare_tokens / (2 + 3 * num_windows),  # the longest request must still fit the pool
    )
    if plan.state_bytes:  # a state takes a block, so larger blocks would make it larger
        max_block_tokens = 0
    for tokens in () if plan.exact else GRAINS:
        grain = Grain(tokens, plan.block_tokens)
        if grain.block_tokens <= max(max_block_tokens, plan.block_tokens):
            return grain
    return Grain(1, plan.block_tokens)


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
