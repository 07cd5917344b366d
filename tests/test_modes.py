"""Engine modes on hybrid layouts: ranks, asynchronous scheduling, drafts and preemption."""

import pytest

from kvresume.connectors.lmcache.backend import StoreError
from kvresume.tools.launch import free_port
from tests.rig import layouts
from tests.rig.config import BLOCK, write_model
from tests.rig.engine import tokens
from tests.rig.faults import raises
from tests.test_checkpoints import manifests
from tests.test_compatibility import parallel
from tests.test_layouts import EDGE, each


class TestRanks:
    @each([layouts.window, layouts.recurrent])
    @pytest.mark.parametrize("asynchronous", [False, True])
    def test_tensor_and_pipeline_ranks_each_get_their_own_pages(self, start, layers, asynchronous):
        options = {"ranks": 2, "stages": 2, "asynchronous": asynchronous, "blocks": 48}
        engine = start({"host_memory": "32MiB"}, layers=layers, **options)
        assert any(0 in rank for rank in engine.directory._layout.page_bytes)
        # A deep pipeline may have run the reply's last token too.
        assert engine.resumed_at(engine.turn(engine.stored_turn(tokens(EDGE + 3)))) >= EDGE + 6

    def test_nothing_is_published_until_every_stage_has_stored_it(self, start, store):
        engine = start(layers=layouts.recurrent, stages=2, blocks=48)
        engine.turn(tokens(5, seed=1), reply=1)
        gate = engine.gate(engine.transfers(1).saver.store, "write")
        request = engine.add(tokens(2 * BLOCK), reply=1)
        engine.step(20)
        assert request.is_finished()
        assert [manifest.num_tokens for manifest in manifests(store)] == [5]
        gate.open()
        engine.drain()
        assert [manifest.num_tokens for manifest in manifests(store)] == [5, BLOCK, 2 * BLOCK]

    def test_stage_that_fails_to_write_spoils_the_checkpoint_for_all(self, start, store):
        engine = start(layers=layouts.recurrent, stages=2, blocks=48)
        engine.step()
        engine.transfers(1).saver.store.write = raises(StoreError("injected"))
        assert engine.resumed_at(engine.turn(engine.stored_turn(tokens(EDGE + 3)))) == 0
        engine.drain()
        assert manifests(store) == list(store.glob("pages/*.data")) == []

    def test_data_parallel_engines_share_checkpoints_and_not_a_port(self, start):
        port = free_port()
        engines = [
            start(
                {"status_port": status_port},
                layers=layouts.recurrent,
                edit=parallel(data_parallel_index=index),
            )
            for index, status_port in [(0, "off"), (3, port - 3)]
        ]
        assert engines[1].connector.status_server.url == f"http://127.0.0.1:{port}"
        prompt = engines[0].stored_turn(tokens(EDGE + 3))
        assert engines[1].resumed_at(engines[1].turn(prompt)) == EDGE + 6


@each([layouts.recurrent, layouts.ring, layouts.mixture])
class TestAsynchronousEnds:
    """The step after the last one has already run, and has changed the state."""

    def test_reply_ended_by_its_stop_token(self, start, store, layers):
        engine = start(layers=layers, blocks=48, asynchronous=True)
        for end in (EDGE - 1, EDGE, EDGE + 1):
            prompt = tokens(end - 5, seed=end)
            unsaved = {"extra_args": {"kv_transfer_params": {"kvresume": {"save": False}}}}
            stop = engine.turn(prompt, reply=5, sampling=unsaved).all_token_ids[-1]
            request = engine.add(prompt, reply=30, sampling={"stop_token_ids": [stop]})
            engine.drain()
            ran_to = engine.resumed_at(request) + engine.model.computed[request.request_id]
            assert request.num_tokens == ran_to == end
            assert manifests(store)[-1].num_tokens == end
            engine.clear_gpu()
            assert engine.resumed_at(engine.turn([*request.all_token_ids, 1, 2])) == end
            engine.clear_gpu()
            without_stop = [*request.all_token_ids[:-1], 1, 2]
            assert engine.resumed_at(engine.turn(without_stop)) == len(prompt)

    @pytest.mark.parametrize(("in_flight", "stored"), [(1, True), (2, False)])
    def test_reply_ended_by_a_stop_string(self, start, store, layers, in_flight, stored):
        """That is an abort. With two steps in flight, the second ran on a token not yet known."""
        engine = start(layers=layers, blocks=48, asynchronous=True)
        request = engine.add(tokens(EDGE + 1), reply=30)
        engine.run_until(lambda: request.num_output_tokens == 5)
        if in_flight == 2:
            engine.dispatch()
        assert request.num_in_flight_tokens == in_flight
        engine.abort(request)
        engine.drain()
        engine.clear_gpu()
        resumed = engine.resumed_at(engine.turn([*request.all_token_ids, 1, 2]))
        assert resumed == (EDGE + 6 if stored else EDGE + 1)


