"""Agents behind small chat templates, in token ids."""

import itertools
import random
from dataclasses import dataclass, field
from enum import StrEnum

START, END, NEWLINE, THINK, UNTHINK, SYSTEM, USER, ASSISTANT, TOOL = range(1, 10)


class Style(StrEnum):
    """What the template does with the reasoning of earlier replies."""

    DROPPED = "dropped"
    IN_LOOP = "kept in the tool loop"
    EMPTIED = "emptied in the tool loop"
    KEPT = "kept"


@dataclass
class Message:
    role: int
    content: list[int]
    reasoning: list[int] = field(default_factory=list)


def render(messages, style):
    last_user = max(index for index, one in enumerate(messages) if one.role == USER)
    prompt = []
    for index, message in enumerate(messages):
        prompt += [START, message.role, NEWLINE]
        in_loop = index > last_user
        if message.role == ASSISTANT and (style is Style.KEPT or (in_loop and style != "dropped")):
            reasoning = [] if style is Style.EMPTIED else [NEWLINE, *message.reasoning]
            prompt += [THINK, *reasoning, UNTHINK]
        prompt += [*message.content, END, NEWLINE]
    return [*prompt, START, ASSISTANT, NEWLINE, THINK, NEWLINE]


def _common_tokens(one, other):
    return len(list(itertools.takewhile(bool, map(int.__eq__, one, other))))


class Agent:
    """Each method takes a turn on an emptied GPU, and returns the tokens that it lost.

    Those are the tokens that it shared with its own earlier turns, and had to compute.
    """

    def __init__(self, engine, style, seed, system_tokens=60, **fields):
        self._engine, self._style, self._fields = engine, style, fields
        self._chance = random.Random(seed)
        self.messages = [Message(SYSTEM, self._text(system_tokens))]
        self._earlier = []

    def ask(self):
        self.messages.append(Message(USER, self._text(self._chance.randint(20, 40))))
        return self._turn()

    def call_tool(self):
        self.messages.append(Message(TOOL, self._text(self._chance.randint(5, 40))))
        return self._turn()

    def retry(self):
        self.messages.pop()
        return self._turn()

    def edit(self):
        self.messages.pop()
        self.messages[-1] = Message(self.messages[-1].role, self._text(30))
        return self._turn()

    def compact(self):
        del self.messages[1:]
        return self.ask()

    def fork(self, seed, **fields):
        fork = Agent(self._engine, self._style, seed, **self._fields | fields)
        fork.messages, fork._earlier = list(self.messages), list(self._earlier)
        return fork

    def _turn(self):
        engine, prompt = self._engine, render(self.messages, self._style)
        shared = (_common_tokens(prompt[:-1], one) for one in self._earlier)
        shared_tokens = max(shared, default=0)
        engine.clock.now += 1
        reply_tokens = self._chance.randint(20, 30)
        sampling = {"stop_token_ids": [END]}
        request = engine.turn(prompt, reply_tokens, sampling=sampling, **self._fields)
        engine.clear_gpu()
        self._earlier.append(request.all_token_ids[:-1])
        self.messages.append(Message(ASSISTANT, self._text(20), list(request.output_token_ids)))
        assert engine.restored[request.request_id] == engine.resumed_at(request)
        return max(shared_tokens - engine.resumed_at(request), 0)

    def _text(self, count):
        return self._chance.choices(range(10, 40000), k=count)
