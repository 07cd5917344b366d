"""vLLM's API server for the tests: it starts sooner, and a file can switch faults on in it."""

import dataclasses
import os
import runpy
import sys
import time
from pathlib import Path

import numpy as np
import torch
from vllm.platforms import current_platform

from kvresume.connectors.pages.lane import Lane
from kvresume.connectors.vllm import compat
from kvresume.tools.launch import API_SERVER


def fork_as_on_a_gpu():
    """The CPU platform has the engine and each worker spawned, and each spends 20 s on imports."""
    update_config = type(current_platform).check_and_update_config

    def update_and_fork(_, config):
        update_config(config)
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"

    type(current_platform).check_and_update_config = classmethod(update_and_fork)


def install_faults(switch):
    load, save, skips_cache = Lane.load, Lane.save, compat.skips_cache

    def fault():
        return switch.read_text() if switch.exists() else None

    def faulty_load(lane, batch, after):
        """The pages have passed their checksums by now."""
        time.sleep(2 * (fault() == "slow loads"))
        if fault() == "failing loads":
            raise OSError("injected")
        if fault() == "corrupt a page":
            size = batch.cache.page_bytes
            pages = [batch.buffer[offset : offset + size] for offset in batch.offsets]
            changed = torch.cat([*pages[:-1], pages[-1].roll(1024)])
            offsets = np.arange(len(pages)) * size
            batch = dataclasses.replace(batch, buffer=changed, offsets=offsets)
        return load(lane, batch, after)

    def faulty_save(lane, batch, after):
        time.sleep(2 * (fault() == "slow saves"))
        return save(lane, batch, after)

    Lane.load, Lane.save = faulty_load, faulty_save
    compat.skips_cache = lambda request: fault() == "read nothing" or skips_cache(request)


def allow_eager_stages():
    """The CPU build makes a later stage's input buffers only in its warm-up for compiling."""
    from vllm.v1.worker.cpu_model_runner import CPUModelRunner

    load_model = CPUModelRunner.load_model

    def load_and_make_buffers(runner, *arguments, **options):
        load_model(runner, *arguments, **options)
        runner.intermediate_tensors = runner.model.make_empty_intermediate_tensors(
            runner.max_num_tokens, runner.model_config.dtype, runner.device
        )

    CPUModelRunner.load_model = load_and_make_buffers


def run_without_api_server():
    """As `vllm serve --headless`, whose command line crashes on the CPU build."""
    from vllm.entrypoints.cli import serve
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    serve.ServeSubcommand.cmd(serve.make_arg_parser(FlexibleArgumentParser()).parse_args())


if __name__ == "__main__":
    fork_as_on_a_gpu()
    install_faults(Path(os.environ["E2E_FAULT_FILE"]))
    if "--headless" in sys.argv:
        if current_platform.is_cpu():
            allow_eager_stages()
        run_without_api_server()
    else:
        runpy.run_module(API_SERVER, run_name="__main__")
