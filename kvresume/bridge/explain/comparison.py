"""Judges how a prompt relates to one earlier request.

Shared text proves nothing: strangers send the same system prompts and documents, and sub-agents
their parent's session id. But a reply is generated for one conversation. So a prompt is taken to
have *rewritten* an earlier request only if it has one of that request's replies, in a reply's
place, after their first difference.
"""

import itertools
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass
from enum import StrEnum, auto
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvresume.bridge.explain.text import GRAM_TOKENS, Repeat, common_tokens, length, part, repeats

if TYPE_CHECKING:
    from kvresume.bridge.explain.transcripts import Transcript

MIN_LATE_TOKENS = 64
"""Less shared text after the first difference isn't worth advice."""
_MAX_OPENING_TOKENS = 16
_MAX_REPLIES = 256
_HEADER_TOKENS = 4
_MIN_CONTINUED_REPLY_TOKENS = 3
"""A transcript lacks its reply's last token, which has no KV."""
_MIN_TELLING_TOKENS = 16
_SEAM_TOKENS = 16
_ABSENT = -1


class Relation(StrEnum):
    CONTINUES = auto()
    REPEATS = auto()
    BRANCHES = auto()
    REWRITES_REPLY = auto()
    REWRITES_HISTORY = auto()
    SHARES_LATE_TEXT = auto()
    SHARES_SESSION = auto()
    SHARES_START = auto()
    UNKNOWN = auto()
    NOT_COMPARED = auto()

    @property
    def is_rewrite(self) -> bool:
        return self in (Relation.REWRITES_REPLY, Relation.REWRITES_HISTORY)

    @property
    def is_own(self) -> bool:
        """The earlier request is a turn of the prompt's conversation, or of a fork of it."""
        return self.is_rewrite or self in (Relation.CONTINUES, Relation.REPEATS, Relation.BRANCHES)


LATE_TEXT_ADVICE = "Put text that prompts share before the text in which they differ."
WORDS = {
    Relation.CONTINUES: "The prompt appends to that request and its reply.",
    Relation.REPEATS: "The prompt is all or the start of that request, as a retry is.",
    Relation.BRANCHES: (
        "The prompt leaves that request at token {at}. kvresume can't tell whether that is an "
        "edit, a fork or a compaction."
    ),
    Relation.REWRITES_REPLY: "An earlier reply differs from token {at} on.",
    Relation.REWRITES_HISTORY: "The prompt changes that request at token {at}, and goes on alike.",
    Relation.SHARES_LATE_TEXT: (
        "The prompt differs from that request at token {at}, and shares {late} later tokens with "
        "it, which no cache can serve. It has none of that request's replies, so those tokens "
        f"count as new. {LATE_TEXT_ADVICE}"
    ),
    Relation.SHARES_SESSION: (
        "The prompt has that request's session id and none of its replies, and differs at token "
        "{at}. kvresume can't tell a sub-agent from a compaction or an edited first message, so "
        "the rest counts as new."
    ),
    Relation.SHARES_START: (
        "The prompt shares only its first {at} tokens with that request. kvresume can't tell a new "
        "conversation from one whose first message was changed."
    ),
    Relation.UNKNOWN: (
        "No request that this engine remembers is like this one. kvresume can't tell a first turn "
        "from one whose history ran on another engine or before a restart."
    ),
    Relation.NOT_COMPARED: (
        "The prompt has embeddings, or too many requests came at once to search for a rewritten "
        "history. Tokens that count as new may have been computed before."
    ),
}


class Reply(NamedTuple):
    """Where a text has a reply, or what a template has left of one."""

    start: int
    end: int


@dataclass(frozen=True)
class Comparison:
    relation: Relation
    earlier: "Transcript | None" = None
    common_tokens: int = 0
    repeats: tuple[Repeat, ...] = ()
    """What a rewrite repeats after its first difference."""
    late_tokens: int = 0
    """What it shares with a stranger after their first difference."""
    replies: tuple[Reply, ...] = ()
    """The earlier request's replies, at their places in the prompt."""

    @property
    def seen_tokens(self) -> int:
        return self.common_tokens + self.late_tokens + sum(one.num_tokens for one in self.repeats)

    def report(self) -> dict[str, str | None]:
        return {
            "request_id": self.earlier.request_id if self.earlier else None,
            "relation": self.relation,
            "text": WORDS[self.relation].format(at=self.common_tokens, late=self.late_tokens),
        }


