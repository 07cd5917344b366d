"""Where an engine's time goes, from vLLM's own counters and the threads' CPU times."""

import os
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
from prometheus_client.parser import text_string_to_metric_families

from kvresume.tools import launch
from perf.figures import seconds

WORKER_SUMS_FILE = "WORKER_SUMS_FILE"
"""The variable that tells ``perf.timed`` where to keep its sums."""
STEP_SECONDS = "CPU seconds of the worker's thread inside steps"
MODEL_STEPS = "steps that ran tokens"
EMPTY_STEPS = "empty steps"
LATE_SECONDS = "seconds by which steps fell behind their pace"
WORKER_SUMS = (STEP_SECONDS, MODEL_STEPS, EMPTY_STEPS, LATE_SECONDS)
COMPUTED_TOKENS = "prompt tokens computed"
LOADED_TOKENS = "prompt tokens loaded by the connector"


class Server(NamedTuple):
    url: str
    pid: int
    worker_sums_file: Path


def _totals(server):
    totals = Counter(dict(zip(WORKER_SUMS, np.fromfile(server.worker_sums_file), strict=True)))
    for family in text_string_to_metric_families(launch.fetch(f"{server.url}/metrics").decode()):
        for name, labels, value, *_ in family.samples:
            if name == "vllm:iteration_tokens_total_count":
                totals["steps with output"] += value
            elif name == "vllm:kv_offload_load_bytes_total":
                totals["MiB loaded by vLLM's connector"] += value / 2**20
            elif name == "vllm:prompt_tokens_by_source_total":
                source = labels["source"]
                totals[COMPUTED_TOKENS] += value * (source == "local_compute")
                totals[LOADED_TOKENS] += value * (source == "external_kv_transfer")
    engine = psutil.Process(server.pid)
    main_threads = {process.pid for process in (engine, *engine.children(recursive=True))}
    for pid in main_threads:
        waited_ns = int(Path(f"/proc/{pid}/schedstat").read_text().split()[1])
        totals["seconds that vLLM's main threads waited for a core"] += waited_ns / 1e9
    for process in psutil.Process(os.getpid()).children(recursive=True):  # LMCache's server too
        main = [t.user_time + t.system_time for t in process.threads() if t.id in main_threads]
        totals["CPU seconds on other threads"] += sum(process.cpu_times()[:2]) - sum(main)
    return totals


def profiled(server, action, more_totals):
    """The action's figures, and what the server used meanwhile."""
    before = {**_totals(server), **more_totals()}
    started = time.perf_counter()
    figures = action() | {"seconds": time.perf_counter() - started}
    after = {**_totals(server), **more_totals()}
    used = {name: total - before.get(name, 0) for name, total in after.items()}
    used["seconds besides those"] = figures["seconds"] - used[STEP_SECONDS]
    return figures | used | {"seconds to flush its files afterwards": seconds(os.sync)}
