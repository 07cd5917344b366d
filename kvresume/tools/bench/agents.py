"""What each agent sends: a first prompt, and then its history with the next tool output."""

import random
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from kvresume.tools.client import TOKEN_IDS

# Short, common words, which most tokenizers read as one token each.
_WORDS = """the of and to in is that for it as with was on be by at this from or have an they which
one you were all we when there can more if no out so what time up about into than them only other
new some could these two may first then do any like now over such our even most made after also
did many before must through back years where much your way well down should because each just
those people how too little state good very make world still own see work long get here between
both life being under never day same another know while last might great old year off come since
against go came right used take three file test line code error""".split()  # noqa: SIM905


def words(chance: random.Random, count: int) -> str:
    return " ".join(chance.choices(_WORDS, k=count))


@dataclass(frozen=True)
class Workload:
    """The defaults are the small workload of docs/benchmarks.md."""

    seed: int
    agents: int = 8
    turns: int = 6
    prompt_tokens: int = 1000
    reply_tokens: int = 24
    tool_tokens: int = 64
    gap_seconds: float = 0.2
    tool_calls: int | None = None
    """If set, the agents run tool loops of this length, with a follow-up after each answer."""

    def __str__(self) -> str:
        loops = "" if self.tool_calls is None else f", {self.tool_calls} tool calls in a loop"
        return f"{self.agents} agents, {self.turns} turns{loops}"


@dataclass(frozen=True)
class Replay:
    seed: int
    agents: int
    conversations: int
    scale: float
    max_gap_seconds: float

    def __str__(self) -> str:
        return f"{self.agents} agents, {self.conversations} traces at scale {self.scale:g}"


class Heard(NamedTuple):
    reply: list[int] | str
    reusable_tokens: int
    """The prompt's tokens whose KV an earlier turn computed."""


class Agent(Protocol):
    path: str

    def request(self) -> dict[str, Any]:
        """The fields of the next turn's request."""

    def hear(self, answer: dict[str, Any]) -> Heard:
        """Take in the server's answer, and prepare the next turn."""


class TokenAgent:
    """Sends token ids and gets token ids back, so that nothing is tokenized twice. Needs vLLM."""

    path = "completions"

    def __init__(self, workload: Workload, index: int) -> None:
        self._workload = workload
        self._random = random.Random(f"{workload.seed} {index}")
        self.tokens = self._random.choices(TOKEN_IDS, k=workload.prompt_tokens)
        self._kv_tokens = 0

    def request(self) -> dict[str, Any]:
        return {"prompt": self.tokens, "ignore_eos": True, "return_token_ids": True}

    def hear(self, answer: dict[str, Any]) -> Heard:
        reply: list[int] = answer["choices"][0]["token_ids"]
        reusable_tokens, self._kv_tokens = self._kv_tokens, _kv_tokens(answer)
        tool_output = self._random.choices(TOKEN_IDS, k=self._workload.tool_tokens)
        self.tokens = self.tokens + reply + tool_output
        return Heard(reply, reusable_tokens)


class ChatAgent:
    """Sends messages, using nothing beyond OpenAI's own API. Sizes are in words."""

    path = "chat/completions"

    def __init__(self, workload: Workload, index: int) -> None:
        self._workload = workload
        self._random = random.Random(f"{workload.seed} {index}")
        self._messages = [self._message(workload.prompt_tokens)]
        self._kv_tokens = 0

    def request(self) -> dict[str, Any]:
        return {"messages": self._messages}

    def hear(self, answer: dict[str, Any]) -> Heard:
        reply: str = answer["choices"][0]["message"]["content"] or ""
        reusable_tokens, self._kv_tokens = self._kv_tokens, _kv_tokens(answer)
        self._messages.append({"role": "assistant", "content": reply})
        self._messages.append(self._message(self._workload.tool_tokens))
        return Heard(reply, reusable_tokens)

    def _message(self, num_words: int) -> dict[str, str]:
        output = words(self._random, num_words)
        return {"role": "user", "content": f"{output}\n\nDescribe this tool output."}


def _kv_tokens(answer: dict[str, Any]) -> int:
    """The last token of a reply is sampled but never run, so it has no KV."""
    usage = answer["usage"]
    return max(int(usage["prompt_tokens"]) + int(usage["completion_tokens"]) - 1, 0)
