"""A conversation's earlier turns: where a new prompt leaves them, and which ones it may return to.

Only a few tokens around the ends of each turn are remembered, so the cost of a comparison doesn't
grow with the prompt.
"""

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
_EDIT_DEPTH, _OPENING_DEPTH = END_TOKENS + 1, END_TOKENS + 2


@dataclass(frozen=True)
class Fingerprint:
    """Recognises the prompts that start with some tokens, from a sample of them."""

    num_tokens: int
    last_token: int
    sample: int

    @classmethod
    def of(cls, tokens: list[int], num_tokens: int) -> "Fingerprint":
        spread = tokens[: num_tokens : num_tokens // _SAMPLE_TOKENS + 1]
        end = tokens[max(num_tokens - _SAMPLE_TOKENS, 0) : num_tokens]
        return cls(num_tokens, end[-1], hash((*spread, *end)))

    def leads_to(self, tokens: list[int]) -> bool:
        return (
            self.num_tokens <= len(tokens)
            and tokens[self.num_tokens - 1] == self.last_token
            and self == Fingerprint.of(tokens, self.num_tokens)
        )


class _Excerpt:
    """Some consecutive tokens of a request, and their position."""

    def __init__(self, start: int, tokens: list[int]) -> None:
        self.start = start
        self.tokens = array("I", tokens)

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    def followed_until(self, prompt: list[int]) -> int:
        """The first position from the excerpt's start on at which the prompt differs, or ends."""
        own = prompt[self.start : self.end]
        pairs = enumerate(zip(self.tokens, own, strict=False))
        return self.start + next((index for index, (a, b) in pairs if a != b), len(own))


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

    def replied(self, reply: list[int], kv_tokens: int) -> None:
        reply = reply[: max(kv_tokens - self.prompt_tokens, 0)]
        self.kv_tokens = self.prompt_tokens + len(reply)
        self._prompt_end.tokens.extend(reply[:_REPLY_TOKENS])
        last = reply[-_REPLY_TOKENS:]
        self._reply_end = _Excerpt(self.kv_tokens - len(last), last)

    def starts_like(self, prompt: list[int]) -> bool:
        """Whether the prompt has this one's tokens where its last ``END_TOKENS`` begin."""
        start = self._prompt_end.start
        return prompt[start : start + NEAR_TOKENS] == self._prompt_end.tokens[:NEAR_TOKENS].tolist()

    def common_tokens(self, prompt: list[int]) -> int:
        """Where a prompt that shares the stem leaves this turn. In a long reply, the earliest."""
        common_tokens = self._prompt_end.followed_until(prompt)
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

    def deepest(self, prompt: list[int]) -> Turn | None:
        """The latest turn whose stem the prompt starts with."""
        if not self.turns[0].stem.leads_to(prompt):
            return None
        return next(turn for turn in reversed(self.turns) if turn.stem.leads_to(prompt))

    def parting(self, deepest: Turn, prompt: list[int]) -> tuple[Turn, int, Parting]:
        """The turn that the prompt goes on from, the tokens that they have in common, and how."""
        turns, common_tokens = self.turns, deepest.common_tokens(prompt)
        index = turns.index(deepest)
        while index and common_tokens < turns[index - 1].continued_at:
            index -= 1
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
            turn.depth = max(turn.depth, self.turns[-1].depth)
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
    if dropped_tokens > max(turn.template_tokens, NEAR_TOKENS):
        return Parting(Way.EDITED, dropped_tokens)
    if common_tokens == turn.kv_tokens > turn.prompt_tokens:
        return Parting(Way.APPENDED)
    if common_tokens < turn.prompt_tokens + _REPLY_TOKENS:
        return Parting(Way.REWROTE, max(dropped_tokens, 0))
    if turn.kv_tokens - common_tokens <= NEAR_TOKENS:
        return Parting(Way.APPENDED, turn.kv_tokens - common_tokens)
    return Parting(Way.CUT_REPLY)


def _depth(earlier: Turn, common_tokens: int, parting: Parting) -> int:
    match parting.way:
        case Way.REWROTE if common_tokens < earlier.prompt_tokens + _HEADER_TOKENS:
            return parting.dropped_tokens
        case Way.REWROTE | Way.APPENDED | Way.CUT_REPLY:
            return -1
        case Way.EDITED | Way.WENT_BACK:
            return _EDIT_DEPTH
        case _:
            return _OPENING_DEPTH


def _anchors(turns: list[Turn]) -> list[Turn]:
    """The last turn is always one."""
    anchors = [turns[-1]]
    for turn in reversed(turns):
        if turn.depth > anchors[-1].depth:
            anchors.append(turn)
    return anchors[: MAX_ANCHORS + 1]
