"""What makes transfers quick: stages that overlap, reads before writes, and pages stored once."""

import threading
import time
from functools import partial

import pytest
import torch

from kvresume.bridge.messages import DropCopies
from kvresume.connectors.lmcache import objects
from kvresume.connectors.lmcache.places import StoreError
from kvresume.connectors.transfers import loader, saver
from tests.rig import layouts
from tests.rig.config import BLOCK
from tests.rig.engine import tokens
from tests.rig.faults import raises
from tests.test_checkpoints import manifests

BATCH_PAGES = 14
"""Of the ``tight`` fixture."""


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def start_restore(engine, prompt):
    request = engine.add(prompt, reply=1)
    engine.run_until(lambda: engine.status["copies_in_flight"])
    return request


class TestOverlap:
    @pytest.fixture
    def engine(self, tight):
        return tight({"host_mode": "buffer"})

    @pytest.fixture
    def prompt(self, engine):
        return engine.stored_turn(tokens(3 * BATCH_PAGES * BLOCK), reply=1)

    def test_later_batches_are_read_and_checked_while_one_is_copied(
        self, engine, prompt, monkeypatch
    ):
        checkers, checksum = [], loader.checksum

        def noting(page):
            checkers.append(threading.current_thread())
            return checksum(page)

        monkeypatch.setattr(loader, "checksum", noting)
        gate = engine.gate(engine.transfers().loader._lane, "load")
        request = start_restore(engine, prompt)
        engine.settle()
        assert (len(checkers), len(set(checkers))) == (3 * BATCH_PAGES, 3)
        gate.open()
        engine.drain()
        assert engine.cached(request) == 3 * BATCH_PAGES * BLOCK

    def test_first_batch_is_copied_while_the_second_is_read(self, engine, prompt):
        own = engine.transfers().loader
        reading = engine.gate(own.store, "read", after_calls=1)
        copying = engine.gate(own._lane, "load")
        start_restore(engine, prompt)
        eventually(lambda: reading.blocked_thread and copying.blocked_thread)

    def test_memory_that_is_being_read_into_outlasts_an_earlier_batchs_failure(
        self, engine, prompt
    ):
        own, host = engine.transfers().loader, engine.transfers().host
        idle_bytes, reading = host.used_bytes, engine.gate(own.store, "read", after_calls=1)
        failing = threading.Event()

        def fail(*_):
            eventually(lambda: reading.blocked_thread)
            failing.set()
            raise RuntimeError("injected")

        own._lane.load = fail
        request = start_restore(engine, prompt)
        assert failing.wait(30)
        own.thread.wait_until_idle(0.2)
        assert not own.thread.idle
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
    eventually(lambda: reading.blocked_thread)
    engine.add(tokens(40, seed=1), reply=1)
    eventually(lambda: engine.step(settle=False) or not transfers.saver.writer.idle)
    if writes_first:
        eventually(lambda: writing.blocked_thread)
    else:
        transfers.saver.writer.wait_until_idle(0.2)
        assert writing.blocked_thread is None
    reading.open()
    eventually(lambda: writing.blocked_thread)


def test_adapter_is_replaced_after_many_writes_and_its_objects_stay(start, store, monkeypatch):
    monkeypatch.setattr(objects, "WRITES_PER_ADAPTER", 1)
    engine = start({"host_mode": "buffer"})
    prompt = engine.stored_turn(tokens(40), reply=1)
    writer = engine.transfers().saver.store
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
    engine.run_until(lambda: copying.blocked_thread)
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
            engine = start(settings, layers=layers, ranks=2, blocks=48, **options)
            latent = [x for x in engine.model.layers if x.kind == "FullAttention"]
            patterns = {layer.name: layer._pattern for layer in latent}
            for layer in latent:
                layer._pattern = patterns[layer.name]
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
        """As a load does that only this rank finishes."""
        for layer in engine.model.layers:  # vLLM 0.32 zeroes no such block on reuse
            layer.zero = lambda block_ids: None
        for cache in engine.rank_caches[1].values():
            cache.view(torch.int32).fill_(7)

    @pytest.mark.parametrize("mode", ["cache", "buffer"])
    def test_are_still_shared_if_only_a_tails_unused_part_differs(self, twins, mode):
        engine = twins({"host_mode": mode, "host_memory": "32MiB"})
        self.soil_one_rank(engine)
        prompt = engine.stored_turn(tokens(40), reply=1)
        assert any(isinstance(job, DropCopies) for job in engine.jobs)
        assert engine.cached(engine.turn(prompt, reply=1)) == 40
        assert engine.side.saves._writers

    def test_need_a_whole_page_to_show_that_they_are_identical(self, twins, store):
        engine = twins()
        self.soil_one_rank(engine)
        engine.stored_turn(tokens(BLOCK - 3), reply=1)
        engine.drain()
        assert manifests(store) == []
        assert engine.side.saves._writers

    def test_that_differ_after_all_are_never_given_each_others(self, start, store, log):
        engine = start({"host_mode": "buffer"}, layers=layouts.sparse, ranks=2)
        prompt = engine.stored_turn(tokens(40), reply=1)
        engine.drain()
        assert (manifests(store), self.file_bytes(store)) == ([], 0)
        assert log.warnings("ranks_differ")
        assert engine.cached(engine.turn(engine.stored_turn(prompt, reply=1))) == len(prompt)
