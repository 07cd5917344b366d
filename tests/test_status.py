"""The status port, the commands that read it, and the log."""

import ast
import json
import re
import socket
import urllib.error
import urllib.request
from pathlib import Path

import pytest
from typer.testing import CliRunner

from kvresume.bridge.reasons import ADVICE, Reason
from kvresume.cli import app, status
from kvresume.settings import TOKEN_VARIABLE, SettingsError
from kvresume.tools.launch import fetch
from tests.rig.engine import tokens

ROOT = Path(__file__).parents[1]


def get(engine, path, **headers):
    try:
        return fetch(
            urllib.request.Request(engine.connector.status_server.url + path, None, headers)
        )
    except urllib.error.HTTPError as error:
        return error.code


def run(engine, *words):
    url = engine.connector.status_server.url
    return CliRunner(env={"COLUMNS": "200"}).invoke(app, [*words, "--url", url])


def test_status_is_served_on_loopback_and_holds_no_prompt(start, log):
    engine = start({"status_port": 0})
    engine.stored_turn([31337] * 100, cache_salt="paprika")
    prompt = engine.stored_turn([31337] * 100, cache_salt="pepper")
    make_room = engine.hog(13)
    request = engine.add(prompt, cache_salt="pepper")
    engine.step()
    assert engine.connector.status_server.url.startswith("http://127.0.0.1:")
    status = json.loads(get(engine, "/status"))
    assert status == json.loads(json.dumps(engine.status))
    assert (status["restores"], status["waits"]) == (0, 1)
    assert [entry["request_id"] for entry in status["waiting"]] == [request.request_id]
    answers = [
        get(engine, path).decode()
        for path in ("/live", f"/explain?id={request.request_id}", "/requests?text=r")
    ]
    make_room()
    for text in (*answers, *log.lines("request")):
        assert not re.search(r"\b31337\b|pepper|paprika", text)


def test_taken_port_costs_a_warning(start, log):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        engine = start({"status_port": port})
    assert len(log.warnings(f"can't listen on 127.0.0.1 port {port}")) == 1
    assert engine.cached(engine.turn(engine.stored_turn(tokens(20)))) == 23


@pytest.mark.parametrize("host", ["0.0.0.0", "::"])
def test_off_loopback_it_does_not_start_without_a_token(start, host):
    with pytest.raises(SettingsError, match=TOKEN_VARIABLE):
        start({"status_host": host, "status_port": 0})


def test_token_guards_all_data(start, monkeypatch):
    monkeypatch.setenv(TOKEN_VARIABLE, "sesame")
    engine = start({"status_port": 0})
    request_id = engine.turn(tokens(20)).request_id
    for path in ("/status", "/live", f"/explain?id={request_id}", f"/requests?text={request_id}"):
        assert get(engine, path) == get(engine, path, Authorization="Bearer sésame") == 401
        assert json.loads(get(engine, path, Authorization="Bearer sesame", Host="proxy.example"))
    assert run(engine, "status").exit_code == 0
    assert TOKEN_VARIABLE in run(engine, "status", "--token", "wrong").stderr


def test_without_a_token_only_loopback_names_are_served(start):
    engine = start({"status_port": 0})
    assert get(engine, "/status", Host="rebound.example:8377") == 403
    for host in ("localhost:9000", "[::1]:9000", "127.0.0.1"):
        assert json.loads(get(engine, "/status", Host=host))["enabled"]


def test_commands_show_the_cause_and_keep_text_as_text(start):
    engine = start({"status_port": 0})
    prompt = engine.stored_turn(tokens(100), session_id="[blink]talk[/x]")
    prompt[40] = 7
    engine.submit("chatcmpl-a&b\x1b[2J-0123abcd", prompt, 1, session_id="[blink]talk[/x]")
    engine.drain()
    for result in (run(engine, "status"), run(engine, "explain", "chatcmpl-a&b\x1b[2J")):
        for text in ("history_rewritten at token 40", "only append", "[blink]talk[/x]", r"\x1b[2J"):
            assert text in result.stdout
    assert (
        json.loads(run(engine, "status", "--json").stdout)["recomputed"]["history_rewritten"] == 71
    )
    written = f"{engine.status['saved_bytes'] / 32:,.0f} bytes per reused token"
    assert written in run(engine, "status").stdout
    missing = run(engine, "explain", "other")
    assert (missing.exit_code, "last 4096 requests" in missing.stderr) == (1, True)


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_watch_follows_until_interrupted(start, monkeypatch, flags):
    engine, turns = start({"status_port": 0}), [tokens(123)]

    class Time:
        @staticmethod
        def sleep(seconds):
            if not turns:
                raise KeyboardInterrupt
            engine.turn(turns.pop())

    monkeypatch.setattr(status, "time", Time)
    result = run(engine, "status", "--watch", *flags)
    assert result.exit_code == 0
    assert re.search(r'new"?:? 123', result.stdout)


def test_bad_query_for_requests_is_refused(start):
    engine = start({"status_port": 0})
    for query in ("limit=-1", "limit=x", "limit=" + "9" * 5000, "reason=slow"):
        assert get(engine, f"/requests?{query}") == 400


def test_log_stays_short_under_a_thousand_waiters(start, log):
    engine = start({"max_wait": 10**6})
    prompt = engine.stored_turn(tokens(100))
    make_room = engine.hog(13)
    oldest, *_ = [engine.add(prompt, reply=1) for _ in range(1000)]
    engine.step(80, seconds=1)
    assert len(engine.status["waiting"]) == 1000
    assert len(log.lines("waiting for GPU capacity")) == 3 * 30
    assert len(log.lines(f"{oldest.request_id!r} waiting for GPU capacity")) == 3
    assert log.lines("leaving out lines of 'waiting'")
    engine.add(prompt, reply=1)
    engine.step(5)
    assert log.lines("left out 970 lines of 'waiting'")
    make_room()


def test_manual_lists_every_reason():
    manual = (ROOT / "docs" / "monitoring.md").read_text()
    assert [reason for reason in Reason if f"`{reason}`" not in manual] == []


def test_every_reason_has_advice():
    assert set(ADVICE) == set(Reason)


def test_manual_lists_every_log_line():
    table = (ROOT / "docs" / "monitoring.md").read_text().partition("## Log lines")[2]
    cells = [row.split("|")[1] for row in table.splitlines() if row.startswith("| `")]
    listed, formats = re.findall(r"`(.+?)`", " ".join(cells)), []
    for file in (ROOT / "kvresume").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            match node:
                case ast.Call(ast.Attribute(ast.Name("logger"), level), [ast.Constant(text), *_]):
                    formats += [text] * (level != "debug")
                case ast.Call(ast.Name("LogLine"), [_, ast.Constant(kind), _]):
                    formats.append(kind)
    assert len(formats) > 20
    assert [text for text in formats if not any(x in text or text in x for x in listed)] == []
