"""The main job on an official release of vLLM, as a real engine: `make test-release`.

Its engines are slow, so the agents take fewer turns than elsewhere, with shorter replies.
"""

import asyncio
import os

import pytest

from e2e.models import FULL, RECURRENT, WINDOW
from e2e.names import ROUTES, assert_names_conversations
from e2e.serving import cached, reply, restored, serve, tokens
from e2e.turns import logprobs
from kvresume.tools import launch
from kvresume.tools.bench.agents import Workload
from kvresume.tools.bench.driver import Api, run_workload
from kvresume.tools.bench.report import summarize

MODELS = {"full": FULL, "window": WINDOW, "recurrent": RECURRENT}
AGENTS = Workload(seed=0, turns=2, reply_tokens=4)
VERIFIED = os.environ.get("VERIFY", "full").split()
"""`kvresume verify` takes minutes on each of the others."""


def converse(server):
    return asyncio.run(run_workload(server.url, AGENTS, api=Api.TOKENS))


def replies(run):
    return [[turn.reply for turn in agent] for agent in run.turns]


def assert_restores_what_a_recompute_gives(server):
    prompt = tokens(305, seed=1)
    server.complete(prompt[:300], max_tokens=1)
    server.clear_gpu()
    own, other = (
        server.complete(prompt, max_tokens=2, logprobs=1, **salt)
        for salt in ({}, {"cache_salt": "x"})
    )
    assert (restored(own), cached(other)) == (300, 0)
    assert reply(own) == reply(other)
    assert logprobs(own) == pytest.approx(logprobs(other), abs=0.1)


@pytest.mark.parametrize("name", MODELS)
def test_eight_agents_on_a_pool_for_two_or_three(name, tmp_path):
    folder, flags = MODELS[name].build(tmp_path / "model", seed=0), MODELS[name].flags
    settings = {"store": str(tmp_path / "store"), "host_memory": "256MiB"}
    with serve(folder, tmp_path / "log", settings, flags) as server:
        run, status = converse(server), server.status()
        metrics = launch.fetch(f"{server.url}/metrics").decode()
        assert_restores_what_a_recompute_gives(server)
        if name == "full":
            for route in ROUTES:
                assert_names_conversations(server, "tiny", route, stream=True)
        if name in VERIFIED:
            exit_status, report = server.verify("--tier", "store")
            assert (exit_status, report["verdict"]) == (0, "pass"), report
    summary = summarize(run)
    assert summary.reuse >= 0.995
    assert status["restores"] == summary.later_turns_with_restore == 8
    assert status["tokens"]["host"] > summary.cached_tokens / 2
    assert status["waits"] > 0
    assert "waiting for GPU capacity" in server.log.read_text()
    assert 'vllm:kvresume_copy_path{engine="0",model_name="tiny",path="memmove"} 1.0' in metrics
    if name == "full":  # in bfloat16 or a window, another order of sums can change a token
        with serve(folder, tmp_path / "uncached", None, flags) as server:
            assert replies(run) == replies(converse(server))