@pytest.mark.parametrize("asynchronous", [False, True])
class TestDrafts:
    @each([layouts.full, layouts.window, layouts.sparse])
    def test_attention_resumes_at_the_exact_token(self, start, layers, asynchronous):
        engine = start(layers=layers, blocks=48, drafts=3, asynchronous=asynchronous)
        for reply in range(9, 13):
            prompt = engine.stored_turn(tokens(EDGE - 9, seed=reply), reply=reply)
            assert engine.resumed_at(engine.turn(prompt)) == EDGE - 10 + reply
        assert engine.model.rejected_drafts > 0 < engine.model.accepted_drafts

    @each([layouts.recurrent, layouts.exporting, layouts.ring, layouts.mixture])
    def test_states_resume_at_the_prompts_end(self, start, log, layers, asynchronous):
        engine = start(layers=layers, blocks=64, drafts=3, asynchronous=asynchronous)
        for end in range(EDGE - 2, EDGE + 3):
            prompt = engine.stored_turn(tokens(end, seed=end), reply=9)[:end] + tokens(9, seed=1)
            request = engine.turn(prompt)
            assert engine.resumed_at(request) == engine.restored[request.request_id] == end
        layout = engine.status["layout"]
        assert (layout["exact"], layout["exact_prompts"]) == (False, True)
        assert len(log.lines("only at block edges")) == 1

    @each([layouts.recurrent, layouts.exporting, layouts.ring, layouts.mixture])
    def test_states_resume_at_the_replys_last_edge(self, start, layers, asynchronous):
        engine = start(layers=layers, blocks=64, drafts=3, asynchronous=asynchronous)
        for reply in range(26, 45, 3):
            request = engine.turn(engine.stored_turn(tokens(EDGE + 5, seed=reply), reply=reply))
            edge = (EDGE + 4 + reply) // BLOCK * BLOCK
            assert engine.resumed_at(request) == engine.restored[request.request_id] == edge
        assert engine.model.rejected_drafts > 0 < engine.model.accepted_drafts

    def test_prompt_whose_last_step_runs_drafts_has_no_checkpoint_there(self, start, asynchronous):
        """vLLM pads a first step of one token with drafts."""
        engine = start(layers=layouts.recurrent, blocks=64, drafts=3, asynchronous=asynchronous)
        prompt = [*engine.stored_turn(tokens(EDGE + 5), reply=1)[: EDGE + 5], 1]
        engine.stored_turn(prompt)
        assert engine.resumed_at(engine.turn([*prompt, 2, 3])) == EDGE + 5


def test_tail_is_captured_after_the_drafter_has_written_it(start):
    engine = start(drafts=2)
    worker, late = engine.workers[0], engine.model.layers[-1].cache
    get_results, written = worker.get_transfer_results, late.clone()

    def before_the_drafter(*arguments):
        written.copy_(late)
        late.zero_()
        results = get_results(*arguments)
        late.copy_(written)
        return results

    worker.get_transfer_results = before_the_drafter
    prompt = engine.stored_turn(tokens(10))[:10]
    worker.get_transfer_results = get_results
    assert engine.resumed_at(engine.turn([*prompt, 1, 2])) == 10


def test_other_drafter_weights_miss(start, tmp_path):
    def drafting_with(weights):
        folder = write_model(tmp_path / weights, weights.encode())
        drafter = {"method": "draft_model", "model": str(folder), "num_speculative_tokens": 2}
        return start(drafts=2, speculative_config=drafter)

    prompt = drafting_with("first").stored_turn(tokens(40))
    for weights, expected in [("second", 0), ("first", 43)]:
        engine = drafting_with(weights)
        assert engine.resumed_at(engine.turn(prompt)) == expected


@each([layouts.window, layouts.recurrent, layouts.mixture])
@pytest.mark.parametrize("asynchronous", [False, True])
def test_preempted_request_resumes_from_its_checkpoint(start, layers, asynchronous):
    engine = start(layers=layers, blocks=48, asynchronous=asynchronous)
    request = engine.add(tokens(EDGE + 3), reply=100)
    engine.run_until(lambda: request.num_output_tokens == 10)
    frees = []
    while not request.num_preemptions:
        frees.append(engine.hog(engine.pool.get_num_free_blocks()))
        engine.step()
    for free in frees:
        free()
    engine.clear_gpu()
    engine.run_until(request.is_finished)
    assert engine.model.starts[request.request_id] == [0, EDGE + 3]
