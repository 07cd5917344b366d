"""Learns from the traffic how prompts go on, and forecasts where a turn's successor will resume.

A chat template ends every prompt with the same tokens, so those tell templates apart. What is
learnt under one ending then serves the first turn of every conversation with that template.
"""

import itertools
from collections import Counter, deque
from dataclasses import dataclass

from cachetools import LRUCache

from kvresume.bridge.layout import Layout
from kvresume.bridge.turns import END_TOKENS, NEAR_TOKENS, Parting, Turn, Way

MAX_ENDINGS = 256
MAX_REWRITES = 3
OWN_TURNS = 8
SHARED_TURNS = 512
SETTLED_TURNS = 64
"""What hasn't happened in this many turns is taken to be rare."""
MIN_DROPPED_REPLIES = 4
RARE_SHARE = 1 / 64
"""A place that is resumed from less often isn't worth a checkpoint in every turn."""
USUAL_SHARE = 1 / 8
_IN_PROMPT = Way.REWROTE, Way.FOLLOWED_UP, Way.EDITED


class Habit:
    """The latest partings of one conversation, of one template, or of all."""

    def __init__(self, max_turns: int) -> None:
        self._latest: deque[Parting] = deque(maxlen=max_turns)
        self.counts: Counter[Parting] = Counter()

    def __len__(self) -> int:
        return len(self._latest)

    def add(self, parting: Parting) -> None:
        if len(self._latest) == self._latest.maxlen:
            self.counts -= Counter([self._latest[0]])
        self._latest.append(parting)
        self.counts[parting] += 1

    def count(self, *ways: Way) -> int:
        return sum(count for parting, count in self.counts.items() if parting.way in ways)

    def often(self, way: Way) -> bool:
        return self.count(way) > RARE_SHARE * len(self)

    def rewrites(self, template_tokens: int) -> set[int]:
        """How many of a prompt's last tokens get dropped. Past the template, one time is chance."""
        min_count = max(2, USUAL_SHARE * len(self))
        return {
            dropped_tokens
            for (way, dropped_tokens), count in self.counts.items()
            if way in _IN_PROMPT
            and (dropped_tokens or way is not Way.EDITED)
            and (dropped_tokens <= max(template_tokens, NEAR_TOKENS) or count >= min_count)
        }


@dataclass(frozen=True)
class Forecast:
    """Which checkpoints of a turn are likely to be used."""

    rewrites: set[int]
    """For each checkpoint near the prompt's end: how many of the last tokens it leaves out."""
    may_rewrite_more: bool
    """Too little is known to rule out a rewrite that none of them serves."""
    may_edit: bool
    may_go_back: bool
    reply_trim_tokens: int | None
    """How many of the reply's last tokens its checkpoint leaves out, or None for no checkpoint."""


class _Template:
    def __init__(self) -> None:
        self.habit = Habit(SHARED_TURNS)
        self.last_tokens: list[int] = []
        self.shared_tokens: deque[int] = deque(maxlen=4)


class Habits:
    """For the scheduler's thread. A mistake costs tokens or writes, never a wrong page."""

    def __init__(self, layout: Layout) -> None:
        self._has_state = layout.has_state
        self._needs_whole_reply = layout.has_state and layout.is_exact
        self._templates: LRUCache[tuple[int, ...], _Template] = LRUCache(MAX_ENDINGS)
        self._all = Habit(SHARED_TURNS)

    def template_tokens(self, prompt: list[int]) -> int:
        """How many of an arriving prompt's last tokens are those of the latest ones like it."""
        template, last_tokens = self._template(tuple(prompt[-2:])), prompt[: -END_TOKENS - 1 : -1]
        pairs = zip(template.last_tokens, last_tokens, strict=False)
        shared_tokens = len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
        if 0 < shared_tokens < len(last_tokens):  # a retry would show nothing
            template.shared_tokens.append(shared_tokens)
        template.last_tokens = last_tokens
        return min(template.shared_tokens, default=0)

    def learn(self, own: Habit, earlier: Turn, parting: Parting) -> None:
        for habit in (own, self._template(earlier.ending).habit, self._all):
            habit.add(parting)

    def suspect(self, parting: Parting) -> None:
        """Two prompts that part so may be one conversation's. That can only add checkpoints."""
        self._all.add(parting)

    def forecast(self, own: Habit, turn: Turn) -> Forecast:
        shared = self._template(turn.ending).habit
        rewrites = own.rewrites(turn.template_tokens) | shared.rewrites(turn.template_tokens)
        rewrites = _far_apart(rewrites or {0})
        if (
            self._has_state
            and rewrites == {0}
            and (own.often(Way.RETRIED) or shared.often(Way.RETRIED))
        ):
            rewrites.add(1)  # a retry computes its last token, and a state can't be wound back
        if turn.is_opening and not shared:
            rewrites |= _far_apart(self._all.rewrites(turn.template_tokens))
        is_settled = shared.count(Way.FOLLOWED_UP) or len(shared) >= SETTLED_TURNS
        return Forecast(
            rewrites,
            may_rewrite_more=turn.is_opening and not is_settled,
            may_edit=turn.is_opening or (shared or self._all).often(Way.EDITED),
            may_go_back=len(self._all) < SETTLED_TURNS or bool(self._all.count(Way.WENT_BACK)),
            reply_trim_tokens=self._reply_trim_tokens(own, shared),
        )

    def _reply_trim_tokens(self, own: Habit, shared: Habit) -> int | None:
        """Clients differ in what they send back, so a conversation's own habit comes first."""
        has_own_habit = len(own) == OWN_TURNS or self._reused_replies(own) or not shared
        habit = own if has_own_habit else shared
        replies = habit.count(Way.APPENDED, Way.CUT_REPLY, Way.REWROTE)
        if replies >= MIN_DROPPED_REPLIES and self._reused_replies(habit) < RARE_SHARE * replies:
            return None
        if self._needs_whole_reply:
            return 0
        trims = {p.dropped_tokens: n for p, n in habit.counts.items() if p.way is Way.APPENDED}
        return max((one for one, n in trims.items() if n >= USUAL_SHARE * replies), default=0)

    def _reused_replies(self, habit: Habit) -> int:
        if self._needs_whole_reply:
            return habit.counts[Parting(Way.APPENDED)]
        return habit.count(Way.APPENDED, Way.CUT_REPLY)

    def _template(self, ending: tuple[int, ...]) -> _Template:
        if ending not in self._templates:
            self._templates[ending] = _Template()
        return self._templates[ending]


def _far_apart(rewrites: set[int]) -> set[int]:
    """A checkpoint also serves the rewrites that are a few tokens shorter than its own."""
    kept: list[int] = []
    for dropped_tokens in sorted(rewrites, reverse=True):
        if not kept or kept[-1] - dropped_tokens > NEAR_TOKENS:
            kept.append(dropped_tokens)
    return set(kept[-MAX_REWRITES:])
