"""What a request can ask for in its ``kv_transfer_params``."""

import pytest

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
