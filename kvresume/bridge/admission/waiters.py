"""Says who waits and for what, as of the moment of asking. Safe to call from any thread.

A refusal can be old: a poll is skipped while it couldn't succeed, and the engine polls nobody while
it is out of run slots or token budget. So each part of a refusal is checked before it is told.
"""

from typing import Any

from kvresume.bridge.admission.queue import Queue
from kvresume.bridge.restore import REFUSED, WITH_BLOCKS, Cause, Restore, State, Wait


def waiters(queue: Queue, free_blocks: int, now: float) -> list[dict[str, Any]]:
    """``free_blocks`` are the pool's, with those that are promised to requests."""
    found = []
    for restore in list(queue.since):
        if wait := restore.wait:
            awaits, first = _awaited(restore, wait, free_blocks, queue.num_passes)
            found.append(
                {
                    "request_id": restore.request.id,
                    "conversation": restore.request.conversation.name,
                    "for": wait.refusal.cause,
                    "awaits": awaits,
                    "behind": first and first.request.id,
                    "seconds": round(now - wait.since, 3),
                    "restore_tokens": restore.missing_tokens,
                    "detail": wait.detail,
                }
            )
    return found


def _awaited(
    restore: Restore, wait: Wait, free_blocks: int, num_passes: int
) -> tuple[str, Restore | None]:
    """Returns the words, and the request that goes first if one does."""
    refusal, needed_blocks = wait.refusal, wait.needed_blocks
    first = refusal.waits_for
    if first and first.request.restore is first and first.state not in WITH_BLOCKS:
        return f"Its turn: another request goes first, {refusal.why}", first
    lacks_blocks = refusal.cause is Cause.GPU_CAPACITY and restore.state in {*REFUSED, State.READY}
    if restore.state is State.CONFIRMING:
        text = "The directory: it has room, and checks that its checkpoint is still stored"
    elif lacks_blocks and needed_blocks is not None and needed_blocks > free_blocks:
        text = f"GPU blocks: it needs {needed_blocks}, and the pool has {free_blocks} free"
    elif wait.pass_number < num_passes:
        text = "A run slot or token budget: vLLM's last step didn't get as far as this request"
    elif refusal.cause is Cause.WARM_SET:
        text = "Room in the store: its conversation is cold, and would push warm ones out"
    elif refusal.cause is Cause.COPIES:
        text = f"Other restores to finish copying: {wait.detail}"
    elif first or not lacks_blocks:
        text = "vLLM's next step"
    elif needed_blocks is None:
        text = "GPU blocks: vLLM has given it none yet"
    else:
        text = (
            f"GPU blocks: it needs {needed_blocks}, and too many of the {free_blocks} that are "
            "free are kept for other requests"
        )
    return text, None
