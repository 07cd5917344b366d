"""What recent requests said, which tells a recomputed token from a new one.

This only explains. Keys alone decide what is restored.
"""

import itertools
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kvresume.bridge.explain.comparison import Comparison, Relation, Reply, compare
from kvresume.bridge.explain.history import Saved
from kvresume.bridge.explain.prefix_tree import Fate, Node, PrefixTree
from kvresume.bridge.explain.text import GRAM_TOKENS, grams, length, part, text_of
from kvresume.bridge.keys import Adapter, Prompt
from kvresume.bridge.layout import REWRITE_TOKENS, Layout

MAX_TRANSCRIPTS = 16384
MAX_TOKENS = 2**24
"""In all transcripts together, at four bytes each. What they share counts once."""
MAX_NODES = 2**17
_MARK_BITS = 19
_MAX_FOUND = 2
_SKIPPED_REPLY = Fate("earlier replies weren't sent back")


class Scope(NamedTuple):
    """Requests can share KV only if all of this is equal."""

    salt: str | None
    adapter: Adapter | None
    namespace: bytes


@dataclass(eq=False, slots=True)
class Transcript:
    request_id: str
    scope: Scope
    session: str | None
    turn: int
    """The request's number among those with its session id."""
    prompt_tokens: int
    opening_tokens: int
    """How many of the prompt's last tokens are the template's, which open the reply."""
    saved: Saved
    prompt: bytes
    """Until the request ends. The tree then has its text, up to ``last``."""
    last: "Node[Transcript] | None" = None
    replies: tuple[Reply, ...] = ()
    number: int = 0
    """Counts up in the order in which requests end."""
    admission: int = 0
    last_admission: int = 0
    """The numbers of its own admission, and of the engine's last one before its end."""
    ended_at: float = 0.0

    def is_in_session_of(self, other: "Transcript") -> bool:
        return self.session is not None and self.session == other.session

    def may_continue(self, other: "Transcript") -> bool:
        """Two session ids are two conversations, but ``SESSION/AGENT`` may be a fork."""
        if self.session and other.session:
            return self.session.partition("/")[0] == other.session.partition("/")[0]
        return True


class Resumable(NamedTuple):
    """A start of a prompt."""

    num_tokens: int
    last_user: Transcript
    why_not: str | None
    """Why it wasn't stored."""


@dataclass(frozen=True)
class Overlap:
    """What the engine had computed of a prompt, as of its arrival."""

    comparison: Comparison
    same_tokens: int = 0
    """The prompt's longest start that a request in its scope had computed."""
    computed_by: Transcript | None = None
    """The latest such request."""
    was_saving: bool = False
    stored: Resumable | None = None
    """What the store would serve, had it lost nothing."""
    unstored: tuple[Resumable, ...] = ()
    """What it would serve beyond that, had it taken every checkpoint: the most for each cause."""


