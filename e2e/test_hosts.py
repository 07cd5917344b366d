"""One real engine on two nodes, which meet on loopback. Each has its own workers and memory."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import pytest

from e2e.models import FULL
from e2e.serving import cached, engine_environment, reply, restored, serve
from e2e.turns import converse
from kvresume.tools import launch


@contextmanager
def two_nodes(model, scratch, parallelism, head_settings, other_settings):
    flags = [*FULL.flags, f"--{parallelism}-parallel-size", "2", "--nnodes", "2"]
    flags += ["--master-addr", "127.0.0.1", "--master-port", str(launch.free_port())]
    command = [sys.executable, "-m", "e2e.entry", "--model", model, "--enable-prefix-caching"]
    command += [*flags, "--node-rank", "1", "--headless", *launch.connector_flags(other_settings)]
    environment = os.environ | engine_environment(scratch / "log")
    environment |= launch.LOOPBACK | launch.NO_REPORTING
    with (scratch / "other log").open("w") as log:
        other = subprocess.Popen(
            command, env=environment, stdout=log, stderr=log, start_new_session=True
        )
    try:
        with serve(model, scratch / "log", head_settings, flags) as server:
            yield server
    finally:
        with suppress(ProcessLookupError):
            os.killpg(other.pid, signal.SIGKILL)  # its own group, with its worker
        other.wait()


@pytest.mark.parametrize(("parallelism", "kind"), [("tensor", "folder"), ("pipeline", "memory")])
def test_conversation_resumes_on_both_nodes(model, uncached, tmp_path, parallelism, kind):
    """For the second, the nodes are given folders of their own, as the default store would be."""
    head = {"store": str(tmp_path / "store"), "host_memory": "64MiB"}
    other = head if kind == "folder" else head | {"store": str(tmp_path / "elsewhere")}
    hints = {"kvresume": {"read_from": "store"}}
    with two_nodes(model, tmp_path, parallelism, head, other) as server:

        def take_turn(turn, prompt):
            answer = server.complete(prompt, kv_transfer_params=hints if turn % 2 else None)
            server.status()
            assert server.post("/reset_prefix_cache")["success"]
            return answer

        answers, status = converse(take_turn), server.status()
    assert [reply(answer) for answer in answers] == [reply(one) for one in uncached.conversation]
    reuse = sum(map(restored, answers)) / sum(one["usage"]["total_tokens"] for one in answers[:-1])
    print(f"reuse {reuse:.4f}")
    assert reuse >= 0.995
    assert list(map(cached, answers)) == list(map(restored, answers))
    assert (status["store"]["kind"], status["layout"]["hosts"]) == (kind, 2)
    assert status["host_memory"]["capacity_bytes"] == 128 * 2**20
    assert status["tokens"]["host"] > 0
    assert (status["tokens"]["store"] > 0) == (kind == "folder")
    assert ("the store is not shared" in server.log.read_text()) == (kind == "memory")
