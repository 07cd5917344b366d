"""Windows that vLLM fills only in part: DeepSeek V4.1's replayed one, and a DFlash drafter's.

The rig's model writes only the rows that those models write, and checks each byte that it reads.
"""

import pytest

from kvresume.bridge.layout import Kind
from kvresume.connectors.vllm import replay
from kvresume.connectors.vllm.compat import RELEASE
from tests.rig import layouts
from tests.rig.config import BLOCK, write_model
from tests.rig.engine import tokens
from tests.rig.layouts import WINDOW
from tests.rig.other import OtherLoad
from tests.rig.talk import hinted
from tests.test_checkpoints import loaded_pages, manifests
from tests.test_layouts import each, pages_of

EDGE = 10 * BLOCK
UNSAVED = {"sampling": hinted({"save": False})}
needs_0_36 = pytest.mark.skipif(RELEASE < (0, 36), reason="vLLM has this from 0.36")


def resumed(engine, request):
    """The first token that the model ran, and how many tokens were loaded."""
    return engine.resumed_at(request), engine.restored[request.request_id]


def wait_for_room(engine, prompt):
    """Frees blocks one by one until the request runs, and returns it with how many it took."""
    frees = [engine.hog(1) for _ in range(engine.pool.get_num_free_blocks())]
    request, num_freed = engine.add(prompt, reply=1), 0
    engine.step(4)
    while engine.status["waiting"]:
        frees.pop()()
        num_freed += 1
        engine.step(4)
    engine.run_until(request.is_finished)
    for free in frees:
        free()
    assert (engine.status["engine_refusals"], request.num_preemptions) == (0, 0)
    return request, num_freed


