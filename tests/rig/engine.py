"""vLLM's scheduler with the real workers' connectors, over real tensors and a real store."""

import itertools
import pickle
import random
import threading
import time
from concurrent.futures import Future

import torch
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import RequestStatus
from vllm.v1.worker.utils import allocate_kv_cache

from kvresume.tools.simulator import config as configs
from kvresume.tools.simulator.core import Clock
from tests.rig import layouts
from tests.rig.config import for_rank
from tests.rig.faults import Gate, eventually
from tests.rig.leaks import check_side_is_empty, check_store_was_left
from tests.rig.model import TagModel
from tests.rig.other import MaybeBesideOther
from tests.rig.pages import tensor_layers
from tests.rig.saved import SavedPages

_ids = itertools.count()


def tokens(count, seed=0):
    return random.Random(seed).choices(range(10, 40000), k=count)


def _is_idle_or_held(pool, held):
    num_held = len(held.intersection(pool._threads))
    return num_held in (pool._jobs.unfinished_tasks, len(pool._threads))


class Engine(MaybeBesideOther):
    def __init__(
        self,
        model,
        settings,
        *,
        blocks=16,
        ranks=1,
        stages=1,
        context_ranks=1,
        drafts=0,
        asynchronous=False,
        layout="LBNHC",
        layers=layouts.full,
        edit=lambda config: None,
        other_index=None,
        **arguments,
    ):
        self.other_index = other_index
        if drafts:
            ngram = {"method": "ngram", "num_speculative_tokens": drafts}
            arguments.setdefault("speculative_config", ngram)
        config = configs.engine_config(model, settings, **arguments)
        configs.set_modes(config, ranks, stages, asynchronous, context_ranks)
        cache, rank_configs = configs.cache_configs(config, layers, blocks, layout)
        edit(config)
        resolved_layout = config.cache_config.get_resolved_kv_cache_layout()
        caches = [allocate_kv_cache(c, torch.device("cpu"), resolved_layout) for c in rank_configs]
        self.workers, clock = [], Clock()
        for rank, rank_config in enumerate(rank_configs):
            worker = KVConnectorFactory.create_connector(
                for_rank(config, rank), KVConnectorRole.WORKER, rank_config
            )
            worker.clock = clock
            worker.register_kv_caches(caches[rank])
            self.workers.append(worker)
        super().__init__(config, cache, None, clock)
        self.rank_caches = caches
        weights = (model / "model.safetensors").read_bytes()
        interleave = config.parallel_config.cp_kv_cache_interleave_size
        layers = tensor_layers(caches, rank_configs, self.manager, interleave)
        self.model = TagModel(layers, self.manager, weights, drafts)
        handshakes = {
            divmod(i, ranks): w.get_handshake_metadata() for i, w in enumerate(self.workers)
        }
        if all(handshakes.values()):
            self.connector.set_xfer_handshake_metadata_pp_aware(
                pickle.loads(pickle.dumps(handshakes))
            )
        self._gates = []
        self.saved_pages = SavedPages(self)
        self.jobs = []
        """Every job that the workers were sent."""
        self.closed = False

    @property
    def directory(self):
        return self.side.storage.service._directory

    @property
    def status(self):
        """As ``GET /status`` has it, which waits for the explaining thread."""
        self.catch_up()
        return super().status

    def catch_up(self):
        if self.side and not self.closed:
            self.connector.reporting.catch_up()

    def ask(self, call):
        """On the directory's thread, whose upkeep may be using the connection."""
        result = Future()
        self.side.storage.service.calls.submit(result, lambda: result.set_result(call()))
        return result.result(30)

    def transfers(self, rank=0):
        return self.workers[rank].worker_side.transfers

    def add(self, prompt, reply=4, **fields):
        return self.submit(f"r{next(_ids)}", prompt, reply, **fields)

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

    def gate(self, owner, name, **options):
        self._gates.append(Gate(owner, name, **options))
        return self._gates[-1]

    def step(self, count=1, *, seconds=0.0, settle=True):
        for _ in range(count):
            if settle:
                self.settle()
            self.clock.now += seconds
            self.dispatch()
            self.deliver()

    def run_until(self, condition, limit=2000, **options):
        for _ in range(limit):
            if condition():
                return
            self.step(**options)
        raise AssertionError(f"still not so after {limit} steps: {self.status}")

    def drain(self):
        self.run_until(lambda: not self.scheduler.has_requests())
        self.deliver(everything=True)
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
        off_reason = self.connector._guard.off_reason
        if self.side is None:
            return
        if off_reason:
            assert off_reason == self.expected_failure or self.may_turn_off
            check_store_was_left(self)
        else:
            check_side_is_empty(self)
            assert len(self.side.bridge.saves._free_slots) == len(self.transfers().captures._slots)
        eventually(lambda: not self._held_objects())  # a peer's loan ends on a thread of its own

    def _held_objects(self):
        """Besides the slots, and the canary of a probe that may be running."""
        hosts = [self.transfers(rank).host for rank in range(len(self.workers))]
        objects = [one for host in hosts for one in list(host._objects.values())]
        return [
            one.id
            for one in objects
            if one.ref_count != one.id.startswith(b"slot") and not one.id.startswith(b"canary")
        ]

    expected_failure = "none"
    may_turn_off = False

    def close(self):
        if not self.closed:
            self.closed = True
            try:
                self.check_nothing_is_held()
            finally:
                self.scheduler.shutdown()
                for worker in self.workers:
                    if self.connector.settings.folder:  # its adapters take a second to close
                        threading.Thread(target=worker.shutdown).start()
                    else:  # before the test stops its server
                        worker.shutdown()

    def _is_settled(self):
        held = set().union(*(gate.blocked_threads for gate in self._gates))
        sides = [worker.worker_side for worker in self.workers]
        pools = [p for side in sides if side for p in side.transfers.pools]
        if self.side:
            pools.append(self.connector.reporting.thread)
            service = self.side.storage.service
            if service.calls.is_busy and held.isdisjoint(service.thread._threads):
                return False
        return all(_is_idle_or_held(pool, held) for pool in pools)

    def _start_workers(self, scheduled):
        self.model.prepare(scheduled, self.scheduler.requests)
        self.saved_pages.before_step(scheduled.kv_connector_metadata.jobs)
        sent = pickle.dumps(scheduled.kv_connector_metadata)
        self.jobs += scheduled.kv_connector_metadata.jobs
        for worker in self.workers:
            worker.bind_connector_metadata(pickle.loads(sent))

    def _end_workers(self, scheduled):
        self.saved_pages.after_step(scheduled.kv_connector_metadata.jobs)
        return [self._end_worker_step(worker, scheduled) for worker in self.workers]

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
