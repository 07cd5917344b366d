"""Tells which conversation a request continues, and tells the tiers when to expect each one.

This is the only place that answers "is it the same conversation?". A mistake changes only names,
and what is evicted or held back first. Keys alone decide what is restored.
"""

import itertools
import math
from collections import Counter, OrderedDict, deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from kvresume.bridge.accounting import Counters
from kvresume.bridge.habits import OWN_TURNS, Habit, Habits
from kvresume.bridge.hints import Hints
from kvresume.bridge.keeps import Keeps
from kvresume.bridge.keys import Prompt, digest, text_digest
from kvresume.bridge.layout import Layout
from kvresume.bridge.manifest import Checkpoint
from kvresume.bridge.messages import Claim, Expect, Forget, Phase
from kvresume.bridge.outbox import Outbox
from kvresume.bridge.returns import Returns
from kvresume.bridge.turns import END_TOKENS, NEAR_TOKENS, Arrival, Parting, Turn, Turns, Way

MAX_CONVERSATIONS = 2048
MAX_KEPT_SHARE = 0.25
"""The part of the store that all ``keep_seconds`` hints together may keep."""
SPARE_SECONDS = 1e6
"""What is kept just in case ranks as if it were due this much later, so it is evicted first."""
MAX_LOST_SHARE = 1 / 8
"""A conversation that has lost more of its tokens is cold."""
TENURE_SECONDS = 1.0
"""While others are held, each warm turn ranks a conversation this much later, so places rotate."""
_OWN_GAPS = 8
_MAX_SUSPECTS = 64


@dataclass(eq=False)
class Conversation:
    """A conversation has one request at a time. A second at once is a fork, and so a new one."""

    id: int
    """Its number in this engine's messages to the directory and the workers."""
    name: str
    """What users see in ``explain``, on the page and in ``store list``."""
    scope: object
    """Its session id, salt and adapter, which all its requests have in common."""
    tenant: bytes
    """As in ``Expect``."""
    turns: Turns
    expect: Expect
    turn: int = 0
    gaps: deque[float] = field(default_factory=lambda: deque(maxlen=_OWN_GAPS))
    habit: Habit = field(default_factory=lambda: Habit(OWN_TURNS))
    has_spares: bool = False
    ended_at: float = 0.0
    hints: Hints = field(default_factory=Hints)
    keeps: Keeps = field(default_factory=Keeps)
    priority: int = 0
    prompt_tokens: int = 0
    num_tokens: int = 0
    known_tokens: int = 0
    """How much of the present request it could have cached, at best."""
    hit_tokens: int = 0
    warm_turns: int = 0
    """The turns that it has had since it last lost its pages."""
    shared_tokens: int = 0
    """What its first turn found cached, which others keep warm."""

    @property
    def claim(self) -> Claim:
        return Claim(self.id, self.turn)

    @property
    def spare_claim(self) -> Claim:
        """Its spare checkpoints rank apart from the others, under a number of their own."""
        return Claim(-1 - self.id, self.turn)

    @property
    def latest(self) -> Turn:
        return self.turns.turns[-1]

    @property
    def is_warm(self) -> bool:
        return self.hit_tokens >= (1 - MAX_LOST_SHARE) * self.known_tokens


def _own_name(text: str) -> str:
    """32 hex digits. The last 8 are a hash of the others, which tells them from a client's UUID."""
    return text[:24] + digest(text[:24])[:4].hex()


