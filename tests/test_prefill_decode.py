"""Prefill and decode engines on one store, beside vLLM's NixlConnector."""

import pytest
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole

from kvresume.connectors.vllm import KVResumeConnector
from kvresume.connectors.vllm.compat import RELEASE
from kvresume.connectors.vllm.neighbours import handshake_clash
from kvresume.tools.launch import connector_config
from tests.rig import layouts
from tests.rig.config import BLOCK, write_model
from tests.rig.engine import tokens
from tests.rig.nixl import NixlEngine, Pair, with_params
from tests.test_checkpoints import manifests

KEEPS_HANDSHAKES_APART = RELEASE >= (0, 35)
from_0_35 = pytest.mark.skipif(not KEEPS_HANDSHAKES_APART, reason="needs vLLM 0.35")
either_order = pytest.mark.parametrize("index", [0, 1], ids=["NIXL first", "ours first"])


def outdated_engine(start, tmp_path, **options):
    old = write_model(tmp_path / "old", b"old weights")
    return start(model=old, kind=NixlEngine, role="kv_producer", **options)


@from_0_35
@either_order
@pytest.mark.parametrize("layers", [layouts.full, layouts.window, layouts.recurrent])
@pytest.mark.parametrize("asynchronous", [False, True], ids=["sync", "async"])
def test_prefill_engine_resumes_where_the_reply_ended(start, index, layers, asynchronous):
    pair = Pair(start, other_index=index, layers=layers, blocks=64, asynchronous=asynchronous)
    prompt, known_tokens = tokens(4 * BLOCK + 3), 0
    for turn, reply in enumerate([4, 2 * BLOCK, 3, 5]):  # some end in the block that NIXL brought
        pulled_blocks = pair.decode.pulled_blocks
        first, second = pair.turn(prompt, reply)
        assert pair.prefill.resumed_at(first) == known_tokens
        assert (pair.prefill.restored[first.request_id] > 0) == (turn > 0)
        assert pair.decode.resumed_at(second) == len(prompt) - 1
        assert pair.decode.pulled_blocks > pulled_blocks
        known_tokens = second.num_tokens - 1
        prompt = [*second.all_token_ids, *tokens(7, seed=turn)]
    for status in (pair.prefill.status, pair.decode.status):
        assert not any(status["recomputed"].values())
        assert status["ignored_hints"] == 0
    assert pair.decode.status["restores"] == pair.decode.status["tokens"]["host"] == 0
    assert pair.decode.status["other_connector_tokens"] > 4 * BLOCK


@from_0_35
@either_order
def test_retry_of_a_prompt_that_nixl_shortens_leaves_a_token_to_compute(start, index):
    pair = Pair(start, other_index=index, layers=layouts.recurrent, blocks=64)
    pair.turn(tokens(70))
    pair.prefill.clear_gpu()
    first, _ = pair.turn(tokens(70))
    assert pair.prefill.resumed_at(first) < first.num_prompt_tokens == 69
    assert pair.prefill.status["enabled"]


@from_0_35
@either_order
def test_decode_engine_restores_the_prompt_when_nixl_fails(start, index):
    pair = Pair(start, other_index=index)
    pair.decode.fails_loads = True
    _, second = pair.turn(tokens(70))
    assert pair.decode.cached(second) == 69
    assert pair.decode.status["restores"] == 1


@from_0_35
@pytest.mark.parametrize("layers", [layouts.full, layouts.recurrent])
@pytest.mark.parametrize("doubt", ["other weights", "report dropped"])
def test_kv_from_an_unknown_prefill_engine_is_not_cached(start, tmp_path, log, doubt, layers):
    options, prompt = {"other_index": 0, "layers": layers, "blocks": 64}, tokens(4 * BLOCK + 3)
    pair = Pair(start, **options)
    weights = pair.decode.model.weights
    if doubt == "other weights":
        pair.prefill = pair.decode.prefiller = outdated_engine(start, tmp_path, **options)
        pair.decode.model.weights = pair.prefill.model.weights
    _, params = pair.hand_over(prompt)
    params |= {"kvresume": None} if doubt == "report dropped" else {}
    reply = pair.reply(prompt, params, 40)
    assert not any(pair.decode.status["saves"].values())
    assert log.warnings("an engine that didn't report this namespace")
    pair.decode.model.weights = weights
    pair.decode.turn([*reply.all_token_ids, 1])
    assert pair.decode.status["tokens"]["gpu"] == 0


