"""The driver against small servers of our own. e2e/ runs it against vLLM."""

import asyncio
import json
import re

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from typer.testing import CliRunner

from kvresume.cli import app
from kvresume.tools.bench import writes
from kvresume.tools.bench.agents import Workload
from kvresume.tools.bench.driver import Api, Run, Turn
from kvresume.tools.bench.report import summarize
from kvresume.tools.bench.tool_loops import EarlierTurns
from tests.rig.browser import browser_page

SMALL = ("--agents", "2", "--turns", "3", "--prompt-tokens", "20", "--gap", "0")


def test_summary():
    def turn(prompt_tokens, cached_tokens, restored_tokens, seconds):
        return Turn(
            prompt_tokens, 11, cached_tokens, restored_tokens, seconds, "", prompt_tokens - 40
        )

    first = [turn(100, 30, 30, 1), turn(150, 110, 46, 2), turn(200, 0, 0, 6)]
    second = [turn(100, None, 0, 1), turn(150, 140, 0, 5)]  # more than its last turn computed
    summary = summarize(Run("m", Api.TOKENS, Workload(0), 5.0, [first, second]))
    assert summary.decode_tokens_per_second == 11
    assert (summary.cached_tokens, summary.prompt_tokens) == (280, 700)
    assert summary.reuse == (110 + 0 + 110) / (110 + 160 + 110)
    assert (summary.worst_shortfall_tokens, summary.written_bytes_per_reused_token) == (160, None)
    assert summary.later_turns == 3
    assert (summary.later_turns_with_hit, summary.later_turns_with_restore) == (2, 1)
    assert (summary.mean_turn_seconds, summary.worst_turn_seconds) == (3, 6)


async def bench(chat, *arguments, status=None):
    """Runs the command against a server that has OpenAI's chat API, and perhaps a status."""

    async def models(_):
        return web.json_response({"data": [{"id": "[/odd] name"}]})

    server_app = web.Application()
    server_app.add_routes([web.get("/v1/models", models), web.post("/v1/chat/completions", chat)])
    server_app.add_routes([web.get("/status", status)] if status else [])
    async with TestServer(server_app, host="127.0.0.1") as server:
        command = ["bench", str(server.make_url("/v1/")), *SMALL, *arguments]
        command += ["--status-url", str(server.make_url("/"))] if status else []
        return await asyncio.to_thread(CliRunner().invoke, app, command)


def plain_chat(seen):
    async def chat(request):
        body = await request.json()
        seen.append((body, request.headers.get("Authorization")))
        usage = {"prompt_tokens": 10 * len(body["messages"]), "completion_tokens": 2}
        return web.json_response({"choices": [{"message": {"content": "ok"}}], "usage": usage})

    return chat


async def test_any_chat_server_works_and_what_it_does_not_report_stays_unknown():
    seen = []
    result = await bench(plain_chat(seen), "--json", "--api-key", "key")
    summary = json.loads(result.stdout)
    assert (summary["api"], summary["later_turns"], summary["prompt_tokens"]) == ("chat", 4, 180)
    assert summary["reuse"] is summary["later_turns_with_restore"] is None
    assert "6 of 6 turns" in result.stderr
    assert "--enable-prompt-tokens-details" in result.stderr
    assert {key for body, _ in seen for key in body} == {
        "model",
        "messages",
        "max_tokens",
        "temperature",
    }
    assert {header for _, header in seen} == {"Bearer key"}


async def test_table():
    result = await bench(plain_chat([]))
    assert result.exit_code == 0
    for text in ("[/odd] name", "decode tok/s", "later turns with a restore", "worst turn"):
        assert text in result.stdout


async def refuse(_):
    return web.Response(status=400, text="the prompt is too long")


async def babble(_):
    return web.Response(text="<html>")


async def omit(_):
    return web.json_response({"choices": []})


async def no_count(_):
    return web.json_response({"usage": {"prompt_tokens": 1, "completion_tokens": None}})


async def stall(_):
    await asyncio.sleep(1)


