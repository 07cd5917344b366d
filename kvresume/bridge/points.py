"""Chooses the token counts inside a prompt at which it is checkpointed."""

import itertools
from collections.abc import Iterator, Set
from dataclasses import dataclass
from enum import Enum, auto

from kvresume.bridge.habits import Forecast
from kvresume.bridge.keys import Prompt
from kvresume.bridge.layout import REWRITE_TOKENS, Layout
from kvresume.bridge.turns import NEAR_TOKENS, Turn


class Role(Enum):
    END = auto()  # the next turn is expected to go on from here
    EDGE = auto()  # for a retry, or a rewrite that hasn't been seen yet
    MESSAGE = auto()  # the start of the last message, for an edit or a compaction
    BRANCH = auto()  # where the prompt leaves a known one, as after a shared system prompt


@dataclass(frozen=True)
class Point:
    num_tokens: int
    role: Role
    needs_stop: bool = False
    """A step must end here, as later tokens would get into a state or a partly filled page."""


class Points:
    def __init__(self, layout: Layout, min_last_chunk_tokens: int | None) -> None:
        """A step can be ended up to that many tokens before a prompt's end, or with None never."""
        self._layout = layout
        self._min_last_chunk_tokens = min_last_chunk_tokens

    @property
    def are_exact(self) -> bool:
        """Whether a checkpoint can end at any token of a prompt."""
        return self._min_last_chunk_tokens is not None and not self._layout.needs_edges

    def of(
        self, prompt: Prompt, turn: Turn, forecast: Forecast, stop_tokens: Set[int]
    ) -> list[Point]:
        """``stop_tokens`` end a reply, and so are those with which the template ends a message."""
        layout, num_tokens = self._layout, len(prompt.tokens)
        ends = [self._end(prompt, dropped_tokens) for dropped_tokens in forecast.rewrites]
        points = [end or self._at(prompt, num_tokens, Role.END) for end in ends]
        is_unsure = forecast.may_rewrite_more or None in ends
        if layout.has_state and (is_unsure or forecast.rewrites == {0}):
            points += self._edges(prompt, is_unsure=is_unsure)
        if forecast.may_edit and layout.is_coarse:
            start = _last_message(prompt.tokens, turn.template_tokens, stop_tokens)
            if not layout.resumes_anywhere or start % layout.boundary_tokens:
                points.append(self._at(prompt, start, Role.MESSAGE))
        return list(filter(None, points))

    def branch(self, branch_tokens: int) -> list[Point]:
        """vLLM sets a state aside at the edge before a branch, as it does at a prompt's last."""
        edge = branch_tokens - branch_tokens % self._layout.state_edge_tokens
        return [self._edge(edge, Role.BRANCH)] if edge and not self._layout.resumes_anywhere else []

    def _edge(self, num_tokens: int, role: Role) -> Point:
        """vLLM ends a step there by itself. Inside an attention block, nothing else will do."""
        is_inside = num_tokens % self._layout.edge_tokens > 0
        return Point(num_tokens, role, needs_stop=is_inside and self.are_exact)

    def _end(self, prompt: Prompt, dropped_tokens: int) -> Point | None:
        num_tokens = len(prompt.tokens)
        # The last page keeps a few more tokens, which saves a step. See ``Restore.foreign_tokens``.
        if not self._layout.has_state and dropped_tokens <= min(NEAR_TOKENS, num_tokens - 1):
            return Point(num_tokens - dropped_tokens, Role.END)
        if dropped_tokens:
            dropped_tokens = max(dropped_tokens, self._min_last_chunk_tokens or 0)
        return self._at(prompt, num_tokens - dropped_tokens, Role.END)

    def _edges(self, prompt: Prompt, *, is_unsure: bool) -> Iterator[Point | None]:
        layout, num_tokens, size = self._layout, len(prompt.tokens), self._layout.state_edge_tokens
        last = (num_tokens - 1) // size * size
        yield self._edge(last, Role.EDGE)
        if layout.is_recurrent and not layout.is_exact:
            yield Point(last - size, Role.EDGE)  # with a drafter, vLLM may keep this one instead
        size = size if layout.needs_edges else min(size, layout.boundary_tokens)
        earlier = (num_tokens - REWRITE_TOKENS) // size * size
        if is_unsure and earlier != last:
            yield self._at(prompt, earlier, Role.EDGE)

    def _at(self, prompt: Prompt, num_tokens: int, role: Role) -> Point | None:
        """The point, if the engine can supply a checkpoint there."""
        layout, rest_tokens = self._layout, len(prompt.tokens) - num_tokens
        if 0 < layout.replay_tokens < rest_tokens:  # such a window is whole only near the end
            num_tokens -= num_tokens % layout.edge_tokens
        is_edge = not num_tokens % layout.edge_tokens
        if num_tokens <= 0 or (layout.needs_edges and not (is_edge and rest_tokens)):
            return None
        if not rest_tokens or (is_edge and not layout.is_recurrent):
            return Point(num_tokens, role)
        can_stop = rest_tokens >= (self._min_last_chunk_tokens or len(prompt.tokens))
        is_in_media = any(0 < num_tokens - one.offset < one.length for one in prompt.media)
        return Point(num_tokens, role, needs_stop=True) if can_stop and not is_in_media else None


def _last_message(tokens: list[int], template_tokens: int, stop_tokens: Set[int]) -> int:
    """The token count at the end of the message before the last, or 0 if none is found."""
    end = len(tokens) - (template_tokens or REWRITE_TOKENS) if stop_tokens else 0
    earlier = itertools.islice(reversed(tokens), len(tokens) - end, None)
    ends = itertools.compress(range(end, 0, -1), map(stop_tokens.__contains__, earlier))
    return next(ends, 0)
