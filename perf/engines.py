"""Agents on vLLM alone, with its own connector, with the stock LMCache one and with kvresume.

Each round starts a fresh engine for each arm. They take turns, run by run, and only one runs at a
time: the others are paused.
"""

import argparse
import asyncio
import itertools
import json
import sys
import tempfile
import time
import uuid
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from huggingface_hub import snapshot_download

from e2e.models import FULL, RECURRENT, Model
from kvresume.tools import demo, launch
from kvresume.tools.bench.agents import TokenAgent, Workload
from kvresume.tools.bench.driver import all_of, run_workload, take_turn
from kvresume.tools.bench.report import summarize
from kvresume.tools.client import connect
from perf.figures import ratio, require, spread
from perf.paused import paused
from perf.usage import LOADED_TOKENS, WORKER_SUMS_FILE, Server, profiled


def download_smol(folder, seed):
    wanted = ["*.json", "*.txt", "*.safetensors"]
    return snapshot_download(demo.MODEL, revision=demo.REVISION, allow_patterns=wanted)


SMOL = Model(download_smol, "float32", 104, max_tokens=4352)
REPLIES = "replies"
"""A workload may return these beside its figures."""


@contextmanager
def alone(scratch):
    yield []


@contextmanager
def stock(scratch, host_mib, adapter=None, flags=()):
    port, http_port = launch.free_port(), launch.free_port()
    command = [
        *(str(Path(sys.executable).with_name("lmcache")), "server"),
        *("--host", "127.0.0.1", "--port", str(port)),
        *("--http-host", "127.0.0.1", "--http-port", str(http_port)),
        *("--l1-size-gb", str(host_mib / 1024), "--no-l1-use-lazy", "--eviction-policy", "LRU"),
        *("--chunk-size", "128", "--supported-transfer-mode", "engine_driven"),
        *("--worker-reap-timeout-seconds", "0"),  # its worker is silent while paused
        *("--shm-name", f"compare_{uuid.uuid4().hex}", *flags),
    ]
    if adapter:
        disk = {"type": adapter, "base_path": str(scratch / "store")}
        command += ["--l2-adapter", json.dumps(disk)]
    config = {
        "kv_connector": "LMCacheMPConnector",
        "kv_connector_module_path": "lmcache.integration.vllm.lmcache_mp_connector",
        "kv_role": "kv_both",
        "kv_load_failure_policy": "recompute",
        "kv_connector_extra_config": {
            "lmcache.mp.host": "tcp://127.0.0.1",
            "lmcache.mp.port": port,
            "lmcache.mp.mp_transfer_mode": "engine_driven",
            "lmcache.mp.save_decode_cache": True,
        },
    }
    ready_url = f"http://127.0.0.1:{http_port}/healthcheck"
    with launch.server_process(command, ready_url, scratch / "lmcache.log", launch.ONE_CPU_THREAD):
        yield ["--kv-transfer-config", json.dumps(config)]


@contextmanager
def kvresume(scratch, host_mib, disk=True, **settings):
    store = str(scratch / "store") if disk else "memory"
    ours = {"store": store, "host_memory": f"{host_mib}MiB", "status_port": "off"}
    yield launch.connector_flags(ours | settings)


@contextmanager
def offloading(scratch, host_mib, policy="lru"):
    config = {
        "kv_connector": "OffloadingConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {
            "cpu_bytes_to_use": host_mib * 2**20,
            "eviction_policy": policy,
            "offload_prompt_only": False,
            "spec_name": "CpuEngineSpec",
            "spec_module_path": "perf.offloading",
        },
    }
    yield ["--kv-transfer-config", json.dumps(config)]


async def small_workload(url, seed):
    run = await run_workload(url, Workload(seed))
    summary = summarize(run)
    return {
        "tok/s": summary.decode_tokens_per_second,
        "reuse": summary.reuse or 0,
        REPLIES: [turn.reply for turns in run.turns for turn in turns],
    }


