"""A conversation's earlier turns: where a new prompt leaves them, and which ones it may return to.

Only a few tokens around the ends of each turn are remembered, so the cost of a comparison doesn't
grow with the prompt.
"""

import functools
import itertools
import operator
from array import array
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

NEAR_TOKENS = 8
"""Places this close are not worth a checkpoint each."""
END_TOKENS = 128
"""How much of a prompt's end a client or a chat template may rewrite within a conversation."""
RECENT_TURNS = 8
MAX_ANCHORS = 3
_REPLY_TOKENS = 16
_HEADER_TOKENS = 4
"""A reply's first tokens can be the template's too, such as the name of a channel."""
_SAMPLE_TOKENS = 256
_OPENING_DEPTH = END_TOKENS + 1


class Fingerprint(NamedTuple):
    """Recognises the prompts that start with some tokens, from a sample of them."""

    num_tokens: int
    last_token: int
    sample: int

    @classmethod
    def of(cls, tokens: list[int], num_tokens: int) -> "Fingerprint":
        spread = tokens[: num_tokens : num_tokens // _SAMPLE_TOKENS + 1]
        end = tokens[max(num_tokens - _SAMPLE_TOKENS, 0) : num_tokens]
        return cls(num_tokens, end[-1], hash((*spread, *end)))


class Arrival:
    """A new prompt, which is compared with the stems of many conversations."""

    def __init__(self, tokens: list[int], template_tokens: int) -> None:
        self.tokens = tokens
        self.template_tokens = template_tokens
        """How many of its last tokens other prompts end with too."""
        self._fingerprint = functools.cache(functools.partial(Fingerprint.of, tokens))

    def starts_with(self, stem: Fingerprint) -> bool:
        return (
            stem.num_tokens <= len(self.tokens)
            and self.tokens[stem.num_tokens - 1] == stem.last_token
            and self._fingerprint(stem.num_tokens) == stem
        )


class _Excerpt:
    """Some consecutive tokens of a request, and their position."""

    def __init__(self, start: int, tokens: list[int]) -> None:
        self.start = start
        self.tokens = array("I", tokens)

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    def followed_until(self, prompt: list[int], start: int = 0) -> int:
        """The excerpt's first position from ``start`` on at which the prompt differs or ends."""
        start = max(start, self.start)
        own = prompt[start : self.end]
        differences = map(operator.ne, self.tokens[start - self.start :], own)
        return next(itertools.compress(itertools.count(start), differences), start + len(own))


class Way(Enum):
    """How a prompt goes on from its conversation's earlier turns."""

    APPENDED = auto()  # to the last reply, less a few tokens at its end
    CUT_REPLY = auto()  # it leaves the last reply somewhere in the middle
    REWROTE = auto()  # it drops the last reply, and some tokens of that reply's prompt
    FOLLOWED_UP = auto()  # the same, at an earlier turn: the tool loop's reasoning is dropped
    RETRIED = auto()
    EDITED = auto()  # it changes the last message
    WENT_BACK = auto()  # to a recent turn, as a parent does after its fork has run
    UNKNOWN = auto()  # it changes something further back


class Parting(NamedTuple):
    way: Way
    dropped_tokens: int = 0
    """From the end of the reply if it is appended to, and else from the end of the prompt."""


class Turn:
    """One request of a conversation."""

    def __init__(self, tokens: list[int], stem_tokens: int, template_tokens: int) -> None:
        self.number = 0
        self.prompt_tokens = self.kv_tokens = len(tokens)
        self.template_tokens = template_tokens
        """How many of the prompt's last tokens other prompts end with too."""
        self.ending = tuple(tokens[-2:])
        self.stem = Fingerprint.of(tokens, stem_tokens)
        """The part of the prompt that the conversation's next turn must repeat."""
        self.depth = _OPENING_DEPTH
        """How much of the turn before it this one rewrote."""
        self.continued_at = 0
        """Where the next turn left this one."""
        self.start_points: set[int] = set()
        """The token counts of the checkpoints from which its last message can be computed."""
        self.end_points: set[int] = set()
        """Those of the checkpoints near its prompt's end."""
        start = max(len(tokens) - END_TOKENS, 0)
        self._prompt_end = self._reply_end = _Excerpt(start, tokens[start:])

    @property
    def is_opening(self) -> bool:
        """It is a first turn or a follow-up, so its last message is almost surely a user's."""
        return self.depth == _OPENING_DEPTH

    def is_edited_at(self, common_tokens: int) -> bool:
        """Whether a prompt that parts there changes more than a template would."""
        return self.prompt_tokens - common_tokens > max(self.template_tokens, NEAR_TOKENS)

    def replied(self, reply: list[int], kv_tokens: int) -> None:
        reply = reply[: max(kv_tokens - self.prompt_tokens, 0)]
        self.kv_tokens = self.prompt_tokens + len(reply)
        self._prompt_end.tokens.extend(reply[:_REPLY_TOKENS])
        last = reply[-_REPLY_TOKENS:]
        self._reply_end = _Excerpt(self.kv_tokens - len(last), last)

    def dropped_by(self, prompt: list[int]) -> int | None:
        """How many of this prompt's last tokens another one lacks, or None if it lacks all."""
        common_tokens = self._prompt_end.followed_until(prompt)
        is_alike = common_tokens >= self._prompt_end.start + NEAR_TOKENS
        return max(self.prompt_tokens - common_tokens, 0) if is_alike else None

    def common_tokens(self, prompt: list[int]) -> int:
        """Where a prompt that shares the stem leaves this turn. In a long reply, the earliest."""
        common_tokens = self._prompt_end.followed_until(prompt, self.stem.num_tokens)
        if common_tokens < self._prompt_end.end:
            return common_tokens
        in_reply = self._reply_end.followed_until(prompt)
        return in_reply if in_reply >= self._reply_end.start + NEAR_TOKENS else common_tokens


@dataclass
class Turns:
    """The first turn, the anchors and the recent turns, oldest first.

    When the user speaks again, a chat template drops the reasoning since their last message. So the
    prompt parts at the end of a turn that itself rewrote more than every turn after it, as only a
    user's message does. Such a turn is an *anchor*.
    """

    turns: list[Turn] = field(default_factory=list)

    def deepest(self, arrival: Arrival) -> Turn | None:
        """The latest turn whose stem the prompt starts with."""
        first = self.turns[0]
        if not arrival.starts_with(first.stem):
            return None
        # A stem can end before a very short first message, which must be the same too.
        dropped_tokens = first.prompt_tokens - first.common_tokens(arrival.tokens)
        if 0 < arrival.template_tokens < dropped_tokens:
            return None
        return next(turn for turn in reversed(self.turns) if arrival.starts_with(turn.stem))

    def parting(self, deepest: Turn, prompt: list[int]) -> tuple[Turn, int, Parting]:
        """The turn that the prompt goes on from, the tokens that they have in common, and how."""
        turns, common_tokens = self.turns, deepest.common_tokens(prompt)
        index = turns.index(deepest)
        while index and common_tokens < turns[index - 1].continued_at:
            index -= 1
        if 0 < index < len(turns) - 1 and turns[index].is_edited_at(common_tokens):
            index -= 1
            common_tokens = turns[index].continued_at
        turn = turns[index]
        later_turns = turns[-1].number - turn.number
        dropped_tokens = max(turn.prompt_tokens - common_tokens, 0)
        is_in_prompt = common_tokens < min(turn.prompt_tokens + _HEADER_TOKENS, turn.kv_tokens)
        if not later_turns:
            parting = _after_last(turn, common_tokens, len(prompt))
        elif common_tokens < turn.continued_at and (is_in_prompt or dropped_tokens):
            parting = Parting(Way.FOLLOWED_UP, dropped_tokens)
        elif later_turns == 1 and common_tokens == turn.continued_at:
            parting = Parting(Way.EDITED)
        else:
            parting = Parting(Way.WENT_BACK if later_turns <= RECENT_TURNS else Way.UNKNOWN)
        return turn, common_tokens, parting

    def then(self, earlier: Turn, common_tokens: int, parting: Parting, turn: Turn) -> "Turns":
        """The turns of a conversation that goes on from ``earlier`` with this one."""
        turns = self.turns[: self.turns.index(earlier) + 1]
        turn.number, turn.depth = earlier.number + 1, _depth(earlier, common_tokens, parting)
        if parting.way is Way.RETRIED:
            turn.number, turn.depth = earlier.number, earlier.depth
            turn.start_points, turn.end_points = earlier.start_points, earlier.end_points
            turns.pop()
        elif parting.way is Way.EDITED and earlier is not self.turns[-1]:
            turn.depth = self.turns[-1].depth  # it takes that turn's place
        earlier.continued_at = common_tokens
        turns.append(turn)
        kept = {turns[0], *_anchors(turns), *turns[-RECENT_TURNS - 1 :]}
        return Turns([one for one in turns if one in kept])

    def kept_points(self) -> set[int]:
        """Where a follow-up, a retry or a compaction would resume."""
        turns = self.turns
        return turns[0].start_points.union(*(one.end_points for one in _anchors(turns)))


def _after_last(turn: Turn, common_tokens: int, prompt_tokens: int) -> Parting:
    dropped_tokens = turn.prompt_tokens - common_tokens
    if common_tokens == prompt_tokens == turn.prompt_tokens:
        return Parting(Way.RETRIED)
    if turn.is_edited_at(common_tokens):
        return Parting(Way.EDITED, dropped_tokens)
    if common_tokens == turn.kv_tokens > turn.prompt_tokens:
        return Parting(Way.APPENDED)
    if common_tokens < turn.prompt_tokens + _REPLY_TOKENS:
        return Parting(Way.REWROTE, max(dropped_tokens, 0))
    if turn.kv_tokens - common_tokens <= NEAR_TOKENS:
        return Parting(Way.APPENDED, turn.kv_tokens - common_tokens)
    return Parting(Way.CUT_REPLY)


def _depth(earlier: Turn, common_tokens: int, parting: Parting) -> int:
    if parting.way is Way.WENT_BACK:
        parting = _after_last(earlier, common_tokens, prompt_tokens=0)
    match parting.way:
        case Way.REWROTE if common_tokens < earlier.prompt_tokens + _HEADER_TOKENS:
            return parting.dropped_tokens
        case Way.REWROTE | Way.APPENDED | Way.CUT_REPLY:
            return -1
        case Way.EDITED:
            return min(earlier.depth, END_TOKENS)
        case _:
            return _OPENING_DEPTH


def _anchors(turns: list[Turn]) -> list[Turn]:
    """The last turn is always one."""
    anchors = [turns[-1]]
    for turn in reversed(turns):
        if turn.depth > anchors[-1].depth:
            anchors.append(turn)
    return anchors[: MAX_ANCHORS + 1]
