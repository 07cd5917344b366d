"""Waiting for admission, on vLLM's real scheduler with an injected clock."""

from functools import partial

import pytest
from vllm.v1.request import RequestStatus

from kvresume.bridge.admission import decision
from kvresume.bridge.messages import Load
from kvresume.bridge.restore import State
from kvresume.connectors.directory import chains
from tests.rig.config import BLOCK
from tests.rig.engine import tokens
from tests.rig.faults import raises

STORED = 103
"""The tokens that ``waiter`` can restore. Its prompt takes 7 blocks."""


def waiter(engine, free_blocks=3):
    """A request that waits for room, and the call that makes it."""
    prompt = engine.stored_turn(tokens(100))
    make_room = engine.hog(16 - free_blocks)
    request = engine.add(prompt)
    engine.step()
    assert [entry["request_id"] for entry in engine.status["waiting"]] == [request.request_id]
    return request, make_room


def state(engine, request):
    return engine.side.bridge.restores.queued[request.request_id].state


def selected(engine, request):
    return engine.side.bridge.restores.queued[request.request_id].checkpoint


class TestWaitsInsteadOfRecomputing:
    @pytest.mark.parametrize("asynchronous", [False, True])
    def test_restore_keeps_its_manifest_and_waits(self, start, log, asynchronous):
        # Without the whole-prompt check vLLM would start recomputing in the blocks that are free.
        engine = start(
            asynchronous=asynchronous,
            scheduler_reserve_full_isl=False,
            long_prefill_token_threshold=BLOCK,
        )
        request, make_room = waiter(engine)
        answer = selected(engine, request)
        engine.step(20)
        assert engine.model.computed[request.request_id] == 0
        assert selected(engine, request) is answer
        make_room()
        engine.drain()
        assert engine.cached(request) == STORED
        assert not log.lines("admitted without the restore")

    def test_restore_that_could_not_fit_an_empty_pool_is_given_up(self, start, log):
        large = start()
        prompt = large.stored_turn(tokens(100))
        large.close()
        engine = start(blocks=6, scheduler_reserve_full_isl=False, max_num_batched_tokens=64)
        request = engine.add(prompt)
        engine.step()
        assert request.status == RequestStatus.RUNNING
        assert len(log.warnings("admitted without the restore: larger_than_pool")) == 1
        assert engine.status["recomputed"]["larger_than_pool"] == STORED

    def test_checkpoint_is_not_evicted_under_its_waiter(self, start):
        engine = start({"store_size": "1MiB"})
        request, make_room = waiter(engine)
        for seed in range(1, 36):
            engine.turn(tokens(40, seed))
        assert engine.status["saved_bytes"] > 2 * 2**20
        make_room()
        engine.drain()
        assert engine.cached(request) == STORED

    def test_small_requests_pass_a_large_waiter_until_max_wait(self, start, log):
        engine = start({"max_wait": 20})
        request, make_room = waiter(engine)
        engine.step(seconds=19)
        engine.turn(tokens(20, seed=1))
        engine.step(seconds=1)
        late = engine.add(tokens(20, seed=2))
        engine.step(10)
        assert late.num_computed_tokens == 0
        assert log.lines(f"request {request.request_id!r} goes first, as it is past max_wait")
        make_room()
        engine.drain()
        assert engine.cached(request) == STORED
        assert late.is_finished()


