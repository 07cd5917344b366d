"""Seeded agent traffic that knows its own true story.

Each prompt token has an *origin*: its message, and its place in that message. So the story knows
without comparing any tokens which of them an earlier turn had, and why they have moved.
"""

import itertools
import random
from dataclasses import dataclass, field, replace
from enum import StrEnum, auto
from typing import NamedTuple

from kvresume.bridge.messages import PlanSave
from tests.rig.chat import ASSISTANT, END, NEWLINE, START, SYSTEM, THINK, TOOL, UNTHINK, USER, Style

OPENING = [START, ASSISTANT, NEWLINE, THINK, NEWLINE]


class Ids(StrEnum):
    """What clients send as the session id."""

    OWN = auto()  # a sub-agent or a fork is SESSION/AGENT
    SHARED = auto()  # it has its parent's
    NONE = auto()


class Act(StrEnum):
    START = auto()  # on a shared system prompt, often with a shared document after the question
    SUB_AGENT = auto()  # its task is quoted from its parent's reply
    FORK = auto()
    TOOL_RESULT = auto()  # at times a shared document, or a quote of a sub-agent's last reply
    FOLLOW_UP = auto()
    RETRY = auto()
    EDIT_LAST = auto()
    EDIT_EARLIER = auto()
    TIMESTAMP = auto()
    DROP_TURNS = auto()
    COMPACT = auto()  # to a summary and the last turns
    SUMMARISE = auto()  # to a summary alone
    NEW_SALT = auto()


_WEIGHTS = {Act.TOOL_RESULT: 6, Act.FOLLOW_UP: 3}


@dataclass(frozen=True)
class Message:
    role: int
    content: tuple
    """Pairs of a token and its origin, as ``reasoning`` has."""
    reasoning: tuple = ()


@dataclass(eq=False)
class Agent:
    family: int
    """An agent has it in common with its forks and sub-agents."""
    name: str
    salt: str | None
    style: Style
    messages: list
    last: "Turn | None" = None
    helper: "Agent | None" = None


@dataclass(eq=False)
class Turn:
    id: str
    act: Act
    agent: Agent
    session_id: str | None
    salt: str | None
    messages: tuple
    """With its reply last."""
    prompt: list
    reply: list
    origins: list
    """Of the prompt's and the reply's tokens. The template's own have None."""
    parent: "Turn | None"
    """The turn that it goes on from, or None if it starts a conversation."""
    evicts_gpu: bool
    computed: list = field(init=False)

    def __post_init__(self):
        self.computed = (self.prompt + self.reply)[:-1]


def _markup(*tokens):
    return [(token, None) for token in tokens]


def _render(messages, style):
    last_user = max(index for index, one in enumerate(messages) if one.role == USER)
    for index, message in enumerate(messages):
        yield from _markup(START, message.role, NEWLINE)
        in_loop = index > last_user and style is not Style.DROPPED
        if message.role == ASSISTANT and (style is Style.KEPT or in_loop):
            reasoning = [] if style is Style.EMPTIED else [(NEWLINE, None), *message.reasoning]
            yield from [(THINK, None), *reasoning, (UNTHINK, None)]
        yield from [*message.content, *_markup(END, NEWLINE)]
    yield from _markup(*OPENING)


