"""The three outcomes of the gate, the hooks of newer releases, and unsupported engines."""

import re
from pathlib import Path
from unittest.mock import Mock

import pytest
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.sched import scheduler

from kvresume import releases
from kvresume.bridge.admission import Capacity
from kvresume.bridge.messages import Capture
from kvresume.connectors.vllm import KVResumeConnector
from kvresume.connectors.vllm.compat import RELEASE, release_of
from tests.rig import layouts
from tests.rig.engine import tokens
from tests.rig.talk import hinted


def two_turns(engine):
    return engine.resumed_at(engine.turn(engine.stored_turn(tokens(70))))


def parallel(**sizes):
    return lambda config: vars(config.parallel_config).update(sizes)


def prefix_lm(config):
    layer = type("HrmAttention", (type("PrefillPrefixLMAttention", (), {}),), {})()
    config.compilation_config.static_forward_context["layers.0.attn"] = layer


@pytest.mark.parametrize("version", ["0.1.dev1+gabcdef", "dev", "0.32.1rc1.dev7"])
def test_build_with_no_tag_is_known_by_what_it_has(version):
    assert release_of(version) == ((0, 32) if RELEASE == (0, 33) else RELEASE)


def test_later_release_is_held_to_the_newest():
    assert release_of("0.99.0") == release_of("1.0.0+cpu") == releases.NEWEST_VLLM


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
    assert "going on without reservations" in warning
    assert "KVConnectorBase_V1.bind_kv_cache_manager" in warning


@pytest.mark.parametrize(
    "hook", ["get_transfer_results", "build_connector_worker_meta", "has_pending_block_frees"]
)
def test_without_any_other_hook_checkpoints_are_off(start, log, monkeypatch, hook):
    monkeypatch.delattr(KVConnectorBase_V1, hook)
    engine = start()
    assert two_turns(engine) == 0
    assert not engine.status["enabled"]
    (warning,) = log.warnings()
    assert f"checkpoints are off: this vLLM is missing APIs: KVConnectorBase_V1.{hook}(" in warning


def test_without_a_handshake_the_first_request_brings_the_warning(start, log, monkeypatch):
    monkeypatch.setattr(KVResumeConnector, "get_handshake_metadata", lambda _: None)
    assert two_turns(start()) == 0
    (warning,) = log.warnings()
    assert "checkpoints are off: vLLM didn't pass on the workers' handshake" in warning


def test_another_lmcache_turns_checkpoints_off_and_names_the_command(start, log, monkeypatch):
    monkeypatch.setattr(releases, "LMCACHE", "0.1")
    assert two_turns(start()) == 0
    (warning,) = log.warnings()
    assert "this environment has lmcache 0.5" in warning
    assert releases.INSTALL_LMCACHE in warning


@pytest.mark.parametrize("file", ["README.md", "Makefile", "pyproject.toml", "CHANGELOG.md"])
def test_all_name_the_same_lmcache(file):
    text = (Path(__file__).parents[1] / file).read_text()
    assert set(re.findall(r"lmcache==([\w.]+)", text)) == {releases.LMCACHE}


def test_polls_between_steps_capture_nothing_and_deliver_each_load_once(start):
    engine = start()
    prompt, worker = engine.stored_turn(tokens(70)), engine.workers[0]
    assert (worker.supports_transfer_polling, worker.has_unordered_loads) == (True, False)
    assert not start(stages=2).workers[0].supports_transfer_polling
    worker.worker_side._jobs = [Capture(0, 0, {0: 1})]
    engine.transfers().captures.capture = captures = Mock()
    worker.get_transfer_results(set())
    assert not captures.called
    del engine.transfers().captures.capture
    gate = engine.gate(engine.transfers().loader._lane, "load")
    request = engine.add(prompt)
    engine.step(2)
    gate.open()
    engine.settle()
    polls = [worker.get_transfer_results(set()) for _ in range(2)]
    assert [poll.finished_recving for poll in polls] == [{request.request_id}, set()]
    worker.get_transfer_results = lambda _: vars(worker).pop("get_transfer_results") and polls[0]
    engine.drain()
    assert engine.cached(request) == 73


@pytest.mark.parametrize(
    ("settings", "sources"),
    [
        ({"store": "memory"}, [{"host": 73}] * 3),
        ({"host_mode": "buffer"}, [{"disk": 73}] * 3),
        ({}, [{"host": 73}, {"disk": 73}, {"host": 73}]),
    ],
)
def test_vllms_own_metrics_get_the_hits_tiers(start, settings, sources):
    """With a cold cache, the first load reads the store, which only the workers can know."""
    engine, told = start(settings), []
    prompt = (engine if settings else start()).stored_turn(tokens(70))
    tell = engine.connector.update_state_after_alloc

    def tell_and_ask(request, blocks, num_tokens):
        tell(request, blocks, num_tokens)
        if num_tokens:
            told.append(engine.connector.get_external_cache_hit_sources(request, num_tokens))

    engine.connector.update_state_after_alloc = tell_and_ask
    for _ in range(3):
        engine.stored_turn(prompt, sampling=hinted({"save": False}))
    assert told == sources


@pytest.mark.skipif(RELEASE < (0, 36), reason="earlier releases align no chunks")
def test_model_with_aligned_chunks_resumes_at_an_edge(start, log):
    engine = start(layers=layouts.aligned, blocks=32)
    assert two_turns(engine) == 64
    engine.clear_gpu()
    assert engine.resumed_at(engine.turn(tokens(65))) < 64  # or its last chunk would be one token
    assert log.lines("with aligned prefill chunks, this model's checkpoints end only at block")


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
    monkeypatch.setattr(
        KVConnectorBase_V1, "unregister_kv_caches", lambda self: None, raising=False
    )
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
        ({"edit": prefix_lm}, "non-causal attention"),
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