@each(layouts.REPLAYED)
class TestReplayedWindow:
    @pytest.mark.parametrize("asynchronous", [False, True])
    def test_resumes_exactly_but_at_an_edge(self, start, log, layers, asynchronous):
        engine = start({"host_mode": "buffer"}, layers=layers, blocks=48, asynchronous=asynchronous)
        for end in (EDGE - 1, EDGE, EDGE + 1):
            in_reply = engine.stored_turn(tokens(end - 3, seed=end))
            in_prompt = engine.stored_turn(tokens(end, seed=-end - 1000))[:end] + tokens(30, seed=1)
            for prompt in (in_reply, in_prompt):
                assert resumed(engine, engine.turn(prompt)) == (end - WINDOW * (end == EDGE), end)
                engine.clear_gpu()
        assert engine.status["tokens"]["host"] == 0
        assert log.warnings() == []

    @pytest.mark.parametrize("chunk_tokens", [24, 64])
    def test_conversation_in_chunks_survives_a_restart(self, start, layers, chunk_tokens):
        options = {"layers": layers, "blocks": 48, "max_model_len": 512, "max_num_seqs": 4}
        engine = start(max_num_batched_tokens=chunk_tokens, **options)
        prompt = engine.stored_turn(tokens(150))
        for added in (3, 130, 0):
            stored_tokens = len(prompt) - 6
            request = engine.turn(prompt + tokens(added, seed=added), reply=7)
            assert resumed(engine, request) == (stored_tokens, stored_tokens)
            prompt = [*request.all_token_ids, *tokens(5)]
            engine.clear_gpu()
        engine.close()
        engine = start(**options)
        assert engine.resumed_at(engine.turn(prompt)) == len(prompt) - 6

    def test_gpu_hit_lacks_the_window_so_all_of_it_is_loaded(self, start, layers):
        engine = start(layers=layers, blocks=48)
        request = engine.turn(tokens(EDGE + 3))
        assert resumed(engine, engine.turn([*request.all_token_ids, 1])) == (EDGE + 6, 6)
        assert loaded_pages(engine) == 1 + 4 + (layers is layouts.replayed_with_ring)

    def test_checkpoint_after_a_replayed_gpu_hit(self, start, layers):
        engine = start(layers=layers, blocks=48)
        engine.turn(tokens(EDGE + 1), **UNSAVED)
        request = engine.turn(tokens(EDGE) + tokens(2, seed=1), reply=1)
        assert resumed(engine, request) == (EDGE - WINDOW, 0)
        engine.clear_gpu()
        assert resumed(engine, engine.turn(request.all_token_ids[:])) == (EDGE + 2, EDGE + 2)

    def test_retry_and_shared_prompt_replay_from_an_edge(self, start, layers):
        engine = start(layers=layers, blocks=64, max_model_len=512)
        prompts = [tokens(EDGE + 5, seed=100) + tokens(150, seed=agent) for agent in (0, 1, 2, 2)]
        results = []
        for prompt in prompts:
            results.append(resumed(engine, engine.turn(prompt)))
            engine.clear_gpu()
        last_edge = (EDGE + 155) // BLOCK * BLOCK
        assert results == [(0, 0), (0, 0), (EDGE - WINDOW, EDGE), (last_edge - WINDOW, last_edge)]

    def test_edge_that_vllm_would_replay_whole_is_not_stored(self, start, store, log, layers):
        engine = start(layers=layers, blocks=48)
        prompt = tokens(2 * BLOCK + 3)
        engine.stored_turn(prompt, reply=1)
        assert [manifest.num_tokens for manifest in manifests(store)] == [len(prompt)]
        assert resumed(engine, engine.turn([*prompt, 1])) == (len(prompt), len(prompt))
        assert log.warnings() == []

    def test_no_checkpoint_shares_a_window(self, start, store, layers):
        """Nor could it: the first prompt wrote none of the rows before its own last window."""
        engine = start(layers=layers, blocks=48)
        engine.stored_turn(tokens(EDGE + 14), reply=1)
        prompt = engine.stored_turn(tokens(EDGE) + tokens(8, seed=1), reply=1)
        assert pages_of(engine, manifests(store)[-1], Kind.REPLAYED) == {3}
        assert resumed(engine, engine.turn(prompt)) == (EDGE + 8, EDGE + 8)

    @pytest.mark.parametrize(("chunks", "resumed_at"), [(2, 0), (4, 200)])
    def test_abort_in_a_prompt_is_stored_only_near_its_end(self, start, layers, chunks, resumed_at):
        assert self.after_abort(start, layers, chunks) == resumed_at

    def test_storing_an_early_abort_would_be_caught(self, start, layers, monkeypatch):
        monkeypatch.setattr(replay, "lacks_window", lambda *_: False)
        with pytest.raises(AssertionError, match=r"read wrong KV|unwritten KV"):
            self.after_abort(start, layers, chunks=2)

    @staticmethod
    def after_abort(start, layers, chunks):
        engine = start(layers=layers, blocks=48, max_num_batched_tokens=50, max_num_seqs=4)
        engine.saved_pages.checks_tokens = False
        request = engine.add(tokens(230))
        engine.run_until(lambda: request.num_computed_tokens == chunks * 50)
        engine.abort(request)
        engine.drain()
        engine.clear_gpu()
        return engine.resumed_at(engine.turn(tokens(chunks * 50 + 2)))

    def test_claiming_the_window_at_an_edge_would_be_caught(self, start, layers, monkeypatch):
        engine = start(layers=layers, blocks=48)
        prompt = engine.stored_turn(tokens(EDGE - 3))
        engine.saved_pages.checks_tokens = False
        monkeypatch.setattr(replay, "loaded_groups", lambda layout, _: range(len(layout.groups)))
        with pytest.raises(AssertionError, match="read wrong KV"):
            engine.turn(prompt)

    def test_damaged_window_falls_back_to_the_checkpoint_before(self, start, store, layers):
        engine = start({"host_mode": "buffer"}, layers=layers, blocks=48)
        prompt = engine.stored_turn(tokens(EDGE + 3))
        groups = zip(engine.status["layout"]["groups"], manifests(store)[-1].groups, strict=True)
        page = next(stored for group, stored in groups if group["kind"] == "replayed").ranks[0][0]
        (file,) = store.glob(f"pages/*{page.object_id.hex()}*")
        file.write_bytes(bytes(page.object_bytes))
        assert resumed(engine, engine.turn(prompt)) == (EDGE + 3, EDGE + 3)

    def test_restore_waits_for_just_the_blocks_that_it_takes(self, start, layers):
        engine = start(layers=layers, blocks=48)
        request, num_blocks = wait_for_room(engine, engine.stored_turn(tokens(EDGE + 3)))
        assert resumed(engine, request) == (EDGE + 6, EDGE + 6)
        assert num_blocks == 11 + 4 + (layers is layouts.replayed_with_ring)

    def test_gpu_hit_that_vllm_drops_saves_no_blocks(self, start, layers):
        engine = start(layers=layers, blocks=48)
        engine.turn(tokens(2 * BLOCK + 1), **UNSAVED)
        shared = [block for block in engine.pool.blocks if block.block_hash]
        engine.pool.touch(shared)  # as a running request would
        request, num_blocks = wait_for_room(engine, tokens(3 * BLOCK))
        engine.pool.free_blocks(shared)
        assert (len(shared), engine.resumed_at(request)) == (2, 0)
        assert num_blocks == 3 + 3 + (layers is layouts.replayed_with_ring)

    def test_with_drafts_it_resumes_at_an_edge_or_later(self, start, layers):
        engine = start(layers=layers, blocks=48, drafts=2)
        request = engine.turn(engine.stored_turn(tokens(EDGE + 3), reply=20))
        assert engine.restored[request.request_id] >= EDGE
        assert engine.resumed_at(request) >= EDGE - WINDOW

    def test_window_that_another_connector_loaded_is_not_stored(self, start, store, layers):
        engine = start(layers=layers, blocks=48, other_index=0)
        engine.other.claim = lambda request: OtherLoad(EDGE)
        request = engine.turn(tokens(EDGE + 3), reply=1)
        assert (engine.resumed_at(request), manifests(store)) == (EDGE, [])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        pytest.param({"layers": layouts.rebuilt}, "neither caches nor replays", marks=needs_0_36),
        ({"layers": layouts.replayed_with_ring, "drafts": 3}, "the others' sizes divide"),
    ],
)
def test_replay_that_we_cannot_follow_turns_checkpoints_off(start, options, cause):
    engine = start(blocks=48, **options)
    assert cause in engine.status["off_reason"]
    assert engine.resumed_at(engine.turn(engine.stored_turn(tokens(EDGE)))) == 0


