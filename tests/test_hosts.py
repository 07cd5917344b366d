"""Ranks on several hosts. Each of the rig's hosts has its own config, sockets and clock."""

import copy
import os
import shutil
from types import SimpleNamespace

import pytest

from kvresume.connectors.lmcache.folder import Folder
from kvresume.connectors.lmcache.tokens import leave_token, take_tokens
from kvresume.connectors.vllm import hosts
from tests.rig import layouts
from tests.rig.config import BLOCK, for_rank, write_model
from tests.rig.engine import tokens
from tests.rig.pages import make_alike
from tests.rig.servers import Redis
from tests.test_transfers import UNSAVED


@pytest.fixture
def spread(start, monkeypatch):
    """Starts an engine on two hosts. The second may have other settings, or another model."""
    monkeypatch.setattr("kvresume.connectors.transfers.budget.OBJECT_BYTES", 1)

    def spread(settings=None, *, second=None, second_model=None, **options):
        def on_its_host(config, rank):
            own = for_rank(config, rank)
            if rank >= config.parallel_config.local_world_size:
                own.instance_id = str(int(config.instance_id) + 1)
                own.kv_transfer_config = transfer = copy.deepcopy(config.kv_transfer_config)
                transfer.kv_connector_extra_config |= second or {}
                own.model_config = copy.copy(config.model_config)
                own.model_config.model = str(second_model or config.model_config.model)
            return own

        monkeypatch.setattr("tests.rig.engine.for_rank", on_its_host)
        options = {"ranks": 2, "blocks": 64, "max_model_len": 512} | options
        engine = start(settings, edit=lambda c: setattr(c.parallel_config, "nnodes", 2), **options)
        if options.get("layers") is layouts.sparse:  # each rank computes the same latent pages
            make_alike(engine.model.layers)
        return engine

    return spread


def kept(engine, rank):
    return {i for i, one in engine.transfers(rank).host._objects.items() if one.in_store}


@pytest.mark.parametrize("kind", ["memory", "folder", "redis", "files"])
@pytest.mark.parametrize(
    ("ranks", "stages", "layers"),
    [
        (2, 1, layouts.recurrent),
        (1, 2, layouts.window),
        (2, 2, layouts.full),
        (4, 1, layouts.sparse),
    ],
)
def test_conversation_resumes(spread, request, tmp_path, log, kind, ranks, stages, layers):
    settings = {"store": "memory"} if kind == "memory" else {}
    if kind in ("redis", "files"):
        settings["store"] = request.getfixturevalue("redis").url
    if kind == "files":
        settings["pages"] = {"type": "fs", "base_path": str(tmp_path / "pages")}
    options = {"ranks": ranks, "stages": stages, "layers": layers}
    engine = spread(settings, **options)
    prompt = engine.stored_turn(tokens(70))
    assert (
        engine.resumed_at(engine.turn(prompt, **UNSAVED)) == engine.status["tokens"]["host"] == 73
    )
    if kind != "memory":
        later = spread(settings, **options)
        assert later.resumed_at(later.turn(prompt)) == later.status["tokens"]["store"] == 73
    assert not log.warnings()


def test_host_memory_is_for_each_host(spread):
    engine = spread({"host_memory": "32MiB"}, ranks=4)
    assert [len(engine.transfers(rank).host.buffer.bytes) for rank in range(4)] == [16 * 2**20] * 4
    assert engine.status["host_memory"]["capacity_bytes"] == 64 * 2**20
    assert engine.status["layout"]["hosts"] == 2


@pytest.mark.parametrize("how", ["saved", "loaded", "prefetched"])
def test_latent_pages_are_stored_once_and_kept_once_on_each_host(spread, store, how):
    engine = spread(ranks=4, layers=layouts.sparse)
    prompt = engine.stored_turn(tokens(30 * BLOCK), reply=1)
    if how != "saved":
        engine = spread(ranks=4, layers=layouts.sparse)
        make_room = engine.hog(50 * (how == "prefetched"))
        engine.add(prompt, **UNSAVED)
        engine.step(4)
        make_room()
        engine.drain()
        engine.clear_gpu()
    files = list(store.glob("pages/*.data"))
    assert len(files) == 30
    for first in (0, 2):
        one, other = kept(engine, first), kept(engine, first + 1)
        assert (len(one | other), one & other) == (30, set())
    for file in files:
        file.unlink()
    assert engine.cached(engine.turn(prompt, **UNSAVED)) == 30 * BLOCK


@pytest.mark.parametrize("kind", ["folder", "redis", "files"])
def test_store_that_is_not_shared_is_found_out(spread, request, tmp_path, log, kind):
    settings, second = {}, {"store": str(tmp_path / "elsewhere")}
    with Redis(tmp_path / "other redis") as other:
        if kind != "folder":
            settings, second = {"store": request.getfixturevalue("redis").url}, {"store": other.url}
        if kind == "files":
            settings["pages"] = {"type": "fs", "base_path": str(tmp_path / "pages")}
            second = {"pages": {"type": "fs", "base_path": str(tmp_path / "elsewhere")}}
        engine = spread(settings, second=second, layers=layouts.sparse)
        assert len(log.warnings("not shared by this engine's hosts, as what rank 1 wrote")) == 1
        assert engine.status["store"]["kind"] == "memory"
        assert engine.cached(engine.turn(engine.stored_turn(tokens(70)))) == 73
        engine.close()


def test_token_outlasts_the_start_of_another_engine(start, store):
    pages = Folder(store / "pages")
    fresh, old = leave_token(pages), leave_token(pages)
    os.utime(pages.file(old), (0, 0))
    start().turn(tokens(20))
    assert take_tokens(pages, [fresh, old]) == [old]


def test_store_that_is_down_at_the_start_is_used_once_it_is_back(spread, redis):
    redis.kill()
    engine = spread({"store": redis.url})
    redis.start()
    assert engine.status["store"]["kind"] == "redis"


def test_namespace_covers_each_hosts_weights(spread, start, model, tmp_path):
    def namespace(engine):
        return engine.status["namespace"]

    same = shutil.copytree(model, tmp_path / "same")
    stale = write_model(tmp_path / "stale", b"other weights")
    on_one_host = namespace(start(ranks=2, blocks=64, max_model_len=512))
    assert namespace(spread(second_model=same)) == on_one_host
    mixed = namespace(spread(second_model=stale))
    assert mixed == namespace(spread(second_model=stale)) != on_one_host
    (stale / "model.safetensors").unlink()
    assert namespace(spread(second_model=stale))["private"]


def test_host_with_another_clock_expects_conversations_by_the_schedulers(spread):
    engine = spread()
    engine.workers[1].worker_side._schedulers_clock.own_clock = lambda: engine.clock() + 10**6
    engine.stored_turn(tokens(70), session_id="agent")
    now = [engine.transfers(rank).host._clock() for rank in (0, 1)]
    assert now == pytest.approx([engine.clock()] * 2)


def test_ray_may_place_ranks_unevenly(monkeypatch):
    monkeypatch.setattr(hosts.parallel_state, "_WORLD", SimpleNamespace(local_rank=1))
    parallel = SimpleNamespace(
        distributed_executor_backend="ray", rank=2, assigned_physical_gpu_ids=[4, 5, 7]
    )
    assert hosts.ranks_of_host(parallel) == range(1, 4)
