"""Agents that talk to a random-weight model through reasoning.jinja, a turn each at a time."""

import json
import random
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

import safetensors.torch
import torch
import transformers

from e2e.routes import CHAT_TOOLS, ROUTES
from kvresume.tools import launch
from kvresume.tools.bench.agents import words
from kvresume.tools.bench.tool_loops import FOLLOW_UP_WORDS, EarlierTurns, Script

TEMPLATE = Path(__file__).with_name("reasoning.jinja")
STYLES = ["dropped", "in_loop", "kept"]


def fit_for_chat(folder):
    """Give a random model two traits of a trained one. Returns its tokenizer.

    - Its reply is tokenized again as it was generated. That holds for tokens that are a space and a
      word, so all others get a logit of 0.
    - Its recurrent state lasts. As built, it forgets a wrong restore within a tool's result.
    """
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    vocabulary = [one for text, one in tokenizer.vocab.items() if re.fullmatch("Ġ[a-z]+", text)]
    texts = tokenizer.batch_decode([[one] for one in vocabulary])
    again = tokenizer(texts, add_special_tokens=False).input_ids
    stable = [one for one, ids in zip(vocabulary, again, strict=True) if ids == [one]]
    file = folder / "model.safetensors"
    weights = {name: one.clone() for name, one in safetensors.torch.load_file(file).items()}
    head = torch.zeros_like(weights["lm_head.weight"])
    head[stable] = weights["lm_head.weight"][stable]
    for name, weight in weights.items():
        if name.endswith("A_log"):
            weight.fill_(-5)  # about 1% of a state decays with each token
    safetensors.torch.save_file(weights | {"lm_head.weight": head}, file, {"format": "pt"})
    return tokenizer


class Kind(StrEnum):
    """What a prompt ends with."""

    TASK = "task"
    TOOL_RESULT = "tool result"
    FOLLOW_UP = "follow-up"
    RETRY = "retry"
    EDIT = "edit"


@dataclass(frozen=True)
class Turn:
    route: str
    number: int
    kind: Kind
    prompt: list[int]
    reply: list[int]
    logprobs: list[float] | None
    shared_tokens: int
    """The longest prefix that the prompt shares with an earlier prompt and its reply."""
    cached_tokens: int
    restored_tokens: int
    reasons: list[str]
    """What the engine says of the tokens that it recomputed."""

    @property
    def shortfall_tokens(self):
        return self.shared_tokens - self.cached_tokens

    def __str__(self):
        return (
            f"{self.route}, turn {self.number} ({self.kind}, {len(self.prompt)} tokens): "
            f"{self.cached_tokens} cached of {self.shared_tokens} shared, {self.reasons}"
        )


class Chat:
    """Not every route returns token ids, so they come from /tokenize and from the reply's text."""

    def __init__(self, server, tokenizer, style, route, workload, index):
        self._server, self._tokenizer, self._route = server, tokenizer, route
        self._options = {"model": "tiny", "chat_template_kwargs": {"style": style}}
        self._reply_tokens = workload.reply_tokens
        self._script, self._earlier = Script(workload, index), EarlierTurns()
        self._random = random.Random(f"{workload.seed} {index} edits")
        self._text = None
        self.turns = []

    def take_turn(self, kind):
        messages = self._script.messages
        if kind in (Kind.TOOL_RESULT, Kind.FOLLOW_UP):
            self._script.add_reply(reasoning=self._text, content=None)
            assert messages[-1]["role"] == ("user" if kind is Kind.FOLLOW_UP else "tool")
        elif kind is Kind.EDIT:
            messages[-1]["content"] = words(self._random, FOLLOW_UP_WORDS)
        chat = {"messages": messages, "tools": CHAT_TOOLS}
        prompt = self._server.post("/tokenize", self._options | chat)["tokens"]
        # Without this hint, a busy machine could make a restore slower than a recompute.
        options = {"temperature": 0, "kv_transfer_params": {"kvresume": {"read_from": "store"}}}
        send = ROUTES[self._route]
        answer = send(self._server, messages, self._reply_tokens, self._options | options)
        self._text = answer.text
        reply = self._tokenizer.encode(answer.text, add_special_tokens=False)
        assert len(prompt) == answer.prompt_tokens
        assert len(reply) == answer.reply_tokens == self._reply_tokens
        counts = self._earlier.shared_tokens(prompt), answer.cached_tokens, answer.restored_tokens
        sent = self._route, len(self.turns) + 1, kind, prompt
        self.turns.append(Turn(*sent, reply, answer.logprobs, *counts, self._reasons(answer.id)))
        self._earlier.add(prompt + reply)

    def _reasons(self, request_id):
        url = f"{self._server.status_url.removesuffix('/status')}/explain?id={request_id}"
        (record,) = json.loads(launch.fetch(url))
        return [f"{span['reason']} {span['detail']}".strip() for span in record["recomputed"]]


def converse(server, tokenizer, style, workload, kinds):
    """One conversation on each route, with vLLM's cache emptied before each round of turns."""
    chats = [Chat(server, tokenizer, style, route, workload, at) for at, route in enumerate(ROUTES)]
    with ThreadPoolExecutor(len(chats)) as threads:
        for kind in kinds:
            server.status()
            assert server.post("/reset_prefix_cache")["success"]
            list(threads.map(Chat.take_turn, chats, [kind] * len(chats)))
    return [turn for chat in chats for turn in chat.turns]
