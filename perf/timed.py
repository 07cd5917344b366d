"""vLLM's CPU worker, adding up the CPU time that its thread spends inside steps."""

import os
import time

import numpy as np
from vllm.v1.worker.cpu_worker import CPUWorker

from perf.usage import STEP_SECONDS_FILE


class TimedWorker(CPUWorker):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self._seconds = memoryview(np.memmap(os.environ[STEP_SECONDS_FILE], float, "w+", shape=1))

    def execute_model(self, scheduler_output):
        return self._timed(super().execute_model, scheduler_output)

    def sample_tokens(self, grammar_output):
        return self._timed(super().sample_tokens, grammar_output)

    def _timed(self, call, argument):
        started = time.thread_time()
        result = call(argument)
        self._seconds[0] += time.thread_time() - started
        return result
