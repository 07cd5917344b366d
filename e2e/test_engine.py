"""Real engines. One runs at a time: each class starts its own, and stops it at its end."""

import asyncio
import json
import os
import shutil
import subprocess
import sys

import aiohttp
import psutil
import pytest

from e2e.models import build_llama, greedy_reply
from e2e.serving import cached, reply, serve, tokens
from e2e.turns import PROMPTS, SCORED, assert_resumes, second_prompt
from kvresume.tools.bench.report import summarize
from kvresume.tools.launch import API_SERVER

CORES = os.sched_getaffinity(0)


class TestServing:
    """Host memory holds less than half of the workload's live KV, so the folder has to serve."""

    @pytest.fixture(scope="class")
    @staticmethod
    def server(model, uncached, tmp_path_factory):
        scratch = tmp_path_factory.mktemp("serving")
        settings = {"store": str(scratch / "store"), "host_memory": "20MiB"}
        with serve(model, scratch / "log", settings) as server:
            yield server

    def test_small_workload(self, server, uncached):
        before = server.status()
        run = server.run_small_workload()
        summary, after = summarize(run), server.status()
        assert summary.reuse >= 0.995
        assert summary.later_turns_with_hit == summary.later_turns == 40

        replies = [[turn.reply for turn in agent] for agent in run.turns]
        assert replies == [[turn.reply for turn in agent] for agent in uncached.run.turns]
        assert len({token for agent in replies for turn in agent for token in turn}) > 500
        assert summarize(uncached.run).reuse in (0, None)

        gained = {tier: count - before["tokens"][tier] for tier, count in after["tokens"].items()}
        assert gained["gpu"] + gained["host"] + gained["store"] == summary.cached_tokens
        assert gained["store"] > summary.cached_tokens / 2
        assert after["restores"] - before["restores"] == summary.later_turns_with_restore
        assert after["recomputed"] == before["recomputed"]
        assert after["waits"] > before["waits"]
        assert after["waiting"] == []
        log = server.log.read_text()
        assert log.count(" waiting for ") >= min(after["waits"], 30)
        assert "admitted without the restore" not in log

    @pytest.mark.parametrize("name", ["before an edge", "on an edge", "after an edge"])
    def test_resumes_at_the_exact_token(self, server, uncached, name):
        server.complete(PROMPTS[name])
        server.clear_gpu()
        assert_resumes(server, name, uncached)

    def test_retry_and_several_choices_from_one_checkpoint(self, server, uncached):
        prompt, expected = PROMPTS["branched"], reply(uncached.first["branched"])
        server.complete(prompt)
        server.clear_gpu()
        restores = server.status()["restores"]
        # Sampling from the best token alone is greedy, which n > 1 doesn't allow otherwise.
        answer = server.complete(prompt, n=3, temperature=1, top_k=1)
        assert [reply(answer, choice) for choice in range(3)] == [expected] * 3
        assert cached(answer) == len(prompt) - 1
        assert server.status()["restores"] == restores + 3

    def test_prompt_logprobs_are_complete(self, server, uncached):
        def scores(answer):
            entries = answer["choices"][0]["prompt_logprobs"][1:]
            return [entry[str(t)]["logprob"] for entry, t in zip(entries, SCORED[1:], strict=True)]

        server.complete(SCORED)
        server.clear_gpu()
        answer = server.complete(SCORED, prompt_logprobs=0)
        assert scores(answer) == pytest.approx(scores(uncached.scored), abs=1e-3)

    def test_other_salt_misses(self, server):
        prompt = tokens(200, seed=8)
        assert [cached(server.complete(prompt, cache_salt=salt)) for salt in "aba"] == [0, 0, 199]

    def test_damaged_files_are_recomputed_under_the_default_failure_policy(self, server, uncached):
        pages = server.log.parent / "store" / "pages"
        server.status()
        others = set(pages.glob("*.data"))
        server.complete(PROMPTS["damaged"])
        server.status()
        for file in set(pages.glob("*.data")) - others:
            data = bytearray(file.read_bytes())
            data[1000] ^= 0x40
            file.write_bytes(data)
        for _ in range(2):  # enough to push it out of host memory too
            server.clear_gpu()
        answer = server.complete(second_prompt("damaged", uncached.first["damaged"]))
        assert (cached(answer), reply(answer)) == (0, reply(uncached.second["damaged"]))
        assert server.status()["recomputed"]["damaged_page"] == 511
        assert "admitted without the restore: damaged_page" in server.log.read_text()

    async def test_clients_that_hang_up_leave_nothing_behind(self, server):
        prompts = [tokens(1000, seed) for seed in range(10, 18)]
        for prompt in prompts:
            await asyncio.to_thread(server.complete, prompt, max_tokens=1)

        async def hang_up(session, index):
            body = {"model": "tiny", "prompt": prompts[index % 8] + [index], "max_tokens": 500}
            with pytest.raises(TimeoutError):
                async with asyncio.timeout(0.02 + 0.01 * index):
                    await session.post(
                        f"{server.url}/v1/completions", json=body | {"ignore_eos": True}
                    )

        async with aiohttp.ClientSession() as session:
            await asyncio.gather(*(hang_up(session, index) for index in range(40)))
        # The reset succeeds only if every block is free.
        await asyncio.to_thread(server.clear_gpu)
        status = server.status()
        assert (status["enabled"], status["waiting"], status["copies_in_flight"]) == (True, [], 0)

    def test_bench_command_with_chat_messages(self, server):
        command = [sys.executable, "-m", "kvresume", "bench", server.url, "--api", "chat", "--json"]
        command += [
            "--agents",
            "6",
            "--turns",
            "2",
            "--prompt-tokens",
            "900",
            "--reply-tokens",
            "4",
        ]
        summary = json.loads(subprocess.check_output(command))
        assert summary["later_turns_with_hit"] == 6
        assert summary["later_turns_with_restore"] > 0
        assert summary["reuse"] > 0.99

    def test_reset_with_the_connector_forgets_everything(self, server):
        prompt = tokens(200, seed=9)
        server.complete(prompt)  # its saves may still be in flight
        assert server.post("/reset_prefix_cache?reset_external=true")["success"]
        assert [cached(server.complete(prompt)) for _ in range(2)] == [0, 199]


