"""Chat agents outgrow a small pool: first on vLLM alone, then with kvresume."""

import asyncio
import importlib.util
import json
import os
import signal
import sys
import tempfile
from pathlib import Path

from rich.console import Console

from kvresume.bridge.layout import blocks_for
from kvresume.tools import launch
from kvresume.tools.bench.agents import Workload
from kvresume.tools.bench.driver import Api, run_workload
from kvresume.tools.bench.report import Summary, summarize, table, turn_progress

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REVISION = "12fd25f77366fa6b3b4b768ec3050bf629380bac"  # so that every run has the same model
BLOCK_TOKENS = 128
_TEMPLATE_TOKENS = 48  # a generous allowance for the chat template, for each turn


def run_demo(agents: int, turns: int) -> None:
    workload = Workload(1, agents, turns, prompt_tokens=700, reply_tokens=12, tool_tokens=40)
    turn_tokens = workload.reply_tokens + workload.tool_tokens + _TEMPLATE_TOKENS
    conversation_blocks = blocks_for(workload.prompt_tokens + turns * turn_tokens, BLOCK_TOKENS)
    pool_blocks = 2 * conversation_blocks
    on_gpu = _has_gpu()
    flags = [
        *("--revision", REVISION),
        *("--enforce-eager", "--enable-prefix-caching", "--block-size", str(BLOCK_TOKENS)),
        *("--max-model-len", str(conversation_blocks * BLOCK_TOKENS)),
        *("--num-gpu-blocks-override", str(pool_blocks + 1), "--kv-cache-memory-bytes", str(2**30)),
        *(("--gpu-memory-utilization", "0.2") if on_gpu else ("--dtype", "float32")),
    ]
    environment = {} if on_gpu else launch.ONE_CPU_THREAD
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, lambda number, _: sys.exit(128 + number))  # so that we clean up

    progress, console = Console(stderr=True, highlight=False), Console(highlight=False)
    progress.print(
        f"{agents} agents chat with {MODEL} on the {'GPU' if on_gpu else 'CPU'}, "
        f"in a KV pool with room for two of them."
    )
    results: dict[str, Summary] = {}
    with tempfile.TemporaryDirectory(prefix="kvresume-demo-") as scratch:
        port = launch.free_port()
        settings = {"store": f"{scratch}/store", "host_memory": "512MiB", "status_port": port}
        for name, extra in {"vLLM alone": [], "kvresume": launch.connector_flags(settings)}.items():
            progress.print(f"{name}: starting the engine, which takes about a minute")
            log = Path(scratch) / "engine.log"
            with launch.vllm_server(MODEL, flags + extra, log, environment) as (url, _):
                status_url = f"http://127.0.0.1:{port}" if extra else None
                if status_url:
                    progress.print(f"Its live page is at {status_url}")
                with turn_progress(name, workload.agents * workload.turns) as on_turn:
                    run = asyncio.run(run_workload(url, workload, Api.CHAT, on_turn, status_url))
                if status_url:
                    status = json.loads(launch.fetch(f"{status_url}/status"))
            results[name] = summarize(run)
    console.print(table(results))
    alone, ours = (result.decode_tokens_per_second for result in results.values())
    console.print(
        f"kvresume ran at {ours / alone:.1f} times the speed of vLLM alone. It made "
        f"{status['restores']} restores, and requests waited for room {status['waits']} times."
    )


def _has_gpu() -> bool:
    if importlib.util.find_spec("vllm") is None:
        raise launch.LaunchError("vLLM is not installed. In a checkout, `make demo` installs it")
    os.environ.update(launch.NO_REPORTING)
    from vllm.platforms import current_platform

    if not (current_platform.is_cpu() or current_platform.is_cuda_alike()):
        raise launch.LaunchError(
            "this build of vLLM finds no device to run on. In a checkout, `make demo` installs "
            "one that suits the machine"
        )
    return not current_platform.is_cpu()
