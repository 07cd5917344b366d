"""A real vLLM server, and the requests that the tests send to it."""

import asyncio
import json
import os
import random
import signal
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from e2e import release
from e2e.models import FULL
from kvresume.tools import launch
from kvresume.tools.bench.agents import Workload
from kvresume.tools.bench.driver import Api, run_workload

SMALL_WORKLOAD = Workload(seed=0)


def tokens(count, seed):
    return random.Random(seed).choices(range(1000, 20000), k=count)


@dataclass
class Server:
    url: str
    status_url: str
    log: Path
    process: subprocess.Popen

    def post(self, path, body=None):
        request = urllib.request.Request(
            self.url + path, json.dumps(body).encode(), {"Content-Type": "application/json"}
        )
        return json.loads(launch.fetch(request, timeout_seconds=300))

    def complete(self, prompt, **options):
        body = {"model": "tiny", "prompt": prompt, "max_tokens": 12, "temperature": 0}
        body |= {"ignore_eos": True, "return_token_ids": True}
        return self.post("/v1/completions", body | options)

    def run_small_workload(self):
        return asyncio.run(run_workload(self.url, SMALL_WORKLOAD, api=Api.TOKENS))

    def verify(self, *flags):
        """Runs the command. Returns its exit status and its report."""
        command = [sys.executable, "-m", "kvresume", "verify", self.url, "--json"]
        command += ["--status-url", self.status_url, "--prompt-tokens", "1", *flags]
        done = subprocess.run(command, stdout=subprocess.PIPE, check=False)
        return done.returncode, json.loads(done.stdout)

    @contextmanager
    def fault(self, name):
        """One of those in entry.py."""
        switch = self.log.with_name("fault")
        switch.write_text(name)
        try:
            yield
        finally:
            switch.unlink()

    def freeze(self):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGSTOP)

    def thaw(self):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGCONT)

    @contextmanager
    def thawed(self):
        self.thaw()
        try:
            yield self
        finally:
            self.freeze()

    def status(self, *, settled=True):
        """Once the saves in flight have ended."""
        deadline = time.monotonic() + 60
        while (status := json.loads(launch.fetch(self.status_url)))["saves_pending"] and settled:
            assert time.monotonic() < deadline, status
            time.sleep(0.02)
        return status

    def clear_gpu(self):
        """Empty vLLM's cache, and overwrite the blocks that held it."""
        for seed in (-1, -2):
            self.complete(tokens(2000, seed), max_tokens=1, cache_salt=str(time.time()))
        self.status()
        assert self.post("/reset_prefix_cache")["success"]


def reply(answer, choice=0):
    return answer["choices"][choice]["token_ids"]


def cached(answer):
    return answer["usage"]["prompt_tokens_details"]["cached_tokens"]


def restored(answer):
    return answer["kv_transfer_params"]["kvresume"]["restored_tokens"]


def engine_environment(log):
    usual = launch.ONE_CPU_THREAD | {
        "VLLM_SERVER_DEV_MODE": "1",
        "TORCH_COMPILE_DISABLE": "1",  # the first request for logprobs would compile for 20 s
        "E2E_FAULT_FILE": str(log.with_name("fault")),
        "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[1]), *release.FOLDERS]),
    }
    return usual | (release.ENVIRONMENT if release.FOLDERS else {})


@contextmanager
def serve(model, log, settings=None, flags=FULL.flags, entry="e2e.entry", others=(), **environment):
    """With no settings, it is an engine with no cache of any kind.

    ``others`` are a MultiConnector's children. Ours is the last, or takes the place of a None.
    """
    port = launch.free_port()
    cache = ["--no-enable-prefix-caching"]
    if settings is not None:
        config = launch.connector_config(settings | {"status_port": port})
        if others:
            children = [one or config for one in (others if None in others else [*others, None])]
            role = next(filter(None, others))["kv_role"]
            config = {"kv_connector": "MultiConnector", "kv_role": role}
            config["kv_connector_extra_config"] = {"connectors": children}
        cache = ["--enable-prefix-caching", "--kv-transfer-config", json.dumps(config)]
    environment = engine_environment(log) | environment
    with launch.vllm_server(str(model), [*flags, *cache], log, environment, entry) as own:
        yield Server(own.url, f"http://127.0.0.1:{port}/status", log, own.process)
