"""A Redis or S3 server that fails. Requests finish with the right KV, and storing resumes."""

import logging
import re
import time

import pytest

from kvresume.bridge.manifest import object_id
from kvresume.connectors.directory import calls
from kvresume.connectors.directory.redis import link, tree
from kvresume.connectors.lmcache import objects, rank_store, workarounds
from kvresume.connectors.lmcache.folder import Folder
from kvresume.connectors.transfers import rank
from tests.rig import servers
from tests.rig.engine import tokens
from tests.rig.faults import Gate, eventually, set_aside

pytestmark = [pytest.mark.any_release, pytest.mark.slow]
BUFFER = {"host_mode": "buffer"}
PERSISTENT = ["--appendonly", "yes", "--appendfsync", "always"]


@pytest.fixture
def output(capfd, monkeypatch):
    """A call that returns what any logger or native library has printed."""
    lines = []
    monkeypatch.setattr(logging.StreamHandler, "emit", lambda self, x: lines.append(self.format(x)))
    return lambda: (lines, capfd.readouterr())


def resumes(engine, seed):
    return engine.cached(engine.turn(engine.stored_turn(tokens(70, seed)))) == 73


def recover(engine):
    """A worker's connection can be found broken only after the directory is back."""
    seeds = iter(range(100, 10_000))
    eventually(lambda: not set_aside(engine) and resumes(engine, next(seeds)))


def assert_one_line_each_way(log, tier):
    lines = [line for line in log.warnings() if tier in line]
    assert [("set aside" in line, "back in use" in line) for line in lines] == [(1, 0), (0, 1)]


@pytest.mark.parametrize("flags", [PERSISTENT, []], ids=["persistent", "empty"])
def test_restart(start, tmp_path, log, flags, output):
    with servers.Redis(tmp_path / "server", *flags) as server:
        engine = start(BUFFER | {"store": server.url})
        prompt = engine.stored_turn(tokens(70))
        server.kill()
        assert not any(resumes(engine, seed) for seed in range(1, 6))
        assert "directory" in set_aside(engine)
        assert engine.status["saves"]["set_aside"] >= 5
        server.start()
        recover(engine)
        engine.clear_gpu()
        assert engine.cached(engine.turn(prompt)) == (73 if flags else 0)
        assert_one_line_each_way(log, "the directory is")
        assert len(log.warnings("has lost the directory")) == (not flags)
        assert log.warnings("request") == []
        assert not re.search("glide|Valkey|Traceback", str(output()))
        engine.close()


def test_server_that_is_down_at_the_start(start, redis):
    redis.kill()
    engine = start({"store": redis.url})
    assert not resumes(engine, 0)
    redis.start()
    recover(engine)


def test_call_that_fails_after_shutdown_is_no_outage(start, redis, log, monkeypatch):
    monkeypatch.setattr(rank, "CLOSE_SECONDS", 0)
    engine = start({"store": redis.url})
    assert resumes(engine, 0)
    transfers = engine.transfers()
    prober = transfers.store._prober
    gate = Gate(prober._store, "probe_reads")
    prober.thread.submit(prober._check)
    eventually(lambda: gate.blocked_threads)
    engine.close()
    redis.kill()
    gate.open()
    eventually(lambda: prober._store.health.reads.cause)
    assert log.warnings() == []
    monkeypatch.setattr(rank, "CLOSE_SECONDS", 30)
    transfers.close()  # the adapters, which a stuck call had kept open


def test_hang(start, redis, log, monkeypatch):
    engine = start(BUFFER | {"store": redis.url})
    prompt = engine.stored_turn(tokens(70))
    with redis.hung(), monkeypatch.context() as patch:
        patch.setattr(link, "CALL_SECONDS", 0.2)
        assert not any(resumes(engine, seed) for seed in range(1, 4))
        assert "didn't answer" in set_aside(engine)["directory"]
    recover(engine)
    engine.clear_gpu()
    assert engine.cached(engine.turn(prompt)) == 73
    assert_one_line_each_way(log, "the directory is")
    engine.drain()
    assert not any(one.is_leased for one in engine.ask(lambda: [*engine.directory.tree.listing()]))


