"""vLLM's CPU worker, counting its steps and the CPU time that its thread spends inside them."""

import os
import time

import numpy as np
from vllm.v1.worker.cpu_worker import CPUWorker

from perf.usage import (
    EMPTY_STEPS,
    LATE_SECONDS,
    MODEL_STEPS,
    STEP_SECONDS,
    WORKER_SUMS,
    WORKER_SUMS_FILE,
)

PACE_STEP_SECONDS = 0.03
PACE_TOKEN_SECONDS = 0.0003


class TimedWorker(CPUWorker):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        sums = np.memmap(os.environ[WORKER_SUMS_FILE], float, "w+", shape=len(WORKER_SUMS))
        self._sums = memoryview(sums)

    def execute_model(self, scheduler_output):
        self._add(MODEL_STEPS if scheduler_output.total_num_scheduled_tokens else EMPTY_STEPS, 1)
        return self._timed(super().execute_model, scheduler_output)

    def sample_tokens(self, grammar_output):
        return self._timed(super().sample_tokens, grammar_output)

    def _timed(self, call, argument):
        started = time.thread_time()
        result = call(argument)
        self._add(STEP_SECONDS, time.thread_time() - started)
        return result

    def _add(self, name, amount):
        self._sums[WORKER_SUMS.index(name)] += amount


class PacedWorker(TimedWorker):
    """Pads each step that runs tokens to a time that depends only on their number.

    An engine that is slowed down batches more requests together, and so takes fewer steps.
    """

    _deadline = 0.0

    def execute_model(self, scheduler_output):
        if not (num_tokens := scheduler_output.total_num_scheduled_tokens):
            return super().execute_model(scheduler_output)
        # The time since the last step, in which vLLM sampled and scheduled, is part of this one.
        started = max(self._deadline, time.monotonic() - PACE_STEP_SECONDS / 2)
        deadline = started + PACE_STEP_SECONDS + num_tokens * PACE_TOKEN_SECONDS
        result = super().execute_model(scheduler_output)
        spare_seconds = deadline - time.monotonic()
        self._add(LATE_SECONDS, max(-spare_seconds, 0))
        self._deadline = deadline + max(-spare_seconds, 0)
        time.sleep(max(spare_seconds, 0))
        return result
