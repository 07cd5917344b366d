"""What a request can ask for in its ``kv_transfer_params``."""

import pytest

from tests.rig.engine import tokens


def hinted(hints):
    return {"extra_args": {"kv_transfer_params": {"kvresume": hints}}}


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


@pytest.mark.parametrize("hints", [None, "save", [1], {"save": 0, "read_from": {}}])
def test_bad_hint_is_ignored(start, hints):
    engine = start()
    prompt = engine.stored_turn(tokens(40), sampling=hinted(hints))
    engine.turn(prompt, sampling=hinted(hints))
    assert engine.status["tokens"]["host"] == 43
