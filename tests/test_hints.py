"""What a request can ask for in its ``kv_transfer_params`` and in vLLM's ``kv_hints``."""

import itertools
import random
from types import SimpleNamespace

import pytest
from vllm.v1.kv_hints import KvHintAction, KvHintsEnvelope

from kvresume.bridge.hints import Hints
from kvresume.bridge.keeps import MAX_NAMED_KEEPS, Keeps
from kvresume.connectors.vllm.compat import RELEASE
from kvresume.connectors.vllm.kv_hints import MAX_ACTIONS, hints_of
from tests.rig.engine import tokens
from tests.rig.talk import Talk, hinted


def test_request_that_is_not_saved_still_restores(start):
    engine = start()
    prompt = engine.stored_turn(tokens(40))
    saves = engine.status["saves"]
    assert engine.cached(engine.turn(prompt, sampling=hinted({"save": False}))) == 43
    assert engine.status["saves"] == saves


@pytest.mark.parametrize(("store", "tier"), [("folder", "store"), ("memory", "host")])
def test_reading_from_the_store_passes_host_memory_by(start, store, tier, tmp_path):
    engine = start({"store": str(tmp_path / store) if store == "folder" else store})
    engine.turn(engine.stored_turn(tokens(40)), sampling=hinted({"read_from": "store"}))
    assert engine.status["tokens"][tier] == 43


@pytest.mark.parametrize(
    ("hints", "count"),
    [
        (None, 0),
        ("save", 1),
        ([1], 1),
        ({"save": 0, "read_from": {}, "last_turn": "yes", "saev": False}, 4),
        *(({"keep_seconds": bad}, 1) for bad in (-1, 3601, True, "60", float("nan"), 2**63)),
    ],
)
def test_bad_hint_is_ignored_and_counted(start, hints, count):
    engine = start()
    prompt = engine.stored_turn(tokens(40), sampling=hinted(hints))
    engine.turn(prompt, sampling=hinted(hints))
    assert engine.status["tokens"]["host"] == 43
    assert engine.status["ignored_hints"] == 2 * count


def test_last_turn_is_not_saved_and_its_conversation_goes_first(tight):
    engine = tight({"store": "memory"})
    older, ending = Talk(engine, 20, 1), Talk(engine, 20, 2)
    older.turn()
    ending.turn(after_seconds=100)
    saves = engine.status["saves"]
    assert ending.turn(hints={"last_turn": True}) == 0
    assert engine.status["saves"] == saves
    Talk(engine, 30, 3).turn()
    assert older.turn() == 0


@pytest.mark.parametrize(("keep_seconds", "lost_pages"), [(1000, 0), (500, 12), (0, 12)])
def test_conversation_is_kept_for_as_long_as_it_asks(tight, keep_seconds, lost_pages):
    engine = tight({"store": "memory"})
    talk = Talk(engine, 12, 0)
    talk.turn(hints={"keep_seconds": keep_seconds})
    for seed in range(1, 10):
        Talk(engine, 25, seed).turn(after_seconds=100)
    assert talk.turn() == lost_pages


def test_hints_keep_a_quarter_of_the_store_at_most(tight):
    engine = tight({"store": "memory"})
    talks = [Talk(engine, 6, seed) for seed in range(8)]
    for talk in talks:
        talk.turn(hints={"keep_seconds": 3600})
    assert engine.status["ignored_hints"] == 6
    other = Talk(engine, 42, 9)
    other.turn(after_seconds=100)
    assert [talk.turn() for talk in (other, *talks[:2])] == [0, 0, 0]


@pytest.mark.parametrize(("prompt_tokens", "saves"), [(19, False), (31, True), (32, True)])
def test_short_request_can_not_keep_the_long_checkpoint_that_it_starts(tight, prompt_tokens, saves):
    engine = tight({"store": "memory"})
    for seed in range(3):
        prompt = tokens(18 * 16 + 5, seed)
        engine.turn(prompt)
        hints = {"keep_seconds": 3600, "save": saves}
        engine.turn(prompt[:prompt_tokens], reply=1, sampling=hinted(hints))
    assert engine.status["ignored_hints"] == (0 if saves else 3)
    other = Talk(engine, 30, 9)
    other.turn(after_seconds=1000)
    assert other.turn(after_seconds=1) == 0


