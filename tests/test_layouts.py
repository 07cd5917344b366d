"""Every cache layout resumes at the exact token. The rig's model checks each byte that it reads."""

from functools import partial

import pytest

from kvresume.bridge.keys import Prompt
from kvresume.bridge.layout import Kind
from kvresume.bridge.manifest import Checkpoint
from kvresume.bridge.messages import Claim
from kvresume.connectors.directory import directory
from tests.rig import layouts
from tests.rig.config import BLOCK
from tests.rig.engine import tokens
from tests.rig.layouts import LAYER_PAGE_BYTES, WINDOW
from tests.test_checkpoints import loaded_pages, manifests

EDGE = 6 * BLOCK


def each(candidates):
    return pytest.mark.parametrize("layers", candidates, ids=lambda layers: layers.__name__)


def pages_of(engine, manifest, kind):
    groups = zip(engine.status["layout"]["groups"], manifest.groups, strict=True)
    return {len(stored.keys) for group, stored in groups if group["kind"] == kind}


@each(layouts.ALL)
@pytest.mark.parametrize("host_mode", ["cache", "buffer"])
def test_resumes_before_on_and_after_a_blocks_edge(start, log, layers, host_mode):
    engine = start({"host_mode": host_mode}, layers=layers, blocks=48)
    for end in (EDGE - 1, EDGE, EDGE + 1):
        in_reply = engine.stored_turn(tokens(end - 3, seed=end))
        in_prompt = engine.stored_turn(tokens(end, seed=-end - 1000))[:end] + tokens(30, seed=1)
        for prompt in (in_reply, in_prompt):
            request = engine.turn(prompt)
            assert engine.resumed_at(request) == engine.restored[request.request_id] == end
            engine.clear_gpu()
    unused_tier = "store" if host_mode == "cache" else "host"
    assert engine.status["tokens"][unused_tier] == 0
    assert log.warnings() == []


@each([layouts.window, layouts.chunked, layouts.recurrent, layouts.mixture])
def test_long_conversation_in_small_chunks_survives_a_restart(start, layers):
    options = {"layers": layers, "blocks": 48, "max_num_batched_tokens": 64, "max_model_len": 512}
    engine = start(**options)
    prompt = engine.stored_turn(tokens(150))
    for added in (3, 90, 0, 20):
        stored_tokens = len(prompt) - 6
        request = engine.turn(prompt + tokens(added, seed=added), reply=7)
        assert engine.resumed_at(request) == stored_tokens
        prompt = [*request.all_token_ids, *tokens(5)]
        engine.clear_gpu()
    engine.close()
    engine = start(**options)
    assert engine.resumed_at(engine.turn(prompt)) == len(prompt) - 6


@each([layouts.window, layouts.recurrent, layouts.only_recurrent])
def test_without_prefix_caching(start, layers):
    engine = start(layers=layers, blocks=48, enable_prefix_caching=False)
    assert engine.resumed_at(engine.turn(engine.stored_turn(tokens(150)))) == 153


@each([layouts.uneven_window, layouts.mixture])
def test_memory_store_turns_over_pages_of_several_sizes(start, layers):
    settings = {"store": "memory", "host_memory": "6MiB"}
    engine = start(settings, layers=layers, blocks=128, max_model_len=1024)
    for seed in range(24):
        prompt = engine.stored_turn(tokens(400 + seed, seed), reply=2)
    saves = engine.status["saves"]
    assert saves["published"] == sum(saves.values())
    assert engine.resumed_at(engine.turn(prompt)) == 424
    assert engine.resumed_at(engine.turn(tokens(405, seed=0))) == 0


