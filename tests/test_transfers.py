"""What makes transfers quick: stages that overlap, reads before writes, and pages stored once."""

import itertools
import os
import socket
import threading
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from kvresume.connectors.host import memory, peers
from kvresume.connectors.lmcache import objects
from kvresume.connectors.lmcache.backend import StoreError
from kvresume.connectors.transfers import saver, wanted
from tests.rig import layouts
from tests.rig.config import BLOCK, PAGE_BYTES
from tests.rig.engine import tokens
from tests.rig.faults import eventually, raises
from tests.rig.pages import make_alike
from tests.rig.talk import hinted
from tests.test_checkpoints import manifests

BATCH_PAGES = 14
"""Of the ``tight`` fixture."""
UNSAVED = {"sampling": hinted({"save": False})}


def start_restore(engine, prompt):
    request = engine.add(prompt, reply=1)
    engine.run_until(lambda: engine.status["copies_in_flight"])
    return request


@pytest.fixture
def hashers(monkeypatch):
    """The thread that hashed each page."""
    threads, checksum = [], memory.checksum

    def noting(page):
        threads.append(threading.current_thread())
        return checksum(page)

    monkeypatch.setattr(memory, "checksum", noting)
    return threads


class TestChecksums:
    @pytest.mark.parametrize("settings", [{}, {"store": "memory"}])
    def test_restore_from_host_memory_hashes_nothing(self, start, hashers, settings):
        engine = start(settings)
        prompt = engine.stored_turn(tokens(100))
        hashers.clear()
        request = engine.add(prompt, **UNSAVED)
        engine.drain()
        assert (engine.cached(request), engine.status["tokens"]["host"], hashers) == (103, 103, [])

    def test_page_from_the_store_is_hashed_once_for_all_restores(self, start, hashers):
        prompt = start().stored_turn(tokens(6 * BLOCK), reply=1)
        engine = start()
        hashers.clear()
        for _ in range(3):
            assert engine.cached(engine.turn(prompt, **UNSAVED)) == 6 * BLOCK
            engine.clear_gpu()
        assert len(hashers) == 6

    def test_copy_with_another_checksum_than_the_manifests_is_read_again(self, start):
        engine = start()
        prompt = engine.stored_turn(tokens(6 * BLOCK), reply=1)
        (item,) = (one for one in engine.transfers().host._objects.values() if one.in_store)
        item.data[100] ^= 1
        item.take_checksums()
        assert engine.cached(engine.turn(prompt)) == 6 * BLOCK
        assert engine.status["tokens"]["store"] == BLOCK


class TestSideBySide:
    def test_reads_that_hang_hold_up_no_hit(self, start):
        cold = [start().stored_turn(tokens(40, seed)) for seed in range(3)]
        engine = start(blocks=32)
        warm = engine.stored_turn(tokens(40, seed=9))
        gate = engine.gate(engine.transfers().store, "read")
        slow = [engine.add(prompt) for prompt in cold]
        engine.run_until(lambda: engine.status["copies_in_flight"] == 3)
        hit = engine.add(warm)
        engine.run_until(hit.is_finished)
        assert engine.cached(hit) == 43
        assert not any(request.num_output_tokens for request in slow)
        gate.open()
        engine.drain()
        assert [engine.cached(request) for request in slow] == [43] * 3

    def test_one_slow_read_holds_up_no_other_read(self, start):
        engine = start({"host_mode": "buffer"})
        prompts = [engine.stored_turn(tokens(40, seed)) for seed in range(2)]
        gate = engine.gate(engine.transfers().store, "read", only_calls=1)
        slow = start_restore(engine, prompts[0])
        eventually(lambda: gate.blocked_threads)
        other = engine.add(prompts[1])
        engine.run_until(other.is_finished)
        assert (engine.cached(other), slow.num_output_tokens) == (43, 0)

    @pytest.mark.parametrize("mode", ["cache", "buffer"])
    def test_short_restore_goes_ahead_of_a_long_ones_rest(self, tight, monkeypatch, mode):
        monkeypatch.setattr(wanted, "HIT_BATCH_BYTES", 4 * PAGE_BYTES)
        engine = tight({"host_mode": mode})
        long, short = (engine.stored_turn(tokens(n * BLOCK, n), reply=1) for n in (45, 3))
        gate = engine.gate(engine.transfers().loader._lane, "load")
        requests = [start_restore(engine, long), engine.add(short, reply=1)]
        engine.run_until(lambda: engine.status["copies_in_flight"] == 2)
        engine.settle()
        pool = getattr(engine.transfers().loader, "copiers" if mode == "cache" else "readers")
        next_part = min(pool._jobs.queue)[2]
        assert len(pool._jobs.queue) > 2
        assert next_part.args[0].job.request_id == requests[1].request_id
        gate.open()
        engine.drain()
        assert [engine.cached(request) for request in requests] == [45 * BLOCK, 3 * BLOCK]

    def test_long_restore_is_not_passed_for_ever(self, tight):
        engine = tight({"host_mode": "buffer"})
        loader, dues = engine.transfers().loader, []
        prompt = engine.stored_turn(tokens(3 * BLOCK), reply=1)
        submit = loader.readers.submit
        loader.readers.submit = lambda job, due: dues.append(due) or submit(job, due)
        for _ in range(3):
            engine.stored_turn(prompt, **UNSAVED)
        assert dues == [3 * PAGE_BYTES, 6 * PAGE_BYTES, 9 * PAGE_BYTES]


