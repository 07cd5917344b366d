"""Lets vLLM's own ``OffloadingConnector`` run on a CPU engine, which it otherwise refuses.

Only its copy worker is replaced. The lookups, the eviction policy and the timing of jobs are
vLLM's. The copies run inside the step, where a GPU would overlap them with the model.
"""

import time

import numpy as np
from vllm.v1.kv_offload.base import OffloadingWorker, TransferResult
from vllm.v1.kv_offload.cpu.spec import CPUOffloadingSpec


class CpuEngineSpec(CPUOffloadingSpec):
    def get_worker(self, kv_caches):
        if self.blocks_per_chunk != 1 or len(kv_caches.group_data_refs) != 1:
            raise ValueError("This worker needs one cache group, and chunks of one block")
        return CopyWorker([cache.tensor.numpy() for cache in kv_caches.tensors], self.num_chunks)


class CopyWorker(OffloadingWorker):
    """Holds the offloaded blocks. The thread of vLLM's worker owns it."""

    def __init__(self, pool, num_chunks):
        """``pool`` has an array for each of the cache's tensors, with a row of bytes a block."""
        self._pool = pool
        # Filled, so that no copy pays for a page fault.
        self._host = [np.ones((num_chunks, rows.shape[1]), rows.dtype) for rows in pool]
        self._block_bytes = sum(rows[0].nbytes for rows in pool)
        self._finished = []

    def submit_store(self, job_id, src_spec, dst_spec):
        return self._copy(job_id, self._pool, src_spec, self._host, dst_spec)

    def submit_load(self, job_id, src_spec, dst_spec):
        return self._copy(job_id, self._host, src_spec, self._pool, dst_spec)

    def get_finished(self):
        finished, self._finished = self._finished, []
        return finished

    def wait(self, job_ids):
        """A job has ended by the time that it is submitted."""

    def _copy(self, job_id, sources, src_spec, targets, dst_spec):
        started = time.perf_counter()
        pairs = list(zip(src_spec.block_ids, dst_spec.block_ids, strict=True))
        for source, target in zip(sources, targets, strict=True):
            for source_block, target_block in pairs:
                target[target_block] = source[source_block]
        seconds = time.perf_counter() - started
        self._finished.append(TransferResult(job_id, True, len(pairs) * self._block_bytes, seconds))
        return True