@needs_0_36
class TestDFlash:
    @pytest.fixture
    def drafted(self, start, tmp_path):
        """Starts engines with vLLM's own DFlash config, which also reserves slots for drafts."""
        drafter = {"architectures": ["DFlashDraftModel"], "model_type": "qwen3", "head_dim": 32}
        folder = write_model(tmp_path / "drafter", **drafter)
        drafting = {"method": "dflash", "model": str(folder), "num_speculative_tokens": 3}
        defaults = {"layers": layouts.dflash, "blocks": 64, "max_model_len": 512, "drafts": 3}

        def drafted(**options):
            engine = start(speculative_config=dict(drafting), **defaults | options)
            assert engine.scheduler.num_lookahead_tokens > 0
            return engine

        return drafted

    @pytest.mark.parametrize("asynchronous", [False, True])
    @pytest.mark.parametrize("chunk_tokens", [96, 512])
    def test_resumes_at_the_exact_token(self, drafted, log, asynchronous, chunk_tokens):
        options = {"max_num_batched_tokens": chunk_tokens, "max_num_seqs": 4}
        engine = drafted(asynchronous=asynchronous, **options)
        for end in (EDGE - 1, EDGE, EDGE + 1):
            in_reply = engine.stored_turn(tokens(end - 11, seed=end), reply=12)
            in_prompt = engine.stored_turn(tokens(end, seed=-end - 1000))[:end] + tokens(150, 1)
            for prompt in (in_reply, in_prompt):
                assert resumed(engine, engine.turn(prompt)) == (end, end)
                engine.clear_gpu()
        assert engine.model.accepted_drafts
        assert engine.model.rejected_drafts
        assert log.warnings() == []

    @pytest.mark.parametrize("added_tokens", [1, 20, 200])
    def test_gpu_hit_with_null_blocks_in_the_window(self, drafted, added_tokens):
        engine = drafted()
        prompt = engine.turn(tokens(EDGE + 3)).all_token_ids[:] + tokens(added_tokens, seed=1)
        request = engine.turn(prompt)
        assert engine.resumed_at(request) == EDGE + 6
        assert 0 < engine.restored[request.request_id] < 3 * BLOCK
        engine.clear_gpu()
        end = request.num_tokens - 1
        assert resumed(engine, engine.turn([*request.all_token_ids, 1])) == (end, end)

    def test_branch_inside_a_chunk_has_no_window_to_store(self, drafted, store):
        engine = drafted()
        for agent in range(3):
            prompt = tokens(EDGE + 5, seed=100) + tokens(150, seed=agent)
            assert resumed(engine, engine.turn(prompt, reply=1)) == (0, 0)
            engine.clear_gpu()
        assert {manifest.num_tokens for manifest in manifests(store)} == {EDGE + 155}

    def test_restore_waits_for_two_tails_and_not_a_whole_chunk(self, drafted):
        engine = drafted()
        prompt = engine.stored_turn(tokens(EDGE + 3)) + tokens(200, seed=1)
        request, num_blocks = wait_for_room(engine, prompt)
        assert resumed(engine, request) == (EDGE + 6, EDGE + 6)
        tails = engine.manager.coordinator.single_type_managers[1].max_admission_blocks_per_request
        assert (num_blocks, tails) == (24 + 8, 8)

    def test_on_a_recurrent_model(self, drafted):
        engine = drafted(layers=layouts.recurrent_dflash)
        request = engine.turn(engine.stored_turn(tokens(EDGE + 9)))
        assert engine.resumed_at(request) == engine.restored[request.request_id] >= EDGE - BLOCK
