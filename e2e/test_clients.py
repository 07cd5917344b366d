"""What clients send to a real chat model: the ``openai`` client's tool loop, and their names."""

import itertools
import json
import random
from dataclasses import dataclass
from pathlib import Path

import openai
import pytest

from e2e.names import ROUTES, assert_finds_requests, assert_names_conversations, name_given
from e2e.serving import Server
from kvresume.tools import launch
from kvresume.tools.demo import MODEL, REVISION

BLOCK_TOKENS = 128
POOL_BLOCKS = 8
"""Room for one conversation, so each has left the GPU by its next turn."""
CITIES = ["Oslo", "Lima", "Cairo"]
STOP = [" degrees", ".", "\n"]
TOOL = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "The weather in a city.",
        "strict": True,
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "enum": CITIES}},
            "required": ["city"],
            "additionalProperties": False,
        },
    },
}
# SmolLM2's own template leaves tools and their calls out. This adds them in the Hermes format.
TEMPLATE = r"""
{{- '<|im_start|>system\nYou can call these tools:\n' + (tools or []) | tojson + '<|im_end|>\n' }}
{%- for message in messages %}
  {{- '<|im_start|>' + message.role + '\n' + (message.content or '') }}
  {%- for call in message.tool_calls or [] %}
    {{- '<tool_call>\n{"name": "' + call.function.name + '", "arguments": ' }}
    {{- call.function.arguments | tojson + '}\n</tool_call>' }}
  {%- endfor %}
  {{- '<|im_end|>\n' }}
{%- endfor %}
{{- '<|im_start|>assistant\n' if add_generation_prompt else '' }}
"""


@dataclass
class Turn:
    message: dict
    stop_reason: str | None
    prompt: list[int]
    reply: list[int]
    cached_tokens: int


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    scratch, port = tmp_path_factory.mktemp("clients"), launch.free_port()
    (scratch / "template.jinja").write_text(TEMPLATE)
    settings = {"store": str(scratch / "store"), "host_memory": "256MiB", "status_port": port}
    by_name_alone = {
        "kv_connector": "KVResumeConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": settings,
    }
    flags = [
        *("--revision", REVISION),
        *("--enforce-eager", "--dtype", "float32", "--enable-prefix-caching"),
        *("--block-size", str(BLOCK_TOKENS), "--max-model-len", str(POOL_BLOCKS * BLOCK_TOKENS)),
        *("--num-gpu-blocks-override", str(POOL_BLOCKS + 1), "--kv-cache-memory-bytes", str(2**30)),
        *("--chat-template", str(scratch / "template.jinja")),
        *("--enable-auto-tool-choice", "--tool-call-parser", "hermes"),
        *("--middleware", "e2e.names.gateway"),
        *("--kv-transfer-config", json.dumps(by_name_alone)),
    ]
    environment = launch.ONE_CPU_THREAD | {"TORCH_COMPILE_DISABLE": "1"}
    environment["PYTHONPATH"] = str(Path(__file__).parents[1])
    # Not e2e.entry: its forked workers would inherit the name, and not have to load the plugin.
    with launch.vllm_server(MODEL, flags, scratch / "log", environment) as (url, process):
        yield Server(url, f"http://127.0.0.1:{port}/status", scratch / "log", process)


def take_turn(client, messages, **options):
    """Streams a reply, and adds it to the messages as an agent's loop does."""
    with client.chat.completions.stream(
        model=MODEL,
        messages=messages,
        tools=[TOOL],
        temperature=0,
        max_tokens=64,
        stream_options={"include_usage": True},
        extra_body={"return_token_ids": True},
        **options,
    ) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
        answer = stream.get_final_completion()
    choices = [choice for chunk in chunks for choice in chunk.choices]
    assert len(choices) > 2
    fields = {"role": True, "content": True, "tool_calls": {"__all__": {"id", "type", "function"}}}
    messages.append(answer.choices[0].message.model_dump(include=fields, exclude_none=True))
    return Turn(
        messages[-1],
        getattr(choices[-1], "stop_reason", None),
        chunks[0].prompt_token_ids,
        [token for choice in choices for token in getattr(choice, "token_ids", None) or ()],
        answer.usage.prompt_tokens_details.cached_tokens,
    )


def agent(client, city):
    """Yields its turns: a tool call, an answer that a stop string ends, and both again."""
    chance = random.Random(city)
    notes = " ".join(f"Day {day} in {city}: {chance.randint(0, 40)} degrees." for day in range(30))
    messages = [{"role": "user", "content": f"{notes}\nWhat is the weather in {city} today?"}]
    for _ in range(2):
        turn = take_turn(
            client, messages, tool_choice={"type": "function", "function": {"name": "get_weather"}}
        )
        (call,) = turn.message["tool_calls"]
        assert json.loads(call["function"]["arguments"])["city"] in CITIES
        yield turn
        result = f"It is sunny in {city}, and {chance.randint(0, 40)} degrees."
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
        messages.append({"role": "user", "content": "Tell me that in a few short sentences."})
        turn = take_turn(client, messages, tool_choice="none", stop=STOP)
        yield turn
        messages.append({"role": "user", "content": "And tomorrow?"})


def test_tool_calling_loop_resumes_from_restored_pages(server):
    direct = openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", http_client=direct) as client:
        rounds = list(zip(*(agent(client, city) for city in CITIES), strict=True))
    pairs = [
        pair for one, other in itertools.pairwise(rounds) for pair in zip(one, other, strict=True)
    ]
    assert any(earlier.stop_reason in STOP for earlier, _ in pairs)
    for earlier, later in pairs:
        # A call's JSON is rendered again and a stop string is cut off, so only prompts must match.
        assert later.prompt[: len(earlier.prompt)] == earlier.prompt
        assert later.cached_tokens >= len(earlier.prompt)
    cached_tokens = sum(later.cached_tokens for _, later in pairs)
    reuse = cached_tokens / sum(len(earlier.prompt) + len(earlier.reply) for earlier, _ in pairs)
    status = server.status()
    print(f"reuse {reuse:.3f}", status["tokens"], status["recomputed"])
    assert reuse > 0.95
    assert status["tokens"]["host"] > cached_tokens / 2
    assert {reason for reason, count in status["recomputed"].items() if count} <= {
        "reply_rewritten"
    }


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", ROUTES)
def test_conversation_has_the_name_that_its_client_sends(server, route, stream):
    assert_names_conversations(server, MODEL, route, stream=stream)


@pytest.mark.parametrize("route", ROUTES)
def test_explain_finds_a_request_by_either_id(server, route):
    assert_finds_requests(server, MODEL, route)


def test_session_id_from_a_users_middleware_wins(server):
    headers = {"X-Ticket": "bug-7", "X-Claude-Code-Session-Id": "claude"}
    assert name_given(server, MODEL, "/v1/messages", headers) == "bug-7"


@pytest.mark.parametrize("key", ["\ud800", "k" * 2**20, ["key"]], ids=["surrogate", "huge", "list"])
def test_odd_key_fails_no_request(server, key):
    name = name_given(server, MODEL, "/v1/chat/completions", {}, prompt_cache_key=key)
    assert len(bytes.fromhex(name)) == (32 if isinstance(key, str) else 16)
