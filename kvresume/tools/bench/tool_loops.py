"""An agent that calls tools, answers, and gets a follow-up, through the server's chat template."""

import json
import random
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvresume.tools.bench.agents import Heard, Workload, words
from kvresume.tools.client import ServerError

Message = dict[str, Any]
FOLLOW_UP_WORDS = 24
_SCRIPTED_WORDS = 8
TOOL = {
    "name": "search",
    "description": "Search the project's files.",
    "parameters": {
        "type": "object",
        "properties": {"query": {"type": "string"}},
        "required": ["query"],
    },
}


class Script:
    """A conversation's messages. The client decides when a tool is called, so any model will do."""

    def __init__(self, workload: Workload, index: int) -> None:
        self._workload = workload
        self._random = random.Random(f"{workload.seed} {index}")
        self._calls_in_loop = 0
        system_words = workload.prompt_tokens // 2
        system = words(random.Random(f"{workload.seed} system"), system_words)
        task = words(self._random, workload.prompt_tokens - system_words)
        self.messages: list[Message] = [
            {"role": "system", "content": system},
            {"role": "user", "content": task},
        ]

    def add_reply(self, reasoning: str | None, content: str | None) -> None:
        """Add what the model wrote, and then a tool's result or the user's follow-up.

        Reasoning is made up if the model gave none, and so is a final answer.
        """
        reply: Message = {
            "role": "assistant",
            "reasoning": reasoning or words(self._random, _SCRIPTED_WORDS),
            "content": content or "",
        }
        if self._calls_in_loop == self._workload.tool_calls:
            self._calls_in_loop = 0
            reply["content"] = content or words(self._random, _SCRIPTED_WORDS)
            following = {"role": "user", "content": words(self._random, FOLLOW_UP_WORDS)}
        else:
            self._calls_in_loop += 1
            call_id = f"call{len(self.messages):05}"  # Mistral's templates need nine characters
            arguments = json.dumps({"query": words(self._random, 2)})
            function = {"name": TOOL["name"], "arguments": arguments}
            reply["tool_calls"] = [{"id": call_id, "type": "function", "function": function}]
            result = words(self._random, self._workload.tool_tokens)
            following = {"role": "tool", "tool_call_id": call_id, "content": result}
        self.messages += [reply, following]


class EarlierTurns:
    """The tokens of a conversation's turns, with all the branches that a template has left."""

    def __init__(self) -> None:
        self._branches: list[NDArray[np.int64]] = []

    def shared_tokens(self, prompt: Sequence[int]) -> int:
        """The length of the longest prefix that the prompt shares with any of the turns."""
        ids = np.array(prompt, np.int64)
        return max((_common_tokens(branch, ids) for branch in self._branches), default=0)

    def add(self, tokens: Sequence[int]) -> None:
        ids = np.array(tokens, np.int64)
        self._branches = [one for one in self._branches if _common_tokens(one, ids) < len(one)]
        self._branches.append(ids)


def _common_tokens(one: NDArray[np.int64], other: NDArray[np.int64]) -> int:
    length = min(len(one), len(other))
    differences = np.flatnonzero(one[:length] != other[:length])
    return int(differences[0]) if len(differences) else length


class ToolAgent:
    """Sends a ``Script``. It needs vLLM's token ids to see what the template has rewritten."""

    path = "chat/completions"

    def __init__(self, workload: Workload, index: int) -> None:
        self._script = Script(workload, index)
        self._earlier = EarlierTurns()

    def request(self) -> dict[str, Any]:
        return {
            "messages": self._script.messages,
            "tools": [{"type": "function", "function": TOOL}],
            "tool_choice": "none",  # the tools are still rendered, and the server needs no parser
            "return_token_ids": True,
        }

    def hear(self, answer: dict[str, Any]) -> Heard:
        choice = answer["choices"][0]
        prompt, reply = answer.get("prompt_token_ids"), choice.get("token_ids")
        if not prompt or reply is None:
            raise ServerError(
                "/v1/chat/completions ignored return_token_ids, which --tool-calls needs. "
                "Use a vLLM server, or leave that option out"
            )
        # A prompt's last token is always run, and a reply's last token never is.
        reusable_tokens = self._earlier.shared_tokens(prompt[:-1])
        self._earlier.add(prompt + reply[:-1])
        message = choice["message"]
        reasoning = message.get("reasoning") or message.get("reasoning_content")
        self._script.add_reply(reasoning, message.get("content"))
        return Heard(reply, reusable_tokens)