def opening_tokens(prompt: Sequence[int], template_tokens: int, stop_tokens: Set[int]) -> int:
    """How many of a prompt's last tokens close the last message and open the reply.

    A stop token closes a message. Failing that, they are those that other prompts end with too.
    """
    last_first = enumerate(prompt[: -_MAX_OPENING_TOKENS - 1 : -1], 1)
    stops = (count for count, token in last_first if token in stop_tokens)
    return next(stops, min(template_tokens, _MAX_OPENING_TOKENS))


def compare(old: "Transcript", new: "Transcript", *, search: bool) -> Comparison:
    """``old`` has ended, and ``new`` hasn't. Without ``search``, only their starts are compared."""
    assert old.last
    old_text = old.last.whole_text()
    common = common_tokens(old_text, new.prompt)
    if not search and common < min(length(old_text), new.prompt_tokens):
        return Comparison(Relation.NOT_COMPARED)
    pair = _Pair(old, old_text, new, common)
    if new.may_continue(old) and (relation := pair.relation()):
        later = pair.repeated_history() if relation.is_rewrite else ()
        replies = tuple(pair.moved_replies(later))[-_MAX_REPLIES:]
        return Comparison(relation, old, common, later, replies=replies)
    if old.scope != new.scope:  # so that no tenant's record tells what another has sent
        return Comparison(Relation.UNKNOWN)
    if (late_tokens := pair.late_tokens()) >= MIN_LATE_TOKENS:
        return Comparison(Relation.SHARES_LATE_TEXT, old, common, late_tokens=late_tokens)
    if new.is_in_session_of(old):
        return Comparison(Relation.SHARES_SESSION, old, common)
    if common:
        return Comparison(Relation.SHARES_START, old, common)
    return Comparison(Relation.UNKNOWN)


