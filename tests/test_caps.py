"""Both caps hold, eviction takes the right pages, and a crash leaves nothing behind."""

import shutil

from tests.rig.config import BLOCK
from tests.rig.engine import tokens
from tests.test_checkpoints import manifests


def size_bytes(store):
    return sum(file.stat().st_size for file in store.rglob("*") if file.is_file())


def test_folder_stays_under_its_cap_with_its_directory(start, store):
    engine = start({"store_size": "2MiB"})
    for seed in range(30):
        request = engine.add(tokens(100, seed))
        while engine.scheduler.has_requests():
            engine.step()
            engine.settle()
            assert size_bytes(store) <= 2 * 2**20
    assert size_bytes(store) > 1.5 * 2**20
    engine.clear_gpu()
    assert engine.cached(engine.turn([*request.all_token_ids, 1])) == 103
    assert engine.cached(engine.turn(tokens(100, seed=0))) == 0


def test_lower_cap_holds_from_the_next_start(start, store):
    first = start()
    for seed in range(12):
        last = first.turn(tokens(100, seed))
    first.close()
    engine = start({"store_size": "1MiB"})
    assert size_bytes(store) <= 2**20
    assert engine.cached(engine.turn([*last.all_token_ids, 1])) == 103


def test_checkpoint_larger_than_the_store_evicts_nothing(start):
    engine = start({"store_size": "1MiB"}, blocks=80, max_model_len=2048)
    prompt = engine.stored_turn(tokens(20))
    engine.stored_turn(tokens(70 * BLOCK, seed=1), reply=1)
    assert engine.status["saves"]["store_full"] == 1
    assert engine.cached(engine.turn(prompt)) == 23


def test_conversation_that_hits_the_gpu_stays_recent_in_the_store(start):
    engine = start({"store_size": "1MiB"})
    prompt = tokens(4 * BLOCK + 1)
    for seed in range(1, 40):
        engine.turn(prompt, reply=1)
        engine.turn(tokens(2 * BLOCK, seed), reply=1)
    assert engine.status["restores"] == 0
    assert engine.status["saves"]["published"] == 40
    engine.clear_gpu()
    assert engine.cached(engine.turn(prompt)) == 4 * BLOCK


def test_memory_store_evicts_to_fit_host_memory(start, store):
    engine = start({"store": "memory", "host_memory": "6MiB"}, blocks=64, max_model_len=1024)
    for seed in range(16):
        prompt = engine.stored_turn(tokens(50 * BLOCK + seed, seed))
    status = engine.status
    assert status["saves"]["published"] + status["saves"]["outranked"] == 32
    assert status["saved_bytes"] > 2 * status["host_memory"]["capacity_bytes"]
    assert 5 * 2**20 < status["host_memory"]["used_bytes"] <= 6 * 2**20
    assert engine.cached(engine.turn(prompt)) == 50 * BLOCK + 18
    assert not store.exists()


def test_start_after_a_crash_keeps_whole_checkpoints_and_reclaims_the_rest(start, store, tmp_path):
    crashed = start()
    prompt = crashed.stored_turn(tokens(70))
    whole = {file.name for file in store.glob("pages/*.data")}
    crashed.gate(crashed.directory, "publish")
    crashed.add(tokens(70, seed=1), reply=1)
    crashed.step(6)
    assert len(list(store.glob("pages/*.data"))) > len(whole)
    # A copy has the files as they are at this moment, and none of the process's locks.
    image = shutil.copytree(store, tmp_path / "image")
    engine = start({"store": str(image)})
    assert {file.name for file in image.glob("pages/*.data")} == whole
    assert list(image.glob("pages/unfinished/*")) == []
    assert len(manifests(image)) == 2
    assert len(engine.directory.tree.wanted_ids()) == len(whole)
    assert engine.cached(engine.turn(prompt)) == 73


def test_start_beside_a_running_engine_leaves_its_save_alone(start, store):
    first = start()
    gate = first.gate(first.directory, "publish")
    first.add(tokens(70), reply=1)
    first.step(6)
    second = start()
    gate.open()
    first.drain()
    assert len(manifests(store)) == 1
    assert second.cached(second.turn(tokens(75))) == 70
