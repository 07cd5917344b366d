"""Tenants on the rig. The store, or host memory over a roomy folder, holds about 56 pages."""

import json

import pytest

from kvresume.bridge.keys import text_digest
from tests.rig import layouts
from tests.rig.config import BLOCK, PAGE_BYTES
from tests.rig.talk import ROOM_PAGES, Talk
from tests.rig.upkeep import run_store
from tests.test_holds import crowd

pytestmark = pytest.mark.any_release
MEMORY = {"store": "memory"}
FOLDER = {"store_size": "1200KiB", "host_mode": "buffer"}
QUIET, FLOODER = "quiet-3f9a", "flooder-77c1"


@pytest.fixture(params=["memory", "folder", "redis", "host"])
def tier(request):
    return request.param


@pytest.fixture
def start_tier(tight, tier, request):
    def start_tier(settings=None, **options):
        if tier != "redis":
            own = {"memory": MEMORY, "folder": FOLDER, "host": {}}[tier]
            return tight(own | (settings or {}), **options)
        url = request.getfixturevalue("redis").url
        engine = tight(FOLDER | {"store": url} | (settings or {}), **options)
        # That is less than store_size can be.
        engine.directory.tree._common["capacity_bytes"] = ROOM_PAGES * PAGE_BYTES
        return engine

    return start_tier


def flood(engine, salt, count=8, pages=9):
    """Conversations that come back at once, so they rank first, and that ask to be kept."""
    talks = [Talk(engine, pages, 100 + seed, cache_salt=salt) for seed in range(count)]
    for talk in talks:
        for _ in range(2):
            talk.turn(after_seconds=0.01, hints={"keep_seconds": 3600})
    return talks