@pytest.mark.parametrize(
    ("chat", "message"),
    [
        (refuse, "answered 400: the prompt is too long"),
        (babble, "didn't answer with JSON"),
        (omit, "left a field out of its answer: 'usage'"),
        (no_count, "left a field out of its answer"),
        (stall, "didn't answer within 0.5 s"),
    ],
)
async def test_failed_request_gives_its_cause_and_no_figures(chat, message):
    result = await bench(chat, "--timeout", "0.5")
    assert (result.exit_code, result.stdout) == (1, "")
    assert message in result.stderr


def test_url_without_a_scheme_is_refused():
    result = CliRunner().invoke(app, ["bench", "not-a-url"])
    assert result.exit_code == 2
    assert "http://" in result.stderr


async def test_report_gathers_arms_and_draws_them(tmp_path):
    report, hostile = tmp_path / "report.html", "</script><img src=x onerror=alert(1)>"

    async def chat(request):
        size = 10 * len((await request.json())["messages"])
        details = {"cached_tokens": max(size - 20, 0)}
        usage = {"prompt_tokens": size, "completion_tokens": 2, "prompt_tokens_details": details}
        return web.json_response({"choices": [{"message": {"content": "ok"}}], "usage": usage})

    await bench(plain_chat([]), "--report", str(report), "--model", hostile)
    result = await bench(chat, "--report", str(report), "--json")
    reuse, before = json.loads(result.stdout)["reuse"], report.read_bytes()
    refused = await bench(chat, "--report", str(report), "--turns", "4")
    assert (refused.exit_code, "turns is 3 there and 4 here" in refused.stderr) == (1, True)
    assert report.read_bytes() == before

    def look():
        with browser_page() as page:
            page.goto(report.as_uri())
            assert page.locator("thead th").all_inner_texts() == [hostile, "[/odd] name"]
            cells = page.locator("tr", has=page.get_by_text("reuse", exact=True)).locator("td")
            assert cells.all_inner_texts() == ["n/a", f"{reuse:.3f}"]
            assert page.get_by_role("img", name="mean seconds").locator("circle").count() == 6

    await asyncio.to_thread(look)


async def test_report_does_not_overwrite_another_file(tmp_path):
    (notes := tmp_path / "notes.html").write_text("mine")
    seen = []
    result = await bench(plain_chat(seen), "--report", str(notes))
    assert (result.exit_code, notes.read_text(), seen) == (1, "mine", [])
    assert "isn't a report" in result.stderr


async def test_arms_get_the_same_prompts():
    seen, apps = ([], []), [web.Application(), web.Application()]
    for one, requests in zip(apps, seen, strict=True):
        one.router.add_post("/v1/chat/completions", plain_chat(requests))
    async with (
        TestServer(apps[0], host="127.0.0.1") as a,
        TestServer(apps[1], host="127.0.0.1") as b,
    ):
        arms = ["--arm", f"a={a.make_url('/')}", "--arm", f"b={b.make_url('/')}"]
        command = ["bench", *arms, *SMALL, "--model", "m", "--json"]
        result = await asyncio.to_thread(CliRunner().invoke, app, command)
    assert list(json.loads(result.stdout)) == ["a", "b"]
    assert sorted(map(str, seen[0])) == sorted(map(str, seen[1])) != []


