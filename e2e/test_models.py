"""Each layout on a real engine: the small workload, and `kvresume verify`."""

import json
import sys

import pytest

from e2e.models import FULL, RECURRENT, WINDOW
from e2e.serving import Server, cached, restored, serve, tokens
from kvresume.tools import launch
from kvresume.tools.bench.report import summarize

MODELS = {"full": FULL, "window": WINDOW, "recurrent": RECURRENT}


@pytest.fixture(scope="module", params=MODELS)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def folder(name, tmp_path_factory):
    return MODELS[name].build(tmp_path_factory.mktemp(name), seed=0)


def started(name, folder, scratch, host_mode, *flags):
    settings = {"store": str(scratch / "store"), "host_memory": "256MiB", "host_mode": host_mode}
    return serve(folder, scratch / "log", settings, [*MODELS[name].flags, *flags])


def assert_reuses_every_turn(server, tier):
    summary, status = summarize(server.run_small_workload()), server.status()
    assert summary.reuse >= 0.995
    assert summary.later_turns_with_hit == 40
    assert status["tokens"][tier] > summary.cached_tokens / 2
    assert (status["waiting"], set(status["recomputed"].values())) == ([], {0})


def assert_verifies(server, name, tiers):
    """Its checkpoints end before, on and after a block's edge."""
    exit_status, report = server.verify("--exact")
    assert (exit_status, report["verdict"]) == (0, "pass"), report
    assert list(report["restored_tokens"]) == tiers
    assert len(report["rows"]) == 5 * len(tiers)
    for row in report["rows"]:
        if row["case"] == "logprobs match":
            assert (row["identical_runs"], row["worst_kl"]) == (6, 0)
        assert row["worst_kl"] < (0.03 if name == "window" else 0.0025)


def test_each_layout(name, folder, tmp_path):
    with started(name, folder, tmp_path, "cache") as server:
        assert_reuses_every_turn(server, "host")
        assert_verifies(server, name, ["host", "store"])

        # It comes last, as it can leave NaN in the blocks.
        with server.fault("corrupt a page"):
            exit_status, report = server.verify("--tier", "store")
        assert (exit_status, report["verdict"], report["problems"]) == (1, "fail", [])


def test_host_memory_as_a_buffer(model, tmp_path):
    with started("full", model, tmp_path, "buffer") as server:
        assert_reuses_every_turn(server, "store")
        assert server.status()["tokens"]["host"] == 0

        with server.fault("read nothing"):
            exit_status, report = server.verify()
        assert (exit_status, report["verdict"]) == (3, "invalid")
        assert all(row["passed"] for row in report["rows"])  # a recompute is right too


def test_tensor_parallel(tmp_path):
    folder = RECURRENT.build(tmp_path / "model", seed=0)
    with started("recurrent", folder, tmp_path, "buffer", "--tensor-parallel-size", "2") as server:
        assert server.status()["layout"]["ranks"] == 2
        assert_verifies(server, "recurrent", ["store"])


def test_serve_command(tmp_path):
    port, status_port = launch.free_port(), launch.free_port()
    settings = {"store": "memory", "host_memory": "64MiB", "status_port": status_port}
    command = [sys.executable, "-m", "kvresume", "serve", FULL.build(tmp_path / "model", seed=0)]
    command += [*FULL.flags, "--no-enable-prefix-caching", "--port", str(port)]
    command += ["--kv-transfer-config.kv_connector_extra_config", json.dumps(settings)]
    url, log = f"http://127.0.0.1:{port}", tmp_path / "log"
    with launch.server_process(command, f"{url}/health", log, launch.ONE_CPU_THREAD) as process:
        server = Server(url, f"http://127.0.0.1:{status_port}", log, process)
        answers = [server.complete(tokens(200, seed=0)) for _ in range(2)]
    assert [(cached(one), restored(one)) for one in answers] == [(0, 0), (199, 199)]
    assert "Llama 3, SmolLM2, tested: real engine" in server.log.read_text()