class TestOverlap:
    @pytest.fixture
    def engine(self, tight):
        return tight({"host_mode": "buffer"})

    @pytest.fixture
    def prompt(self, engine):
        return engine.stored_turn(tokens(3 * BATCH_PAGES * BLOCK), reply=1)

    def test_batches_are_read_and_checked_on_several_threads(self, engine, prompt, hashers):
        gate = engine.gate(engine.transfers().loader._lane, "load")
        request = start_restore(engine, prompt)
        engine.settle()
        assert (len(hashers), len(set(hashers))) == (2 * BATCH_PAGES, 2)
        gate.open()
        engine.run_until(lambda: request.num_computed_tokens > 3 * BATCH_PAGES * BLOCK)
        assert sum(thread.name == "kvresume-read" for thread in hashers) == 3 * BATCH_PAGES
        engine.drain()
        assert engine.cached(request) == 3 * BATCH_PAGES * BLOCK

    def test_first_batch_is_copied_while_the_second_is_read(self, engine, prompt):
        own = engine.transfers().loader
        reading = engine.gate(own.store, "read", after_calls=1)
        copying = engine.gate(own._lane, "load")
        start_restore(engine, prompt)
        eventually(lambda: reading.blocked_threads and copying.blocked_threads)

    def test_memory_that_is_being_read_into_outlasts_an_earlier_batchs_failure(
        self, engine, prompt
    ):
        own, host = engine.transfers().loader, engine.transfers().host
        idle_bytes, reading = host.used_bytes, engine.gate(own.store, "read", after_calls=1)
        failing = threading.Event()

        def fail(*_):
            eventually(lambda: reading.blocked_threads or failing.is_set())
            failing.set()
            raise RuntimeError("injected")

        own._lane.load = fail
        request = start_restore(engine, prompt)
        assert failing.wait(30)
        own.readers.wait_until_idle(0.2)
        assert not own.readers.idle
        assert host.used_bytes > idle_bytes
        reading.open()
        engine.drain()
        assert (engine.cached(request), host.used_bytes) == (0, idle_bytes)

    @pytest.mark.parametrize("page", [0, BATCH_PAGES, 3 * BATCH_PAGES - 1])
    def test_damage_in_any_batch_fails_the_restore(self, engine, prompt, store, page):
        (manifest,) = manifests(store)
        (file,) = store.glob(f"pages/*{manifest.groups[0].ranks[0][page].object_id.hex()}*")
        file.write_bytes(bytes(file.stat().st_size))
        assert engine.cached(engine.turn(prompt)) == 0
        assert engine.status["recomputed"]["damaged_page"] == 3 * BATCH_PAGES * BLOCK


@pytest.mark.parametrize(("patience_seconds", "writes_first"), [(60, False), (0.01, True)])
def test_write_stands_back_for_a_read_but_not_for_ever(
    start, monkeypatch, patience_seconds, writes_first
):
    engine = start({"host_mode": "buffer"})
    prompt, transfers = engine.stored_turn(tokens(40)), engine.transfers()
    monkeypatch.setattr(saver, "WRITE_PATIENCE_SECONDS", patience_seconds)
    reading = engine.gate(transfers.loader.store, "read")
    writing = engine.gate(transfers.saver.store, "write")
    start_restore(engine, prompt)
    eventually(lambda: reading.blocked_threads)
    engine.add(tokens(40, seed=1), reply=1)
    eventually(lambda: engine.step(settle=False) or not transfers.saver.writer.idle)
    if writes_first:
        eventually(lambda: writing.blocked_threads)
    else:
        transfers.saver.writer.wait_until_idle(0.2)
        assert writing.blocked_threads == set()
    reading.open()
    eventually(lambda: writing.blocked_threads)


