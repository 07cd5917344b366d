"""Engines that share a store. The rig's model checks every page that they restore."""

import asyncio

import pytest

from kvresume.settings.address import PASSWORD_VARIABLE, USERNAME_VARIABLE
from tests.rig import layouts, servers
from tests.rig.engine import tokens
from tests.rig.upkeep import run_store


def assert_alternates(start, settings, **options):
    engines = [start(settings, blocks=48, **options) for _ in range(2)]
    prompt = engines[1].stored_turn(tokens(70))
    for turn in range(4):
        engine, before = engines[turn % 2], len(prompt) - 6
        request = engine.turn(prompt)
        assert engine.cached(request) == engine.restored[request.request_id] == before
        engine.clear_gpu()
        prompt = [*request.all_token_ids, *tokens(5, turn)]
    assert all(engine.status["tokens"]["store"] for engine in engines)


def assert_upkeep_works(settings, count_objects):
    assert run_store(settings, "check").stdout.endswith("damaged: 0\n")
    assert run_store(settings, "collect").stdout == "orphaned objects removed: 0\n"
    assert count_objects() > 0
    run_store(settings, "delete", "--all")
    assert count_objects() == 0


@pytest.mark.parametrize("layers", [layouts.full, layouts.window, layouts.recurrent])
def test_conversation_moves_between_engines(start, shared, layers, log):
    assert_alternates(start, shared, layers=layers, ranks=2)
    assert log.warnings() == []


def test_another_name_or_database_is_another_store(start, redis):
    prompt = start({"store": f"{redis.url}/1"}).stored_turn(tokens(70))
    for url, cached in ((redis.url, 0), (f"{redis.url}/1?name=b", 0), (f"{redis.url}/1", 73)):
        engine = start({"store": url})
        assert engine.cached(engine.turn(prompt)) == cached
    run_store({"store": f"{redis.url}/1?name=b"}, "collect")
    assert run_store({"store": f"{redis.url}/1"}, "check").exit_code == 0


@pytest.mark.parametrize("name", ["redis-server", "valkey-server"])
def test_cluster(start, tmp_path, name):
    with servers.cluster(tmp_path / "nodes", name) as (url, nodes):
        assert_alternates(start, {"store": url}, ranks=2)
        assert sum(bool(node.page_keys()) for node in nodes) > 1
        assert_upkeep_works({"store": url}, lambda: sum(len(node.page_keys()) for node in nodes))
        start.close_all()


def test_tls_with_a_user_from_the_environment(start, tmp_path, monkeypatch):
    users = ["--user", "default", "off", "--user", "kv", "on", ">p@ss/word", "~*", "+@all"]
    with servers.TlsRedis(tmp_path / "server", *users) as server:
        monkeypatch.setenv(USERNAME_VARIABLE, "kv")
        monkeypatch.setenv(PASSWORD_VARIABLE, "p@ss/word")
        untrusting = start({"store": server.url})
        assert "certificate verify failed" in untrusting.status["store"]["set_aside"]["directory"]
        untrusting.close()
        monkeypatch.setenv("SSL_CERT_FILE", str(server.certificate))
        assert_alternates(start, {"store": server.url})
        start.close_all()


def test_password_in_the_url(start, tmp_path):
    with servers.Redis(tmp_path / "server", name="valkey-server", password="p@ss") as server:
        assert_alternates(start, {"store": f"valkey://:p%40ss@127.0.0.1:{server.port}"})
        start.close_all()


def test_pages_on_s3(start, redis, tmp_path):
    with servers.S3(tmp_path / "s3") as s3:
        settings = {"store": redis.url, "pages": s3.config}
        assert_alternates(start, settings)
        assert redis.page_keys() == []
        with servers.S3(tmp_path / "other") as other:
            for wrong in ({"store": redis.url}, settings | {"pages": other.config}):
                for words in (["check", "--repair"], ["delete", "--all"], ["collect"]):
                    result = run_store(wrong, *words)
                    assert (result.exit_code, result.stdout, "pages" in result.stderr) == (
                        1,
                        "",
                        True,
                    )
        assert "of type s3" in start({"store": redis.url}).status["store"]["set_aside"]["directory"]
        assert_upkeep_works(settings, lambda: len(s3.files()))
        start.close_all()


def test_store_stays_under_its_cap_with_two_writers(start, redis):
    engines = [start({"store": redis.url, "store_size": "1MiB"}) for _ in range(2)]
    for seed in range(24):
        engines[seed % 2].turn(tokens(100, seed))
    for engine in engines:
        engine.drain()
    keys = redis.page_keys()
    assert 2**19 < sum(map(redis.client.strlen, keys)) <= 2**20
    assert len(keys) == len(engine.ask(engine.directory.tree.wanted_ids))


def test_engine_starts_inside_an_event_loop(start, redis):
    async def in_a_notebook():
        engine = start({"store": redis.url, "host_mode": "buffer"})
        return engine.cached(engine.turn(engine.stored_turn(tokens(70))))

    assert asyncio.run(in_a_notebook()) == 73