class _Pair:
    """An earlier request's text and a prompt's, which agree for ``common`` tokens."""

    def __init__(self, old: "Transcript", old_text: bytes, new: "Transcript", common: int) -> None:
        self._old, self._new, self._common = old_text, new.prompt, common
        self._replies = old.replies
        self._is_same_session = new.is_in_session_of(old)
        self._is_same_salt = old.scope.salt == new.scope.salt
        self._opening = self._shared_opening(old, new)
        start = new.prompt_tokens - self._opening
        self._header = part(self._new, start, start + _HEADER_TOKENS)
        """The part of the opening that the template keeps before an earlier reply."""
        self._repeats = repeats(old_text, self._new, common)
        self._places = self._places_of(self._repeats)

    def relation(self) -> Relation | None:
        """None if nothing shows that the two are of one conversation."""
        common, replies = self._common, self._replies
        shares_turn = bool(replies) and self._reaches(replies[0])
        is_trusted = self._is_same_session or (shares_turn and self._is_same_salt)
        later = (one for one in replies if one.end > common and self._repeats)
        has_later_reply = any(self._is_in_place(one, is_trusted=is_trusted) for one in later)
        if not (self._is_same_salt or self._has_telling_reply()):
            return None
        if common == length(self._old):
            return Relation.CONTINUES
        if common == length(self._new):
            return Relation.REPEATS
        if not (shares_turn or has_later_reply):
            return None
        if self._starts_in_reply():
            return Relation.REWRITES_REPLY
        return Relation.REWRITES_HISTORY if has_later_reply else Relation.BRANCHES

    def repeated_history(self) -> tuple[Repeat, ...]:
        """After the last reply that the two share, the first change ends their common history.

        A fork and its parent may go on to read the same document, or one may quote the other.
        """
        shared = (
            one.end
            for one in reversed(self._replies)
            if self._reaches(one) or self._is_in_place(one, is_trusted=True)
        )
        shared_end = next(shared, 0)
        history = self._repeats[:1]
        for last, one in itertools.pairwise(self._repeats):
            gap_tokens = max(one.start - last.end, abs(one.old_start - last.old_end))
            if one.old_start >= shared_end and gap_tokens > GRAM_TOKENS:
                break
            history.append(one)
        return tuple(history)

    def moved_replies(self, later: Sequence[Repeat]) -> Iterator[Reply]:
        places = self._places_of(later)
        for reply in self._replies:
            if reply.end <= self._common:
                yield reply
                continue
            kept = _kept(places, reply)
            is_retried = reply.start >= length(self._new)
            if self._reaches(reply) and not is_retried:
                start = min(reply.start, self._common)
                yield Reply(start, max(int(kept.max(initial=_ABSENT)) + 1, start))
            elif len(kept):
                yield Reply(int(kept.min()), int(kept.max()) + 1)

    def late_tokens(self) -> int:
        """Without replies, as a sub-agent's task is quoted from one."""
        is_shared = self._places != _ABSENT
        for start, end in (Reply(0, self._common), *self._replies):
            is_shared[start:end] = False
        return int(np.count_nonzero(is_shared))

    def _has_telling_reply(self) -> bool:
        """Two tenants may well ask the same, and get the same short answer."""
        is_continued = self._common == length(self._old)
        min_tokens = _MIN_CONTINUED_REPLY_TOKENS if is_continued else _MIN_TELLING_TOKENS
        return any(
            len(_kept(self._places, one)) >= min_tokens
            and (one.start + min_tokens <= self._common or self._is_in_place(one, is_trusted=False))
            for one in self._replies
        )

    def _shared_opening(self, old: "Transcript", new: "Transcript") -> int:
        """What other prompts end with may take in a message's end, or be unknown as yet."""
        most = max(old.opening_tokens, new.opening_tokens)
        old_end = part(self._old, old.prompt_tokens - most, old.prompt_tokens)
        counts = range(most, 1, -1)
        alike = (
            one for one in counts if old_end.endswith(part(self._new, length(self._new) - one))
        )
        return next(alike, old.opening_tokens)

    def _places_of(self, later: Sequence[Repeat]) -> NDArray[np.intp]:
        """For each old token, its position in the prompt."""
        places = np.full(length(self._old), _ABSENT)
        for one in (*reversed(later), Repeat(0, 0, self._common)):
            places[one.old_start : one.old_end] = np.arange(one.start, one.end)
        return places

    def _reaches(self, reply: Reply) -> bool:
        """Whether the texts agree until the message before the reply is closed."""
        if not self._common < reply.start <= self._common + self._opening:
            return reply.start <= self._common
        # Before an earlier reply, the template may have kept only a part of the opening.
        before = part(self._old, reply.start - self._opening, reply.start)
        closed_at = reply.start - length(before[max(before.find(self._header), 0) :])
        return closed_at < self._common

    def _starts_in_reply(self) -> bool:
        """Whether the first difference is to one reply, and not to a run of whole messages."""
        common, first = self._common, self._repeats[0] if self._repeats else None
        reached = filter(self._reaches, self._replies)
        ends = [end for start, end in reached if common < max(end, start + 1)]
        if ends:
            return not first or first.old_start <= max(ends) + self._opening
        # The reply may be one that this engine didn't generate.
        dropped = part(self._old, common, first.old_start if first else None)
        return self._follows_header(common) and self._header not in dropped

    def _is_in_place(self, reply: Reply, *, is_trusted: bool) -> bool:
        """Whether the prompt has the reply as a reply, and doesn't just quote it."""
        kept = _kept(self._places, reply)
        if not len(kept) or len(kept) < min(reply.end - reply.start, GRAM_TOKENS):
            return False
        if is_trusted and self._follows_header(int(kept.min())):
            return True
        # It still follows the message that it answered.
        message_end = max(reply.start - self._opening, 1)
        message = self._places[max(message_end - _SEAM_TOKENS, 0) : message_end]
        distances = kept - message[-1]
        is_near = (distances > 0) & (distances <= 2 * _SEAM_TOKENS)
        return bool(message.min() != _ABSENT and is_near.any())

    def _follows_header(self, position: int) -> bool:
        before = part(self._new, position - self._opening, position)
        return bool(self._header) and self._header in before


def _kept(places: NDArray[np.intp], reply: Reply) -> NDArray[np.intp]:
    """The positions in the prompt of those of the reply's tokens that it has."""
    kept = places[reply.start : reply.end]
    return kept.compress(kept != _ABSENT)
