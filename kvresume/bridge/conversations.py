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
from kvresume.bridge.hints import Hints
from kvresume.bridge.keeps import Keeps
from kvresume.bridge.keys import Prompt, digest
from kvresume.bridge.layout import Layout
from kvresume.bridge.manifest import Checkpoint
from kvresume.bridge.messages import Claim, Expect, Forget, Phase
from kvresume.bridge.outbox import Outbox
from kvresume.bridge.returns import Returns

MAX_CONVERSATIONS = 2048
MAX_KEPT_SHARE = 0.25
"""The part of the store that all ``keep_seconds`` hints together may keep."""
FIRST_SLACK_TOKENS = 8
"""A chat template may rewrite a prompt's end. More would merge short prompts that start alike."""
SLACK_TOKENS = 128
_SAMPLE_TOKENS = 256
_OWN_GAPS = 8


@dataclass(frozen=True)
class _Fingerprint:
    """Recognises the prompts that extend one, at a cost that doesn't grow with its length."""

    num_tokens: int
    last_token: int
    sample: int

    @classmethod
    def of(cls, tokens: list[int], num_tokens: int) -> "_Fingerprint":
        spread = tokens[: num_tokens : num_tokens // _SAMPLE_TOKENS + 1]
        end = tokens[max(num_tokens - _SAMPLE_TOKENS, 0) : num_tokens]
        return cls(num_tokens, end[-1], hash((*spread, *end)))

    def leads_to(self, tokens: list[int]) -> bool:
        return (
            self.num_tokens <= len(tokens)
            and tokens[self.num_tokens - 1] == self.last_token
            and self == _Fingerprint.of(tokens, self.num_tokens)
        )


@dataclass(eq=False)
class Conversation:
    """A conversation has one request at a time. A second at once is a fork, and so a new one."""

    id: int
    """Its number in this engine's messages to the directory and the workers."""
    name: str
    """What users see in ``explain``, on the page and in ``store list``."""
    scope: object
    """Its session id, salt and adapter, which all its requests have in common."""
    fingerprint: _Fingerprint
    expect: Expect
    turn: int = 0
    gaps: deque[float] = field(default_factory=lambda: deque(maxlen=_OWN_GAPS))
    ended_at: float = 0.0
    hints: Hints = field(default_factory=Hints)
    keeps: Keeps = field(default_factory=Keeps)
    priority: int = 0
    prompt_tokens: int = 0
    num_tokens: int = 0
    known_tokens: int = 0
    """How much of the present request it could have cached, at best."""
    hit_tokens: int = 0
    shared_tokens: int = 0
    """What its first turn found cached, which others keep warm."""

    @property
    def claim(self) -> Claim:
        return Claim(self.id, self.turn)

    @property
    def is_warm(self) -> bool:
        return 2 * self.hit_tokens >= self.known_tokens


def _own_name(text: str) -> str:
    """32 hex digits. The last 8 are a hash of the others, which tells them from a client's UUID."""
    return text[:24] + digest(text[:24])[:4].hex()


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
        self.num_active = 0
        self.returns = Returns()
        self.warm: dict[Conversation, None] = {}
        """The conversations with a place in the store. ``WarmSet`` removes those that lose it."""

    def __len__(self) -> int:
        return self.num_active + len(self._idle)

    def arrive(self, prompt: Prompt, hints: Hints, priority: int, now: float) -> Conversation:
        tokens, scope = prompt.tokens, (prompt.conversation, prompt.salt, prompt.adapter)
        self._end_keeps(scope, hints, now)
        alike = [one for one in self._idle.values() if one.scope == scope]
        extended = (one for one in alike if one.fingerprint.leads_to(tokens))
        found = max(extended, key=lambda one: one.fingerprint.num_tokens, default=None)
        slack_tokens = SLACK_TOKENS if found else FIRST_SLACK_TOKENS
        fingerprint = _Fingerprint.of(
            tokens, max(len(tokens) - slack_tokens, (len(tokens) + 1) // 2)
        )
        if found:
            del self._idle[found.id]
            self._kept.pop(found, None)
            found.turn += 1
            found.gaps.append(now - found.ended_at)
            found.known_tokens = min(found.num_tokens, len(tokens))
            if fingerprint.num_tokens > found.fingerprint.num_tokens:
                found.fingerprint = fingerprint
            self.returns.returned(
                found.turn, now - found.ended_at, len(tokens) - found.prompt_tokens
            )
            self._counters.returns += 1
        else:
            number = next(self._ids)
            name = prompt.client_name or _own_name(digest(self._name_seed, number).hex())
            self._names[name] += 1
            expect = Expect(number, Phase.WAITING, now)
            found = Conversation(number, name, scope, fingerprint, expect)
            found.known_tokens = len(tokens)
            self.returns.started()
            if prompt.conversation and alike:  # a rewritten history, or a sub-agent
                found.gaps.extend(alike[-1].gaps)
        found.hints, found.priority = hints, priority
        found.prompt_tokens = found.num_tokens = len(tokens)
        found.hit_tokens = 0
        self.num_active += 1
        self.wait(found, now)
        return found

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

    def run(self, conversation: Conversation, hit_tokens: int, now: float) -> None:
        if conversation.turn == 0 and conversation not in self.warm:
            conversation.shared_tokens = hit_tokens
        if conversation.hints.stores:
            self.warm[conversation] = None
        self._expect(conversation, self._next_turn(conversation, Phase.RUNNING, now))

    def end(self, conversation: Conversation, num_tokens: int, now: float) -> None:
        """Call before the reply's checkpoint begins, whose eviction score depends on this."""
        self.num_active -= 1
        if conversation.hints.last_turn:
            self._forget(conversation, has_ended=True)
            return
        conversation.num_tokens, conversation.ended_at = num_tokens, now
        kept_until = self._keep(conversation, now)
        until = max(now + self.returns.patience_seconds(conversation.gaps), kept_until)
        expect = self._next_turn(conversation, Phase.IDLE, now)
        self._expect(conversation, replace(expect, until=until, kept_until=kept_until))
        self._idle[conversation.id] = conversation
        if len(self._idle) > MAX_CONVERSATIONS:
            self._forget(self._idle.popitem(last=False)[1], has_ended=False)

    def _next_turn(self, conversation: Conversation, phase: Phase, now: float) -> Expect:
        returns, gaps = self.returns, conversation.gaps
        if not (gaps or returns.has_returns):  # with nothing to go by, the most recent is kept
            return Expect(conversation.id, phase, now)
        return Expect(
            conversation.id, phase, now + returns.gap_seconds(gaps), returns.doubt_seconds(gaps)
        )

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
        conversation.expect = expect
        self._tell(expect)

    def _forget(self, conversation: Conversation, *, has_ended: bool) -> None:
        self._drop_name(conversation)
        self.warm.pop(conversation, None)
        self._kept.pop(conversation, None)
        self._tell(Forget(conversation.id, has_ended))

    def _drop_name(self, conversation: Conversation) -> None:
        self._names[conversation.name] -= 1
        if not self._names[conversation.name]:
            del self._names[conversation.name]

    def _tell(self, message: Expect | Forget) -> None:
        self._outbox.directory.append(message)
        if self._tell_workers:
            self._outbox.workers.append(message)