class TestReservation:
    def test_covers_the_rest_of_the_prompt(self, start):
        """Both loads would fit, but then neither prompt could finish."""
        engine = start()
        prompts = [engine.stored_turn(tokens(60, seed)) + tokens(100) for seed in (1, 2)]
        gate = engine.gate(engine.transfers().loader._lane, "load")
        first, second = (engine.add(prompt) for prompt in prompts)
        engine.step()
        assert (state(engine, first), state(engine, second)) == (State.COPYING, State.WAITING)
        gate.open()
        engine.drain()
        assert (engine.cached(first), engine.cached(second)) == (63, 63)

    def test_keeps_cold_requests_out_until_the_request_runs(self, start):
        engine = start()
        restoring = engine.add(engine.stored_turn(tokens(60)) + tokens(100))
        gate = engine.gate(engine.transfers().loader._lane, "load")
        engine.step()
        too_large, small = engine.add(tokens(6 * BLOCK, seed=1)), engine.add(tokens(40, seed=2))
        engine.run_until(small.is_finished, limit=10)
        assert engine.pool.get_num_free_blocks() >= 6
        assert too_large.num_computed_tokens == 0
        gate.open()
        ledger = engine.side.ledger
        engine.run_until(lambda: state(engine, restoring) is State.READY)
        assert ledger.external_boundary_admission_ready(restoring.request_id)
        engine.step()
        assert restoring.status == RequestStatus.RUNNING
        assert not ledger.external_boundary_admission_ready(restoring.request_id)
        engine.drain()
        assert restoring.num_preemptions == too_large.num_preemptions == 0

    def test_leaves_a_chunked_prefill_its_blocks(self, start):
        engine = start(long_prefill_token_threshold=BLOCK)
        prompt = engine.stored_turn(tokens(100))
        engine.add(tokens(12 * BLOCK - 8, seed=1))
        request = engine.add(prompt)
        engine.step()
        assert engine.pool.get_num_free_blocks() == 15
        assert engine.status["waiting"][0]["detail"] == "4 blocks free, 7 needed"
        engine.drain()
        assert engine.cached(request) == STORED

    def test_counts_no_block_that_a_running_request_shares(self, start):
        engine = start(blocks=9)
        first = engine.turn(tokens(100))
        sibling = engine.add([*tokens(100)[: 6 * BLOCK], 1], reply=12)
        request = engine.turn([*first.all_token_ids, 2])
        assert engine.cached(request) == STORED
        assert engine.status["waits"] == 0
        assert sibling.num_preemptions == 0

    def test_off_leaves_waiting_to_vllm(self, start):
        engine = start({"admission": "off"})
        request, make_room = waiter(engine)
        engine.step(5)
        assert (engine.status["reservations"], engine.status["waits"]) == (False, 1)
        make_room()
        engine.drain()
        assert engine.cached(request) == STORED

    def test_shadow_counts_but_does_not_enforce(self, start):
        engine = start({"admission": "shadow"})
        restoring = engine.add(engine.stored_turn(tokens(60)) + tokens(100))
        cold = engine.add(tokens(6 * BLOCK, seed=1))
        gate = engine.gate(engine.transfers().loader._lane, "load")
        engine.step()
        assert state(engine, restoring) is State.COPYING
        assert cold.status == RequestStatus.RUNNING  # in the blocks that would have been reserved
        gate.open()
        engine.drain()
        assert (engine.status["decisions"]["wait"], engine.status["waits"]) == (1, 0)


