"""An engine with ``host_memory`` and ``store_size`` at ``auto``."""

import pytest

from kvresume.connectors.directory.sqlite import capacity
from kvresume.connectors.host import claim
from kvresume.connectors.host.buffer import HostBuffer
from kvresume.connectors.host.share import MIN_RESERVE_BYTES
from tests.rig import layouts
from tests.rig.config import BLOCK, PAGE_BYTES
from tests.rig.engine import tokens
from tests.rig.folders import Disk
from tests.rig.machine import GIB, MIB

AUTO = {"host_memory": "auto"}


def resumes(engine):
    return engine.cached(engine.turn(engine.stored_turn(tokens(70)))) == 73


def shares_of(engine):
    return [len(engine.transfers(rank).host.buffer.bytes) for rank in range(len(engine.workers))]


def test_sizes_follow_the_pool_and_are_told_in_conversations(start, machine, monkeypatch, log):
    monkeypatch.setattr(capacity, "DEFAULT_STORE_BYTES", MIB)
    engine = start(AUTO, blocks=64 * MIB // PAGE_BYTES - 1, max_model_len=256 * BLOCK)
    assert resumes(engine)
    host, store = engine.status["host_memory"], engine.status["store"]
    assert engine.status["conversation_size"] == {"tokens": 4096, "bytes": 4 * MIB}
    assert (host["capacity_bytes"], host["conversations"]) == (64 * MIB, 15)
    assert (host["auto"], host["limited_by"], store["auto"]) == (True, None, True)
    assert (store["capacity_bytes"], store["conversations"]) == (GIB - 16 * PAGE_BYTES, 255)
    assert log.lines("host_memory comes to 64.0 MiB (auto): room for 15 conversations of 4,096")
    assert log.lines("size comes to 1023.8 MiB (auto): room for 255 conversations")
    assert log.warnings() == []


def test_sizes_that_were_set_are_kept_whatever_is_free(start, machine, log):
    machine.host(GIB, 0)
    engine = start({"store_size": "2MiB", "host_mode": "buffer"})
    assert log.lines("host_memory comes to 16.0 MiB (as set): it only stages copies")
    assert shares_of(engine) == [16 * MIB]
    assert [engine.status[tier]["auto"] for tier in ("host_memory", "store")] == [False, False]
    assert (len(log.lines("(as set)")), log.warnings()) == (2, [])


@pytest.mark.parametrize("shape", [{"ranks": 2, "layers": layouts.sparse}, {"stages": 2}])
def test_later_rank_takes_as_much_as_the_first(start, machine, monkeypatch, shape):
    held_bytes, touch = [GIB - MIN_RESERVE_BYTES - 82 * MIB], HostBuffer.touch
    machine.cgroup(GIB, *held_bytes)

    def touch_and_charge(buffer, start, end):
        touch(buffer, start, end)
        held_bytes.append(end - start)
        machine.cgroup(GIB, sum(held_bytes))

    monkeypatch.setattr(HostBuffer, "touch", touch_and_charge)
    engine = start(AUTO, **shape)
    assert shares_of(engine) == [20 * MIB] * 2
    assert engine.status["host_memory"]["limited_by"] == "this cgroup"
    assert resumes(engine)


def test_rank_stops_short_if_others_take_the_memory_meanwhile(start, machine, monkeypatch):
    touched, touch = [], HostBuffer.touch

    def touch_and_lose_the_rest(buffer, start, end):
        touch(buffer, start, end)
        touched.append(end)
        if touched.count(end) == 2 and end > 10 * MIB:
            machine.host(100 * GIB, GIB)

    monkeypatch.setattr(HostBuffer, "touch", touch_and_lose_the_rest)
    monkeypatch.setattr(claim, "STEP_BYTES", 4 * MIB)
    engine = start(AUTO, ranks=2, layers=layouts.sparse)
    first, second = shares_of(engine)
    assert second == touched[-1] < first / 2
    assert len(engine.transfers(0).loader.peers[1].buffer.bytes) == second
    assert engine.status["host_memory"]["capacity_bytes"] == first + second
    assert resumes(engine)


def test_machine_with_nothing_to_spare_gets_the_minimum_and_a_warning(start, machine, log):
    machine.cgroup(GIB, GIB - 100 * MIB)
    engine = start(AUTO | {"store": "memory"}, blocks=600, max_model_len=8192)
    assert 5 * MIB < shares_of(engine)[0] < 6 * MIB
    assert resumes(engine)
    assert log.lines("limited by the free memory of this cgroup")
    assert log.warnings("too small to help much: one conversation takes 8.0 MiB")


def test_machine_without_room_for_the_minimum_serves_without_checkpoints(start, machine, log):
    machine.cgroup(GIB, GIB - 8 * MIB)
    engine = start(AUTO, ranks=2)
    assert engine.cached(engine.turn(tokens(70))) == 0
    assert log.warnings("checkpoints are off: rank 0 gets no host memory: too little is free")


def test_disk_that_holds_less_than_the_pool_gets_a_warning(start, store, monkeypatch, log):
    Disk(monkeypatch, store, 16 * MIB)
    start(blocks=1024, max_model_len=1024)
    assert log.warnings("too small to help much: vLLM's own pool holds more, 16.0 MiB")