@pytest.mark.parametrize("fault", ["hang", "restart"])
def test_fault_between_a_lookup_and_its_load_drops_nothing(start, tmp_path, fault, monkeypatch):
    with servers.Redis(tmp_path / "server", *PERSISTENT) as server:
        engine = start(BUFFER | {"store": server.url})
        prompt = engine.stored_turn(tokens(70))
        gate = engine.gate(engine.transfers().loader.store, "read")
        request = engine.add(prompt, reply=1)
        while not gate.blocked_threads:
            engine.step(settle=False)
        with monkeypatch.context() as patch, server.hung():
            patch.setattr(link, "CALL_SECONDS", 0.2)
            patch.setattr(objects, "TASK_SECONDS", 0.3)
            if fault == "restart":
                server.kill()
            gate.open()
            engine.run_until(request.is_finished)
            assert engine.cached(request) == 0
            assert "reads" in set_aside(engine)
        if fault == "restart":
            server.start()
        recover(engine)
        engine.clear_gpu()
        assert engine.cached(engine.turn(prompt)) >= 73
        assert engine.status["recomputed"]["damaged_page"] == 0
        engine.close()


def test_refused_password_is_not_logged(start, tmp_path, log, output, caplog):
    caplog.set_level(logging.DEBUG, "vllm.kvresume")
    with servers.Redis(tmp_path / "server", password="right") as server:
        engine = start({"store": f"redis://:hunter2@127.0.0.1:{server.port}"})
        assert not resumes(engine, 0)
        causes = eventually(lambda: len(set_aside(engine)) > 1 and set_aside(engine))
        assert "password" in causes["directory"]
        server.client.config_set("requirepass", "hunter2")
        recover(engine)
        engine.close()
    assert "hunter2" not in str((causes, log.lines(level=0), output()))


@pytest.mark.parametrize("evicted", ["kvresume@*", "*:records", "*:index", "*"])
def test_server_evicts_our_keys(start, redis, evicted):
    engine = start(BUFFER | {"store": redis.url})
    prompt = engine.stored_turn(tokens(70))
    redis.client.delete(*redis.client.keys(evicted))
    request = engine.turn(prompt)
    assert engine.cached(request) == 0
    engine.clear_gpu()
    assert engine.cached(engine.turn([*request.all_token_ids, 1])) == request.num_tokens - 1


def test_server_that_evicts_under_its_own_limit(start, redis):
    engine = start(BUFFER | {"store": redis.url, "store_size": "1GiB"})
    assert resumes(engine, 0)
    limit_bytes = redis.client.info("memory")["used_memory"] + 2**21
    redis.client.config_set("maxmemory", limit_bytes, "maxmemory-policy", "allkeys-random")
    prompts = [engine.stored_turn(tokens(200, seed)) for seed in range(12)]
    assert redis.client.info("stats")["evicted_keys"] > 0
    assert any(engine.cached(engine.turn(prompt)) < 203 for prompt in prompts)


def test_full_server_still_serves_reads(start, redis, log):
    engine = start(BUFFER | {"store": redis.url})
    prompt = engine.stored_turn(tokens(70))
    eventually(lambda: engine.transfers().store._prober.thread.idle)  # it has written the canary
    redis.client.config_set("maxmemory", 1)
    assert not any(resumes(engine, seed) for seed in range(1, 4))
    assert "maxmemory" in set_aside(engine)["writes"]
    assert engine.cached(engine.turn(prompt)) == 73
    redis.client.config_set("maxmemory", 0)
    recover(engine)
    assert_one_line_each_way(log, "writes to the store")


def test_writes_that_fail_together_each_give_the_cause(start, redis):
    engine = start({"store": redis.url})
    assert resumes(engine, 0)
    transfers = engine.transfers()
    eventually(lambda: transfers.store._prober.thread.idle)
    store = transfers.store._prober._store
    redis.client.config_set("maxmemory", 1)
    started = time.monotonic()
    with pytest.raises(OSError, match="maxmemory"):
        store.probe_writes(4096)
    assert "maxmemory" in store._backend.error_since(started)
    assert store._backend.error_since(time.monotonic()) == "its adapter gave no cause"