class TestShortOfMemory:
    """Host memory is the only tier, and holds less than half of the workload's live KV."""

    @pytest.fixture(scope="class")
    @staticmethod
    def server(model, uncached, tmp_path_factory):
        settings = {"store": "memory", "host_memory": "20MiB"}
        with serve(model, tmp_path_factory.mktemp("short") / "log", settings) as server:
            yield server

    def test_small_workload(self, server, uncached):
        run, status = server.run_small_workload(), server.status()
        replies = [[turn.reply for turn in agent] for agent in run.turns]
        assert replies == [[turn.reply for turn in agent] for agent in uncached.run.turns]
        assert summarize(run).reuse > 0.7  # it depends on timing, so the target is a benchmark's
        assert status["decisions"]["hold"] > 0
        assert status["tokens"]["host"] > 0
        assert status["returns"] == 40

    def test_bench_replays_a_trace(self, server, tmp_path):
        requests = [
            {"in": size, "out": 400, "hash_ids": list(range(size // 64)), "think_time": 100}
            for size in (20_000, 21_000, 30_000)
        ]
        (tmp_path / "trace.json").write_text(json.dumps({"block_size": 64, "requests": requests}))
        command = [sys.executable, "-m", "kvresume", "bench", server.url, "--traces", str(tmp_path)]
        command += ["--scale", "0.02", "--max-gap", "0.1", "--json"]
        summary = json.loads(subprocess.check_output(command))
        assert (summary["prompt_tokens"], summary["cached_tokens"]) == (1420, 407 + 427)
        assert summary["reuse"] == 1


@pytest.mark.skipif(len(CORES) < 2, reason="there is only one core")
def test_copies_run_beside_the_core_that_vllm_computes_on(model, tmp_path):
    settings = {"store": str(tmp_path / "store")}
    bound = {"VLLM_CPU_OMP_THREADS_BIND": str(min(CORES))}
    # Not e2e.entry: OpenMP reads its binding when it loads, so a forked worker has none.
    with serve(model, tmp_path / "log", settings, entry=API_SERVER, **bound) as server:
        server.complete(tokens(300, seed=0))
        host = server.status()["host_memory"]
        assert (host["auto"], 0 < host["used_bytes"] < host["capacity_bytes"] < 2**27) == (
            True,
            True,
        )
        children = psutil.Process(server.process.pid).children(recursive=True)
        (worker,) = (child for child in children if "Worker" in child.name())
        assert os.sched_getaffinity(worker.pid) == {min(CORES)}
        masks = [os.sched_getaffinity(thread.id) for thread in worker.threads()]
        assert masks.count(CORES - {min(CORES)}) >= 7  # the threads of a rank, and any they start


def test_new_weights_and_restarts(model, uncached, tmp_path):
    prompt = second_prompt("restarted", uncached.first["restarted"])
    settings = {"store": str(tmp_path / "store"), "host_memory": "64MiB"}
    log, moved = tmp_path / "log", shutil.copytree(model, tmp_path / "moved")
    with serve(model, log, settings, PYTHONHASHSEED="1") as server:
        server.complete(PROMPTS["restarted"])
        other = build_llama(tmp_path / "other", seed=1)
        reload = {"method": "reload_weights", "kwargs": {"weights_path": str(other)}}
        server.post("/collective_rpc", reload)
        answer = server.complete(prompt)
        assert (cached(answer), reply(answer)) == (0, greedy_reply(other, prompt))
        server.clear_gpu()
        retry = server.complete(prompt)
        assert (cached(retry), reply(retry)) == (len(prompt) - 1, reply(answer))

    # The first weights at another path, under another hash seed.
    with serve(moved, log, settings, PYTHONHASHSEED="2") as server:
        assert_resumes(server, "restarted", uncached)
        assert server.status()["tokens"]["store"] == 511

    build_llama(moved, seed=1)
    with serve(moved, log, settings, PYTHONHASHSEED="2") as server:
        answer = server.complete(prompt)
        assert not server.status()["namespace"]["private"]
        assert cached(answer) == 0
        assert reply(answer) != reply(uncached.second["restarted"])
