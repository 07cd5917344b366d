"""The cases, run against one tier."""

import asyncio
import itertools
import math
import random
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import StrEnum

from kvresume.bridge.layout import blocks_for
from kvresume.tools.client import TOKEN_IDS, ServerError
from kvresume.tools.verify.distance import Continuation, Distance, distance
from kvresume.tools.verify.server import Answer, NotANumberError, Server, Tier

REPLY_TOKENS = 8
COMPARED_TOKENS = 12
BRANCH_TOKENS = (7, 22)
"""What each branch adds to the history."""
TEMPLATE_TOKENS = 6
"""Like a reasoning template's, these end each prompt, and the next turn may drop them."""
_LOOP_TURNS = 2
_ATTEMPTS = 3
_MARGIN_TOKENS = 2 + max(BRANCH_TOKENS) + COMPARED_TOKENS


class Case(StrEnum):
    LOGPROBS = "logprobs match"
    PROMPT = "hit ends in the prompt"
    REPLY = "hit ends in the reply"
    REWRITTEN = "rewritten end"
    FOLLOW_UP = "follow-up"


@dataclass(frozen=True)
class _Probe:
    prompt: list[int]
    reference: Continuation


@dataclass(frozen=True)
class _Conversation:
    case: Case
    salt: str
    end_tokens: int
    """Where the checkpoint under test ends."""
    probes: list[_Probe]


@dataclass
class TierResult:
    tier: Tier
    distances: dict[Case, list[Distance]] = field(default_factory=dict)
    restored_tokens: int = 0
    problems: list[str] = field(default_factory=list)
    """Why the run proves nothing about the tier."""


