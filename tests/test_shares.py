"""The rules of tenants' shares, on each directory and in host memory. Each holds 64 pages."""

import itertools
import math
import random
from collections import Counter
from contextlib import closing

import msgspec
import pytest

from kvresume.bridge.manifest import Extent
from kvresume.bridge.messages import Claim, Expect, Phase
from kvresume.bridge.shares import IDLE_SECONDS, Use, exceeded_shares
from kvresume.connectors.directory.redis import tree as redis_tree
from kvresume.connectors.directory.redis.tree import RedisTree
from kvresume.connectors.directory.sqlite.tree import SqliteTree
from kvresume.connectors.host.buffer import HostBuffer
from kvresume.connectors.host.memory import HostMemory
from kvresume.settings.address import parse_address
from kvresume.tools.simulator.core import Clock
from tests.rig.scripts import NOBODY, PAGE_BYTES, STEP_TOKENS, Checkpoint, assert_empty, open_tree
from tests.rig.tenants import counted_bytes, listed_bytes

pytestmark = pytest.mark.any_release
A, B, C = (bytes([number]) * 32 for number in range(3))


class Store:
    def __init__(self, tree, clock):
        self.tree, self.clock, self._numbers = tree, clock, itertools.count()

    def save(self, salt, count=1, pages=4, due_seconds=1, *, is_kept=False, **fields):
        """Each is a conversation of its own. Returns those that got their room."""
        saved = []
        for number in itertools.islice(self._numbers, count):
            now = self.clock.now = self.clock.now + 0.001
            if due_seconds is not None:
                kept_until = now + 3600 if is_kept else -math.inf
                expect = Expect(number, Phase.IDLE, now + due_seconds, 0, now + 3000, kept_until)
                self.tree.apply_updates([expect])
            one = Checkpoint(pages, salt=salt, **fields)
            if not one.reserve(self.tree, Claim(number, 1)).lacking_bytes:
                assert one.publish(self.tree)
                saved.append(one)
        return saved

    def pages(self, *salts):
        held = listed_bytes(self.tree)
        assert counted_bytes(self.tree) == held
        return [held.get(salt, 0) // PAGE_BYTES for salt in salts]


@pytest.fixture(params=["sqlite", "redis"])
def store(request):
    clock = Clock()
    arguments = "owner", 64 * PAGE_BYTES, STEP_TOKENS, clock
    if request.param == "sqlite":
        tree = SqliteTree(*arguments)
    else:
        tree = RedisTree(parse_address(request.getfixturevalue("url")), *arguments, may_create=True)
    with closing(tree):
        yield Store(tree, clock)


def test_tenant_may_use_all_that_others_leave(store):
    store.save(A, 2, due_seconds=None)
    store.save(B, 30, due_seconds=None)
    assert store.pages(A, B) == [8, 56]


def test_room_is_divided_evenly_whatever_is_kept_or_due_sooner(store):
    store.save(A, 16, is_kept=True)
    store.save(None, 16, due_seconds=100)
    assert store.pages(A, None) == [32, 32]
    store.save(C, 16, due_seconds=1000)
    assert all(20 <= pages <= 22 for pages in store.pages(A, None, C))


def test_leased_checkpoints_stay_and_cost_no_third_tenant_more(store):
    store.save(B, 4, due_seconds=None)
    flooding = store.save(A, 12)
    for one in flooding:
        assert store.tree.lease(0, one.head, one.head.num_tokens, NOBODY, needs_state=False)
    assert store.save(A, 4, is_kept=True) == []
    assert store.pages(A, B) == [48, 16]
    store.save(B, 8)
    assert store.pages(A, B) == [48, 16]
    store.tree.release(0)
    store.save(B, 4, due_seconds=100)
    assert store.pages(A, B) == [32, 32]


def test_tenant_that_has_left_loses_its_share(store):
    store.save(A, 6, due_seconds=None)
    store.clock.now += IDLE_SECONDS - 10
    store.save(B, 16, due_seconds=None)
    assert store.pages(A, B) == [24, 40]
    store.clock.now += 20
    store.save(B, 6, due_seconds=None)
    assert store.pages(A, B) == [0, 64]


def test_one_huge_conversation_leaves_others_a_quarter(store):
    store.save(A, 4, due_seconds=None)
    room = Checkpoint(64, salt=B).reserve(store.tree, may_lack_bytes=63 * PAGE_BYTES)
    assert (room.lacking_bytes, room.evicted_ids) == (16 * PAGE_BYTES, [])


def test_fresh_salts_count_as_one_tenant(store):
    store.save(None, 16, due_seconds=100)
    for number in range(100):
        store.save(bytes([number + 10]) * 32, due_seconds=None)
        store.save(None, due_seconds=100)
    assert store.pages(None)[0] >= 32


def test_cap_evicts_the_tenants_own_and_a_lowered_one_is_reached_in_steps(store):
    store.save(B, 2, due_seconds=None)
    store.save(A, 12, due_seconds=None, cap_pages=32)
    assert store.pages(A, B) == [32, 8]
    sizes = [store.save(A, due_seconds=None, cap_pages=22) and store.pages(A)[0] for _ in range(4)]
    assert sizes == [28, 24, 22, 22]


@pytest.mark.parametrize("cap_pages", [None, 3000], ids=["share", "cap"])
def test_eviction_that_takes_redis_many_scripts_keeps_to_the_shares(url, cap_pages):
    clock = Clock()
    arguments = "owner", 6000 * PAGE_BYTES, STEP_TOKENS, clock
    with closing(RedisTree(parse_address(url), *arguments, may_create=True)) as tree:
        store = Store(tree, clock)
        assert store.save(A, 12, 500, is_kept=True)
        assert store.save(B, 1, 2500, due_seconds=100, cap_pages=cap_pages)
        assert store.pages(A, B) == [3500, 2500]
        assert store.save(B, 1, 2500, due_seconds=50, cap_pages=cap_pages)
        assert store.pages(A, B) == [3000, 3000]


@pytest.mark.parametrize("seed", range(5))
def test_shares_never_ask_for_more_than_is_needed_nor_take_the_last_conversation(seed):
    chance = random.Random(seed)
    for _ in range(200):
        sizes = [int(chance.paretovariate(0.7) * 100) for _ in range(chance.randint(1, 50))]
        uses = {i: Use(size, chance.randint(1, size)) for i, size in enumerate(sizes)}
        room = chance.randint(sum(sizes) // 2, sum(sizes) + 100)
        shares = exceeded_shares(uses, sum(sizes), room)
        assert sum(sizes[i] - share for i, share in shares.items()) <= max(
            sum(sizes) - room + len(shares) * (room < sum(sizes)), 0
        )
        for i, share in shares.items():
            assert share >= max(min(uses[i].longest_size, room * 3 // 4), room // (len(sizes) + 1))


def as_format_1(client, name):
    """Take out all that format 2 added."""
    records, index = f"{{{name}}}:records", f"{{{name}}}:index"
    for field, packed in client.hgetall(records).items():
        if field.startswith(b"tenant:"):
            client.hdel(records, field)
        elif field.startswith(b"head:"):
            head = msgspec.msgpack.decode(packed)
            del head["is_counted"]
            client.hset(records, field, msgspec.msgpack.encode(head))
    for kind in ("of", "use", "format"):
        client.zremrangebylex(index, f"[{kind}:", f"({kind}:~")
    client.hset(records, "format", 1)
    client.zadd(index, {"format:1": 0})


def test_large_redis_store_migrates_in_steps_while_it_is_used(server, url, monkeypatch):
    monkeypatch.setattr(redis_tree, "BACKLOG_SECONDS", 0)
    chance, address = random.Random(0), parse_address(url)
    with open_tree(url) as tree:
        saved = [Checkpoint(2, salt=chance.choice([None, A, B])).save(tree) for _ in range(200)]
    as_format_1(server.client, address.name)
    with closing(RedisTree(address, "tool", 0, 0, Clock(), may_create=False)) as tool:
        assert tool.retire(saved.pop().id)
        assert (tool.link.read("format"), counted_bytes(tool)) == (b"1", {})
    steps = Counter()
    while not steps or server.client.hexists(f"{{{address.name}}}:records", "migration"):
        with open_tree(url, 398) as tree:  # each engine stops after one step
            tree.keep_up()
            saved.append(Checkpoint(1, chance.choice(saved[-50:]) if steps else None).save(tree))
            steps[counted_bytes(tree) == listed_bytes(tree)] += 1
    assert steps[False] > 1
    with open_tree(url) as tree:
        assert counted_bytes(tree) == listed_bytes(tree) != {}
        for one in saved:
            tree.drop(one.id)
        assert_empty(tree)


class Host:
    """A rank's host memory for 64 objects, with no threads."""

    def __init__(self):
        self.clock = Clock()
        self.memory = HostMemory(HostBuffer(64 * 4096), self.clock, keep_copies=True)

    def save(self, number, tenant, num_objects, due_seconds=1):
        now = self.clock.now
        with self.memory.policy() as policy:
            policy.expect(Expect(number, Phase.IDLE, now + due_seconds, 0, now + 20, tenant=tenant))
        for serial in range(num_objects):
            sizes = {b"%d %d" % (number, serial): 4096}
            (item,) = self.memory.allocate_pages(sizes, 4096, 0, number)
            item.in_store = True
            self.memory.release([item])

    def count(self, numbers):
        return sum(int(name.split()[0]) in numbers for name in self.memory._objects)


@pytest.mark.parametrize("seed", range(3))
def test_host_memory_evicts_the_same_with_a_salt_for_each_conversation(seed):
    plain, salted, chance = Host(), Host(), random.Random(seed)
    for number in range(300):
        plain.clock.now = salted.clock.now = plain.clock.now + chance.expovariate(1 / 4)
        arguments = chance.randint(1, 30), chance.uniform(0, 15)
        plain.save(number, b"", *arguments)
        salted.save(number, b"%d" % number, *arguments)
        assert plain.memory._objects.keys() == salted.memory._objects.keys()
    salted.memory.delete(list(salted.memory._objects))
    with salted.memory.policy() as policy:
        for number in range(300):
            policy.forget(number, has_ended=False)
        assert (policy._tenants._tenants, policy._tenants._total_bytes) == ({}, 0)


def test_host_memory_keeps_a_share_until_its_tenant_has_left():
    host = Host()
    host.save(0, A, 20)
    for number in range(1, 60):
        host.clock.now += 60
        host.save(number, B, 8)
    assert host.count([0]) == 20
    host.clock.now += 120
    for number in range(60, 63):
        host.save(number, B, 8)
    assert host.count([0]) == 0


def test_prefetch_takes_no_more_than_its_tenants_share():
    host = Host()
    host.save(0, A, 30, due_seconds=15)
    for number in range(1, 9):
        host.save(number, B, 8)
        with host.memory.policy() as policy:
            policy.expect(Expect(number, Phase.WAITING, number - 10, tenant=B))
        host.memory.keep(number, {b"%d %d" % (number, i): Extent(4096, 4096) for i in range(8)})
    with host.memory.policy() as policy:
        policy.expect(Expect(6, Phase.WAITING, -20, tenant=B))
    num_read = 0
    while items := host.memory.allocate_absent(2**20, 2**30):
        for item in items:
            item.in_store, num_read = True, num_read + 1
        host.memory.adopt(items)
        assert num_read < 64
    assert (host.count([0]), host.count([1, 2, 3, 6]), num_read > 0) == (30, 32, True)