class Story:
    def __init__(self, seed, ids, num_agents=6, max_tokens=900):
        self._chance, self._ids = random.Random(seed), ids
        self._num_agents, self._max_tokens = num_agents, max_tokens
        self._numbers = itertools.count()
        self._systems = [self._text(70, 140) for _ in range(3)]
        self._documents = [self._text(90, 160) for _ in range(2)]
        self._agents = []

    def turns(self, count):
        for number in range(count):
            chance = self._chance
            if len(self._agents) < self._num_agents // 2 or chance.random() < 0.08:
                act, agent = Act.START, self._start()
            else:
                act, agent = self._go_on(chance.choice(self._agents))
            yield self._turn(f"turn{number}x", act, agent)
            if len(agent.last.computed) > self._max_tokens:
                self._agents.remove(agent)
            del self._agents[: -self._num_agents]

    def _text(self, least, most):
        name, count = next(self._numbers), self._chance.randint(least, most)
        tokens = self._chance.choices(range(10, 40000), k=count)
        return tuple((token, (name, place)) for place, token in enumerate(tokens))

    def _quote(self, text):
        """The same tokens, in a message of their own."""
        name = next(self._numbers)
        return tuple((token, (name, place)) for place, (token, _) in enumerate(text))

    def _question(self, role, document_share):
        has_document = self._chance.random() < document_share
        document = self._quote(self._chance.choice(self._documents)) if has_document else ()
        return Message(role, self._text(16, 40) + document)

    def _start(self):
        chance, number = self._chance, next(self._numbers)
        messages = [Message(SYSTEM, chance.choice(self._systems[:2])), self._question(USER, 0.6)]
        salt = chance.choice([None, None, "tenant a", "tenant b"])
        agent = Agent(number, f"talk{number}", salt, chance.choice(list(Style)), messages)
        self._agents.append(agent)
        return agent

    def _helper(self, parent, messages, last):
        name = f"talk{parent.family}/{next(self._numbers)}"
        parent.helper = replace(parent, name=name, messages=messages, last=last, helper=None)
        self._agents.append(parent.helper)
        return parent.helper

    def _go_on(self, agent):
        chance, messages = self._chance, agent.messages
        acts = [act for act in Act if act is not Act.START]
        if len(messages) < 7:
            acts = [act for act in acts if act not in (Act.DROP_TURNS, Act.COMPACT)]
        (act,) = chance.choices(acts, [_WEIGHTS.get(act, 1) for act in acts])
        result = self._question(TOOL, 0.15)
        match act:
            case Act.SUB_AGENT:
                system = chance.choice([messages[0], Message(SYSTEM, self._systems[2])])
                task = self._quote(messages[-1].content) + self._question(USER, 0.5).content
                return act, self._helper(agent, [system, Message(USER, task)], None)
            case Act.FORK:
                return act, self._helper(agent, [*messages, self._question(USER, 0.3)], agent.last)
            case Act.TOOL_RESULT if agent.helper:
                result = Message(TOOL, self._quote(agent.helper.messages[-1].content))
                agent.helper = None
            case Act.FOLLOW_UP:
                result = self._question(USER, 0.15)
            case Act.RETRY:
                result, messages[-2:] = messages[-2], []
            case Act.EDIT_LAST:
                old, messages[-2:] = messages[-2], []
                result = Message(old.role, self._edited(old.content))
            case Act.EDIT_EARLIER | Act.TIMESTAMP:
                at = chance.randrange(1, len(messages), 2) * (act is Act.EDIT_EARLIER)
                messages[at] = replace(messages[at], content=self._edited(messages[at].content))
            case Act.DROP_TURNS:
                del messages[2:4]
            case Act.COMPACT:
                messages[1:-3] = [Message(USER, self._text(30, 80))]
            case Act.SUMMARISE:
                result, messages[1:] = Message(USER, self._text(30, 80)), []
            case Act.NEW_SALT:
                agent.salt = f"salt {next(self._numbers)}"
        messages.append(result)
        return act, agent

    def _edited(self, text):
        """A few tokens or many are put in, in place of others or not. No scrap is left."""
        chance = self._chance
        start = chance.choice([0, len(text), chance.randrange(len(text))])
        end = min(start + chance.choice([0, 3, 50]), len(text))
        added = self._text(*chance.choice([(1, 6), (20, 40)]))
        edited = text[:start] + added + text[end:]
        return edited if len(edited) >= 16 else edited + self._text(16, 20)

    def _turn(self, name, act, agent):
        pairs = list(_render(agent.messages, agent.style))
        reasoning, content = self._text(4, 24), self._text(16, 20)
        reply = [*reasoning, (UNTHINK, None), *content, (END, None)]
        agent.messages.append(Message(ASSISTANT, content, reasoning))
        session_ids = {Ids.OWN: agent.name, Ids.SHARED: f"talk{agent.family}", Ids.NONE: None}
        agent.last = Turn(
            name,
            act,
            agent,
            session_ids[self._ids],
            agent.salt,
            tuple(agent.messages),
            [token for token, _ in pairs],
            [token for token, _ in reply],
            [origin for _, origin in pairs + reply],
            agent.last,
            evicts_gpu=self._chance.random() < 0.7,
        )
        return agent.last


class _Speaker:
    """Gives a model the story's replies to say, and notes where it begins each prompt."""

    def __init__(self, model, turns):
        self._step, model.step = model.step, self.step
        self._replies = {turn.id: turn.reply for turn in turns}
        self.starts = {}

    def step(self, step, requests):
        said = []
        counts = step.num_scheduled_tokens.items()
        for (name, count), sampled in zip(counts, self._step(step, requests), strict=True):
            self.starts.setdefault(name, requests[name].num_computed_tokens - count)
            said.append(self._replies[name][requests[name].num_output_tokens :][: len(sampled)])
        return said


class Result(NamedTuple):
    explanation: dict
    cached_tokens: int
    """Where the model began to compute."""
    checkpoints: list
    """The tokens of each one that the engine asked its directory to store."""


def play(engine, turns, stop_tokens=(END,)):
    service, sent = engine.side.storage.service, []
    send, service.send = service.send, lambda commands: (sent.extend(commands), send(commands))
    speaker, results, reporting = _Speaker(engine.model, turns), [], engine.connector.reporting
    for turn in turns:
        if turn.evicts_gpu:
            assert engine.scheduler.reset_prefix_cache()
        engine.clock.now += 1
        options = {"session_id": turn.session_id, "cache_salt": turn.salt}
        sampling = {"stop_token_ids": list(stop_tokens)}
        request = engine.submit(turn.id, turn.prompt, len(turn.reply), sampling=sampling, **options)
        while engine.scheduler.has_requests():
            engine.step()
        assert list(request.output_token_ids) == turn.reply
        (record,) = reporting.history.explain(turn.id, engine.clock())
        checkpoints = [one.prompt.tokens for one in sent if isinstance(one, PlanSave)]
        results.append(Result(record, speaker.starts[turn.id], checkpoints))
        sent.clear()
    return results
