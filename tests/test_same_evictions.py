"""SQLite and Redis each have the eviction policy in their own language. They must agree."""

import itertools
import math
import random
import uuid
from collections import Counter
from contextlib import closing

import pytest

from kvresume.bridge.messages import Claim, Expect, Forget, Phase
from kvresume.bridge.shares import IDLE_SECONDS
from kvresume.connectors.directory.redis.tree import RedisTree
from kvresume.connectors.directory.sqlite.tree import SqliteTree
from kvresume.settings.address import parse_address
from tests.rig.scripts import PAGE_BYTES, STEP_TOKENS, Checkpoint

pytestmark = pytest.mark.any_release
CAPACITY_BYTES = 40 * PAGE_BYTES
NUM_CONVERSATIONS = 12
"""Redis scores only the likeliest 16 victims, and keeps 16 claims on each. Here that is all."""
SALTS = [bytes([number]) * 32 for number in range(20)]
TENANTS = {
    "one": ([None], None),
    "few": ([None, *SALTS[:2], *SALTS[:1] * 3], None),
    "many": ([None] * 10 + SALTS, None),
    "capped": ([None, *SALTS[:3], *SALTS[:1] * 3], 14),
}
"""The salts that saves choose from, and the cap on a tenant in pages."""


class Twins:
    """Makes each random call on both trees, and requires the same result of them."""

    def __init__(self, url, seed, has_state, salts, cap_pages):
        self._salts, self._cap_pages = salts, cap_pages
        self.now, self.seen = 0.0, Counter()
        self._chance, self._has_state = random.Random(seed), has_state
        self._saved, self._turns = [], itertools.count()
        arguments = "owner", CAPACITY_BYTES, 0 if has_state else STEP_TOKENS, lambda: self.now
        self._trees = (
            SqliteTree(*arguments),
            RedisTree(parse_address(url), *arguments, may_create=True),
        )

    def close(self):
        for tree in self._trees:
            tree.close()

    def step(self):
        self.now += self._chance.expovariate(1 / 5)
        if len(self._salts) > 1 and self._chance.random() < 0.005:
            self.now += IDLE_SECONDS
        calls = {self._expect: 6, self._save: 6, self._lease: 2, self._release: 3, self._forget: 1}
        calls |= {self._reuse: 1, self._expire: 0.2}
        (call,) = self._chance.choices(list(calls), list(calls.values()))
        call(Claim(self._chance.randrange(NUM_CONVERSATIONS), next(self._turns)))
        self._same(lambda tree: {(x.id, x.kept_tokens, x.size_bytes) for x in tree.listing()})

    def _same(self, call):
        on_sqlite, on_redis = map(call, self._trees)
        assert on_sqlite == on_redis
        return on_sqlite

    def _resumable(self):
        kept = self._same(lambda tree: tree.kept_tokens([one.id for one in self._saved]))
        pairs = zip(self._saved, kept, strict=True)
        self._saved = [one for one, num_tokens in pairs if num_tokens == one.head.num_tokens]
        return self._chance.choice(self._saved) if self._saved else None

    def _expect(self, claim):
        chance, due = self._chance, self.now + self._chance.uniform(-60, 120)
        update = Expect(
            claim.conversation,
            chance.choice([Phase.IDLE, *Phase]),
            due,
            doubt_seconds=chance.uniform(0, 30),
            until=due + chance.uniform(100, 1000),
            kept_until=self.now + 200 if chance.random() < 0.15 else -math.inf,
        )
        self._same(lambda tree: tree.apply_updates([update]))

    def _forget(self, claim):
        update = Forget(claim.conversation, has_ended=self._chance.random() < 0.5)
        self._same(lambda tree: tree.apply_updates([update]))

    def _save(self, claim):
        parent = self._resumable() if self._chance.random() < 0.5 else None
        tenant = {"salt": self._chance.choice(self._salts), "cap_pages": self._cap_pages}
        if self._cap_pages and self._chance.random() < 0.3:  # engines may differ in their caps
            tenant["cap_pages"] = None
        new = Checkpoint(self._chance.randint(1, 8), parent, has_state=self._has_state, **tenant)

        def reserve(tree):
            room = new.reserve(tree, claim)
            return room.lacking_bytes, sorted(room.evicted_ids)

        lacking_bytes, evicted_ids = self._same(reserve)
        self.seen["refusals" if lacking_bytes else "evictions" if evicted_ids else "fits"] += 1
        if not lacking_bytes:
            assert self._same(new.publish)
            self._saved.append(new)

    def _lease(self, claim):
        if one := self._resumable():
            num_tokens = one.head.num_tokens - self._chance.randrange(2)
            wanted = claim.conversation % 2, one.head, num_tokens, claim
            self._same(lambda tree: tree.lease(*wanted, needs_state=self._has_state))

    def _release(self, claim):
        self._same(lambda tree: tree.release(claim.conversation % 2))

    def _reuse(self, claim):
        if one := self._resumable():
            self._same(lambda tree: tree.reuse(one.id, claim, claim.turn, is_whole=True))

    def _expire(self, _):
        self._same(lambda tree: sorted(tree.expire(300)))


@pytest.mark.parametrize("has_state", [False, True], ids=["full", "hybrid"])
@pytest.mark.parametrize(
    ("seed", "tenants"),
    [(0, "one"), (1, "one"), (2, "few"), (3, "few"), (4, "many"), (5, "capped")],
)
def test_sqlite_and_redis_evict_the_same_pages(server, seed, tenants, has_state):
    url = f"{server.url}?name={uuid.uuid4().hex}"
    with closing(Twins(url, seed, has_state, *TENANTS[tenants])) as twins:
        for _ in range(600):
            twins.step()
    assert twins.seen["evictions"] > 50
    assert twins.seen["refusals"] > 5
