"""A model that computes nothing, and takes many decode steps as one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from kvresume.tools.simulator.world import World


@dataclass
class _Reply:
    num_tokens: int
    done_tokens: int = 0
    computed_ids: int | None = None
    """At its last decode step. vLLM computes the ids that a step sampled in the next one."""


class StridingModel:
    """``limit`` tells how many decode steps of a given length may be taken as one."""

    def __init__(self, world: World, limit: Callable[[float], int]) -> None:
        self._world = world
        self._limit = limit
        self._replies: dict[Any, _Reply] = {}
        self.stride = 1
        self.prefill_ids = 0
        self.decode_seconds = 0.0

    def expect(self, request: Any, reply_tokens: int) -> None:
        """The reply takes that many steps, however few ids stand for it."""
        self._replies[request] = _Reply(reply_tokens)

    def step(self, step: Any, requests: dict[str, Any]) -> list[list[int]]:
        running = {requests[name]: count for name, count in step.num_scheduled_tokens.items()}
        replies = [self._replies[request] for request in running]
        decoding = [
            request
            for (request, count), reply in zip(running.items(), replies, strict=True)
            if reply.computed_ids == request.num_computed_tokens - count
        ]
        self.prefill_ids = sum(running.values()) - sum(running[request] for request in decoding)
        context_ids = sum(request.num_computed_tokens for request in decoding)
        seconds = self._world.decode_step_seconds(len(decoding), context_ids)
        # The last step yields one token, so that all before it have KV.
        left = (reply.num_tokens - reply.done_tokens - 1 for reply in replies)
        self.stride = 1 if self.prefill_ids else max(min([self._limit(seconds), *left]), 1)
        self.decode_seconds = self.stride * seconds
        return list(map(self._sample, running, replies))

    def _sample(self, request: Any, reply: _Reply) -> list[int]:
        if request.num_computed_tokens < request.num_tokens:
            return []
        reply.done_tokens += self.stride
        later_ids = (reply.done_tokens - 1) * (request.max_tokens - 1)
        num_ids = 1 + later_ids // max(reply.num_tokens - 1, 1) - request.num_output_tokens
        if not num_ids:
            request.num_computed_tokens -= 1  # as for a rejected draft: it is scheduled again
        reply.computed_ids = request.num_computed_tokens
        if reply.done_tokens == reply.num_tokens:
            del self._replies[request]
        return [1] * num_ids