async def nothing_to_reuse(url, seed):
    summary = summarize(await run_workload(url, Workload(seed + 1000, agents=48, turns=1)))
    require(not summary.cached_tokens, "something was reused")
    return {"tok/s": summary.decode_tokens_per_second}


async def long_contexts(url, seed):
    """No cache helps a first turn, so all of those end before the later ones start."""
    load = Workload(seed, turns=3, prompt_tokens=4000, tool_tokens=48)
    agents = [TokenAgent(load, index) for index in range(load.agents)]
    async with connect(url, None, 3600) as client:

        async def converse(agent, num_turns):
            turns = []
            for _ in range(num_turns):
                await asyncio.sleep(load.gap_seconds)
                turns.append(await take_turn(client, agent, "tiny", load.reply_tokens))
            return turns

        started = time.perf_counter()
        await all_of([converse(agent, 1) for agent in agents])
        resumed = time.perf_counter()
        by_agent = await all_of([converse(agent, load.turns - 1) for agent in agents])
        ended = time.perf_counter()
    later = [turn for turns in by_agent for turn in turns]
    return {
        "tok/s of later turns": len(later) * load.reply_tokens / (ended - resumed),
        "tok/s of all turns": load.agents * load.turns * load.reply_tokens / (ended - started),
        "later prompt tokens from cache": sum(turn.cached_tokens or 0 for turn in later)
        / sum(turn.prompt_tokens for turn in later),
    }


@dataclass(frozen=True)
class Case:
    model: Model
    workloads: list[Callable]
    arms: dict[str, Callable]
    """Each of kvresume's is compared with each of the others."""
    runs: int = 4
    """Of each workload on an engine, with new prompts. One of a few seconds varies by a quarter."""
    has_worker_process: bool = True
    """As vLLM has on a CPU. With one GPU the scheduler's thread runs the model itself."""
    counters: dict[str, Callable[[], dict]] = field(default_factory=dict)
    """By arm: reads totals that only this arm has."""
    checks_loads: bool = False
    """Each connector must load tokens, and all arms must give the same replies."""
    is_paced: bool = False
    """Steps take a fixed time, so that their count doesn't follow the machine's speed."""
    rotates_arms: bool = True
    """If not, no engine has two runs in a row, so a run's agents are long gone by the next."""


CASES = {
    "ample": Case(
        FULL,
        [small_workload, nothing_to_reuse],
        {
            "vLLM alone": alone,
            "stock": partial(stock, host_mib=1024),
            "kvresume": partial(kvresume, host_mib=1024),
            "kvresume, direct_io": partial(kvresume, host_mib=1024, direct_io=True),
        },
    ),
    "one-process": Case(
        FULL,
        [small_workload, nothing_to_reuse],
        {
            "vLLM alone": alone,
            "stock": partial(stock, host_mib=1024),
            "kvresume": partial(kvresume, host_mib=1024),
        },
        has_worker_process=False,
    ),
    "recurrent": Case(
        RECURRENT,
        [small_workload],
        {
            "stock": partial(stock, host_mib=1024, flags=["--separate-object-groups"]),
            "kvresume": partial(kvresume, host_mib=1024),
        },
    ),
    "tight": Case(
        FULL,
        [small_workload],
        {
            "stock": partial(stock, host_mib=20),
            "kvresume": partial(kvresume, host_mib=20, disk=False),
        },
    ),
    "tight-disk": Case(
        FULL,
        [small_workload],
        {
            "stock, fs": partial(stock, host_mib=20, adapter="fs"),
            "stock, fs_native": partial(stock, host_mib=20, adapter="fs_native"),
            "kvresume": partial(kvresume, host_mib=20),
        },
    ),
    "offloading": Case(
        FULL,
        [small_workload],
        {
            "vLLM's connector": partial(offloading, host_mib=1024),
            "kvresume": partial(kvresume, host_mib=1024, disk=False),
        },
        checks_loads=True,
    ),
    "offloading-tight": Case(
        FULL,
        [small_workload],
        {
            "vLLM's connector, LRU": partial(offloading, host_mib=20),
            "vLLM's connector, ARC": partial(offloading, host_mib=20, policy="arc"),
            "kvresume": partial(kvresume, host_mib=20, disk=False),
        },
        checks_loads=True,
    ),
    "smollm2": Case(
        SMOL,
        [long_contexts],
        {
            "vLLM alone": alone,
            "stock": partial(stock, host_mib=2560),
            "kvresume": partial(kvresume, host_mib=2560),
        },
        runs=1,
    ),
}


