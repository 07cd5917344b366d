"""Steps the scheduler and the workers' connectors as vLLM's engine core does."""

import asyncio
import itertools
import pickle
import random
import threading
import time
from collections import deque

import torch
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import get_hash_fn_by_name
from vllm.v1.core.kv_cache_utils import (
    get_request_block_hasher,
    init_none_hash,
    resolve_kv_cache_block_sizes,
)
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import DraftTokenIds, KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.worker.utils import allocate_kv_cache

from kvresume.bridge.messages import Load
from tests.rig import config as configs
from tests.rig import layouts
from tests.rig.faults import Clock, Gate
from tests.rig.model import TagModel

_ids = itertools.count()


def tokens(count, seed=0):
    return random.Random(seed).choices(range(10, 40000), k=count)


class Engine:
    def __init__(
        self,
        model,
        settings,
        *,
        blocks=16,
        ranks=1,
        stages=1,
        drafts=0,
        asynchronous=False,
        layout="LBNHC",
        layers=layouts.full,
        edit=lambda config: None,
        **arguments,
    ):
        if drafts:
            ngram = {"method": "ngram", "num_speculative_tokens": drafts}
            arguments.setdefault("speculative_config", ngram)
        config = configs.engine_config(
            model, settings, ranks=ranks, stages=stages, asynchronous=asynchronous, **arguments
        )
        cache, rank_configs = configs.cache_configs(config, layers, blocks, layout)
        edit(config)
        scheduler_block, hash_block = resolve_kv_cache_block_sizes(cache, config)
        resolved_layout = config.cache_config.get_resolved_kv_cache_layout()
        caches = [allocate_kv_cache(c, torch.device("cpu"), resolved_layout) for c in rank_configs]
        self.workers = []
        for rank, rank_config in enumerate(rank_configs):
            worker = KVConnectorFactory.create_connector(
                configs.for_rank(config, rank), KVConnectorRole.WORKER, rank_config
            )
            worker.register_kv_caches(caches[rank])
            self.workers.append(worker)
        self.scheduler = (AsyncScheduler if asynchronous else Scheduler)(
            vllm_config=config,
            kv_cache_config=cache,
            structured_output_manager=StructuredOutputManager(config),
            block_size=scheduler_block,
            hash_block_size=hash_block,
        )
        weights = (model / "model.safetensors").read_bytes()
        manager = self.scheduler.kv_cache_manager
        self.model = TagModel(caches, rank_configs, manager, weights, drafts)
        self.connector = self.scheduler.connector
        self.clock = self.connector.clock = Clock()
        handshakes = {
            divmod(i, ranks): w.get_handshake_metadata() for i, w in enumerate(self.workers)
        }
        if all(handshakes.values()):
            self.connector.set_xfer_handshake_metadata_pp_aware(
                pickle.loads(pickle.dumps(handshakes))
            )
        self.side = self.connector.scheduler_side
        self.pool = self.scheduler.kv_cache_manager.block_pool
        hash_function = get_hash_fn_by_name(config.cache_config.prefix_caching_hash_algo)
        init_none_hash(hash_function)
        self._hasher = get_request_block_hasher(hash_block, hash_function)
        self._aggregator = KVOutputAggregator(len(self.workers))
        self._in_flight = deque()
        self._depth = stages - 1 + asynchronous
        self._gates = []
        self.jobs = []
        """Every job that the workers were sent."""
        self.restored = {}
        """What each finished request's response said was restored."""
        self.closed = False

    @property
    def status(self):
        return self.connector.report_status()

    @property
    def directory(self):
        return self.side.service._directory

    def transfers(self, rank=0):
        return self.workers[rank].worker_side.transfers

    def add(self, prompt, reply=4, *, sampling=None, **fields):
        params = SamplingParams(max_tokens=reply, ignore_eos=True, **(sampling or {}))
        request = Request(
            f"r{next(_ids)}", prompt, params, None, block_hasher=self._hasher, **fields
        )
        self.scheduler.add_request(request)
        return request

    def turn(self, prompt, reply=4, **options):
        """Run one request to its end, and its saves too."""
        request = self.add(prompt, reply, **options)
        self.run_until(request.is_finished)
        assert request.status == RequestStatus.FINISHED_LENGTH_CAPPED
        self.run_until(
            lambda: not (self.connector.has_pending_push_work() or self.scheduler.deferred_frees)
        )
        return request

    def stored_turn(self, prompt, reply=4, **options):
        """Returns the next turn's prompt, of which the GPU then has nothing."""
        request = self.turn(prompt, reply, **options)
        self.clear_gpu()
        return [*request.all_token_ids, *tokens(5, seed=len(prompt))]

    def hog(self, num_blocks):
        """Blocks held outside the scheduler. Returns the call that frees them."""
        blocks = self.pool.get_new_blocks(num_blocks)
        return lambda: self.pool.free_blocks(blocks)

    def abort(self, request):
        self.scheduler.finish_requests(request.request_id, RequestStatus.FINISHED_ABORTED)

    def cached(self, request):
        """Of a request that was never preempted: its tokens that the model didn't have to run."""
        assert request.is_finished()
        return request.num_tokens - 1 - self.model.computed[request.request_id]

    def resumed_at(self, request):
        """The first token that the model ran, when it last admitted the request."""
        return self.model.starts[request.request_id][-1]

    def clear_gpu(self):
        assert self.scheduler.reset_prefix_cache()
        self.scramble_free_blocks()

    def scramble_free_blocks(self):
        """Otherwise a block that was never loaded might still hold the right bytes."""
        free = [b.block_id for b in self.pool.blocks if b.ref_cnt == 0 and b.block_hash is None]
        for layer in self.model.layers:
            layer.cache[free] = -1

    def gate(self, owner, name):
        self._gates.append(Gate(owner, name))
        return self._gates[-1]

    def step(self, count=1, *, seconds=0.0, settle=True):
        for _ in range(count):
            if settle:
                self.settle()
            self.clock.now += seconds
            self.dispatch()
            while len(self._in_flight) > (self._depth if self.scheduler.has_requests() else 0):
                self._deliver()

    def dispatch(self):
        """Schedule and run a step, and leave its output in flight."""
        scheduled = self.scheduler.schedule()
        self._in_flight.append((scheduled, self._execute(scheduled)))

    def run_until(self, condition, limit=2000, **options):
        for _ in range(limit):
            if condition():
                return
            self.step(**options)
        raise AssertionError(f"still not so after {limit} steps: {self.status}")

    def drain(self):
        self.run_until(lambda: not self.scheduler.has_requests())
        while self._in_flight:
            self._deliver()
        self.settle()

    def settle(self):
        """Wait until every background thread is idle or held at a gate."""
        deadline = time.monotonic() + 30
        while not (self._is_settled() and self._is_settled()):
            assert time.monotonic() < deadline
            time.sleep(0.0002)

    def check_nothing_is_held(self):
        for gate in self._gates:
            gate.open()
        self.scheduler.finish_requests(None, RequestStatus.FINISHED_ABORTED)
        self.drain()
        self.step()
        self.drain()
        assert self.pool.get_num_free_blocks() == self.pool.num_gpu_blocks - 1
        assert not self.scheduler.requests
        if self.side is None or self.status["off_reason"] == self.expected_failure:
            return
        side = self.side
        assert self.status["enabled"]
        assert self.status["waiting"] == []
        assert not any(map(len, (side.pins, side.saves, side.restores, side._requests)))
        assert not len(side.checkpoints)
        assert side.restores.num_copies == side.lookups.num_open == 0
        assert side.ledger is None or side.ledger.num_promises == 0
        assert len(side.saves._free_slots) == len(self.transfers().saver._slots)
        service = side.service
        assert not any((service._questions, service._leased, service._saves, service._tasks))
        own = (self.directory._owner,)
        assert not self.directory._db.execute(
            "SELECT * FROM leases WHERE owner = ?", own
        ).fetchall()
        assert not self.directory._writing
        for rank in range(len(self.workers)):
            objects = self.transfers(rank).host._objects
            assert all(o.holds == o.id.startswith(b"slot") for o in objects.values())

    expected_failure = "none"

    def close(self):
        if not self.closed:
            self.closed = True
            try:
                self.check_nothing_is_held()
            finally:
                self.scheduler.shutdown()
                for worker in self.workers:  # LMCache's adapters take a second to close
                    threading.Thread(target=worker.shutdown).start()

    def _is_settled(self):
        held = {gate.blocked_thread for gate in self._gates}
        sides = [worker.worker_side for worker in self.workers]
        threads = [t for side in sides if side and side.transfers for t in side.transfers.threads]
        if self.side:

            async def has_call():
                for _ in range(8):
                    await asyncio.sleep(0)
                return self.side.service._turn.locked()

            busy = self.connector._side_loop.run(has_call(), 10)
            if busy and self.side.service.thread._thread not in held:
                return False
        return all(thread.idle or thread._thread in held for thread in threads)

    def _execute(self, scheduled):
        sent = pickle.dumps(scheduled.kv_connector_metadata)
        self.jobs += scheduled.kv_connector_metadata.jobs
        for worker in self.workers:
            worker.bind_connector_metadata(pickle.loads(sent))
        loads = [job for job in scheduled.kv_connector_metadata.jobs if isinstance(job, Load)]
        loading = {i for load in loads for part in load.segments or () for i in part.block_ids}
        assert loading.isdisjoint(scheduled.new_block_ids_to_zero or ())
        self.model.prepare(scheduled)
        sampled = []
        for request_id, count in scheduled.num_scheduled_tokens.items():
            request = self.scheduler.requests[request_id]
            tables = self.scheduler.kv_cache_manager.get_block_ids(request_id)
            drafts = scheduled.scheduled_spec_decode_tokens.get(request_id, ())
            sampled.append(self.model.run(request, tables, count, len(drafts)))
        ids = list(scheduled.num_scheduled_tokens)
        indices = {"req_id_to_index": {request_id: index for index, request_id in enumerate(ids)}}
        if "req_id_to_index" not in ModelRunnerOutput.__dataclass_fields__:  # gone in vLLM 0.35
            indices = {}
        outputs = [
            ModelRunnerOutput(
                req_ids=ids,
                **indices,
                sampled_token_ids=sampled,
                kv_connector_output=self._end_worker_step(worker, scheduled),
            )
            for worker in self.workers
        ]
        return self._aggregator.aggregate(outputs)

    def _end_worker_step(self, worker, scheduled):
        worker.start_load_kv(None)
        if not self.model.num_drafts:
            worker.wait_for_save()
        results = worker.get_transfer_results(scheduled.finished_req_ids)
        reports = pickle.loads(pickle.dumps(worker.build_connector_worker_meta()))
        if self.model.num_drafts:  # the drafter has run meanwhile
            worker.wait_for_save()
        worker.clear_connector_metadata()
        return KVConnectorOutput(
            finished_sending=results.finished_sending,
            finished_recving=results.finished_recving,
            failed_recving=results.failed_recving,
            kv_connector_worker_meta=reports,
        )

    def _deliver(self):
        scheduled, result = self._in_flight.popleft()
        by_client = self.scheduler.update_from_output(scheduled, result)
        if self.model.num_drafts and not isinstance(self.scheduler, AsyncScheduler):
            ids = list(scheduled.num_scheduled_tokens)
            drafts = [[1] * self.model.num_drafts for _ in ids]  # the model decides their fate
            self.scheduler.update_draft_token_ids(DraftTokenIds(ids, drafts))
        for outputs in by_client.values():
            for output in outputs.outputs:
                if params := output.kv_transfer_params:
                    self.restored[output.request_id] = params["kvresume"]["restored_tokens"]