class TestWhatIsStored:
    def test_of_a_window_only_what_its_last_tokens_read(self, start, store):
        engine = start(layers=layouts.window, blocks=64)
        engine.turn(tokens(12 * BLOCK + 3), reply=1)
        (manifest,) = manifests(store)
        assert pages_of(engine, manifest, Kind.FULL) == {13}
        assert pages_of(engine, manifest, Kind.WINDOW) == {-(-WINDOW // BLOCK) + 2}

    def test_a_turn_shares_its_parents_window(self, start, store):
        engine = start(layers=layouts.window, blocks=64)
        engine.turn(engine.stored_turn(tokens(12 * BLOCK + 3), reply=1), reply=1)
        assert pages_of(engine, manifests(store)[-1], Kind.WINDOW) == {1}

    def test_one_state_for_each_checkpoint_without_its_padding(self, start, store):
        engine = start(layers=layouts.recurrent, blocks=64, max_num_batched_tokens=64)
        engine.turn(tokens(12 * BLOCK + 3), reply=20)
        stored = manifests(store)
        assert [manifest.num_tokens for manifest in stored] == [176, 192, 195, 214]
        assert [pages_of(engine, manifest, Kind.RECURRENT) for manifest in stored] == [{1}] * 4
        state_bytes = (3 * 64 + 2 * 24 * 32) * 4
        assert engine.status["saved_bytes"] == 4 * 2 * state_bytes + 15 * LAYER_PAGE_BYTES

    def test_restore_copies_only_what_the_gpu_lacks(self, start):
        engine = start(layers=layouts.recurrent, blocks=64)
        request = engine.turn(tokens(EDGE + 3))
        assert engine.resumed_at(engine.turn([*request.all_token_ids, 1])) == EDGE + 6
        assert loaded_pages(engine) == 3  # the tail and two states

    def test_old_states_are_evicted_before_the_conversation(self, start, store):
        settings, options = {"store_size": "1MiB"}, {"layers": layouts.recurrent, "blocks": 64}
        engine = start(settings, max_model_len=1024, **options)
        prompt = first = engine.stored_turn(tokens(20))  # its prompt's end is kept for a follow-up
        for _ in range(24):
            prompt = engine.stored_turn(prompt + tokens(15))
        status = engine.status
        assert status["saved_bytes"] > 1.5 * 2**20
        assert status["saves"]["store_full"] == 0
        assert sum(file.stat().st_size for file in store.glob("pages/*.data")) < 2**20
        assert engine.resumed_at(engine.turn(prompt)) == len(prompt) - 6
        assert not any(engine.status["recomputed"].values())
        engine.clear_gpu()
        assert engine.resumed_at(engine.turn(first)) == 20


class TestBranches:
    SYSTEM = tokens(EDGE + 5, seed=100)

    @each([layouts.window, layouts.chunked, *layouts.WITH_STATE])
    def test_agents_start_warm_once_two_have_shared_a_system_prompt(self, start, layers):
        engine = start(layers=layers, blocks=64, max_model_len=512)
        # With no attention pages to go by, prompts are compared every 128 tokens.
        shared_tokens = 128 if layers is layouts.only_recurrent else 7 * BLOCK
        starts = []
        for agent in range(4):
            prompt = tokens(shared_tokens + 5, seed=100) + tokens(150, seed=agent)
            starts.append(engine.resumed_at(engine.turn(prompt)))
            engine.clear_gpu()
        assert starts == [0, 0, shared_tokens, shared_tokens]

    @each([layouts.window, layouts.recurrent])
    def test_branch_that_only_the_gpu_knows_of(self, start, layers):
        engine = start(layers=layers, blocks=96)
        for agent in range(3):
            engine.add(self.SYSTEM + tokens(100, seed=agent))
        engine.drain()
        engine.clear_gpu()
        assert engine.resumed_at(engine.turn(self.SYSTEM + tokens(100, seed=9))) == EDGE

    @each([layouts.window, layouts.only_window, *layouts.WITH_STATE])
    def test_retry_and_a_rewritten_end_of_the_prompt(self, start, layers):
        engine = start(layers=layers, blocks=48)
        prompt = tokens(EDGE + 9)
        engine.stored_turn(prompt, reply=60)
        retried = engine.resumed_at(engine.turn(prompt, reply=1))
        assert retried == (EDGE if layers in layouts.WITH_STATE else EDGE + 8)
        engine.clear_gpu()
        assert engine.resumed_at(engine.turn(prompt[:-3] + tokens(40, seed=1))) == EDGE

    @each([layouts.window, layouts.recurrent])
    def test_branch_inside_a_long_reply_resumes_at_the_prompts_end(self, start, layers):
        engine = start(layers=layers, blocks=48)
        history = engine.stored_turn(tokens(37), reply=150)
        assert engine.resumed_at(engine.turn(history[:110] + tokens(9, seed=1))) == 37


@each([layouts.recurrent, layouts.ring])
def test_damaged_state_falls_back_to_the_checkpoint_before(start, store, layers):
    engine = start({"host_mode": "buffer"}, layers=layers, blocks=48)
    prompt = engine.stored_turn(tokens(EDGE + 3))
    groups = zip(engine.status["layout"]["groups"], manifests(store)[-1].groups, strict=True)
    page = next(stored for group, stored in groups if group["kind"] != Kind.FULL).ranks[0][0]
    (file,) = store.glob(f"pages/*{page.object_id.hex()}*")
    file.write_bytes(bytes(page.object_bytes))
    assert engine.resumed_at(engine.turn(prompt)) == EDGE + 3
    assert engine.status["recomputed"]["damaged_page"] == 3


def test_recurrent_prompt_with_no_slot_keeps_its_last_edge(start, store):
    engine = start(layers=layouts.recurrent, blocks=48)
    slots, engine.side.bridge.saves._free_slots = engine.side.bridge.saves._free_slots, []
    engine.turn(tokens(EDGE + 3))
    engine.side.bridge.saves._free_slots = slots
    assert [manifest.num_tokens for manifest in manifests(store)] == [EDGE, EDGE + 6]
    assert engine.status["saves"]["backlog_full"] == 1


def test_gpu_hit_inside_a_block_that_beats_the_checkpoint_is_no_loss(start, log):
    engine = start(layers=layouts.recurrent, blocks=48, prefix_match_unit=4)
    engine.turn(tokens(EDGE + 2), reply=1)
    prompt, unsaved = tokens(EDGE + 14), {"kv_transfer_params": {"kvresume": {"save": False}}}
    assert engine.resumed_at(engine.turn(prompt, sampling={"extra_args": unsaved})) == EDGE + 2
    request = engine.turn(prompt)
    assert (engine.resumed_at(request), engine.restored[request.request_id]) == (EDGE + 12, 0)
    assert log.warnings() == []
    assert engine.status["tokens"]["gpu"] == EDGE + EDGE + 12


def test_repeated_lookup_keeps_a_checkpoint_that_newer_ones_hide(start, monkeypatch):
    engine = start(layers=layouts.window, blocks=48)
    prompt = engine.stored_turn(tokens(40)) + tokens(60, seed=1)
    prefixes = engine.side.storage.namespace.prefixes_of(
        Prompt(engine.side.storage.namespace.key, prompt)
    )
    look_up = partial(engine.directory.lookup, -1, prefixes, Claim(-1, 0), len(prompt) - 1)
    known, _ = look_up()
    engine.stored_turn(prompt[:80], reply=1)
    monkeypatch.setattr(directory, "MAX_CANDIDATES", 1)
    monkeypatch.setattr(Checkpoint, "is_whole", lambda *_: False)  # it lacks part of a window
    assert look_up()[0] is None
    assert look_up(known)[0] is known
    assert known.num_tokens == 43
    engine.directory.release(-1)
