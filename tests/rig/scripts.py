"""Puts a Redis directory through the calls that can be long, for tests and for perf/scripts.py.

It writes to the tree directly, so that a large store is quick to build.
"""

import os
import time
import uuid
from collections import defaultdict
from contextlib import closing, contextmanager
from unittest.mock import patch

from kvresume.bridge.manifest import object_id
from kvresume.bridge.messages import Claim, Expect, Forget, Phase
from kvresume.connectors.directory.redis import parts
from kvresume.connectors.directory.redis.link import RedisLink
from kvresume.connectors.directory.redis.tree import RedisTree
from kvresume.connectors.directory.tree import End, Entry, Head, StoredObject
from kvresume.settings.address import parse_address

STEP_TOKENS, PAGE_BYTES, MANIFEST_BYTES_PER_PAGE = 16, 2**21, 90
NO_CAP_PAGES = 2**30
NOBODY = Claim(-1, 1)


def open_tree(url, capacity_pages=NO_CAP_PAGES, step_tokens=STEP_TOKENS):
    capacity_bytes = capacity_pages and capacity_pages * PAGE_BYTES
    owner, address = uuid.uuid4().hex, parse_address(url)
    return closing(
        RedisTree(address, owner, capacity_bytes, step_tokens, time.monotonic, may_create=True)
    )


class Checkpoint:
    """It has one object and one boundary for each page, and may have a state."""

    def __init__(self, num_pages, parent=None, *, has_state=False, salt=None, cap_pages=None):
        salt = parent.entry.salt if parent else salt
        self.id, start = os.urandom(16), parent.entry.end.num_tokens if parent else 0
        starts = range(start, start + num_pages * STEP_TOKENS, STEP_TOKENS)
        self.boundaries = [(os.urandom(32), at + STEP_TOKENS) for at in starts]
        places = [(False, at) for at in starts] + [(True, starts[-1])] * has_state
        self.objects = [
            StoredObject(object_id(self.id, 0, serial), *place, PAGE_BYTES)
            for serial, place in enumerate(places)
        ]
        self.object_ids = {one.id for one in self.objects}
        self.manifest = self.id + bytes(MANIFEST_BYTES_PER_PAGE * num_pages)
        key, end = self.boundaries[-1]
        self.head = Head(self.id, end, key, "talk")
        self.entry = Entry(
            *(self.id, parent and parent.id, start, End(key, end, key), len(places) * PAGE_BYTES),
            *(
                has_state,
                "model",
                salt,
                "talk",
                1,
                len(places),
                cap_pages and cap_pages * PAGE_BYTES,
            ),
        )

    def reserve(self, tree, claim=NOBODY, may_lack_bytes=0):
        return tree.reserve(self.entry, claim, claim.turn, may_lack_bytes)

    def publish(self, tree):
        return tree.publish(self.id, self.manifest, self.boundaries, self.objects)

    def save(self, tree, claim=NOBODY):
        assert self.reserve(tree, claim).lacking_bytes == 0
        assert self.publish(tree)
        return self

    def save_in_one_record(self, tree):
        """As stores of format 1 may have it, however long it is."""
        with patch.object(parts, "CHUNK_ITEMS", 2**62):
            return self.save(tree)


def expect(conversations, seconds=60):
    now = time.monotonic()
    return [Expect(one, Phase.IDLE, now + seconds, until=now + 3600) for one in conversations]


def all_objects(checkpoints):
    return {one for checkpoint in checkpoints for one in checkpoint.object_ids}


def assert_empty(tree):
    """Nothing is left of any checkpoint, in either key."""
    tree.empty_trash(lambda object_ids: None, is_all=True)
    records, index = tree.link._keys
    names = tree.link.run(lambda client: client.hkeys(records))
    names += tree.link.run(lambda client: client.zrange(index, 0, -1))
    kinds = {name.partition(b":")[0] for name in names if b":" in name}
    assert (kinds - {b"engine", b"format", b"standing", b"until"}, tree.used_bytes) == (set(), 0)


class Meter:
    """The most that one script of each kind cost, by a counter of the server's that only rises."""

    def __init__(self, counter):
        self._counter, self.most = counter, defaultdict(float)

    @contextmanager
    def __call__(self):
        call = RedisLink.call

        def metered(link, result_type, request, *manifest):
            before, kind = self._counter(), request["call"]
            reply = call(link, result_type, request, *manifest)
            self.most[kind] = max(self.most[kind], self._counter() - before)
            return reply

        with patch.object(RedisLink, "call", metered):
            yield


# Each scenario takes a store's URL, a size and a meter. It checks what its calls return.


def long_checkpoint(url, num_pages, metered):
    """It is published, read, evicted for another as long, and that one is retired."""
    one, other = Checkpoint(num_pages), Checkpoint(num_pages)
    with open_tree(url, num_pages) as tree, metered():
        one.save(tree)
        assert tree.manifests([one.id, other.id]) == [one.manifest, b""]
        assert tree.wanted_ids() == one.object_ids
        assert set(other.reserve(tree).evicted_ids) == one.object_ids
        assert other.publish(tree)
        assert set(tree.retire(other.id)) == other.object_ids
        trash = set()
        tree.empty_trash(trash.update, is_all=True)
        assert trash == one.object_ids | other.object_ids
        assert_empty(tree)


