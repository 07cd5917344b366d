"""The size of a store on Redis: given, recorded, found, or fitted to the server's memory."""

import time
from contextlib import closing, suppress

import pytest
from redis.exceptions import OutOfMemoryError

from kvresume.connectors.directory.redis import tree as redis_tree
from kvresume.connectors.directory.redis.tree import RedisTree
from kvresume.settings.address import parse_address
from tests.rig import servers
from tests.rig.scripts import PAGE_BYTES, Checkpoint, open_tree

pytestmark = pytest.mark.any_release
DEFAULT_PAGES, MIB = 40, 2**20
RECORDS = "{kvresume}:records"


@pytest.fixture(autouse=True)
def small_default(monkeypatch):
    monkeypatch.setattr(redis_tree, "DEFAULT_STORE_BYTES", DEFAULT_PAGES * PAGE_BYTES)


@pytest.fixture
def server(tmp_path):
    with servers.Redis(tmp_path / "server") as server:
        yield server


def fill(tree, num_pages):
    for _ in range(num_pages // 10):
        Checkpoint(10).save(tree)
    return tree.used_bytes // PAGE_BYTES


def pages_in_force(tree):
    tree.keep_up()
    return tree.capacity_bytes // PAGE_BYTES


def test_default_follows_the_last_size_that_was_given(server, log):
    with open_tree(server.url, None) as default:
        assert fill(default, 100) == DEFAULT_PAGES
        with open_tree(server.url, 70) as first, open_tree(server.url, 90) as second:
            assert [pages_in_force(one) for one in (first, default)] == [70, 70]
            assert [pages_in_force(one) for one in (second, first, default)] == [90, 70, 90]
        assert fill(default, 100) == 90
    assert log.warnings() == []


def test_default_keeps_what_a_store_without_a_recorded_size_holds(server, log):
    with open_tree(server.url, 70) as tree:
        fill(tree, 70)
    server.client.hdel(RECORDS, "capacity")
    with open_tree(server.url, None) as first, open_tree(server.url, None) as second:
        assert fill(first, 30) == 70
        first.retire(next(first.listing()).id)
        assert fill(second, 30) == 70
    assert log.warnings() == []


def test_smaller_size_says_once_what_it_is_about_to_evict(server, log):
    with open_tree(server.url, 70) as large, open_tree(server.url, 20) as small:
        fill(large, 70)
        small.probe()
        (warning,) = log.warnings()
        assert "store_size is 40.0 MiB" in warning
        assert "holds 140.0 MiB: about to evict 100.0 MiB" in warning
        assert fill(small, 20) == 20
    assert log.warnings() == [warning]


def test_upkeep_records_no_size(server, log):
    with open_tree(server.url, 70) as tree, open_tree(server.url, None) as default:
        fill(tree, 70)
        address = parse_address(server.url)
        with closing(RedisTree(address, "a" * 32, 0, 0, time.monotonic, may_create=False)) as guest:
            guest.probe()
        assert (pages_in_force(default), log.warnings()) == (70, [])


def test_size_is_recorded_again_when_the_server_has_lost_it(server):
    with open_tree(server.url, 70) as tree, open_tree(server.url, None) as default:
        tree.probe()
        server.client.flushall()
        assert [pages_in_force(one) for one in (default, tree, default)] == [DEFAULT_PAGES, 70, 70]


def save_with_pages(server, tree):
    """As an engine does. The server raises if it has no room for the page."""
    one = Checkpoint(1)
    for object_id in one.reserve(tree).evicted_ids:
        server.client.delete(object_id)
    server.client.set(one.objects[0].id, bytes(PAGE_BYTES))
    assert one.publish(tree)


@pytest.mark.parametrize("others_mib", [0, 30])
def test_default_fits_the_servers_maxmemory(server, log, others_mib):
    for number in range(others_mib):
        server.client.set(f"other:{number}", bytes(MIB - 100))
    server.client.config_set("maxmemory", (48 + others_mib) * MIB)
    with open_tree(server.url, None) as tree:
        for _ in range(DEFAULT_PAGES):
            tree.keep_up()
            save_with_pages(server, tree)
        assert 24 * MIB < tree.used_bytes <= tree.capacity_bytes < 36 * MIB
        assert len(log.warnings("to fit the server's maxmemory")) == 1
        server.client.config_set("maxmemory", 0)
        assert pages_in_force(tree) == DEFAULT_PAGES


def test_default_grows_into_a_large_maxmemory_and_keeps_that_when_it_is_lifted(server, log):
    server.client.config_set("maxmemory", 200 * MIB)
    with open_tree(server.url, None) as tree:
        assert 70 < pages_in_force(tree) <= 75
        assert fill(tree, 60) == 60
        server.client.config_set("maxmemory", 0)
        assert pages_in_force(tree) == fill(tree, 20) == 60
    assert log.warnings() == []


@pytest.mark.parametrize("spare_mib", [-1, 6])
def test_default_evicts_only_from_a_server_that_is_full(server, spare_mib):
    with open_tree(server.url, None) as tree:
        for _ in range(20):
            save_with_pages(server, tree)
        used_bytes = server.client.info("memory")["used_memory"]
        server.client.config_set("maxmemory", used_bytes + spare_mib * MIB)
        for _ in range(10):  # evicted pages still take memory, which mustn't evict more
            tree.keep_up()
        tree.empty_trash(lambda object_ids: server.client.delete(*object_ids), is_all=False)
        save_with_pages(server, tree)
        assert tree.used_bytes // PAGE_BYTES in ((20,) if spare_mib > 0 else range(12, 16))


def test_default_gives_way_when_other_data_fills_the_server(server):
    server.client.config_set("maxmemory", 48 * MIB)
    with open_tree(server.url, None) as tree:
        for _ in range(pages_in_force(tree)):
            save_with_pages(server, tree)
        with suppress(OutOfMemoryError):
            for number in range(100):
                server.client.set(f"other:{number}", bytes(MIB // 4))
        tree.keep_up()
        tree.empty_trash(lambda object_ids: server.client.delete(*object_ids), is_all=False)
        save_with_pages(server, tree)


def test_given_size_and_pages_elsewhere_ignore_maxmemory(server):
    server.client.config_set("maxmemory", 16 * MIB)
    address = parse_address(f"{server.url}?name=b")
    elsewhere = type(address)(**vars(address) | {"pages_type": "s3"})
    with (
        open_tree(server.url, 70) as given,
        open_tree(server.url, None) as default,
        closing(RedisTree(elsewhere, "a" * 32, None, 0, time.monotonic, may_create=True)) as s3,
    ):
        assert [pages_in_force(one) for one in (given, default, s3)] == [70, 70, DEFAULT_PAGES]


def test_server_that_refuses_info_is_used_all_the_same(server):
    server.client.execute_command("ACL", "SETUSER", "default", "-info")
    with open_tree(server.url, None) as tree:
        assert pages_in_force(tree) == fill(tree, 50) == DEFAULT_PAGES


@pytest.mark.slow
def test_default_fits_a_clusters_smallest_shard(tmp_path):
    with servers.cluster(tmp_path / "nodes") as (url, nodes):
        for node, limit_mib in zip(nodes, (0, 24, 200), strict=True):
            node.client.config_set("maxmemory", limit_mib * MIB)
        with open_tree(url, None) as tree:
            assert 18 < pages_in_force(tree) < 27