def test_adapter_is_replaced_after_many_writes_and_its_objects_stay(start, store, monkeypatch):
    monkeypatch.setattr(objects, "WRITES_PER_ADAPTER", 1)
    engine = start({"host_mode": "buffer"})
    prompt = engine.stored_turn(tokens(40), reply=1)
    writer = engine.transfers().store._writer
    first = writer._connected
    engine.stored_turn(tokens(40, seed=1), reply=1)
    assert writer._connected not in (None, first)
    assert engine.cached(engine.turn(prompt, reply=1)) == 40
    for manifest in manifests(store):
        engine.ask(partial(engine.directory.drop, manifest.id))
    engine.drain()
    assert list(store.glob("pages/*.data")) == []


def test_kv_cache_is_not_unmapped_under_a_save(tight):
    engine = tight()
    lane = engine.transfers().saver._lane
    copying = engine.gate(lane, "save")
    engine.add(tokens(3 * BATCH_PAGES * BLOCK), reply=1)
    engine.run_until(lambda: copying.blocked_threads)
    sleep = threading.Thread(target=engine.workers[0].unregister_kv_caches)
    sleep.start()
    sleep.join(0.2)
    assert sleep.is_alive()
    copies = []
    lane.save = lambda *arguments: copies.append(arguments)
    copying.open()
    sleep.join(30)
    engine.settle()
    assert not sleep.is_alive()
    assert copies == []