def test_empty_complaint_is_no_cause(tmp_path):
    workarounds.adapter_log.note("")
    assert Folder(tmp_path).error_since(0) == "its adapter gave no cause"


def test_cause_is_given_when_lmcache_logs_only_errors(start, redis):
    start({"store": redis.url}).stored_turn(tokens(70))  # so that its adapter's loggers exist
    for name in list(logging.root.manager.loggerDict):
        if name.startswith("lmcache.v1.distributed.l2_adapters.valkey"):
            logging.getLogger(name).setLevel(logging.ERROR)
    engine = start(BUFFER | {"store": redis.url})
    assert resumes(engine, 1)
    redis.client.config_set("maxmemory", 1)
    assert not any(resumes(engine, seed) for seed in range(2, 5))
    assert "maxmemory" in set_aside(engine)["writes"]


def test_newer_format_is_left_untouched(start, redis):
    start({"store": redis.url}).close()
    redis.client.hset("{kvresume}:records", "format", 3)
    before = [redis.client.dump(f"{{kvresume}}:{key}") for key in ("records", "index")]
    engine = start({"store": redis.url})
    assert not resumes(engine, 0)
    assert "it has format 3, and this release reads 2" in set_aside(engine)["directory"]
    engine.close()
    assert [redis.client.dump(f"{{kvresume}}:{key}") for key in ("records", "index")] == before
    assert redis.page_keys() == []


def test_objects_that_their_evictor_never_deleted_are_deleted_by_another(start, redis, monkeypatch):
    monkeypatch.setattr(tree, "TRASH_SECONDS", 0.1)
    monkeypatch.setattr(rank_store, "SWEEP_SECONDS", 0.1)
    engine = start({"store": redis.url, "store_size": "1MiB"})
    engine.transfers().saver.delete = lambda object_ids: None
    for seed in range(16):
        engine.turn(tokens(100, seed))
    listed = engine.ask(engine.directory.tree.wanted_ids)
    assert len(listed) < 32
    eventually(lambda: len(redis.page_keys()) == len(listed))


def test_s3_outage(start, redis, tmp_path, log, output, monkeypatch):
    with servers.S3(tmp_path / "s3") as s3:
        engine = start(BUFFER | {"store": redis.url, "pages": s3.config})
        prompt = engine.stored_turn(tokens(70))
        s3.kill()
        monkeypatch.setattr(objects, "TASK_SECONDS", 1)  # its client would try for longer
        assert engine.cached(engine.turn(prompt)) == 0
        assert set_aside(engine).keys() == {"reads", "writes"}
        s3.start()
        recover(engine)
        engine.clear_gpu()
        assert engine.cached(engine.turn(prompt)) == 73
        assert_one_line_each_way(log, "reads from the store")
        engine.close()
    assert s3.SECRET not in str((log.lines(), output()))


def test_directory_on_a_hung_disk_stops_holding_up_requests(start, monkeypatch, log):
    monkeypatch.setattr(calls, "STUCK_SECONDS", 0.1)
    engine = start()
    prompt = engine.stored_turn(tokens(70))
    gate = engine.gate(engine.directory, "keep_up")
    eventually(lambda: gate.blocked_threads and set_aside(engine))
    assert not resumes(engine, 1)  # the clock stands still, so no timeout let it through
    gate.open()
    eventually(lambda: not set_aside(engine))
    assert engine.cached(engine.turn(prompt)) == 73
    assert_one_line_each_way(log, "the directory is")


def test_slow_deletes_make_progress_and_let_writes_through(start, store, monkeypatch):
    engine = start()
    engine.turn(tokens(20))
    own, deleted = engine.transfers().store._writer, []
    own._adapter.delete = lambda keys: (time.sleep(0.01 * len(keys)), deleted.extend(keys))
    monkeypatch.setattr(objects, "TASK_SECONDS", 2)
    engine.transfers().saver.delete([object_id(bytes(16), 0, serial) for serial in range(300)])
    assert resumes(engine, 1)
    eventually(lambda: len(deleted) >= 300, seconds=60)
    assert len(deleted) == len(set(deleted))