class TierRun:
    def __init__(
        self, engine: Server, tier: Tier, prompt_tokens: int, seed: int, say: Callable[[str], None]
    ) -> None:
        self._engine = engine
        self._random = random.Random(f"{seed} {tier}")
        self._say = say
        self._result = TierResult(tier, {case: [] for case in Case})
        self._edge_tokens = _edge_tokens(engine, prompt_tokens)
        self._template = self._tokens(TEMPLATE_TOKENS)

    async def run(self) -> TierResult:
        engine, result = self._engine, self._result
        self._say("running the references, and storing checkpoints")
        alone, branched = [], []
        for offset, in_reply in itertools.product((-1, 0, 1), (False, True)):
            alone.append(await self._interrupted(self._edge_tokens + offset, in_reply))
            branched.append(await self._branched(self._edge_tokens + offset, in_reply))
        for offset, case in itertools.product((-2, 1), (Case.REWRITTEN, Case.FOLLOW_UP)):
            branched.append(await self._templated(self._edge_tokens + offset, case))
        await engine.let_saves_end()
        await engine.evict_gpu(lambda done, total: self._say(f"evicting: {done} of {total}"))
        self._say("restoring")
        counted_before = await engine.tokens_from(result.tier)
        for conversation in alone:  # a batch of one, like its reference
            await self._restore(conversation)
        await asyncio.gather(*map(self._restore, branched))
        counted = await engine.tokens_from(result.tier) - counted_before
        if not result.problems and counted < result.restored_tokens:
            text = f"/status counts {counted} of the {result.restored_tokens} restored tokens"
            result.problems.append(f"{text}, so it may be another engine's")
        return result

    async def _interrupted(self, end_tokens: int, in_reply: bool) -> _Conversation:
        """The reference runs straight through the token at which the probe is restored."""
        skipped = REPLY_TOKENS if in_reply else 1
        for _ in range(_ATTEMPTS):
            prompt, salt, reply = await self._first_turn(end_tokens, in_reply)
            whole = (await self._engine.complete(prompt, skipped + COMPARED_TOKENS)).continuation
            if whole.tokens[:skipped] == reply[:skipped]:
                probe = _Probe(prompt + reply[:skipped], whole.after(skipped))
                return _Conversation(Case.LOGPROBS, salt, end_tokens, [probe])
        raise ServerError("the engine keeps giving one prompt two greedy replies, without restores")

    async def _branched(self, end_tokens: int, in_reply: bool) -> _Conversation:
        """Each reference is a recompute of its branch."""
        prompt, salt, reply = await self._first_turn(end_tokens, in_reply)
        probes = []
        for added_tokens in BRANCH_TOKENS:
            branch = prompt + reply * in_reply + self._tokens(added_tokens)
            reference = await self._engine.complete(branch, COMPARED_TOKENS)
            probes.append(_Probe(branch, reference.continuation))
        return _Conversation(Case.REPLY if in_reply else Case.PROMPT, salt, end_tokens, probes)

    async def _templated(self, end_tokens: int, case: Case) -> _Conversation:
        """The second turn shows the engine what the template drops, and the probe drops it again.

        Before a follow-up, a tool loop goes on from that turn with the template's tokens kept.
        """
        history, salt = self._tokens(end_tokens), secrets.token_hex(16)
        await self._engine.complete(history[: end_tokens * 3 // 4] + self._template, 1, salt)
        prompt = history + self._template
        for _ in range(1 + _LOOP_TURNS * (case is Case.FOLLOW_UP)):
            answer = await self._engine.complete(prompt, 2, salt)
            prompt = prompt + answer.continuation.tokens + self._template
        branch = history + self._tokens(max(BRANCH_TOKENS))
        reference = await self._engine.complete(branch, COMPARED_TOKENS)
        return _Conversation(case, salt, end_tokens, [_Probe(branch, reference.continuation)])

    async def _first_turn(
        self, end_tokens: int, in_reply: bool
    ) -> tuple[list[int], str, list[int]]:
        # A reply's last token has no KV.
        prompt = self._tokens(end_tokens - (REPLY_TOKENS - 1) * in_reply)
        salt = secrets.token_hex(16)
        answer = await self._engine.complete(prompt, REPLY_TOKENS, salt)
        return prompt, salt, answer.continuation.tokens

    async def _restore(self, conversation: _Conversation) -> None:
        probes = (self._probe(conversation, probe) for probe in conversation.probes)
        answers = [answer for answer in await asyncio.gather(*probes) if answer]
        if len(answers) < len(conversation.probes):
            return  # it has failed, wherever its pages came from
        if problem := self._problem(conversation, answers):
            where = f"{conversation.case}, at {conversation.end_tokens} tokens"
            self._result.problems.append(f"{where}: {problem}")

    async def _probe(self, conversation: _Conversation, probe: _Probe) -> Answer | None:
        result, salt = self._result, conversation.salt
        distances = result.distances[conversation.case]
        hints = {"save": False} | ({"read_from": "store"} if result.tier is Tier.STORE else {})
        try:
            answer = await self._engine.complete(probe.prompt, COMPARED_TOKENS, salt, **hints)
        except NotANumberError:
            distances.append(Distance(COMPARED_TOKENS, 0, math.inf, identical=False))
            return None
        distances.append(distance(probe.reference, answer.continuation))
        result.restored_tokens += answer.restored_tokens
        return answer

    def _problem(self, conversation: _Conversation, answers: list[Answer]) -> str | None:
        """The first branch to arrive loads everything. Later ones may share its blocks."""
        first = max(answers, key=lambda answer: answer.restored_tokens)
        restored = sum(answer.restored_tokens for answer in answers)
        from_store = sum(answer.store_tokens for answer in answers)
        if not restored:
            return "nothing was restored"
        if first.restored_tokens < (first.cached_tokens or 0):
            return "part of the hit was still on the GPU"
        if self._is_exact(conversation.case) and first.restored_tokens < conversation.end_tokens:
            return f"only {first.restored_tokens} tokens were restored"
        if self._result.tier is Tier.HOST and from_store:
            return "pages came from the store. Raise host_memory, or lower --prompt-tokens"
        if self._result.tier is Tier.STORE and from_store < restored:
            return "pages came from host memory"
        return None

    def _is_exact(self, case: Case) -> bool:
        is_templated = case in (Case.REWRITTEN, Case.FOLLOW_UP)
        in_prompt = self._engine.has_exact_prompts and (is_templated or case is Case.PROMPT)
        return in_prompt or (self._engine.layout.is_exact and not is_templated)

    def _tokens(self, count: int) -> list[int]:
        return self._random.choices(TOKEN_IDS, k=count)


def _edge_tokens(engine: Server, prompt_tokens: int) -> int:
    """A block's edge that lies beyond the windows, if the model's length allows."""
    layout = engine.layout
    size = layout.boundary_tokens
    reach_tokens = max(group.reach_tokens for group in layout.groups)
    # Where states are set aside only at edges, that can be two blocks before the prompt's end.
    least_blocks = max(blocks_for(reach_tokens, size) + 2, 2 if layout.is_exact else 3)
    blocks = max(blocks_for(max(prompt_tokens, 2 * REPLY_TOKENS), size), least_blocks)
    edge_tokens = min(blocks, (engine.max_tokens - _MARGIN_TOKENS) // size) * size
    if edge_tokens <= REPLY_TOKENS:
        needed = f"a block of {size} tokens and {_MARGIN_TOKENS} more"
        raise ServerError(f"the engine's max_model_len must hold {needed}")
    return edge_tokens