class TestRanksWithIdenticalPages:
    @pytest.fixture
    def twins(self, start):
        def twins(settings=None, layers=layouts.sparse, **options):
            options |= {"ranks": 2, "blocks": 48, "max_model_len": 512}
            engine = start(settings, layers=layers, **options)
            latent = [x for x in engine.model.layers if x.kind == "FullAttention"]
            make_alike(latent)
            return engine

        return twins

    @staticmethod
    def file_bytes(store):
        return sum(file.stat().st_size for file in store.glob("pages/*.data"))

    @pytest.mark.parametrize(("mode", "tier"), [("cache", "host"), ("buffer", "store")])
    @pytest.mark.parametrize("stages", [1, 2])
    def test_are_stored_once_and_restored_to_both(self, twins, store, mode, tier, stages):
        engine = twins({"host_mode": mode, "host_memory": "32MiB"}, stages=stages)
        prompt = engine.stored_turn(tokens(3 * BLOCK), reply=1)
        block_bytes = sum(map(sum, engine.directory._layout.page_bytes))
        (charged_bytes,) = engine.directory.tree._db.execute("SELECT bytes FROM totals").fetchone()
        assert self.file_bytes(store) == charged_bytes == engine.status["saved_bytes"]
        assert charged_bytes == 3 * block_bytes // 2
        engine.turn(prompt)
        assert engine.status["tokens"][tier] == 3 * BLOCK

    def test_share_only_their_latent_groups(self, twins, store):
        engine = twins({"host_mode": "buffer", "host_memory": "32MiB"}, layers=layouts.mixture)
        assert engine.resumed_at(engine.turn(engine.stored_turn(tokens(40), reply=1))) == 40
        shared = {
            (group.kind, stored.ranks[0] == stored.ranks[1])
            for manifest in manifests(store)
            for group, stored in zip(engine.directory._layout.groups, manifest.groups, strict=True)
            if stored.keys
        }
        assert shared == {("full", True), ("window", False), ("recurrent", False), ("ring", False)}

    @staticmethod
    def kept(engine):
        """The ids of the objects in each rank's host memory."""
        hosts = (engine.transfers(rank).host for rank in range(len(engine.workers)))
        return [{i for i, one in host._objects.items() if one.in_store} for host in hosts]

    @pytest.fixture
    def small_objects(self, monkeypatch):
        monkeypatch.setattr("kvresume.connectors.transfers.budget.OBJECT_BYTES", 1)

    @pytest.mark.parametrize("stages", [1, 2])
    def test_are_held_once_and_restored_from_the_rank_that_has_them(
        self, twins, store, small_objects, stages
    ):
        engine = twins(stages=stages)
        prompt = engine.stored_turn(tokens(30 * BLOCK), reply=1)
        kept = self.kept(engine)
        assert all(kept)
        assert sum(map(len, kept)) == len(set().union(*kept)) == 30 * stages
        for file in store.glob("pages/*.data"):
            file.unlink()
        assert engine.cached(engine.turn(prompt, **UNSAVED)) == 30 * BLOCK
        assert (engine.status["tokens"]["host"], self.kept(engine)) == (30 * BLOCK, kept)

    @pytest.mark.parametrize("waits", [False, True])
    def test_are_held_once_after_a_read_from_the_store(self, twins, small_objects, waits):
        prompt = twins().stored_turn(tokens(30 * BLOCK), reply=1)
        engine = twins()
        make_room = engine.hog(40 * waits)
        request = engine.add(prompt, **UNSAVED)
        engine.step(4)
        make_room()
        engine.drain()
        assert engine.cached(request) == engine.status["tokens"]["store"] == 30 * BLOCK
        assert bool(engine.status["prefetched_bytes"]) >= waits
        first, second = self.kept(engine)
        assert (len(first | second), first & second) == (30, set())

    def test_are_not_evicted_under_a_peers_copy(self, twins, small_objects):
        engine = twins()
        prompt = engine.stored_turn(tokens(30 * BLOCK), reply=1)
        gate = engine.gate(engine.transfers(1).loader._lane, "load")
        request = start_restore(engine, prompt)
        engine.settle()
        host = engine.transfers(0).host
        fillers = host.allocate_pages({b"%d" % i: 4096 for i in range(4096)}, 4096, 0)
        for item in fillers:
            item.data.fill(0)
        host.unlist(fillers)
        host.release(fillers)
        gate.open()
        engine.drain()
        assert engine.cached(request) == 30 * BLOCK

    @pytest.mark.parametrize("fault", ["gone", "silent"])
    def test_come_from_the_store_if_a_peer_does_not_answer(
        self, twins, small_objects, monkeypatch, fault
    ):
        engine = twins()
        prompt = engine.stored_turn(tokens(30 * BLOCK), reply=1)
        lender = engine.workers[0].worker_side._memory._lender
        if fault == "gone":
            lender.close()
        else:
            monkeypatch.setattr(peers, "ANSWER_SECONDS", 0.05)
            engine.gate(lender, "_serve")
        assert engine.cached(engine.turn(prompt)) == 30 * BLOCK
        assert 0 < engine.status["tokens"]["store"] < 15 * BLOCK

    def test_are_not_lent_to_another_user(self, twins, monkeypatch, log):
        users = itertools.count(os.geteuid() + 1)
        monkeypatch.setattr(peers, "os", SimpleNamespace(geteuid=lambda: next(users)))
        engine = twins()
        assert len(log.warnings("another user's process")) == 2
        assert engine.cached(engine.turn(engine.stored_turn(tokens(40), reply=1))) == 40
        with socket.socket(socket.AF_UNIX) as link:
            link.connect(engine.workers[0].worker_side._memory._lender._listener.getsockname())
            assert socket.recv_fds(link, 1, 1)[:2] == (b"", [])

    def test_keep_a_copy_each_without_a_folder(self, twins):
        engine = twins({"store": "memory"})
        assert engine.cached(engine.turn(engine.stored_turn(tokens(40)))) == 43

    def test_publish_nothing_if_the_writer_fails(self, twins, store):
        engine = twins()
        engine.step()
        engine.transfers(0).saver.store.write = raises(StoreError("injected"))
        assert engine.cached(engine.turn(engine.stored_turn(tokens(40)))) == 0
        engine.drain()
        assert manifests(store) == []
        assert all(name.startswith(b"slot") for name in engine.transfers(1).host._objects)

    @staticmethod
    def soil_one_rank(engine):
        """As the tail of a checkpoint can be that an earlier release stored."""
        engine.transfers(1).eraser.erase = lambda job: None
        engine.saved_pages.checks_tokens = False
        for layer in engine.model.layers:  # vLLM 0.32 zeroes no such block on reuse
            layer.zero = lambda block_ids: None
        for cache in engine.rank_caches[1].values():
            cache.view(torch.int32).fill_(7)

    @pytest.mark.parametrize("mode", ["cache", "buffer"])
    def test_are_still_shared_if_only_a_tails_unused_part_differs(self, twins, mode):
        engine = twins({"host_mode": mode, "host_memory": "32MiB"})
        self.soil_one_rank(engine)
        prompt = engine.stored_turn(tokens(40), reply=1)
        assert engine.cached(engine.turn(prompt, reply=1)) == 40
        assert engine.side.bridge.saves._writers

    def test_need_a_whole_page_to_show_that_they_are_identical(self, twins, store):
        engine = twins()
        self.soil_one_rank(engine)
        engine.stored_turn(tokens(BLOCK - 3), reply=1)
        engine.drain()
        assert manifests(store) == []
        assert engine.side.bridge.saves._writers

    def test_that_differ_after_all_are_never_given_each_others(self, start, store, log):
        engine = start({"host_mode": "buffer"}, layers=layouts.sparse, ranks=2)
        prompt = engine.stored_turn(tokens(40), reply=1)
        engine.drain()
        assert (manifests(store), self.file_bytes(store)) == ([], 0)
        assert log.warnings("ranks_differ")
        assert engine.cached(engine.turn(engine.stored_turn(prompt, reply=1))) == len(prompt)
