"""One chat, sent through each of vLLM's three routes for agents."""

import json
from dataclasses import dataclass

from e2e.serving import restored
from kvresume.tools.bench.tool_loops import TOOL

CHAT_TOOLS = [{"type": "function", "function": TOOL}]


@dataclass(frozen=True)
class Answer:
    id: str
    text: str
    prompt_tokens: int
    reply_tokens: int
    cached_tokens: int
    restored_tokens: int
    logprobs: list[float] | None = None
    """The reply's, if the route has them."""


def chat_completions(server, messages, max_tokens, common):
    body = {"messages": messages, "tools": CHAT_TOOLS, "tool_choice": "none", "logprobs": True}
    answer = server.post("/v1/chat/completions", common | body | {"max_tokens": max_tokens})
    usage, (choice,) = answer["usage"], answer["choices"]
    return Answer(
        answer["id"],
        choice["message"]["content"],
        usage["prompt_tokens"],
        usage["completion_tokens"],
        usage["prompt_tokens_details"]["cached_tokens"],
        restored(answer),
        [token["logprob"] for token in choice["logprobs"]["content"]],
    )


def responses(server, messages, max_tokens, common):
    system, *rest = messages
    body = {
        "instructions": system["content"],
        "input": [item for at, message in enumerate(rest) for item in _items(at, message)],
        "tools": [{"type": "function", **TOOL}],
        "tool_choice": "none",
        "max_output_tokens": max_tokens,
        "include": ["message.output_text.logprobs"],
        "top_logprobs": 1,
        "store": False,
    }
    answer = server.post("/v1/responses", common | body)
    usage = answer["usage"]
    (part,) = (part for item in answer["output"] for part in item["content"])
    return Answer(
        answer["id"],
        part["text"],
        usage["input_tokens"],
        usage["output_tokens"],
        usage["input_tokens_details"]["cached_tokens"],
        restored(answer),
        [token["logprob"] for token in part["logprobs"]],
    )


def _items(position, message):
    if message["role"] == "tool":
        call_id, output = message["tool_call_id"], message["content"]
        yield {"type": "function_call_output", "call_id": call_id, "output": output}
        return
    if "reasoning" in message:
        content = [{"type": "reasoning_text", "text": message["reasoning"]}]
        yield {"type": "reasoning", "id": f"rs_{position}", "summary": [], "content": content}
    if message["content"]:
        yield {"role": message["role"], "content": message["content"]}
    for call in message.get("tool_calls", ()):
        yield {"type": "function_call", "call_id": call["id"], **call["function"]}


def anthropic_messages(server, messages, max_tokens, common):
    system, *rest = messages
    tool = {"name": TOOL["name"], "description": TOOL["description"]}
    body = {
        "system": system["content"],
        "messages": [
            {"role": "assistant" if "reasoning" in one else "user", "content": list(_blocks(one))}
            for one in rest
        ],
        "tools": [tool | {"input_schema": TOOL["parameters"]}],
        "tool_choice": {"type": "none"},
        "max_tokens": max_tokens,
    }
    answer = server.post("/v1/messages", common | body)
    usage = answer["usage"]
    cached_tokens = usage["cache_read_input_tokens"]
    return Answer(
        answer["id"],
        "".join(block["text"] for block in answer["content"]),
        usage["input_tokens"] + cached_tokens + usage.get("cache_creation_input_tokens", 0),
        usage["output_tokens"],
        cached_tokens,
        restored(answer),
    )


def _blocks(message):
    if message["role"] == "tool":
        call_id, content = message["tool_call_id"], message["content"]
        yield {"type": "tool_result", "tool_use_id": call_id, "content": content}
        return
    if "reasoning" in message:
        yield {"type": "thinking", "thinking": message["reasoning"], "signature": ""}
    if message["content"]:
        yield {"type": "text", "text": message["content"]}
    for call in message.get("tool_calls", ()):
        name, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
        yield {"type": "tool_use", "id": call["id"], "name": name, "input": arguments}


ROUTES = {
    "/v1/chat/completions": chat_completions,
    "/v1/responses": responses,
    "/v1/messages": anthropic_messages,
}