def loaded_pages(engine, tier, talk):
    """The pages that a turn has loaded from the tier. The rig's model checks what each holds."""
    source = "store" if tier in ("folder", "redis") else "host"
    before = engine.status["tokens"][source]
    talk.turn()
    loaded_tokens = engine.status["tokens"][source] - before
    assert loaded_tokens <= engine.cached(talk.request)
    return -(-loaded_tokens // BLOCK)


@pytest.mark.parametrize(
    ("salts", "is_warm"),
    [((QUIET, FLOODER), True), ((QUIET, None), True), ((QUIET, QUIET), False)],
    ids=["salted", "unsalted flood", "control: one tenant"],
)
def test_flood_leaves_another_tenants_conversations_warm(start_tier, tier, salts, is_warm):
    engine = start_tier()
    talks = [Talk(engine, 11, seed, cache_salt=salts[0]) for seed in range(2)]
    for talk in talks:
        talk.turn()
    engine.clock.now += 600  # nobody expects them any more
    flood(engine, salts[1])
    assert [loaded_pages(engine, tier, talk) for talk in talks] == [11 * is_warm] * 2


def test_newcomer_gets_its_share_from_a_flood_that_ranks_higher(start_tier, tier):
    engine = start_tier()
    talks = [Talk(engine, 11, seed, cache_salt=QUIET) for seed in range(2)]
    flooding = flood(engine, FLOODER, count=7)
    for talk in talks:
        talk.turn()
    for talk in flooding:
        talk.turn(hints={"keep_seconds": 3600})
    assert [loaded_pages(engine, tier, talk) for talk in talks] == [11, 11]


def test_salt_for_each_conversation_keeps_what_no_salts_do(tight):
    def lost_pages(salts):
        engine, sizes = tight(MEMORY), (30, 6, 14, 9, 20)
        talks = [Talk(engine, n, n, cache_salt=s) for n, s in zip(sizes, salts, strict=True)]
        return [talk.turn(after_seconds=1) for talk in talks * 3]

    unsalted = lost_pages([None] * 5)
    assert lost_pages("abcde") == unsalted
    assert 0 < sum(unsalted[-5:]) < 79


def test_flood_leaves_a_recurrent_state_warm(tight):
    engine = tight(MEMORY, layers=layouts.recurrent, blocks=128)
    talk = Talk(engine, 20, 1, cache_salt=QUIET)
    talk.turn()
    engine.clock.now += 600
    flood(engine, FLOODER, count=10, pages=12)
    assert loaded_pages(engine, "memory", talk) == 20


@pytest.mark.parametrize("tier", ["folder", "redis"])
def test_flood_on_another_engine_leaves_a_tenant_warm(start_tier, tier):
    first, second = start_tier(), start_tier()
    talk = Talk(first, 20, 1, cache_salt=QUIET)
    talk.turn()
    first.clock.now = second.clock.now = 600
    flood(second, FLOODER)
    assert loaded_pages(first, tier, talk) == 20


@pytest.mark.parametrize("tier", ["memory", "folder", "redis"])
def test_cap_holds_in_a_store_with_room(start_tier, tier):
    engine = start_tier({"tenant_size": "40%"})
    flood(engine, FLOODER, count=4)
    long = Talk(engine, 30, 1, cache_salt=QUIET)
    long.turn()
    assert engine.status["saves"]["store_full"] > 0
    held = engine.ask(lambda: list(engine.directory.tree.listing()))
    assert {one.salt for one in held} == {text_digest(FLOODER)}
    assert 18 <= sum(one.size_bytes for one in held) // PAGE_BYTES <= 0.4 * 64


def test_cap_lowers_the_share_of_host_memory(tight):
    engine = tight({"tenant_size": "25%"})
    talks = [Talk(engine, 11, seed, cache_salt=f"quiet-{seed}") for seed in range(3)]
    for talk in talks:
        talk.turn()
    engine.clock.now += 600
    flood(engine, FLOODER, count=4)
    assert [loaded_pages(engine, "host", talk) for talk in talks] == [11] * 3


class TestHolds:
    def test_tenant_within_its_share_passes_the_held_requests_of_a_flood(self, tight):
        engine = tight(MEMORY)
        crowd(engine)
        held, other = Talk(engine, 18, 9).send(), Talk(engine, 18, 10, cache_salt=QUIET).send()
        engine.run_until(other.is_finished, limit=12)
        waiting = [(one["request_id"], one["for"]) for one in engine.status["waiting"]]
        assert waiting == [(held.request_id, "warm_set")]

    def test_tenant_at_its_cap_is_held_and_delays_no_other(self, tight):
        engine = tight(MEMORY | {"host_memory": "8MiB", "tenant_size": "1MiB"})
        crowd(engine)
        held, other = Talk(engine, 22, 9).send(), Talk(engine, 4, 10, cache_salt=QUIET).send()
        engine.run_until(other.is_finished, limit=12)
        waiting = [(one["request_id"], one["for"]) for one in engine.status["waiting"]]
        assert waiting == [(held.request_id, "warm_set")]


def test_command_shows_each_tenants_use_and_no_salt(start, shared):
    engine = start(shared)
    for seed, (pages, salt) in enumerate([(3, QUIET), (4, FLOODER), (5, FLOODER), (2, None)]):
        Talk(engine, pages, seed, cache_salt=salt).turn()

    def rows(*flags):
        listed = json.loads(run_store(shared, "tenants", "--json", *flags).stdout)
        return [(r["salt_sha256"], r["conversations"], r["bytes"]) for r in listed]

    stored = {}
    for one in engine.ask(lambda: list(engine.directory.tree.listing())):
        stored[one.salt] = stored.get(one.salt, 0) + one.size_bytes
    flooder, quiet = text_digest(FLOODER), text_digest(QUIET)
    assert stored[flooder] >= 9 * PAGE_BYTES > stored[quiet] >= 3 * PAGE_BYTES
    expected = [(flooder.hex(), 2, stored[flooder]), (quiet.hex(), 1, stored[quiet])]
    assert rows() == [*expected, (None, 1, stored[None])]
    assert rows("--salt", QUIET) == expected[1:]
    assert rows("--salt", "unknown") == [(text_digest("unknown").hex(), 0, 0)]
    table = run_store(shared, "tenants").stdout
    assert all(text in table for text in (quiet.hex()[:8], "no salt", "tenants: 3"))
    assert QUIET not in table + run_store(shared, "tenants", "--salt", QUIET).stdout
    assert QUIET not in repr(engine.jobs)
    assert repr(quiet[:16]) not in repr(engine.jobs)