def long_record(url, num_pages, metered):
    """A checkpoint with all its parts in one record loses its tail, and then the rest."""
    with open_tree(url, num_pages) as tree:
        old, new = Checkpoint(num_pages).save_in_one_record(tree), Checkpoint(3)
        with metered():
            assert tree.wanted_ids() == old.object_ids
            assert set(new.reserve(tree).evicted_ids) == {one.id for one in old.objects[-3:]}
            assert set(tree.drop(old.id)) == {one.id for one in old.objects[:-3]}
            tree.drop(new.id)
        assert_empty(tree)


def refused_save(url, num_pages, metered):
    """Evicting all that it may would leave it a page short."""
    with open_tree(url, num_pages + 1, step_tokens=0) as tree:
        spare, leased = Checkpoint(num_pages).save(tree), Checkpoint(1).save(tree)
        assert tree.lease(0, leased.head, STEP_TOKENS, NOBODY, needs_state=False)
        with metered():
            room = Checkpoint(num_pages + 1).reserve(tree)
        assert (room.lacking_bytes > 0, room.evicted_ids) == (True, [])
        assert tree.wanted_ids() == spare.object_ids | leased.object_ids


def expiry(url, num_pages, metered):
    """The lifetime is lowered, on a store of 2,048-page checkpoints."""
    with open_tree(url) as tree:
        left = all_objects(Checkpoint(2048).save(tree) for _ in range(num_pages // 2048))
        with metered():
            assert tree.wanted_ids() == left
            while left:
                expired = tree.expire(0)
                assert expired
                left.difference_update(expired)
        assert_empty(tree)


def large_family(url, num_pages, metered):
    """One long line of short turns, and as many branches of its root, are read and dropped."""
    with open_tree(url) as tree:
        line = [Checkpoint(1).save(tree)]
        while len(line) < num_pages // 16:
            line.append(Checkpoint(1, line[-1]).save(tree))
        family = line + [Checkpoint(1, line[0]).save(tree) for _ in line]
        ids, ends = [one.id for one in line], [one.entry.end for one in line]
        with metered():
            assert [link.id for link in tree.chain(ids[-1])] == ids[::-1]
            assert tree.manifests(ids) == [one.manifest for one in line]
            counts = [end.num_tokens for end in ends]
            assert tree.kept_tokens(ids) == tree.ends([end.anchor for end in ends], 2**30) == counts
            assert tree.ending_at(ends, has_state=False) == [one.head for one in line]
            assert len(list(tree.listing())) == len(family)
            assert set(tree.drop(ids[0])) == all_objects(family)
        assert_empty(tree)


def many_conversations(url, num_pages, metered):
    """They share checkpoints, and change their return times. Then a long save evicts those."""
    talks = range(num_pages // 64)
    with open_tree(url, len(talks) + 8) as tree:
        tree.apply_updates(expect(talks))
        shared = [Checkpoint(1).save(tree) for _ in range(8)]
        for talk in talks:
            Checkpoint(1).save(tree, Claim(talk, 1))
            for one in shared:
                tree.lease(0, one.head, STEP_TOKENS, Claim(talk, 1), needs_state=False)
        with metered():
            tree.release(0)
            tree.apply_updates(expect(talks, 120))
            tree.apply_updates(expect([NOBODY.conversation], 1))
            assert len(Checkpoint(len(talks) + 8).reserve(tree).evicted_ids) == len(talks) + 8
            tree.apply_updates([Forget(talk, has_ended=True) for talk in talks])


def long_reader(url, num_pages, metered):
    """One conversation reads checkpoint after checkpoint under one lease, and saves none."""
    with open_tree(url) as tree:
        tree.apply_updates(expect([0]))
        read = [Checkpoint(1).save(tree) for _ in range(num_pages // 16)]
        with metered():
            for turn, one in enumerate(read):
                assert tree.lease(0, one.head, STEP_TOKENS, Claim(0, turn), needs_state=False)
            tree.apply_updates(expect([0], 120))
            tree.release(0)
        assert not any(one.is_leased for one in tree.listing())


def dead_engine(url, num_pages, metered):
    """It leaves leases, expected return times and unfinished saves."""
    with open_tree(url) as tree, open_tree(url) as dead:
        kept, talks = Checkpoint(1).save(tree), range(num_pages // 16)
        dead.apply_updates(expect(talks))
        for talk in talks:
            dead.lease(talk, kept.head, STEP_TOKENS, Claim(talk, 1), needs_state=False)
            Checkpoint(1).reserve(dead, Claim(talk, 1))
        dead._common["life_seconds"] = 0
        dead.probe()
        with metered(), patch("kvresume.connectors.directory.redis.tree.RETURN_SECONDS", 0):
            tree.forget_dead_engines()
        assert tree.wanted_ids() == set(tree.retire(kept.id)) == kept.object_ids
        assert_empty(tree)


SCENARIOS = (
    *(long_checkpoint, long_record, refused_save, expiry),
    *(large_family, many_conversations, long_reader, dead_engine),
)