@contextmanager
def warmed_up(case, model, arm):
    with tempfile.TemporaryDirectory() as folder, arm(Path(folder)) as extra:
        flags = [*case.model.flags, "--enable-prefix-caching", *extra]
        flags += ["--worker-cls", f"perf.timed.{'Paced' if case.is_paced else 'Timed'}Worker"]
        log, worker_sums = Path(folder, "engine.log"), Path(folder, "worker-sums")
        environment = launch.ONE_CPU_THREAD | {WORKER_SUMS_FILE: str(worker_sums)}
        environment["VLLM_ENABLE_V1_MULTIPROCESSING"] = str(int(case.has_worker_process))
        with launch.vllm_server(str(model), flags, log, environment) as server:
            warm_up = Workload(seed=-1, agents=2, turns=2, prompt_tokens=300)
            asyncio.run(run_workload(server.url, warm_up))
            yield Server(server.url, server.process.pid, worker_sums)


def measure(case, model, names, seeds):
    """Yields each figure of each run, with its arm's name."""
    with ExitStack() as stack:
        engines = {
            name: stack.enter_context(paused(warmed_up(case, model, case.arms[name])))
            for name in names
        }
        for workload, seed in itertools.product(case.workloads, seeds):
            replies = {}
            for name in rotated(names, seed * case.rotates_arms):
                with engines[name].running() as server:
                    run = partial(asyncio.run, workload(server.url, seed))
                    figures = profiled(server, run, case.counters.get(name, dict))
                replies[name] = figures.pop(REPLIES, None)
                if case.checks_loads:
                    require(figures[LOADED_TOKENS], f"{name} loaded nothing")
                    first = next(iter(replies))
                    require(replies[name] == replies[first], f"{name} replies unlike {first}")
                for figure, value in figures.items():
                    yield name, f"{figure}, {workload.__name__}", value


def rotated(names, places):
    return names[places % len(names) :] + names[: places % len(names)]


def compare(case, rounds):
    results = defaultdict(lambda: defaultdict(list))  # by figure, then by arm
    with tempfile.TemporaryDirectory() as folder:
        model = case.model.build(Path(folder), seed=0)
        for index in range(rounds):
            names = rotated(list(case.arms), index)
            seeds = range(index * case.runs, (index + 1) * case.runs)
            # With a single run there are no turns to take, and large engines needn't share memory.
            for together in [names] if case.runs > 1 else [[name] for name in names]:
                for name, figure, value in measure(case, model, together, seeds):
                    print(f"round {index + 1}, {name}, {figure}: {value:.3f}", file=sys.stderr)
                    results[figure][name].append(value)
    return results


def show(results):
    for figure, by_arm in results.items():
        print(f"  {figure}")
        others = [name for name in by_arm if not name.startswith("kvresume")]
        for name, values in by_arm.items():
            print(f"    {name}: {spread(values, 3 if max(values) <= 1 else 2)}", flush=True)
            if figure.startswith("tok/s") and name not in others:
                for other in others:
                    print(f"      {ratio(values, by_arm[other])} times {other}", flush=True)


def main():
    parser = argparse.ArgumentParser(prog="python -m perf.engines", description=__doc__)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    options = parser.parse_args()
    for name in options.cases:
        print(f"Real engines: {name}", flush=True)
        show(compare(CASES[name], options.rounds))


if __name__ == "__main__":
    main()
