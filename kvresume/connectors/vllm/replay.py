"""Windows that vLLM rebuilds by replaying tokens, as DeepSeek V4.1 has them.

vLLM keeps such a window out of its prefix cache. A hit ends at a block's edge, and vLLM runs its
last window of tokens again. Only a load that brings the window spares that, and may end anywhere.
So a checkpoint at an edge leaves the window to vLLM, and any other one stores it.
"""

from kvresume.bridge.layout import Kind, Layout
from kvresume.connectors.vllm.protocols import Request


def loaded_groups(layout: Layout, num_tokens: int) -> tuple[int, ...]:
    """The groups that vLLM may take as restored by a checkpoint of ``num_tokens``."""
    blank = layout.blank_groups(num_tokens)
    return tuple(
        index
        for index, group in enumerate(layout.groups)
        if not (group.kind is Kind.REPLAYED and index in blank)
    )


def lacks_window(layout: Layout, request: Request, num_tokens: int, step_end: int) -> bool:
    """Whether a checkpoint would store rows of a window that the model may not have written.

    The model's later layers write only the last window of each chunk. From vLLM 0.36 they also skip
    all but the prompt's last two windows. And no layer writes what comes before a replay.
    """
    window_tokens = layout.replay_tokens
    if not window_tokens or layout.blank_groups(num_tokens):
        return False
    if num_tokens >= request.num_tokens - 1:  # the reply's next token reads the same rows
        return False
    replay_end = request.replay_start and request.replay_start + window_tokens
    return num_tokens != step_end or num_tokens < max(
        request.num_tokens - window_tokens, replay_end
    )
