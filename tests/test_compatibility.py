"""Engines that lack something. An older vLLM is made by deleting names from the real one."""

import pytest
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.sched import scheduler

from kvresume.bridge.admission import Capacity
from kvresume.connectors.vllm import KVResumeConnector
from tests.rig import layouts
from tests.rig.engine import tokens


def two_turns(engine):
    return engine.resumed_at(engine.turn(engine.stored_turn(tokens(70))))


def parallel(**sizes):
    return lambda config: vars(config.parallel_config).update(sizes)


def test_this_engine_lacks_nothing(start, log):
    engine = start()
    assert log.warnings() == []
    assert engine.status["enabled"]
    assert engine.status["reservations"]


def test_without_the_cache_manager_restores_go_on_unreserved(start, log, monkeypatch):
    monkeypatch.delattr(KVConnectorBase_V1, "bind_kv_cache_manager")
    monkeypatch.setattr(
        KVResumeConnector,
        "bind_kv_cache_manager",
        lambda self, manager: self.bind_gpu_block_pool(manager.block_pool),
    )
    engine = start()
    assert two_turns(engine) == 73
    assert not engine.status["reservations"]
    (warning,) = log.warnings()
    assert "without reservations (no KVConnectorBase_V1.bind_kv_cache_manager)" in warning


def test_without_a_way_to_fail_a_load_nothing_is_restored(start, log, monkeypatch):
    monkeypatch.delattr(KVConnectorBase_V1, "get_transfer_results")
    monkeypatch.delattr(KVConnectorBase_V1, "has_pending_block_frees")
    engine = start()
    assert two_turns(engine) == 0
    assert engine.status["saves"]["published"] == 4
    (warning,) = log.warnings()
    assert "without restores (no KVConnectorBase_V1.get_transfer_results)" in warning
    assert "has_pending_block_frees" in warning


def test_without_workers_reports_checkpoints_are_off(start, log, monkeypatch):
    monkeypatch.delattr(KVConnectorBase_V1, "build_connector_worker_meta")
    engine = start()
    assert two_turns(engine) == 0
    assert not engine.status["enabled"]
    (warning,) = log.warnings()
    assert "without checkpoints (no KVConnectorBase_V1.build_connector_worker_meta)" in warning


def test_without_word_of_new_requests_the_first_poll_looks_up(start, log, monkeypatch):
    monkeypatch.delattr(KVConnectorBase_V1, "on_new_request")
    monkeypatch.setattr(KVResumeConnector, "on_new_request", lambda *_: None)
    engine = start()
    engine.abort(engine.add(tokens(5)))  # finishes without our ever having heard of it
    assert two_turns(engine) == 73
    assert len(log.warnings()) == 1


def test_requests_without_newer_fields(start):
    class OldRequest:
        def __init__(self, request):
            self._request = request

        def __getattr__(self, name):
            newer = ("session_id", "resumable", "prompt_embeds", "num_in_flight_tokens")
            if name in (*newer, "skip_reading_prefix_cache", "prompt_is_token_ids"):
                raise AttributeError(name)
            return getattr(self._request, name)

    engine = start({"admission": "off"})  # the ledger would show it to today's cache manager
    hooks = ("on_new_request", "get_num_new_matched_tokens", "update_state_after_alloc")
    for name in (*hooks, "request_finished_all_groups"):
        hook = getattr(engine.connector, name)
        setattr(engine.connector, name, lambda r, *rest, hook=hook: hook(OldRequest(r), *rest))
    assert two_turns(engine) == 73


def test_engines_own_admission_api_takes_the_ledgers_place(start, monkeypatch):
    calls = []

    class Manager(KVCacheManager):
        granted = ready = False

        def can_admit_external_boundary_request(self, request_id):
            return True

        def reserve_external_boundary_checkpoint(
            self, request_id, num_tokens, *, reserve_admission
        ):
            calls.append(("reserve" if reserve_admission else "measure", num_tokens))
            return Capacity(needed_blocks=5, free_blocks=5 * self.granted, fits_empty_pool=True)

        def external_boundary_admission_ready(self, request_id):
            return self.ready

        def release_external_boundary_admission(self, request_id):
            calls.append(("release", engine.model.computed[request_id]))

    monkeypatch.setattr(scheduler, "KVCacheManager", Manager)
    engine = start()
    assert engine.side.ledger is None
    request = engine.add(engine.stored_turn(tokens(70)))
    calls.clear()
    engine.step(3)
    assert set(calls) == {("measure", 73)}
    Manager.granted = True
    engine.step(5)
    assert request.num_computed_tokens == 0
    Manager.ready = True
    engine.run_until(request.is_finished)
    assert [call for call in calls if call[0] != "measure"] == [("reserve", 73), ("release", 0)]
    assert engine.cached(request) == 73


@pytest.mark.parametrize("warns_first", [False, True])
def test_engine_that_can_unmap_its_cache_without_warning(start, monkeypatch, warns_first):
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    monkeypatch.setattr(KVConnectorBase_V1, "unregister_kv_caches", None, raising=False)
    if not warns_first:
        monkeypatch.delattr(KVConnectorBase_V1, "unregister_kv_caches")
    engine = start(edit=lambda config: vars(config.model_config).update(enable_sleep_mode=True))
    assert two_turns(engine) == 73 * warns_first
    assert warns_first or "sleep mode" in engine.status["off_reason"]


def test_default_failure_policy_becomes_recompute(start):
    assert KVTransferConfig().kv_load_failure_policy == "fail"
    assert start().scheduler.recompute_kv_load_failures


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"layers": layouts.unknown}, "is RSWA"),
        ({"edit": parallel(decode_context_parallel_size=2)}, "decode context parallelism"),
        ({"edit": parallel(prefill_context_parallel_size=2)}, "prefill context parallelism"),
        (
            {"layers": layouts.recurrent, "drafts": 2, "enable_prefix_caching": False},
            "speculative decoding needs --enable-prefix-caching",
        ),
    ],
)
def test_unsupported_engine_serves_without_checkpoints(start, log, options, named):
    engine = start(blocks=32, **options)
    assert two_turns(engine) == 0
    (warning,) = log.warnings()
    assert "checkpoints are off" in warning
    assert named in warning
    assert named in engine.status["off_reason"]
