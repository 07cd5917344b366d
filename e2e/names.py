"""Checks that a real server knows conversations and requests by their clients' names."""

import json
import urllib.request
import uuid

from kvresume.tools import launch

CHAT = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}
ROUTES = {
    "/v1/chat/completions": CHAT,
    "/v1/completions": {"prompt": "Hello", "max_tokens": 1},
    "/v1/responses": {"input": "Hello", "max_output_tokens": 1},
    "/v1/messages": CHAT,
}


async def gateway(request, call_next):
    """A user's own ``--middleware``. It reads the body, and turns a header into vLLM's."""
    await request.body()
    if ticket := request.headers.get("X-Ticket"):
        request.scope["headers"].append((b"x-session-id", ticket.encode()))
    return await call_next(request)


def name_given(server, model, route, headers, **fields):
    """Sends a request, and returns its conversation's name on the live page."""
    # The salt makes it a new conversation.
    body = ROUTES[route] | {"model": model, "cache_salt": uuid.uuid4().hex} | fields
    headers = {"Content-Type": "application/json"} | headers
    request = urllib.request.Request(server.url + route, json.dumps(body).encode(), headers)
    launch.fetch(request, timeout_seconds=300)
    server.status()
    live = json.loads(launch.fetch(server.status_url.removesuffix("status") + "live"))
    return live["latest_turns"][0]["conversation"]


def assert_names_conversations(server, model, route, *, stream):
    one, other, key = (str(uuid.uuid4()) for _ in range(3))
    user = {"metadata": {"user_id": json.dumps({"device_id": "1f", "session_id": other})}}
    for headers, fields, expected in [
        ({"X-Claude-Code-Session-Id": one}, user, one),
        ({"session-id": one, "thread-id": other}, {"prompt_cache_key": key}, f"{one}/{other}"),
        ({"X-Session-ID": "修复 résumé".encode()}, {}, "修复 résumé"),
        ({}, user, other),
        ({}, {"prompt_cache_key": key}, key),
    ]:
        assert name_given(server, model, route, headers, stream=stream, **fields) == expected


def assert_finds_requests(server, model, route):
    """By the response's id, and by the client's own."""
    own_id = str(uuid.uuid4())
    headers = {"Content-Type": "application/json", "X-Request-Id": own_id}
    body = json.dumps(ROUTES[route] | {"model": model}).encode()
    request = urllib.request.Request(server.url + route, body, headers)
    answer = json.loads(launch.fetch(request, timeout_seconds=300))
    server.status()
    url = server.status_url.removesuffix("status") + "explain?id="
    (one,), (other,) = (json.loads(launch.fetch(url + name)) for name in (own_id, answer["id"]))
    assert (one["request_id"], one["state"]) == (other["request_id"], "finished")