class Transcripts:
    """For the explaining thread."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._tree: PrefixTree[Transcript] = PrefixTree()
        self._numbers = itertools.count(1)
        self._ended: OrderedDict[int, Transcript] = OrderedDict()  # by number, oldest first
        self._saving: list[Transcript] = []
        self._by_session: dict[str, Transcript] = {}
        # A few runs of tokens from each request, with its number. A later one takes the slot.
        self._marks = np.zeros(2**_MARK_BITS, np.uint64)
        self._marked = np.zeros(2**_MARK_BITS, np.int64)

    def arrive(
        self, request_id: str, prompt: Prompt, opening_tokens: int, saved: Saved, *, search: bool
    ) -> tuple[Transcript | None, Overlap]:
        """Without ``search``, a prompt is only compared with requests that start like it."""
        if prompt.embeddings:  # its tokens are placeholders
            return None, Overlap(Comparison(Relation.NOT_COMPARED))
        self._note_checkpoints()
        text = text_of(prompt.tokens, prompt.media)
        named = self._by_session.get(prompt.conversation or "")
        scope = Scope(prompt.salt, prompt.adapter, prompt.namespace)
        turn, size = named.turn + 1 if named else 0, len(prompt.tokens)
        new = Transcript(
            request_id, scope, prompt.conversation, turn, size, opening_tokens, saved, text
        )
        node, same_tokens = self._tree.follow(scope, text)
        candidates = [named, node.owner if node else None]
        if search:
            candidates += self._found_in(part(text, same_tokens - GRAM_TOKENS + 1))
        comparisons = (compare(old, new, search=search) for old in dict.fromkeys(candidates) if old)
        comparison = _closest(new, comparisons)
        if not (search or comparison.relation.is_own):
            comparison = Comparison(Relation.NOT_COMPARED)
        new.replies = comparison.replies
        if node is None:
            return new, Overlap(comparison)
        stored = None
        by_cause: dict[str, Resumable] = {}
        for one in self._resumables(node, same_tokens, size):
            if one.why_not is None:
                stored = one
                break
            # A skipped reply is no cause where a later checkpoint would have made up for it.
            if not (by_cause and one.why_not == _SKIPPED_REPLY.why_not):
                by_cause.setdefault(one.why_not, one)
        unstored = tuple(reversed(by_cause.values()))
        is_saving = node.owner.saved.num_pending > 0
        return new, Overlap(comparison, same_tokens, node.owner, is_saving, stored, unstored)

    def end(self, new: Transcript, reply: Sequence[int], kv_tokens: int) -> None:
        """The engine had computed ``kv_tokens`` of the prompt and the reply."""
        text, new.prompt = part(new.prompt + text_of(reply), 0, kv_tokens), b""
        if not text:
            return
        size = length(text)
        own = [Reply(new.prompt_tokens, size)] if size >= new.prompt_tokens else []
        new.replies = (*(one for one in new.replies if one.end <= size), *own)
        new.number, new.last = next(self._numbers), self._tree.add(new.scope, text, new)
        self._ended[new.number] = new
        self._saving.append(new)
        if not new.saved.is_wanted:
            ends = size, new.prompt_tokens
            new.saved.checkpoints += ((end, "the request said not to") for end in ends)
        elif new.saved.lacks_reply and size > new.prompt_tokens:
            self._tree.mark_checkpoint(new.last, size, _SKIPPED_REPLY, start=new.prompt_tokens)
        if new.session:
            self._by_session[new.session] = new
        self._mark(new, text)
        tree = self._tree
        while (
            len(self._ended) > MAX_TRANSCRIPTS
            or tree.num_tokens > MAX_TOKENS
            or tree.num_nodes > MAX_NODES
        ):
            self._forget_oldest()

    def _resumables(
        self, last: Node[Transcript], same_tokens: int, prompt_tokens: int
    ) -> Iterator[Resumable]:
        """Where the prompt could have resumed, longest first."""
        layout = self._layout
        # The last token is always computed, and a state can't be wound back for that.
        limit = min(same_tokens, prompt_tokens - layout.has_state * layout.min_run_tokens)
        for node in last.upwards():
            if node.checkpoint and node.end <= limit:
                yield Resumable(node.end, node.owner, node.checkpoint.why_not)
            end = min(node.end, limit)
            end -= end % layout.boundary_tokens
            if layout.resumes_anywhere and node.pages and end > node.start:
                yield Resumable(end, node.owner, node.pages.why_not)

    def _note_checkpoints(self) -> None:
        """A request's last save ends after it."""
        step = self._layout.boundary_tokens
        has_window = not (self._layout.has_state or self._layout.resumes_anywhere)
        for one in self._saving:
            while one.last and one.saved.checkpoints:
                end, why_not = one.saved.checkpoints.pop(0)
                # See ``Layout.held_from``.
                earlier = range(max((end - REWRITE_TOKENS) // step, 1) * step, end, step)
                for num_tokens in (end, *(earlier if has_window else ())):
                    self._tree.mark_checkpoint(one.last, num_tokens, Fate(why_not))
        self._saving = [one for one in self._saving if one.last and one.saved.num_pending]

    def _mark(self, new: Transcript, text: bytes) -> None:
        """Marks lie near the ends of its reply and of its last message, and in its second half."""
        size, message_end = length(text), new.prompt_tokens - new.opening_tokens
        ends = [size, size - GRAM_TOKENS, message_end, message_end - 2 * GRAM_TOKENS]
        ends += [size * eighths // 8 for eighths in (5, 6, 7)]
        runs = (part(text, end - GRAM_TOKENS, end) for end in ends if GRAM_TOKENS <= end <= size)
        marks = grams(b"".join(runs))[::GRAM_TOKENS]
        slots = marks >> np.uint64(64 - _MARK_BITS)
        self._marks[slots], self._marked[slots] = marks, new.number

    def _found_in(self, text: bytes) -> Iterator[Transcript]:
        """The requests whose marks come last in the text, that have the most, and the latest."""
        marks = grams(text)
        slots = marks >> np.uint64(64 - _MARK_BITS)
        hits = self._marked[slots[self._marks[slots] == marks]]
        numbers, from_end, counts = np.unique(hits[::-1], return_index=True, return_counts=True)
        orders = np.argsort(from_end), np.argsort(-counts, kind="stable"), np.argsort(-numbers)
        for number in np.concatenate([numbers[one[:_MAX_FOUND]] for one in orders]).tolist():
            if old := self._ended.get(number):
                yield old

    def _forget_oldest(self) -> None:
        _, old = self._ended.popitem(last=False)
        assert old.last
        self._tree.remove_oldest(old.scope, old.last, old)
        old.last = None
        if old.session and self._by_session.get(old.session) is old:
            del self._by_session[old.session]


def _closest(new: Transcript, comparisons: Iterable[Comparison]) -> Comparison:
    ranked = [
        ((one.relation.is_own, bool(one.late_tokens), new.is_in_session_of(old)), one, old)
        for one in comparisons
        if (old := one.earlier)
    ]
    if not ranked:
        return Comparison(Relation.UNKNOWN)
    best_rank, most_tokens = max((rank, one.seen_tokens) for rank, one, _ in ranked)
    # A fork has a few more of the template's tokens in common with the prompt than its own turn.
    close = {
        (one.common_tokens, one.seen_tokens, old.scope == new.scope, old.number): one
        for rank, one, old in ranked
        if rank == best_rank and one.seen_tokens > most_tokens - GRAM_TOKENS
    }
    return close[max(close)]