class ReasoningServer:
    """Its template drops reasoning at the user's next message. A token is a character.

    It caches whole blocks of each sequence, and its saves are published one /status later.
    """

    def __init__(self, block_tokens=1):
        self.block_tokens, self.bodies, self.sequences = block_tokens, [], []
        self.saved_bytes, self.pending_bytes, self.cached_tokens = 5000, 0, 700
        self.prefill_rate = 100

    async def chat(self, request):
        self.bodies.append(body := await request.json())
        last_user = max(at for at, one in enumerate(body["messages"]) if one["role"] == "user")
        text = ""
        for at, one in enumerate(body["messages"]):
            thought = f"({one['reasoning']})" if at > last_user and "reasoning" in one else ""
            text += f"|{one['role']}:{thought}{one['content']}"
        text, thought = f"{text}|assistant:(", f"thought {len(body['messages']):03}"
        prefixes = (text[:length] for length in range(len(text), 0, -1))
        known = (len(x) for x in prefixes if any(one.startswith(x) for one in self.sequences))
        shared = next(known, 0)
        cached = shared - shared % self.block_tokens
        self.sequences.append(text + thought[:-1])
        self.cached_tokens += cached
        self.pending_bytes += 1000
        usage = {"prompt_tokens": len(text), "completion_tokens": len(thought)}
        message = {"reasoning": thought, "content": None}
        return web.json_response(
            {
                "prompt_token_ids": list(text.encode()),
                "choices": [{"message": message, "token_ids": list(thought.encode())}],
                "usage": usage | {"prompt_tokens_details": {"cached_tokens": cached}},
            }
        )

    async def status(self, _):
        tokens = {"gpu": 100, "host": 200, "store": self.cached_tokens - 300, "new": 12345}
        status = {"enabled": True, "saved_bytes": self.saved_bytes, "tokens": tokens}
        status["prefill_estimate"] = {
            "saved_seconds": self.cached_tokens / 100,
            "lost_seconds": 3.0,
            "tokens_per_second": self.prefill_rate,
        }
        status["saves_pending"] = int(self.pending_bytes > 0)
        self.saved_bytes, self.pending_bytes = self.saved_bytes + self.pending_bytes, 0
        return web.json_response(status)


LOOPS = ("--tool-calls", "2", "--turns", "7", "--agents", "1", "--seed", "1", "--json")


async def test_tool_loops_carry_the_reasoning_and_a_seed_fixes_them():
    servers = ReasoningServer(), ReasoningServer(), ReasoningServer()
    for server, seed in zip(servers, "112", strict=True):
        await bench(server.chat, *LOOPS, "--seed", seed)
    assert servers[0].bodies == servers[1].bodies != servers[2].bodies
    body = servers[0].bodies[-1]
    loop = ["user", "assistant", "tool", "assistant", "tool", "assistant"]
    assert [one["role"] for one in body["messages"]] == ["system", *loop, *loop, "user"]
    for at in range(2, 14, 2):
        reply, following = body["messages"][at : at + 2]
        assert reply["reasoning"] == f"thought {at:03}"
        if following["role"] == "tool":
            (call,) = reply["tool_calls"]
            assert call["id"] == following["tool_call_id"]
            assert call["function"]["name"] == body["tools"][0]["function"]["name"]
        else:
            assert reply["content"]
            assert "tool_calls" not in reply


async def test_tool_loops_count_only_what_the_template_left_of_earlier_turns():
    exact = json.loads((await bench(ReasoningServer().chat, *LOOPS)).stdout)
    assert (exact["reuse"], exact["worst_shortfall_tokens"], exact["later_turns"]) == (1, 0, 6)
    in_blocks = json.loads((await bench(ReasoningServer(64).chat, *LOOPS)).stdout)
    assert 0.8 < in_blocks["reuse"] < 1
    assert 0 < in_blocks["worst_shortfall_tokens"] < 64


def test_prompt_is_compared_with_every_earlier_branch():
    earlier = EarlierTurns()
    assert earlier.shared_tokens([1, 2]) == 0
    for tokens in ([1, 2, 3], [1, 2, 3, 4, 5], [1, 2, 9], [1]):
        earlier.add(tokens)
    prompts = [1, 2, 3, 4, 5, 6], [1, 2, 3, 4, 0], [1, 2, 9, 9], [1, 2], [7], []
    assert [earlier.shared_tokens(prompt) for prompt in prompts] == [5, 4, 3, 2, 0, 0]


async def test_tool_loops_need_token_ids():
    result = await bench(plain_chat([]), *LOOPS)
    assert (result.exit_code, result.stdout) == (1, "")
    assert "ignored return_token_ids" in result.stderr


@pytest.mark.parametrize("workload", [(), LOOPS])
async def test_bytes_written_are_those_of_the_timed_run_alone(tmp_path, workload):
    server, report = ReasoningServer(), tmp_path / "report.html"
    arguments = *workload, "--json", "--report", str(report)
    summary = json.loads((await bench(server.chat, *arguments, status=server.status)).stdout)
    each = 1000 * (len(server.bodies) - 1) / summary["cached_tokens"]
    assert summary["written_bytes_per_reused_token"] == each
    await bench(server.chat, *arguments)
    assert f"per reused token</th><td>{each:,.0f}</td><td>n/a</td>" in report.read_text()