class TestRevalidation:
    def test_waiter_is_confirmed_periodically(self, start, log):
        engine = start({"lookup_timeout": 1000})
        request, make_room = waiter(engine)
        engine.step(10, seconds=1)
        assert engine.status["revalidations"] == 3  # 2 s after each answer, which takes a step
        engine.directory.drop(selected(engine, request).id)
        engine.step(5, seconds=1)
        assert selected(engine, request).num_tokens == 100  # found while it still waited
        make_room()
        engine.drain()
        assert engine.cached(request) == 100
        assert len(log.warnings("admitted without the restore: checkpoint_gone")) == 1

    def test_waiter_is_confirmed_before_it_reserves(self, start):
        engine = start()
        request, make_room = waiter(engine)
        engine.directory.drop(selected(engine, request).chain[0].id)
        make_room()
        engine.drain()
        assert not any(isinstance(job, Load) for job in engine.jobs)
        assert engine.status["recomputed"]["checkpoint_gone"] == STORED

    @staticmethod
    def behind_an_ended_request(engine, *, is_dropped=False):
        prompt = engine.stored_turn(tokens(100))
        running = engine.add(tokens(11 * BLOCK, seed=1), reply=8)
        engine.step(2)
        request = engine.add(prompt)
        engine.step(2)
        assert state(engine, request) is State.WAITING
        if is_dropped:
            engine.ask(partial(engine.directory.drop, selected(engine, request).chain[0].id))
        engine.run_until(running.is_finished)
        return request

    def test_waiter_is_confirmed_while_an_ended_requests_save_is_planned(self, start):
        engine = start()
        request = self.behind_an_ended_request(engine)
        engine.step()
        assert state(engine, request) in (State.COPYING, State.READY)
        assert engine.status["revalidations"] == 1

    def test_early_confirmation_finds_a_loss(self, start):
        engine = start()
        self.behind_an_ended_request(engine, is_dropped=True)
        engine.step()
        assert engine.status["decisions"]["revalidation"] == 1
        engine.drain()
        assert not any(isinstance(job, Load) for job in engine.jobs)
        assert engine.status["recomputed"]["checkpoint_gone"] == STORED

    def test_early_confirmation_does_not_last(self, start):
        engine = start()
        request, make_room = waiter(engine)
        engine.turn(tokens(5, seed=1), reply=1)
        assert engine.status["revalidations"] == 1
        engine.step(seconds=0.3)
        engine.ask(partial(engine.directory.drop, selected(engine, request).chain[0].id))
        make_room()
        engine.drain()
        assert not any(isinstance(job, Load) for job in engine.jobs)

    def test_early_confirmation_ends_when_another_request_finds_damage(self, start, store):
        engine = start({"host_mode": "buffer"})
        prompt = engine.stored_turn(tokens(100))
        for file in store.glob("pages/*.data"):
            file.write_bytes(bytes(file.stat().st_size))
        make_room = engine.hog(6)
        reading = engine.gate(engine.transfers().loader, "_sort")
        first, second = engine.add(prompt), engine.add(prompt)
        ending = engine.add(tokens(5, seed=1), reply=2)
        engine.run_until(ending.is_finished)
        engine.step()
        assert (state(engine, first), state(engine, second)) == (State.COPYING, State.WAITING)
        assert engine.status["revalidations"] == 1
        damaged = selected(engine, second).id
        reading.open()
        engine.scheduler.finish_requests(first.request_id, RequestStatus.FINISHED_ABORTED)
        engine.drain()
        make_room()
        loads = [job for job in engine.jobs if isinstance(job, Load)]
        assert [job.request_id for job in loads if job.segments[-1].manifest_id == damaged] == [
            first.request_id
        ]

    def test_room_stays_with_the_waiter_while_it_is_confirmed(self, start):
        engine = start()
        request, make_room = waiter(engine)
        newcomer = engine.add(tokens(12 * BLOCK, seed=1))
        make_room()
        engine.run_until(lambda: request.status == RequestStatus.RUNNING, limit=6)
        assert newcomer.num_computed_tokens == 0

    @pytest.mark.parametrize("local_tokens", [4 * BLOCK, 6 * BLOCK])
    def test_local_checkpoint_at_least_as_long_needs_no_directory(self, start, local_tokens):
        engine = start()
        prompt = tokens(14 * BLOCK)
        engine.stored_turn(prompt[: 4 * BLOCK], reply=1)
        make_room = engine.hog(6)
        request = engine.add(prompt)
        engine.step()
        assert state(engine, request) is State.WAITING
        # Another request puts the prefix on the GPU. vLLM sees it first, by its place in the queue.
        sibling = engine.add([*prompt[:local_tokens], 1], reply=1)
        engine.run_until(sibling.is_finished)
        engine.step()
        asked = engine.status["lookups"], engine.status["revalidations"]
        engine.step(10, seconds=4)
        make_room()
        engine.run_until(request.is_finished)
        assert (engine.status["lookups"], engine.status["revalidations"]) == asked
        assert engine.cached(request) == local_tokens
        assert engine.restored[request.request_id] == 0

    @pytest.mark.parametrize("ahead", ["prompt logprobs", "full run slots"])
    def test_local_checkpoint_counts_while_vllm_does_not_poll(self, start, ahead):
        engine = start(max_num_seqs=1)
        engine.turn(tokens(4 * BLOCK), reply=1)
        make_room = engine.hog(6)
        if ahead == "prompt logprobs":
            engine.add(tokens(180, seed=1), sampling={"prompt_logprobs": 1})
        else:
            engine.add(tokens(20, seed=1), reply=30)
        request = engine.add(tokens(4 * BLOCK + 9))
        engine.step(20, seconds=1)
        assert request.num_computed_tokens == 0
        assert engine.status["revalidations"] == engine.status["relookups"] == 0
        assert request.request_id not in str(engine.status["waiting"])
        make_room()

    def test_selection_serves_again_when_the_local_one_is_evicted(self, start):
        engine = start()
        prompt = tokens(14 * BLOCK)
        engine.turn(prompt[: 4 * BLOCK], reply=1)
        make_room = engine.hog(6)
        request = engine.add(prompt)
        engine.step(3, seconds=4)
        assert engine.status["revalidations"] == engine.status["relookups"] == 0
        engine.hog(10)()
        engine.scramble_free_blocks()
        engine.step(2)
        make_room()
        engine.drain()
        assert engine.restored[request.request_id] == 4 * BLOCK

    def test_silent_directory_is_not_mistaken_for_loss(self, start):
        engine = start()
        request, make_room = waiter(engine)
        engine.gate(engine.directory, "is_listed")
        make_room()
        engine.run_until(request.is_finished, limit=30, seconds=1)
        assert engine.cached(request) == STORED