@from_0_35
def test_kv_that_a_prefill_engine_fetches_back_is_checked_too(start, tmp_path):
    pair, prompt = Pair(start, other_index=0), tokens(6 * BLOCK + 3)
    own, pair.prefill = pair.prefill, outdated_engine(start, tmp_path, other_index=0)
    _, params = pair.hand_over(prompt)
    own.prefiller, own.model.weights = pair.prefill, pair.prefill.model.weights
    own.other.connector_scheduler.is_bidirectional_kv_xfer_enabled = True
    pair.prefill = own
    _, params = pair.hand_over([*prompt, 7, 8, 9], **params)
    assert own.status["other_connector_tokens"] == len(prompt)
    assert not any(own.status["saves"].values())
    assert "namespace" not in params["kvresume"]
    own.sent.add(params["remote_request_id"])


def test_engine_with_no_other_connector_ignores_a_proxys_parameters(start):
    engine = start()
    prompt = engine.stored_turn(tokens(70), sampling=with_params({"do_remote_decode": True}))
    assert (
        engine.cached(engine.turn(prompt, sampling=with_params({"do_remote_prefill": True}))) == 73
    )


@from_0_35
def test_hint_not_to_save_reaches_the_decode_engine(start, store):
    Pair(start, other_index=0).turn(tokens(70), 2 * BLOCK, kvresume={"save": False})
    assert manifests(store) == []


@from_0_35
@either_order
def test_restore_waits_for_the_blocks_that_nixl_still_holds(start, index):
    pair = Pair(start, other_index=index, blocks=12)
    prompt = [*pair.turn(tokens(100))[1].all_token_ids, 1]
    _, params = pair.hand_over(tokens(150, seed=1))
    waiter = pair.prefill.add(prompt, 1)
    pair.prefill.step(200)
    assert [one["request_id"] for one in pair.prefill.status["waiting"]] == [waiter.request_id]
    pair.reply(tokens(150, seed=1), params)
    assert pair.prefill.cached(waiter) == 103


@either_order
def test_older_multi_connector_keeps_its_one_handshake_for_nixl(start, index, log):
    engine = start(kind=NixlEngine, role="kv_producer", other_index=index)
    assert engine.status["enabled"] == KEEPS_HANDSHAKES_APART
    assert bool(log.warnings("beside NixlConnector needs vLLM 0.35")) != KEEPS_HANDSHAKES_APART
    engine.turn(tokens(40))
    config, cache = engine.scheduler.vllm_config, engine.scheduler.kv_cache_config
    with pytest.MonkeyPatch.context() as patch:  # its worker would load NIXL's library
        patch.setattr(type(engine.other), "__init__", lambda *_: None)
        patch.setattr(type(engine.other), "get_handshake_metadata", lambda _: "NIXL's")
        worker = KVConnectorFactory.create_connector(config, KVConnectorRole.WORKER, cache)
        handshake = worker.get_handshake_metadata()
    assert (handshake.metadata[index] if KEEPS_HANDSHAKES_APART else handshake) == "NIXL's"


def test_connector_without_a_handshake_is_no_obstacle():
    children = [connector_config({}), {"kv_connector": "OffloadingConnector", "kv_role": "kv_both"}]
    extra = {"connectors": children}
    config = KVTransferConfig("MultiConnector", kv_role="kv_both", kv_connector_extra_config=extra)
    assert handshake_clash(config, KVResumeConnector) is None