async def test_prefill_estimates_are_those_of_the_timed_run_and_need_a_rate(tmp_path):
    server, report = ReasoningServer(), tmp_path / "report.html"
    arguments = "--json", "--report", str(report)
    summary = json.loads((await bench(server.chat, *arguments, status=server.status)).stdout)
    saved = summary["estimated_prefill_saved_seconds"]
    assert saved == pytest.approx(summary["cached_tokens"] / 100)
    assert summary["estimated_prefill_lost_seconds"] == 0
    server.prefill_rate = None
    await bench(server.chat, *arguments, status=server.status)
    assert f"saved (estimate)</th><td>{saved:,.1f} s</td><td>n/a</td>" in report.read_text()


async def test_engine_that_is_never_idle_still_gets_a_figure(monkeypatch):
    monkeypatch.setattr(writes, "SETTLE_SECONDS", 0)
    server = ReasoningServer()

    async def busy(request):
        server.pending_bytes += 1
        return await server.status(request)

    result = await bench(server.chat, "--json", status=busy)
    assert json.loads(result.stdout)["written_bytes_per_reused_token"] > 0


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"enabled": False, "off_reason": "no KV cache"}, "checkpoints are off: no KV cache"),
        (["healthy"], "isn't kvresume's status port"),
    ],
)
async def test_useless_status_port_shows_before_any_turn(body, message):
    async def status(_):
        return web.json_response(body)

    seen = []
    result = await bench(plain_chat(seen), status=status)
    assert (result.exit_code, seen) == (1, [])
    assert message in result.stderr


async def test_each_arm_has_its_own_status_port():
    engine, server_app = ReasoningServer(), web.Application()
    server_app.router.add_post("/v1/chat/completions", engine.chat)
    server_app.router.add_get("/status", engine.status)
    async with TestServer(server_app, host="127.0.0.1") as server:
        url = server.make_url("/")
        arms = ["--arm", f"a={url}", "--arm", f"b={url}", "--status-url", f"b={url}"]
        command = ["bench", *arms, *SMALL, "--model", "m", "--json"]
        result = await asyncio.to_thread(CliRunner().invoke, app, command)
    a, b = (arm["written_bytes_per_reused_token"] for arm in json.loads(result.stdout).values())
    assert a is None
    assert b > 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--tool-calls 1 --api tokens", "--tool-calls can't go with"),
        ("--tool-calls 1 --traces .", "--tool-calls can't go with"),
        ("--status-url a={url}", "isn't http://HOST:PORT"),
        ("--status-url {url} --status-url {url}", "one server has one"),
        ("--arm a={url} --status-url {url}", "isn't NAME=http://HOST:PORT"),
        ("--arm a={url} --status-url b={url}", "names 'b', but no --arm does"),
    ],
)
async def test_options_that_do_not_go_together(arguments, message):
    async with TestServer(web.Application(), host="127.0.0.1") as server:
        url = str(server.make_url("/"))
        command = ["bench", *arguments.format(url=url).split()]
        command += [] if "--arm" in command else [url]
        result = await asyncio.to_thread(CliRunner(env={"COLUMNS": "200"}).invoke, app, command)
    assert (result.exit_code, message in result.stderr) == (2, True)


async def test_report_from_before_tool_loops_takes_further_arms(tmp_path):
    server, report = ReasoningServer(), tmp_path / "report.html"
    await bench(server.chat, "--report", str(report))
    older, removed = re.subn(r'"tool_calls": null, |, "writes": null', "", report.read_text())
    assert removed == 2
    report.write_text(older)
    assert "Added the arm" in (await bench(server.chat, "--report", str(report))).stderr
    refused = await bench(server.chat, "--report", str(report), "--tool-calls", "2")
    assert "tool_calls is not set there and 2 here" in refused.stderr