class TestWaitReports:
    def test_logged_at_the_start_and_every_30_seconds(self, start, log):
        engine = start()
        request, make_room = waiter(engine)
        counts = []
        for _ in range(65):
            engine.step(seconds=1)
            counts.append(len(log.lines("waiting for GPU capacity: 3 blocks free, 7 needed")))
        assert counts == [1] * 29 + [2] * 30 + [3] * 6
        assert all(request.request_id in line for line in log.lines("waiting for"))
        assert engine.status["waits"] == 1
        assert engine.status["waiting"] == [
            {
                "request_id": request.request_id,
                "conversation": engine.side.bridge.requests[request.request_id].conversation.name,
                "for": "gpu_capacity",
                "awaits": "GPU blocks: it needs 7, and the pool has 3 free",
                "behind": None,
                "seconds": 65,
                "restore_tokens": STORED,
                "detail": "3 blocks free, 7 needed",
            }
        ]
        make_room()

    def test_wait_behind_a_request_that_ends_the_pass_is_reported(self, start, log):
        engine = start()
        prompt = engine.stored_turn(tokens(100))
        make_room = engine.hog(13)
        cold = engine.add(tokens(100, seed=1), sampling={"prompt_logprobs": 1})
        request = engine.add(prompt)
        engine.step(2)
        (line,) = log.lines(f"{request.request_id!r} waiting for GPU capacity: 3 blocks free, 7")
        assert f"request {cold.request_id!r} goes first, as vLLM can't skip it" in line
        assert len(engine.status["waiting"]) == 2
        make_room()
        engine.drain()
        assert engine.cached(request) == STORED

    def test_loaded_request_whose_blocks_went_to_running_replies_is_reported(self, start, log):
        engine = start()
        request = engine.add(engine.stored_turn(tokens(60)) + tokens(100))
        gate = engine.gate(engine.transfers().loader._lane, "load")
        engine.step()
        make_room = engine.hog(7)
        gate.open()
        engine.step(4)
        assert state(engine, request) is State.READY
        assert len(log.lines("waiting for GPU capacity: 5 blocks free, 7 needed (0 tokens")) == 1
        assert len(engine.status["waiting"]) == 1
        make_room()
        engine.step()
        assert (request.status, engine.status["waiting"]) == (RequestStatus.RUNNING, [])

    def test_wait_for_copies_says_so(self, start, log, monkeypatch):
        monkeypatch.setattr(decision, "MAX_COPIES", 2)
        engine = start()
        prompts = [engine.stored_turn(tokens(40, seed)) for seed in range(3)]
        gate = engine.gate(engine.transfers().loader._lane, "load")
        requests = [engine.add(prompt) for prompt in prompts]
        engine.step(3)
        assert (
            len(log.lines("waiting for copies: 2 in flight")) == len(log.lines("waiting for")) == 1
        )
        assert [entry["for"] for entry in engine.status["waiting"]] == ["copies"]
        gate.open()
        engine.drain()
        assert [engine.cached(request) for request in requests] == [43] * 3

    @pytest.mark.parametrize("exit_path", ["restore", "abort", "gone", "reset", "failed load"])
    def test_waiter_entry_is_cleared(self, start, exit_path):
        engine = start()
        request, make_room = waiter(engine)
        make_room()
        if exit_path == "abort":
            engine.abort(request)
        elif exit_path == "gone":
            engine.directory.drop(selected(engine, request).chain[0].id)
        elif exit_path == "reset":
            assert engine.scheduler.reset_prefix_cache(reset_connector=True)
        elif exit_path == "failed load":
            engine.transfers().loader._lane.load = raises(RuntimeError("injected"))
        engine.run_until(lambda: request.status not in (RequestStatus.WAITING,), limit=6)
        assert engine.status["waiting"] == []
        engine.drain()
        assert (engine.status["waiting"], engine.status["waits"]) == ([], 1)

    @pytest.mark.parametrize("asynchronous", [False, True])
    @pytest.mark.parametrize("when", [State.LOOKING_UP, State.WAITING, State.COPYING, State.READY])
    def test_abort_in_any_state_releases_everything(self, start, when, asynchronous):
        engine = start(asynchronous=asynchronous)
        prompt = engine.stored_turn(tokens(100))
        saved = engine.status["saved_bytes"]
        make_room = engine.hog(13)
        request = engine.add(prompt)
        if when is State.COPYING:
            engine.gate(engine.transfers().loader._lane, "load")
        if when in (State.COPYING, State.READY):
            make_room()
        engine.run_until(lambda: state(engine, request) is when)
        engine.abort(request)
        if when not in (State.COPYING, State.READY):
            make_room()
        engine.check_nothing_is_held()
        assert engine.status["saved_bytes"] == saved