IDS = map(str, itertools.count())


def action(kind, **payload):
    return KvHintAction(next(IDS), f"cpu.{kind}", "1.0", payload)


def envelope(*actions):
    return KvHintsEnvelope("0.1", next(IDS), list(actions))


def read(kv_hints, session_id=None):
    return hints_of(
        SimpleNamespace(kv_transfer_params=None, kv_hints=kv_hints, session_id=session_id)
    )


def act(engine, talk, *actions):
    """A turn of the conversation with these actions."""
    talk.send(kv_hints=envelope(*actions))
    engine.drain()
    engine.clear_gpu()


def lost_pages_after_900_busy_seconds(engine, talk, **fields):
    for seed in range(1, 10):
        Talk(engine, 25, seed, **fields).turn(after_seconds=100)
    return talk.turn()


KEEP = action("retain", lease_id="job", ttl_s=1000)
RELEASE_IT, INVALIDATE_IT = (action(kind, lease_id="job") for kind in ("release", "invalidate"))


class TestKvHints:
    @pytest.mark.parametrize(
        ("turns", "is_kept"),
        [
            ([[KEEP]], True),
            ([[action("retain", ttl_s=10**30)]], True),
            ([[action("retain")]], False),
            ([[KEEP], []], True),
            ([[KEEP], [action("retain", lease_id="job", ttl_s=1)]], True),
            ([[KEEP], [RELEASE_IT]], False),
            ([[action("retain", ttl_s=1000)], [action("release")]], False),
            ([[KEEP], [RELEASE_IT, KEEP]], True),
            ([[KEEP, action("retain", ttl_s=1000)], [INVALIDATE_IT]], True),
        ],
    )
    def test_lease_keeps_its_conversation_until_it_ends(self, tight, turns, is_kept):
        engine = tight({"store": "memory"})
        talk = Talk(engine, 11, 0, session_id="talk")
        for actions in turns:
            act(engine, talk, *actions)
        assert (lost_pages_after_900_busy_seconds(engine, talk) == 0) == is_kept
        assert engine.status["ignored_hints"] == 0

    @pytest.mark.parametrize("ending", [RELEASE_IT, INVALIDATE_IT])
    @pytest.mark.parametrize(
        ("sender", "is_kept"),
        [({}, False), ({"cache_salt": "other"}, True), ({"session_id": "other"}, True)],
    )
    def test_only_its_own_tenant_and_session_can_end_a_lease(self, tight, ending, sender, is_kept):
        engine, own = tight({"store": "memory"}), {"cache_salt": "own", "session_id": "talk"}
        talk = Talk(engine, 11, 0, **own)
        act(engine, talk, KEEP)
        act(engine, Talk(engine, 2, 99, **own | sender), ending)
        assert engine.status["ignored_hints"] == is_kept
        assert (lost_pages_after_900_busy_seconds(engine, talk, cache_salt="own") == 0) == is_kept

    @pytest.mark.parametrize(("ending", "goes_first"), [(RELEASE_IT, False), (INVALIDATE_IT, True)])
    def test_invalidated_conversation_goes_first(self, tight, ending, goes_first):
        engine = tight({"store": "memory"})
        older, ended = Talk(engine, 20, 1), Talk(engine, 11, 2)
        older.turn()
        engine.clock.now += 100
        act(engine, ended, KEEP)
        summary = Talk(engine, 30, 3)
        act(engine, summary, ending)
        assert (older.turn() == 0) == goes_first
        assert summary.turn() == 0

    @pytest.mark.parametrize("ending", [RELEASE_IT, INVALIDATE_IT])
    def test_turn_that_ends_its_own_lease_is_restored_and_saved(self, start, ending):
        engine = start()
        talk = Talk(engine, 4, 0)
        act(engine, talk, KEEP)
        for actions in ([ending], []):
            stored_tokens = talk.request.num_tokens - 1
            act(engine, talk, *actions)
            assert engine.cached(talk.request) == stored_tokens

    def test_released_room_in_the_quarter_can_be_kept_again(self, tight):
        engine = tight({"store": "memory"})
        for seed, actions in enumerate([[KEEP], [RELEASE_IT, KEEP]]):
            act(engine, Talk(engine, 11, seed), *actions)
        assert engine.status["ignored_hints"] == 0
        act(engine, Talk(engine, 11, 2), KEEP)
        assert engine.status["ignored_hints"] == 1

    def test_request_that_invalidates_itself_restores_but_is_not_saved(self, start):
        engine = start()
        prompt, saves = engine.stored_turn(tokens(40)), engine.status["saves"]
        request = engine.turn(prompt, kv_hints=envelope(action("invalidate", scope="request")))
        assert (engine.cached(request), engine.status["saves"]) == (43, saves)

    def test_bad_hints_of_both_kinds_are_counted_together(self, start):
        engine = start()
        bad = {"kv_hints": envelope(action("pin"), RELEASE_IT), "sampling": hinted({"saev": 1})}
        assert engine.cached(engine.turn(engine.stored_turn(tokens(40), **bad))) == 43
        assert engine.status["ignored_hints"] == 3

    @pytest.mark.parametrize(
        "kv_hints",
        [
            "retain",
            KvHintsEnvelope("0.2", "id", [KEEP]),
            envelope(KvHintAction("id", "cpu.retain", "2.0", {"lease_id": "job"})),
            envelope(KvHintAction("id", "cpu.retain", "1.0", None)),
            envelope(action("retain")),
            envelope(action("invalidate", scope="all")),
            envelope(action("invalidate", scope="request", lease_id="job")),
            *(envelope(action("retain", lease_id=bad)) for bad in ("", 7, "x" * 257)),
            *(
                envelope(action("retain", lease_id="job", ttl_s=bad))
                for bad in (0, -1, True, "60", float("nan"), float("inf"))
            ),
        ],
    )
    def test_bad_action_is_ignored_and_counted(self, kv_hints):
        assert read(kv_hints) == (Hints(), 1)

    def test_action_for_another_connector_is_not_counted(self):
        fetch = KvHintAction("id", "kv.fetch", "1.0", {})
        assert read(envelope(fetch, KEEP)) == (Hints(retain={"job": 1000}), 0)

    def test_actions_and_leases_are_bounded(self):
        many = (action("retain", lease_id=str(ttl), ttl_s=ttl) for ttl in range(1, 101))
        hints, num_ignored = read(envelope(*many))
        assert (len(hints.retain), num_ignored) == (MAX_ACTIONS, 100 - MAX_ACTIONS)
        keeps = Keeps()
        keeps.renew(hints, now=0)
        assert keeps.until(0) == MAX_ACTIONS
        assert len(keeps.end(hints.retain.keys(), now=0)) == MAX_NAMED_KEEPS

    if RELEASE >= (0, 36):  # the installed CPU build has no parser to compare with

        def test_envelopes_are_read_as_vllm_reads_them(self):
            from vllm.v1.kv_offload.cpu.hints import parse_cpu_actions

            chance = random.Random(0)
            kinds = ["cpu.retain", "cpu.release", "cpu.invalidate", "cpu.pin", "kv.fetch"]
            fields = {
                "lease_id": ["a", "a", "b", None, "", 7, "x" * 256, "x" * 257],
                "ttl_s": [5, 0.5, 9999, None, 0, True, "5", float("inf")],
                "scope": ["request", "all"],
            }

            def random_action():
                payload = {k: chance.choice(v) for k, v in fields.items() if chance.random() < 0.6}
                version = chance.choice(["1", "1.0", "1.7", "10.0"])
                return KvHintAction(chance.choice("123456"), chance.choice(kinds), version, payload)

            for _ in range(3000):
                given = envelope(*(random_action() for _ in range(4)))
                session_id = chance.choice(["a", None])
                theirs = parse_cpu_actions(given, session_id)
                expected = Hints(
                    save=not theirs.invalidate_request,
                    retain=theirs.retains,
                    release=frozenset(theirs.releases),
                    invalidate=frozenset(theirs.invalidations),
                )
                refused = [n for (_, outcome), n in theirs.outcomes.items() if outcome != "applied"]
                assert read(given, session_id) == (expected, sum(refused))