def _stem_tokens(tokens: list[int], slack_tokens: int) -> int:
    return max(len(tokens) - slack_tokens, (len(tokens) + 1) // 2)


class Conversations:
    """The conversations that this engine has served lately. For the scheduler's thread."""

    def __init__(
        self,
        layout: Layout,
        store_blocks: Callable[[], int],
        outbox: Outbox,
        counters: Counters,
        *,
        tell_workers: bool,
        name_seed: bytes,
    ) -> None:
        """``name_seed`` is random, so that no other engine makes up the same names."""
        self._name_seed = name_seed
        self._names: Counter[str] = Counter()
        self._layout = layout
        self._store_blocks = store_blocks
        self._outbox = outbox
        self._counters = counters
        self._tell_workers = tell_workers
        self._ids = itertools.count()
        self._idle: OrderedDict[int, Conversation] = OrderedDict()  # longest away first
        self._kept: dict[Conversation, None] = {}
        self._active: dict[Conversation, None] = {}
        self.returns = Returns()
        self._held_until = -math.inf
        self.habits = Habits(layout)
        self.warm: dict[Conversation, None] = {}
        """The conversations with a place in the store. ``WarmSet`` removes those that lose it."""

    def __len__(self) -> int:
        return len(self._active) + len(self._idle)

    def live(self, now: float) -> list[Conversation]:
        """Those that have a request, and those that have come back before and aren't late."""
        idle = (
            one
            for one in self._idle.values()
            if one.gaps and one.expect.doubt_seconds < SPARE_SECONDS
        )
        return [*self._active, *(one for one in idle if one.expect.due >= now)]

    def arrive(self, prompt: Prompt, hints: Hints, priority: int, now: float) -> Conversation:
        tokens, scope = prompt.tokens, (prompt.conversation, prompt.salt, prompt.adapter)
        self._end_keeps(scope, hints, now)
        alike = [one for one in self._idle.values() if one.scope == scope]
        template_tokens = self.habits.template_tokens(tokens)
        found = self._continued(alike, Arrival(tokens, template_tokens), now)
        if found is None:
            self._suspect(alike, tokens)
            # More slack would merge short prompts that only start alike.
            stem_tokens = _stem_tokens(tokens, max(template_tokens, NEAR_TOKENS))
            turns = Turns([Turn(tokens, stem_tokens, template_tokens)])
            tenant = digest(self._name_seed, text_digest(prompt.salt))[:16] if prompt.salt else b""
            found = self._new(prompt.client_name, scope, tenant, turns, now)
            found.known_tokens = len(tokens)
            self.returns.started()
            if prompt.conversation and alike:  # a rewritten history, or a sub-agent
                found.gaps.extend(alike[-1].gaps)
        found.hints, found.priority = hints, priority
        found.prompt_tokens = found.num_tokens = len(tokens)
        found.hit_tokens = 0
        self._active[found] = None
        self.wait(found, now)
        return found

    def _continued(
        self, alike: list[Conversation], arrival: Arrival, now: float
    ) -> Conversation | None:
        """The conversation that the prompt goes on with, or a new branch of one."""
        tokens = arrival.tokens
        matches = [
            # Of several samples for one prompt, it continues the one whose reply it has.
            (turn.stem.num_tokens, turn is one.latest, turn.common_tokens(tokens), turn, one)
            for one in alike
            if (turn := one.turns.deepest(arrival))
            # Many conversations can start with one prompt, so to repeat it is no way back.
            and (turn is one.latest or len(tokens) > turn.prompt_tokens)
        ]
        if not matches:
            return None
        stem_tokens, is_latest, _, deepest, old = max(matches, key=lambda match: match[:3])
        earlier, common_tokens, parting = old.turns.parting(deepest, tokens)
        stem_tokens = max(stem_tokens, _stem_tokens(tokens, END_TOKENS))
        turn = Turn(tokens, stem_tokens, arrival.template_tokens)
        turns = old.turns.then(earlier, common_tokens, parting, turn)
        if is_latest:
            found, found.turns = self._idle.pop(old.id), turns
            self._kept.pop(found, None)
        else:
            found = self._branch(old, turns, now)
        found.known_tokens = common_tokens
        found.turn += 1
        found.gaps.append(now - old.ended_at)
        self.habits.learn(found.habit, earlier, parting)
        self.returns.returned(found.turn, now - old.ended_at, len(tokens) - old.prompt_tokens)
        self._counters.returns += 1
        return found

    def _branch(self, old: Conversation, turns: Turns, now: float) -> Conversation:
        """The old branch becomes spare, and not dead: it may be a parent that waits for a fork."""
        branch = self._new(old.name, old.scope, old.tenant, turns, now)
        branch.turn, branch.habit, branch.shared_tokens = old.turn, old.habit, old.shared_tokens
        branch.warm_turns = old.warm_turns
        branch.gaps.extend(old.gaps)
        if old in self.warm:
            self.warm[branch] = self.warm.pop(old)
        branch.keeps, old.keeps = old.keeps, Keeps()
        self._expect(old, replace(old.expect, doubt_seconds=SPARE_SECONDS, kept_until=-math.inf))
        return branch

    def _new(
        self, name: str | None, scope: object, tenant: bytes, turns: Turns, now: float
    ) -> Conversation:
        number = next(self._ids)
        name = name or _own_name(digest(self._name_seed, number).hex())
        self._names[name] += 1
        return Conversation(number, name, scope, tenant, turns, Expect(number, Phase.WAITING, now))

    def _suspect(self, alike: list[Conversation], tokens: list[int]) -> None:
        """A rewrite that is too long to recognise the conversation by can still be learnt."""
        for turn in (one.latest for one in alike[: -_MAX_SUSPECTS - 1 : -1]):
            dropped_tokens = turn.dropped_by(tokens) if turn.kv_tokens < len(tokens) else None
            if dropped_tokens is not None:
                self.habits.suspect(Parting(Way.REWROTE, dropped_tokens))
                return

    def inherit_name(self, conversation: Conversation, checkpoint: Checkpoint) -> None:
        """Name a conversation that is new to this engine after a checkpoint that it extends.

        It began on another engine, or before a restart. But if this engine knows that name, or it
        is a client's session id, the two only share a prefix.
        """
        last = checkpoint.chain[-1]
        is_free = last.conversation == _own_name(last.conversation)
        is_free &= last.conversation not in self._names
        # A retry is offered all of its own prompt's checkpoint but the last token.
        if is_free and last.num_tokens <= checkpoint.num_tokens + 1:
            self._drop_name(conversation)
            conversation.name = last.conversation
            self._names[conversation.name] += 1

    def wait(self, conversation: Conversation, due: float) -> None:
        """The conversation's request is queued. ``due`` is its arrival, or the end of a hold."""
        self._expect(conversation, Expect(conversation.id, Phase.WAITING, due))

    def hold(self, conversation: Conversation, until: float) -> None:
        self._held_until = max(self._held_until, until)
        self.wait(conversation, until)

    def run(self, conversation: Conversation, hit_tokens: int, now: float) -> None:
        if conversation.turn == 0 and conversation not in self.warm:
            conversation.shared_tokens = hit_tokens
        conversation.warm_turns = conversation.warm_turns + 1 if conversation in self.warm else 0
        if conversation.hints.stores:
            self.warm[conversation] = None
        self._expect(conversation, self._next_turn(conversation, Phase.RUNNING, now))

    def keep_spares(self, conversation: Conversation) -> None:
        """Call before a checkpoint is claimed as spare."""
        conversation.has_spares = True
        self._expect_spares(conversation)

    def end(self, conversation: Conversation, num_tokens: int, now: float) -> None:
        """Call before the reply's checkpoint begins, whose eviction score depends on this."""
        del self._active[conversation]
        if conversation.hints.last_turn:
            self._forget(conversation, has_ended=True)
            return
        conversation.num_tokens, conversation.ended_at = num_tokens, now
        kept_until = self._keep(conversation, now)
        until = max(now + self.returns.patience_seconds(conversation.gaps), kept_until)
        expect = self._next_turn(conversation, Phase.IDLE, now)
        self._expect(conversation, replace(expect, until=until, kept_until=kept_until))
        self._expect_spares(conversation)
        self._idle[conversation.id] = conversation
        if len(self._idle) > MAX_CONVERSATIONS:
            self._forget(self._idle.popitem(last=False)[1], has_ended=False)

    def _next_turn(self, conversation: Conversation, phase: Phase, now: float) -> Expect:
        returns, gaps = self.returns, conversation.gaps
        if not (gaps or returns.has_returns):  # with nothing to go by, the most recent is kept
            return Expect(conversation.id, phase, now)
        doubt_seconds = returns.doubt_seconds(gaps)
        if now < self._held_until:
            doubt_seconds += TENURE_SECONDS * conversation.warm_turns
        return Expect(conversation.id, phase, now + returns.gap_seconds(gaps), doubt_seconds)

    def _keep(self, conversation: Conversation, now: float) -> float:
        conversation.keeps.renew(conversation.hints, now)
        if (kept_until := conversation.keeps.until(now)) < now:
            return kept_until
        self._kept = {one: None for one in self._kept if one.expect.kept_until > now}
        # Not their own blocks: a client could then keep any prefix that it had stored before.
        sizes = (self._layout.resume_blocks(one.num_tokens) for one in (*self._kept, conversation))
        if not conversation.hints.stores or sum(sizes) > MAX_KEPT_SHARE * self._store_blocks():
            self._counters.ignored_hints += 1
            return -math.inf
        self._kept[conversation] = None
        return kept_until

    def _end_keeps(self, scope: object, hints: Hints, now: float) -> None:
        """Only in the request's own scope, so that no tenant can end another's keeps."""
        if not (names := hints.release | hints.invalidate):
            return
        unknown = set(names)
        for one in [one for one in self._idle.values() if one.scope == scope]:
            ended = one.keeps.end(names, now)
            unknown -= ended
            if ended & hints.invalidate and one.keeps.until(now) < now:
                self._forget(self._idle.pop(one.id), has_ended=True)
            elif ended:
                kept_until = min(one.expect.kept_until, one.keeps.until(now))
                until = max(one.ended_at + self.returns.patience_seconds(one.gaps), kept_until)
                self._expect(one, replace(one.expect, until=until, kept_until=kept_until))
        self._counters.ignored_hints += len(unknown)

    def _expect(self, conversation: Conversation, expect: Expect) -> None:
        if expect.tenant != conversation.tenant:
            expect = replace(expect, tenant=conversation.tenant)
        conversation.expect = expect
        self._tell(expect)

    def _expect_spares(self, conversation: Conversation) -> None:
        if conversation.has_spares:
            own, number = conversation.expect, conversation.spare_claim.conversation
            self._outbox.directory.append(
                Expect(number, own.phase, own.due, SPARE_SECONDS, own.until)
            )

    def _forget(self, conversation: Conversation, *, has_ended: bool) -> None:
        self._drop_name(conversation)
        self.warm.pop(conversation, None)
        self._kept.pop(conversation, None)
        self._tell(Forget(conversation.id, has_ended))
        if conversation.has_spares:
            self._outbox.directory.append(Forget(conversation.spare_claim.conversation, has_ended))

    def _drop_name(self, conversation: Conversation) -> None:
        self._names[conversation.name] -= 1
        if not self._names[conversation.name]:
            del self._names[conversation.name]

    def _tell(self, message: Expect | Forget) -> None:
        self._outbox.directory.append(message)
        if self._tell_workers:
            self._outbox.workers.append(message)
