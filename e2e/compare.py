"""The small workload on vLLM alone, with the stock LMCache connector and with kvresume.

`make compare` runs it. Engines run one at a time, and the arms take turns.
"""

import argparse
import asyncio
import json
import statistics
import sys
import tempfile
import uuid
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from rich.console import Console

from e2e.models import FULL, build_llama
from kvresume import launch
from kvresume.bench.agents import Workload
from kvresume.bench.driver import run_workload
from kvresume.bench.report import summarize, table


@contextmanager
def alone(scratch):
    yield []


@contextmanager
def stock(scratch, host_mib, disk):
    port, http_port = launch.free_port(), launch.free_port()
    command = [
        *(str(Path(sys.executable).with_name("lmcache")), "server"),
        *("--host", "127.0.0.1", "--port", str(port)),
        *("--http-host", "127.0.0.1", "--http-port", str(http_port)),
        *("--l1-size-gb", str(host_mib / 1024), "--no-l1-use-lazy", "--eviction-policy", "LRU"),
        *("--chunk-size", "128", "--supported-transfer-mode", "engine_driven"),
        *("--shm-name", f"compare_{uuid.uuid4().hex}"),
    ]
    if disk:
        adapter = {"type": "fs", "base_path": str(scratch / "store")}
        command += ["--l2-adapter", json.dumps(adapter)]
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
def kvresume(scratch, host_mib, disk):
    store = str(scratch / "store") if disk else "memory"
    settings = {"store": store, "host_memory": f"{host_mib}MiB", "status_port": "off"}
    yield launch.connector_flags(settings)


CASES = {
    "ample": {
        "vLLM alone": alone,
        "stock LMCache": partial(stock, host_mib=1024, disk=False),
        "kvresume": partial(kvresume, host_mib=1024, disk=True),
    },
    "tight": {
        "stock": partial(stock, host_mib=20, disk=False),
        "kvresume": partial(kvresume, host_mib=20, disk=False),
        "stock, disk": partial(stock, host_mib=20, disk=True),
        "kvresume, disk": partial(kvresume, host_mib=20, disk=True),
    },
}


def measure(model, arm, seed):
    with tempfile.TemporaryDirectory() as scratch, arm(Path(scratch)) as extra:
        flags = [*FULL.flags, "--enable-prefix-caching", *extra]
        log = Path(scratch) / "engine.log"
        with launch.vllm_server(str(model), flags, log, launch.ONE_CPU_THREAD) as url:
            asyncio.run(run_workload(url, Workload(seed=-1, agents=2, turns=2)))  # warm-up
            return summarize(asyncio.run(run_workload(url, Workload(seed))))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--case", choices=CASES, default="ample", help="how much host memory")
    options = parser.parse_args()
    arms = CASES[options.case]
    console = Console(width=100, highlight=False)
    speeds = {name: [] for name in arms}
    with tempfile.TemporaryDirectory() as folder:
        model = build_llama(Path(folder), seed=0)
        for seed in range(options.rounds):
            results = {name: measure(model, arm, seed) for name, arm in arms.items()}
            console.print(table(results))
            for name, result in results.items():
                speeds[name].append(result.decode_tokens_per_second)
    for name, values in speeds.items():
        median = statistics.median(values)
        console.print(f"{name}: median {median:.1f} tok/s ({min(values):.1f} to {max(values):.1f})")


if __name__ == "__main__":
    main()
