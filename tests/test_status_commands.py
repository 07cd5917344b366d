"""``kvresume status`` and ``kvresume explain`` on conversations, and on several engines."""

import json
import re
import socket

import pytest
from typer.testing import CliRunner

from kvresume.cli import app
from kvresume.cli.engines import status_urls
from tests.rig.engine import tokens
from tests.rig.timed import ROOMY, measure_rate, timed_turn

pytestmark = pytest.mark.any_release
PORT = {"status_port": 0}


def url_of(engine):
    return engine.connector.status_server.url


def run(words, *urls, **environment):
    flags = [word for url in urls for word in ("--url", url)]
    return CliRunner(env={"COLUMNS": "200"} | environment).invoke(app, [*words, *flags])


@pytest.fixture
def down():
    """The URL of a port that is ours, and refuses connections."""
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{unused.getsockname()[1]}"


def talk(engines, name):
    """A turn on each engine, after the last one's. They all read the first one's clock."""
    prompt, ids = tokens(40), []
    for engine in engines:
        engine.clock.now = max(one.clock.now for one in engines)
        request = timed_turn(engine, prompt, 1, session_id=name)
        engine.clear_gpu()
        prompt, ids = [*request.all_token_ids, *tokens(6)], [*ids, request.request_id]
    for engine in engines:
        engine.clock.now = engines[-1].clock.now
    return ids


@pytest.mark.parametrize("name", ["[blink]fix login[/x] &id=%41#é", "long" * 100])
def test_explain_takes_a_conversations_name(start, name):
    engine = start(PORT)
    ids = talk([engine] * 4, name)
    engine.turn(tokens(20, seed=1), session_id=f"{name}2")
    text = run(["explain", name], url_of(engine)).stdout
    assert re.findall(r"Turn (\d): (\w+), finished", text) == list(zip("1234", ids, strict=True))
    assert re.search(
        r"\d\d:\d\d:\d\d, queued 3.00 s, first token 4.00 s, total 6.00 s\n  70 ", text
    )
    assert "70 prompt tokens, host 63, new 7" in text
    assert (f"Conversation {name}," in text) == (len(name) <= 256)
    turns = json.loads(run(["explain", name, "--json"], url_of(engine)).stdout)
    assert [turn["request_id"] for turn in turns] == ids
    text = run(["explain", ids[1]], url_of(engine)).stdout
    assert f"Compared with {ids[0]}. The prompt appends" in text


def test_argument_that_is_not_utf8_is_just_unknown(start):
    result = run(["explain", "a\udcff"], url_of(start(PORT)))
    assert (result.exit_code, "has that id or name" in result.stderr) == (1, True)


def test_status_has_the_prefill_estimates_and_who_waits(start):
    engine = start(PORT, **ROOMY)
    talk([engine] * 2, "talk")
    assert "Prefill: no estimate" in run(["status"], url_of(engine)).stdout
    measure_rate(engine, 10)
    make_room = engine.hog(61)
    engine.add(tokens(100, seed=1), session_id="[red]late")
    engine.step(2)
    text = run(["status"], url_of(engine)).stdout
    make_room()
    assert "Prefill (estimates): saved 4.30 s, lost 0.00 s, now 10 tokens a second" in text
    assert re.search(r"\[red\]late +0 +GPU blocks: it needs 7, and the pool has 3 free", text)


def test_status_of_several_engines_shows_all_that_answer(start, down):
    engines = [start(PORT) for _ in "ab"]
    talk(engines, "talk")
    urls = down, *map(url_of, engines)
    result = run(["status"], *urls)
    assert (result.exit_code, result.stderr.startswith(f"kvresume: {down}: ")) == (1, True)
    for row in (f"{down} +no status", f"{urls[1]} +on +- ", f"{urls[2]} +on +100.0%"):
        assert re.search(row, result.stdout)
    assert re.search("2 of 3 answered +100.0%", result.stdout)
    assert result.stdout.count("since the start") == 2
    answers = json.loads(run(["status", "--json"], *urls).stdout)
    assert (list(answers), list(answers[down])) == (list(urls), ["error"])
    assert [answers[url]["restores"] for url in urls[1:]] == [0, 1]
    both = run(["status", "--json"], KVRESUME_STATUS_URL=" ".join(urls[1:]))
    assert (both.exit_code, list(json.loads(both.stdout))) == (0, list(urls[1:]))
    alone = run(["status", "--json"], down)
    assert (alone.exit_code, alone.stdout) == (1, "")


def test_explain_follows_a_conversation_across_engines(start, down):
    one, other = start(PORT), start(PORT)
    ids, urls = talk([one, other, one], "talk"), (url_of(one), url_of(other))
    result = run(["explain", "talk"], down, *urls)
    assert re.findall(r": (\w+), finished, on (\S+)", result.stdout) == list(
        zip(ids, [*urls, urls[0]], strict=True)
    )
    assert (result.exit_code, result.stderr.count("kvresume: "), down in result.stderr) == (
        1,
        1,
        True,
    )
    result = run(["explain", ids[1], "--json"], *urls)
    assert (result.exit_code, [x["engine"] for x in json.loads(result.stdout)]) == (0, [urls[1]])
    result = run(["explain", "other"], *urls)
    assert (result.exit_code, result.stderr.count("has that id or name")) == (1, 2)


def test_ranks_are_asked_on_the_following_ports(start):
    for _ in range(50):  # until the next port is free too
        with socket.socket() as first, socket.socket() as second:
            first.bind(("127.0.0.1", 0))
            port = first.getsockname()[1]
            try:
                second.bind(("127.0.0.1", port + 1))
                break
            except OSError:
                continue
    urls = [url_of(start({"status_port": port + rank})) for rank in range(2)]
    result = run(["status", "--json", "--ranks", "2"], f"{urls[0]}/status")
    assert (result.exit_code, list(json.loads(result.stdout))) == (0, urls)
    assert status_urls(["http://[::1]:80/a/", "http://[::1]:81/a"], 2) == [
        f"http://[::1]:{port}/a" for port in (80, 81, 82)
    ]


@pytest.mark.parametrize(
    "url", ["localhost:1", "http://localhost", "http://localhost:65535", "http://["]
)
def test_url_without_ports_for_the_ranks_is_refused(url):
    assert run(["status", "--ranks", "2"], url).exit_code == 2
