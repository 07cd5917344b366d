"""AIPerf replays scaled-down traces on the CPU engine, with vLLM's connector and with kvresume.

AIPerf's totals must equal the engine's own counters.
"""

import argparse
import dataclasses
import gzip
import json
import os
import subprocess
import tempfile
from functools import partial
from pathlib import Path

from e2e.models import FULL
from kvresume.tools import launch
from perf import engines
from perf.figures import require
from perf.usage import COMPUTED_TOKENS, LOADED_TOKENS, profiled

SHRINK = 16
MAX_TURNS = 12
MAX_REPLY_TOKENS = 32
MODEL = dataclasses.replace(FULL, pool_blocks=49, max_tokens=4096)
MAX_PROMPT_TOKENS = 3000
"""Leaves room for the chat template, and for text that is tokenized in another way."""
HOST_MIB = 1024
PROMPT, CACHED = "prompt tokens", "cached tokens"
OUR_HITS = "cached tokens by kvresume's counters"
SHOWN = ("requests", PROMPT, CACHED, OUR_HITS, LOADED_TOKENS, COMPUTED_TOKENS)


def shrunk(trace):
    """The trace's first turns without subagents, with every size and time divided by SHRINK."""
    turns = [turn for turn in trace["requests"] if turn["type"] != "subagent"][:MAX_TURNS]
    for turn in turns:
        turn["in"] //= SHRINK
        turn["out"] = min(max(turn["out"] // SHRINK, 1), MAX_REPLY_TOKENS)
        for key in ("t", "api_time", "think_time", "ttft"):
            if turn.get(key):
                turn[key] /= SHRINK
    sizes = {key: trace[key] // SHRINK for key in ("block_size", "tool_tokens", "system_tokens")}
    return trace | sizes | {"requests": turns}


def write_traces(source, target, count):
    """Takes the first ``count`` that fit, and returns their number of turns."""
    num_turns = []
    for file in sorted(source.glob("*.json*")):
        text = gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()
        trace = shrunk(json.loads(text))
        sizes = [turn["in"] for turn in trace["requests"]]
        if len(sizes) == MAX_TURNS and max(sizes) <= MAX_PROMPT_TOKENS:
            (target / f"{len(num_turns)}.json").write_text(json.dumps(trace))
            num_turns.append(len(sizes))
        if len(num_turns) == count:
            return sum(num_turns)
    raise SystemExit(f"{source} has {len(num_turns)} traces that fit, and {count} are needed")


def replay(aiperf, url, model, traces, count):
    with tempfile.TemporaryDirectory() as folder:
        command = [
            *(aiperf, "profile", "--url", url, "--model", "tiny", "--tokenizer", str(model)),
            *("--endpoint-type", "chat", "--streaming", "--use-server-token-count"),
            *("--custom-dataset-type", "weka_trace", "--input-file", str(traces)),
            *("--no-fixed-schedule", "--use-think-time-only"),
            *("--max-context-length", str(MODEL.max_tokens)),
            *("--inter-turn-delay-cap-seconds", "1", "--extra-inputs", "ignore_eos:true"),
            *("--concurrency", str(count), "--conversation-num", str(count)),
            *("--session-header", "X-Session-ID", "--random-seed", "0", "--no-gpu-telemetry"),
            *("--ui", "none", "--artifact-dir", folder),
        ]
        environment = os.environ | launch.NO_REPORTING
        done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
        require(done.returncode == 0, f"AIPerf failed:\n{done.stdout[-4000:]}{done.stderr[-4000:]}")
        export = json.loads(Path(folder, "profile_export_aiperf.json").read_text())
    require(not export.get("error_summary"), f"requests failed: {export.get('error_summary')}")
    return {
        "requests": export["request_count"]["avg"],
        PROMPT: export["total_usage_prompt_tokens"]["avg"],
        CACHED: export["total_usage_prompt_cache_read_tokens"]["avg"],
    }


def count_ours(status_port):
    tokens = json.loads(launch.fetch(f"http://127.0.0.1:{status_port}/status"))["tokens"]
    return {OUR_HITS: tokens["gpu"] + tokens["host"] + tokens["store"]}


def main():
    parser = argparse.ArgumentParser(prog="python -m perf.aiperf_replay", description=__doc__)
    parser.add_argument("traces", type=Path, help="a folder of kv-cache-tester's traces")
    parser.add_argument("--aiperf", default="aiperf", help="the program")
    parser.add_argument("--agents", type=int, default=6)
    options = parser.parse_args()
    status_port = launch.free_port()
    ours = partial(engines.kvresume, host_mib=HOST_MIB, disk=False, status_port=status_port)
    arms = {
        "kvresume": (ours, partial(count_ours, status_port)),
        "vLLM's connector": (partial(engines.offloading, host_mib=HOST_MIB), dict),
    }
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as traces:
        num_turns = write_traces(options.traces, Path(traces), options.agents)
        model = MODEL.build(Path(folder), seed=0)
        for name, (arm, counters) in arms.items():
            with engines.warmed_up(engines.Case(MODEL, [], {}), model, arm) as server:
                run = partial(replay, options.aiperf, server.url, model, traces, options.agents)
                figures = profiled(server, run, counters)
            print(name)
            for figure in filter(figures.__contains__, SHOWN):
                print(f"  {figure}: {figures[figure]:,.0f}", flush=True)
            require(figures["requests"] == num_turns, f"the traces have {num_turns} turns")
            cached = figures[CACHED]
            require(cached == figures[PROMPT] - figures[COMPUTED_TOKENS], "vLLM counts otherwise")
            require(cached == figures.get(OUR_HITS, cached), "kvresume counts otherwise")


if __name__ == "__main__":
    main()
