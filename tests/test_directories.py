"""One suite for the directory in a folder, on Redis and on a Valkey cluster."""

import itertools
import operator
import random
import sqlite3
import time
import uuid
from contextlib import ExitStack, closing

import pytest

from kvresume.bridge.accounting import SaveOutcome
from kvresume.bridge.layout import Group, Kind, Layout
from kvresume.bridge.messages import Claim, Expect, Forget, Phase
from kvresume.connectors.directory import chains
from kvresume.connectors.directory.redis import tree as redis_tree
from kvresume.connectors.directory.sqlite.capacity import room_bytes
from tests.rig import servers
from tests.rig.trees import User

pytestmark = pytest.mark.any_release
SIZE = 4
PAGE_BYTES = 2**16
FULL = Layout((Group(Kind.FULL, SIZE),), ((PAGE_BYTES,),))
HYBRID = Layout((Group(Kind.FULL, SIZE), Group(Kind.RECURRENT, SIZE)), ((2**14, 2**14),) * 2)
WINDOW = Layout((Group(Kind.FULL, SIZE), Group(Kind.WINDOW, SIZE, 6)), ((2**15, 2**15),))
SMALL = {"store_size": "2MiB"}


@pytest.fixture(scope="module", params=["folder", "redis", "cluster"])
def url(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    if request.param == "redis":
        with servers.Redis(folder) as server:
            yield server.url + "?"
    elif request.param == "cluster":
        with servers.cluster(folder / "nodes") as (url, _):
            yield url + "&"
    else:
        yield None


@pytest.fixture
def join(url, tmp_path):
    """Each call gives one more user of the test's store."""
    store, objects = f"{url}name={uuid.uuid4().hex}" if url else str(tmp_path), {}
    with ExitStack() as users:

        def join(settings=None, layout=FULL, **options):
            user = User({"store": store} | (settings or {}), layout, objects, **options)
            return users.enter_context(closing(user))

        yield join


def prompt(pages, seed):
    return random.Random(seed).choices(range(1000), k=pages * SIZE)


def test_checkpoint_is_seen_by_all_once_it_is_published(join):
    one, other, tokens = join(), join(), prompt(5, 0)
    planned = one.plan(tokens[:18])
    assert other.found(tokens) == one.found(tokens) == 0
    assert one.publish(planned)
    assert other.found(tokens) == 18
    assert other.save(tokens[:18]) is SaveOutcome.ALREADY_STORED
    assert other.found(tokens, salt="other") == 0


def test_eviction_leaves_what_another_engine_has_leased(join):
    one, other, tokens = join(SMALL), join(SMALL), prompt(12, 0)
    one.save(tokens)
    held = one.look_up([*tokens, 1]).kept_objects(FULL)[0].keys()
    for seed in range(1, 9):
        assert other.save(prompt(10, seed)) is True
    assert held <= one.objects.keys()
    one.directory.release(0)
    for seed in range(9, 13):
        other.save(prompt(10, seed))
    assert not held & one.objects.keys()


def test_dead_engines_leases_expire_and_an_idle_ones_do_not(join, url, monkeypatch):
    monkeypatch.setattr(redis_tree, "LIFE_SECONDS", 1.5)
    idle, dead, other = join(), join(), join()
    for seed, user in enumerate((idle, dead)):
        user.save(prompt(4, seed), conversation=str(seed))
        user.look_up(prompt(5, seed))
    unpublished = dead.plan(prompt(4, 2))[0].entry.id
    if not url:
        dead.directory.tree._lock._file.close()

    def leased():
        idle.directory.keep_up()
        other.directory.keep_up()
        return {one.conversation for one in other.directory.tree.listing() if one.is_leased}

    until = time.monotonic() + 3
    servers.eventually(lambda: leased() == {"0"} and time.monotonic() > until)
    assert unpublished not in other.directory.tree.wanted_ids()


def test_save_whose_parent_is_dropped_meanwhile_is_not_published(join):
    one, other, tokens = join(), join(), prompt(6, 0)
    one.save(tokens[:12])
    planned = one.plan(tokens)
    other.directory.drop(planned[0].entry.parent)
    assert not one.publish(planned)
    assert (one.found(tokens), one.directory.tree.wanted_ids()) == (0, set())


def test_lifetime_expires_what_nobody_has_used(join):
    clock = [0.0]
    user = join({"store_lifetime": "1h"}, clock=lambda: clock[0])
    old, used, leased = (prompt(4, seed) for seed in range(3))
    for tokens in (old[:8], old, used[:8], used, leased):
        user.save(tokens)
    user.look_up([*leased, 1])
    clock[0] = 3000
    user.found([*used, 1])
    clock[0] = 3700
    user.directory.keep_up()
    assert [user.found([*tokens, 1]) for tokens in (old, used, leased)] == [0, 16, 16]
    assert len(user.objects) == 8


@pytest.mark.parametrize("garbage", [b"", b"KVRM" + bytes(300), "long"], ids=len)
def test_manifest_that_cannot_be_trusted_is_dropped(join, url, log, garbage, monkeypatch):
    user, tokens = join(), prompt(6, 0)
    user.save(tokens[:12])
    planned = user.plan(tokens[:20])
    user.publish(planned)
    tree, manifest_id = user.directory.tree, planned[0].entry.id
    if garbage == "long":
        garbage = tree.manifests([planned[0].entry.parent])[0] + bytes(10_000)
        for kind in ("redis", "sqlite"):
            limit = f"kvresume.connectors.directory.{kind}.tree.MAX_MANIFEST_BYTES"
            monkeypatch.setattr(limit, 10_000)
    if url:
        field = tree.link._keys[0], f"manifest:{manifest_id.hex()}", garbage
        tree.link.run(lambda client: client.hset(*field))
    else:
        with closing(sqlite3.connect(tree._file, isolation_level=None)) as db:
            db.execute("UPDATE manifests SET manifest = ? WHERE checkpoint = 2", (garbage,))
    if len(garbage) > 10_000:
        assert tree.manifests([manifest_id]) == [b""]  # it wasn't fetched
    assert user.found(tokens) == 12
    assert len(log.warnings("damaged manifest")) == 1


def watch_reads(user, monkeypatch, before=lambda: None):
    """The list gets the ids of the manifests that the user reads."""
    tree, ids = user.directory.tree, []
    read = tree.manifests

    def watched(wanted):
        before()
        ids.extend(wanted)
        return read(wanted)

    monkeypatch.setattr(tree, "manifests", watched)
    return ids


@pytest.mark.parametrize("layout", [FULL, HYBRID, WINDOW], ids=["full", "hybrid", "window"])
def test_lookup_reads_only_the_manifest_that_the_last_turn_added(join, layout, monkeypatch):
    user, tokens = join(layout=layout), prompt(21, 0)
    read = watch_reads(user, monkeypatch)
    for turn, end in enumerate(range(10, 82, 8), 1):
        user.save(tokens[:end])
        checkpoint = user.look_up(tokens)
        assert (checkpoint.num_tokens, len(checkpoint.chain)) == (end, turn)
        assert read == [manifest.id for manifest in checkpoint.chain]
    assert join(layout=layout).look_up(tokens) == checkpoint


@pytest.mark.parametrize("num_kept", [0, 2])
def test_manifests_past_the_limit_on_those_kept_are_read_again(join, monkeypatch, num_kept):
    writer, tokens = join(), prompt(11, 0)
    for end in range(8, 41, 8):
        writer.save(tokens[:end])
    checkpoint = writer.look_up(tokens)
    (newest,) = writer.directory.tree.manifests([checkpoint.id])
    monkeypatch.setattr(chains, "KEPT_BYTES_PER_RANK", num_kept * len(newest) + 1)
    user = join()
    read = watch_reads(user, monkeypatch)
    assert user.look_up(tokens) == user.look_up(tokens) == checkpoint
    assert len(read) == 2 * 5 - num_kept


def test_kept_manifest_serves_no_other_prompt(join, log, monkeypatch):
    user, tokens, others = join(), prompt(3, 0), prompt(3, 1)
    user.save(tokens[:8])
    user.save(others[:8])
    tree = user.directory.tree
    links = tree.chain(user.look_up(tokens).id)
    monkeypatch.setattr(tree, "chain", lambda manifest_id: links)  # as a wrong row would
    assert user.found(others) == 0
    assert log.warnings("another prompt")


def test_kept_manifest_ends_with_its_checkpoint(join):
    user, other, tokens = join(), join(), prompt(6, 0)
    user.save(tokens[:12])
    user.save(tokens[:20])
    other.directory.drop(user.look_up(tokens).id)
    assert user.found(tokens) == 12


def test_checkpoint_dropped_while_it_is_being_read_is_no_damage(join, log, monkeypatch):
    user, other, tokens = join(), join(), prompt(6, 0)
    user.save(tokens[:12])
    user.save(tokens[:20])
    tail = other.look_up(tokens).id
    watch_reads(user, monkeypatch, before=lambda: other.directory.drop(tail))
    assert user.found(tokens) == 12
    assert not log.warnings("damaged manifest")


def test_chain_past_the_limit_on_size_loses_its_tail(join, log, monkeypatch):
    writer, tokens = join(), prompt(7, 0)
    for end in (8, 16, 24):
        writer.save(tokens[:end])
    ids = [manifest.id for manifest in writer.look_up(tokens).chain]
    limit = sum(map(len, writer.directory.tree.manifests(ids))) - 1
    monkeypatch.setattr("kvresume.connectors.directory.tree.MAX_CHAIN_BYTES", limit)
    assert join().found(tokens) == 16
    assert len(log.warnings("damaged manifest")) == 1


def test_clients_text_stays_text(join, tmp_path):
    user, hostile = join(), "../../x'); DROP TABLE objects; -- {a}:* \u202e"
    user.save(prompt(2, 0), conversation=hostile, salt=hostile)
    assert [one.conversation for one in user.directory.tree.listing()] == [hostile]
    assert not [path for path in tmp_path.rglob("*") if "DROP" in path.name]


def common(one, other):
    return len(list(itertools.takewhile(bool, map(operator.eq, one, other))))


def expected_tokens(saved, tokens, layout):
    """The simple model: a list of every prompt that was published."""
    limit = len(tokens) - layout.has_state
    ends = [len(one) for one in saved if len(one) <= limit and tokens[: len(one)] == one]
    if not layout.has_state:
        ends += [common(one, tokens) // SIZE * SIZE for one in saved]
    return min(max(ends, default=0), len(tokens) - 1)


def assert_serves(checkpoint, tokens, user):
    """Each page that the next token reads exists, and was made from this prompt."""
    layout, num_tokens = user.layout, checkpoint.num_tokens
    for index, group in enumerate(layout.groups):
        live = group.live_blocks(num_tokens)
        parts = checkpoint.sources(index, group, live)
        for rank in range(layout.num_ranks):
            pages = [p for m, blocks in parts for p in m.groups[index].pages_of(blocks)[rank]]
            for page, end in zip(pages, group.page_ends(live, num_tokens), strict=True):
                source, source_end = user.objects[page.object_id]
                assert source[:end] == tokens[:end]
                assert source_end == end if group.is_state else end <= source_end < end + SIZE


def random_prompt(chance, known):
    start = chance.choice(known)
    start = start[: chance.choice([len(start), chance.randint(0, len(start))])][:50]
    known.append(start + chance.choices(range(3), k=chance.randint(1, 12)))
    return known[-1]


@pytest.mark.parametrize("layout", [FULL, HYBRID], ids=["full", "hybrid"])
@pytest.mark.parametrize("seed", range(4))
def test_with_room_for_all_it_answers_as_the_model_does(join, layout, seed):
    chance, users = random.Random(seed), [join(layout=layout), join(layout=layout)]
    known, saved, pending = [[]], [], []
    for _ in range(150):
        user, tokens = chance.choice(users), random_prompt(chance, known)
        assert user.found(tokens) == expected_tokens(saved, tokens, layout)
        if isinstance(planned := user.plan(tokens), tuple):
            pending.append((user, planned))
        if pending and chance.random() < 0.8:
            user, planned = pending.pop(chance.randrange(len(pending)))
            if chance.random() < 0.2:
                user.directory.abandon(planned[0].entry.id)
            else:
                assert user.publish(planned)
                saved.append(planned[2])


@pytest.mark.parametrize("layout", [FULL, HYBRID, WINDOW], ids=["full", "hybrid", "window"])
@pytest.mark.parametrize("seed", range(4))
def test_under_pressure_it_serves_only_right_pages_and_leaks_none(join, url, layout, seed):
    chance, clock = random.Random(seed), [0.0]
    users = [join(SMALL, layout, clock=lambda: clock[0]) for _ in range(3)]
    known, pending, leases, hits, turn = [[]], [], {}, 0, 0
    for turn in range(250):
        clock[0] += chance.expovariate(0.2)
        user, tokens = chance.choice(users), random_prompt(chance, known)
        holder, claim = chance.randrange(2), Claim(chance.randrange(4), turn)
        due, phase = clock[0] + chance.uniform(-20, 60), chance.choice(list(Phase))
        update = Expect(claim.conversation, phase, due, until=due + 100)
        ended = Forget(claim.conversation, chance.random() < 0.5)
        user.directory.updates.add(update if chance.random() < 0.8 else ended)
        user.directory.release(holder)
        leases.pop((user, holder), None)
        if checkpoint := user.look_up(tokens, holder, claim):
            leases[user, holder], hits = (checkpoint, tokens), hits + 1
        if chance.random() < 0.7:
            user.directory.release(holder)
            leases.pop((user, holder), None)
        if isinstance(planned := user.plan(tokens, claim), tuple):
            pending.append((user, planned))
        while pending and chance.random() < 0.8:
            user, planned = pending.pop(chance.randrange(len(pending)))
            user.publish(planned)
        if chance.random() < 0.1 and (
            listed := sorted(user.directory.tree.listing(), key=lambda x: x.used_at)
        ):
            user._evicted(user.directory.tree.retire(chance.choice(listed).id))
        for checkpoint, tokens in leases.values():
            assert_serves(checkpoint, tokens, user)
        page_bytes = layout.page_bytes[0][0]
        assert len(user.objects) * page_bytes <= (2**21 if url else room_bytes(2**21))
    for user, planned in pending:
        user.directory.abandon(planned[0].entry.id)
    tree = user.directory.tree
    assert tree.wanted_ids() == user.objects.keys()
    assert sum(one.size_bytes for one in tree.listing()) == len(user.objects) * page_bytes
    assert hits > 20
    for user in users:
        for holder in range(2):
            user.directory.release(holder)
    for one in sorted(tree.listing(), key=lambda one: -one.start_tokens):
        user._evicted(tree.retire(one.id))
    assert (user.objects, list(tree.listing())) == ({}, [])
