"""Follows a request through its prompt and its reply, and says when to checkpoint it.

``points.py`` chooses the places in the prompt. The engine reports each chunk of a prompt and each
request's end, and gets ``Cut``s back. For each one it reads the request's tokens and blocks, and
calls ``Checkpoints.save``.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from kvresume.bridge.keys import Prompt
from kvresume.bridge.layout import NULL_BLOCK, Kind, Layout, Tables
from kvresume.bridge.points import Point, Role
from kvresume.bridge.request import Request
from kvresume.bridge.save import Save, Saves, Tails
from kvresume.bridge.turns import NEAR_TOKENS

States = Mapping[int, int]
"""By group: the block that holds a recurrent state which the engine has set aside."""


@dataclass(frozen=True)
class Chunk:
    """The tokens of a prompt that the next step computes."""

    start: int
    end: int
    prompt_tokens: int
    states: Mapping[int, States]
    """The states that the step sets aside, by token count."""
    has_drafts: bool = False
    """The step also runs drafts, which a state takes in."""


@dataclass(frozen=True)
class Ending:
    """How far the engine had got when a request ended. An abort counts, as a stop string is one."""

    known_tokens: int
    """The prompt's and the reply's."""
    kv_tokens: int
    """The known tokens whose KV is written."""
    computed_tokens: int
    """With those of the steps in flight."""
    reply: list[int]
    failed: bool


@dataclass(frozen=True)
class Cut:
    """A place to checkpoint."""

    num_tokens: int
    tails: Tails
    states: States = field(default_factory=dict)
    extra_tokens: int = 0
    """How many later tokens the model has written, or is about to."""


class Checkpoints:
    def __init__(
        self, layout: Layout, saves: Saves, *, running_is_spare: bool, has_reply_edges: bool
    ) -> None:
        """With ``running_is_spare``, the store may evict a running request's checkpoint."""
        self._layout = layout
        self._saves = saves
        self._running_is_spare = running_is_spare
        self._has_reply_edges = has_reply_edges
        self._recurrent = {i for i, g in enumerate(layout.groups) if g.kind is Kind.RECURRENT}

    def next_stop(self, request: Request, start_tokens: int) -> int | None:
        """The next token count at which one of the request's steps should end.

        A request that saves nothing stops too, so that the hint can't change its rounding.
        """
        stops = (point.num_tokens for point in self._points(request) if point.needs_stop)
        return min((stop for stop in stops if stop > start_tokens), default=None)

    def in_chunk(self, request: Request, chunk: Chunk) -> list[Cut]:
        """Ask before the step runs: it is the last in which the request holds all these blocks."""
        if not (request.run and request.conversation.hints.stores):
            return []
        saved_tokens = request.run.saved_tokens
        points = [point for point in self._points(request) if point.num_tokens > saved_tokens]
        cuts = {cut.num_tokens: cut for point in points if (cut := self._cut(point, chunk))}
        # The engine may have run past a stop, or have had that point in its own cache.
        ends = [point.num_tokens for point in points if point.role is Role.END]
        if ends and max(cuts, default=0) < min(ends):
            last = self._cut(Point(chunk.prompt_tokens, Role.END), chunk)
            cuts |= {last.num_tokens: last} if last else {}
        return [cuts[num_tokens] for num_tokens in sorted(cuts)]

    def in_reply(self, request: Request, kv_tokens: int) -> Cut | None:
        """The last edge that the reply has crossed, where the engine leaves an exact state."""
        run, layout = request.run, self._layout
        if not (run and self._has_reply_edges and request.saves_reply):
            return None
        edge = kv_tokens - kv_tokens % layout.edge_tokens
        if edge <= run.reply_edge_tokens:
            return None
        run.reply_edge_tokens = edge
        return Cut(edge, Tails.PINNED)

    def at_end(self, request: Request, ending: Ending, tails: Tails) -> Cut | None:
        run, layout = request.run, self._layout
        if not (run and run.was_scheduled and request.conversation.hints.stores) or ending.failed:
            return None
        if self._running_is_spare:
            run.saved_tokens = 0
        prompt_tokens, kv_tokens = request.turn.prompt_tokens, ending.kv_tokens
        trim_tokens = request.forecast.reply_trim_tokens if kv_tokens >= prompt_tokens else 0
        if not layout.has_state:
            if trim_tokens is None:  # only whole pages, in case the prompt's were lost
                kv_tokens = prompt_tokens - max(request.forecast.rewrites)
                kv_tokens -= kv_tokens % layout.boundary_tokens
            elif kv_tokens - trim_tokens > prompt_tokens:
                return Cut(kv_tokens - trim_tokens, tails, extra_tokens=trim_tokens)
            return Cut(max(kv_tokens, 0), tails)
        # A state takes in the steps in flight too, of which only the first has a known token.
        if layout.is_exact and ending.computed_tokens <= ending.known_tokens:
            return None if trim_tokens is None else Cut(ending.computed_tokens, tails)
        return self.in_reply(request, kv_tokens)

    def save(
        self,
        request: Request,
        cut: Cut,
        prompt: Prompt,
        tables: Tables,
        now: float,
        *,
        has_foreign_tail: bool,
    ) -> Save | None:
        """``prompt`` has the cut's tokens, under the engine's present namespace.

        With ``has_foreign_tail``, the last pages may also hold another request's tokens.
        """
        run, layout, conversation = request.run, self._layout, request.conversation
        assert run
        tokens, claim = prompt.tokens, conversation.claim
        if has_foreign_tail:
            whole_tokens = len(tokens) - len(tokens) % layout.boundary_tokens
            tokens = [] if layout.has_state else tokens[:whole_tokens]
        if prompt.namespace != run.namespace or len(tokens) <= run.saved_tokens:
            return None
        if claim.turn == 0 and len(tokens) <= run.branch_tokens:
            claim = replace(claim, turn=None)  # such as a system prompt, which others start from
        tables = list(tables)
        for index, block_id in cut.states.items():
            position = layout.groups[index].live_blocks(cut.num_tokens).start
            tables[index] = [*[NULL_BLOCK] * position, block_id]
        prompt = replace(prompt, tokens=tokens, conversation=conversation.name)
        if save := self._saves.begin(
            request, prompt, claim, tables, cut.tails, cut.extra_tokens, now
        ):
            run.saved_tokens = len(save.prompt.tokens)
        return save

    def _points(self, request: Request) -> list[Point]:
        """Those that add to the checkpoint that it started from, and can be had now."""
        stored_tokens = request.stored_tokens
        return [
            point
            for point in request.points
            if point.num_tokens > stored_tokens + NEAR_TOKENS * (point.role is Role.MESSAGE)
            and (point.role is Role.END or not point.needs_stop or self._saves.has_spare_slot)
        ]

    def _cut(self, point: Point, chunk: Chunk) -> Cut | None:
        layout, num_tokens, size = self._layout, point.num_tokens, self._layout.edge_tokens
        if not layout.has_state:
            is_due = num_tokens == chunk.end or (num_tokens < chunk.end and not point.needs_stop)
            is_full = num_tokens + -num_tokens % size <= chunk.end
            tails = Tails.PINNED if is_full else Tails.REWRITTEN
            return Cut(num_tokens, tails, extra_tokens=chunk.end - num_tokens) if is_due else None
        if not chunk.start < num_tokens <= chunk.end:
            return None
        states = chunk.states.get(num_tokens, {})
        # A step that starts inside a block and runs past it leaves the old state there.
        is_stale = self._recurrent and num_tokens < chunk.end
        is_stale = is_stale and num_tokens - layout.state_edge_tokens < chunk.start
        if not num_tokens % size and states.keys() == self._recurrent and not is_stale:
            return Cut(num_tokens, Tails.PINNED, states)
        is_wanted = point.needs_stop or point.role is Role.END
        if is_wanted and num_tokens == chunk.end and not chunk.has_drafts:
            return Cut(num_tokens, Tails.REWRITTEN)
        return None
