"""Two real engines on one Redis, and vllm-router. An engine is frozen while no test needs it.

The last two tests each end an engine.
"""

import dataclasses
import json
import os
import signal
from contextlib import ExitStack
from urllib.request import Request

import pytest

from e2e.models import FULL
from e2e.router import event_stream, vllm_router
from e2e.serving import cached, reply, restored, serve, tokens
from e2e.turns import PROMPTS, assert_resumes, converse, logprobs, second_prompt
from kvresume.tools import launch
from tests.rig.faults import eventually
from tests.rig.servers import Redis
from tests.rig.upkeep import run_store


@pytest.fixture(scope="module")
def redis(tmp_path_factory):
    flags = "--appendonly", "yes", "--appendfsync", "always"
    with Redis(tmp_path_factory.mktemp("redis"), *flags) as server:
        yield server


@pytest.fixture(scope="module")
def streams():
    with event_stream() as first, event_stream() as second:
        yield first, second


@pytest.fixture(scope="module")
def engines(model, uncached, redis, streams, tmp_path_factory):
    settings = {"store": redis.url, "host_memory": "64MiB", "host_mode": "buffer"}
    engines = []
    with ExitStack() as running:
        for stream in streams:
            flags = [*FULL.flags, "--shutdown-timeout", "20", *stream.engine_flags]
            scratch = tmp_path_factory.mktemp("engine")
            cache = {"XDG_CACHE_HOME": str(scratch)}
            engines.append(
                running.enter_context(serve(model, scratch / "log", settings, flags, **cache))
            )
            engines[-1].freeze()
            running.callback(engines[-1].thaw)
        yield engines


@pytest.fixture
def router(engines, streams, tmp_path):
    """It takes requests as an engine does."""
    sources = {engine.url: stream for engine, stream in zip(engines, streams, strict=True)}
    with engines[0].thawed(), engines[1].thawed(), vllm_router(sources, tmp_path / "log") as url:
        yield dataclasses.replace(engines[0], url=url)


def loaded_tokens(engine):
    return engine.status()["tokens"]["store"]


def assert_right_and_reused(answers, uncached):
    assert [reply(answer) for answer in answers] == [reply(one) for one in uncached.conversation]
    reusable = sum(answer["usage"]["total_tokens"] for answer in answers[:-1])
    reuse = sum(map(cached, answers[1:])) / reusable
    print(f"reuse {reuse:.4f}")
    assert reuse >= 0.995


def test_turns_follow_the_stores_events_unless_their_session_is_bound(engines, router, uncached):
    """No GPU has these turns' blocks, so only our events can tell the engines apart."""
    homes = {"before an edge": 1, "on an edge": 1, "after an edge": 0, "damaged": 0}
    for name, home in homes.items():
        engines[home].complete(PROMPTS[name])
    for engine in engines:
        engine.status()
        for seed in (101, 102, 103):  # clear_gpu() would have the router forget the engine
            engine.complete(tokens(2000, seed), max_tokens=1)

    def assert_second_turn_restores_on(engine, name, session=None):
        """The router ignores events for a completion with a field that it doesn't know."""
        before, right = loaded_tokens(engine), uncached.second[name]
        body = {"model": "tiny", "prompt": second_prompt(name, uncached.first[name])}
        body |= {"max_tokens": 12, "temperature": 0, "ignore_eos": True, "logprobs": 1}
        headers = {"Content-Type": "application/json"}
        headers |= {"X-Session-ID": session} if session else {}
        request = Request(f"{router.url}/v1/completions", json.dumps(body).encode(), headers)
        answer = json.loads(launch.fetch(request, timeout_seconds=300))
        assert loaded_tokens(engine) - before == restored(answer) > 0
        assert cached(answer) >= len(PROMPTS[name]) + 11
        assert answer["choices"][0]["text"] == right["choices"][0]["text"]
        assert logprobs(answer) == pytest.approx(logprobs(right), abs=1e-3)

    assert_second_turn_restores_on(engines[1], "before an edge")
    assert_second_turn_restores_on(engines[0], "after an edge")
    assert_second_turn_restores_on(engines[1], "on an edge", session="bound")
    assert_second_turn_restores_on(engines[1], "damaged", session="bound")


def test_conversation_alternates(engines, uncached):
    def take_turn(turn, prompt):
        with engines[turn % 2].thawed() as engine:
            answer = engine.complete(prompt)
            engine.status()
        return answer

    answers = converse(take_turn)
    assert_right_and_reused(answers, uncached)
    assert all(restored(answer) > 100 for answer in answers[1:])  # the other engine's turn


def test_requests_finish_while_redis_restarts(engines, uncached, redis):
    with engines[0].thawed() as engine:
        engine.complete(PROMPTS["restarted"])
        engine.clear_gpu()
        redis.kill()
        for name in ("on an edge", "after an edge"):
            assert reply(engine.complete(PROMPTS[name])) == reply(uncached.first[name])
        assert engine.status()["store"]["set_aside"]["directory"]
        redis.start()
        eventually(lambda: not engine.status()["store"]["set_aside"]["directory"])
        assert_resumes(engine, "restarted", uncached)
        log = engine.log.read_text()
    assert log.count("the directory is set aside") == log.count("the directory is back in use") == 1


def test_session_stays_on_its_engine_and_survives_its_death(engines, router, uncached):
    """The salt keeps this conversation from the checkpoints of the one that alternated."""

    def prompt_tokens(engine):
        return sum(engine.status()["tokens"].values())

    living, served_by = list(engines), []

    def take_turn(turn, prompt):
        if turn == 4:
            living.remove(served_by[-1])
            os.killpg(served_by[-1].process.pid, signal.SIGKILL)
            served_by[-1].process.wait()
        before = list(map(prompt_tokens, living))
        answer = router.complete(prompt, session_id="agent", cache_salt="tenant")
        served_by.extend(e for e, n in zip(living, before, strict=True) if prompt_tokens(e) > n)
        return answer

    loaded_before = {engine.url: loaded_tokens(engine) for engine in engines}
    answers = converse(take_turn)
    (survivor,) = living
    assert [engine is survivor for engine in served_by] == [False] * 4 + [True] * 4
    assert_right_and_reused(answers, uncached)
    assert restored(answers[4]) == answers[3]["usage"]["total_tokens"] - 1
    assert loaded_tokens(survivor) - loaded_before[survivor.url] == sum(map(restored, answers[4:]))


def test_queued_saves_finish_after_sigterm(engines, redis):
    survivor = next(engine for engine in engines if engine.process.poll() is None)
    with survivor.thawed() as engine, engine.fault("slow saves"):
        engine.complete(PROMPTS["branched"], session_id="drained")
        assert engine.status(settled=False)["saves_pending"]
        engine.process.terminate()
        engine.process.wait(30)
    store = {"store": redis.url}
    listed = json.loads(run_store(store, "list", "--conversation", "drained", "--json").stdout)
    assert [one["tokens"] for one in listed] == [len(PROMPTS["branched"]) + 11]
    assert run_store(store, "check").stdout.endswith("damaged: 0\n")