class TestLookupAgain:
    def test_sent_after_half_the_timeout_and_keeps_pages_recent(self, start):
        engine = start({"lookup_timeout": 8})
        request, make_room = waiter(engine)

        def used_at():
            engine.settle()
            query = "SELECT used_at FROM checkpoints WHERE id = ?"
            return engine.directory.tree._db.execute(
                query, (selected(engine, request).id,)
            ).fetchone()

        before = used_at()
        engine.step(3, seconds=1.3)
        assert (engine.status["relookups"], used_at()) == (0, before)
        engine.step(2, seconds=1)
        assert engine.status["relookups"] == 1
        assert used_at() > before
        make_room()

    def test_keeps_its_place_in_line(self, start):
        engine = start({"lookup_timeout": 8}, blocks=16)
        later_prompt = engine.stored_turn(tokens(100, seed=1))
        first, make_room = waiter(engine)
        engine.step(seconds=3)
        later = engine.add(later_prompt + tokens(60))
        engine.step(2)
        gate = engine.gate(engine.directory, "lookup")
        engine.step(seconds=1.5)
        assert engine.status["relookups"] == 1
        make_room()
        engine.step(3)
        assert [entry["seconds"] for entry in engine.status["waiting"]] == [4.5, 1.5]
        gate.open()
        engine.run_until(lambda: first.status == RequestStatus.RUNNING)
        assert later.num_computed_tokens == 0
        assert engine.status["waits"] == 2

    def test_timeout_is_for_each_attempt(self, start):
        engine = start({"lookup_timeout": 2})
        request, make_room = waiter(engine)
        engine.step(100, seconds=0.5)
        make_room()
        engine.drain()
        assert engine.status["relookups"] > 20
        assert engine.cached(request) == STORED

    @pytest.mark.parametrize("late", ["publish", "lookup"])
    def test_finds_what_the_first_lookup_was_too_early_for(self, start, late):
        engine = start()
        if late == "lookup":
            engine.stored_turn(tokens(100), reply=1)
        gate = engine.gate(engine.directory, late)
        if late == "publish":
            engine.add(tokens(100), reply=1)
            engine.step(6)
            engine.clear_gpu()
        make_room = engine.hog(13)
        request = engine.add(tokens(105))
        engine.step(24, seconds=1)
        gate.open()
        engine.step(12, seconds=1)
        make_room()
        engine.drain()
        assert engine.cached(request) == 100
        assert set(engine.status["recomputed"].values()) == {0}

    def test_first_lookup_that_times_out_is_recomputed(self, start, log):
        engine = start({"lookup_timeout": 5})
        prompt = engine.stored_turn(tokens(100))
        engine.gate(engine.directory, "lookup")
        request = engine.add(prompt)
        engine.step(4, seconds=1)
        assert request.num_computed_tokens == 0
        engine.step(2, seconds=1)
        assert request.status == RequestStatus.RUNNING
        assert engine.status["recomputed"]["lookup_timeout"] == 103
        assert len(log.warnings("lookup_timeout")) == 1


class TestCompleteLocalHit:
    @pytest.mark.parametrize(("extra_tokens", "runs"), [(1, True), (2, False)])
    def test_skips_a_pending_lookup(self, start, extra_tokens, runs):
        engine = start()
        engine.turn(tokens(100))
        engine.gate(engine.directory, "lookup")
        request = engine.add(tokens(100)[: 4 * BLOCK + extra_tokens])
        engine.step()
        assert (request.status == RequestStatus.RUNNING) == runs

    def test_does_not_skip_its_own_copy(self, start):
        engine = start()
        prompt = tokens(4 * BLOCK + 1)
        engine.stored_turn(prompt, reply=1)
        gate = engine.gate(engine.transfers().loader._lane, "load")
        request = engine.add(prompt)
        engine.step()
        # It skips the cache, so it computes the same blocks and leaves them on the GPU.
        twin = engine.add(prompt, reply=1, sampling={"prompt_logprobs": 1})
        engine.run_until(twin.is_finished)
        assert engine.scheduler.kv_cache_manager.get_computed_blocks(request)[1] == 4 * BLOCK
        assert engine.connector.get_num_new_matched_tokens(request, 4 * BLOCK) == (None, False)
        assert state(engine, request) is State.COPYING
        gate.open()
        engine.drain()
        assert engine.restored[request.request_id] == 4 * BLOCK


def test_manifest_is_parsed_once_for_each_answer(start, monkeypatch):
    engine = start({"lookup_timeout": 100})
    parsed, decode = [], chains.decode_manifest
    monkeypatch.setattr(chains, "decode_manifest", lambda data: parsed.append(data) or decode(data))
    request, make_room = waiter(engine)
    engine.step(40, seconds=1)
    assert len(parsed) == len(set(parsed)) == 2  # the reply's and its parent, the prompt's
    engine.step(20, seconds=1)
    make_room()
    engine.drain()
    assert engine.status["relookups"] == 1
    assert len(parsed) == 2  # the answer was the same
    assert engine.cached(request) == STORED
