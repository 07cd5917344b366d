"""A stored page holds its own conversation's KV and nobody else's, and kvresume opens no input."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from vllm.config import KVTransferConfig, MultiModalConfig, VllmConfig

from kvresume import plugin
from kvresume.bridge.messages import Erase
from kvresume.connectors.vllm import startup
from kvresume.connectors.vllm.new_blocks import NewBlocks
from tests.rig import layouts
from tests.rig.engine import tokens
from tests.rig.faults import raises
from tests.rig.other import beside
from tests.rig.talk import hinted
from tests.test_checkpoints import manifests


def foreign_share_of_store(start, store, layers):
    """A fills the pool and isn't saved. B's short prompts then get its blocks."""
    engine = start(layers=layers, blocks=48)
    engine.saved_pages.checks_tokens = False
    for seed in range(4):
        engine.turn(tokens(200, seed), cache_salt="a", sampling=hinted({"save": False}))
    secrets = np.unique(np.concatenate([layer.cache.flatten() for layer in engine.model.layers]))
    for seed in range(6):
        engine.turn(tokens(33 + seed, seed=10 + seed), cache_salt="b")
    files = list(store.glob("pages/*.data"))
    assert files
    words = np.concatenate([np.fromfile(file, np.int32) for file in files])
    return np.isin(words, secrets[secrets > 0]).mean()  # a few can be equal by chance


@pytest.mark.parametrize("layers", layouts.ALL, ids=lambda layers: layers.__name__)
def test_no_stored_page_has_another_tenants_kv(start, store, layers):
    assert foreign_share_of_store(start, store, layers) < 0.002


def test_they_would_without_erasure(start, store, monkeypatch):
    monkeypatch.setattr(NewBlocks, "handed_out", lambda *_: None)
    assert foreign_share_of_store(start, store, layouts.full) > 0.1


def test_rig_notices_foreign_kv_in_any_test(start, monkeypatch):
    monkeypatch.setattr(NewBlocks, "handed_out", lambda *_: None)
    engine = start()
    engine.turn(tokens(240))
    with pytest.raises(AssertionError, match="foreign KV"):
        engine.turn(tokens(20, seed=1))
    engine.closed = True  # in the middle of a step
    engine.scheduler.shutdown()
    engine.workers[0].shutdown()


@pytest.mark.parametrize(("reply", "is_saved"), [(1, False), (7, True)])
def test_copied_block_is_saved_only_once_its_sources_tokens_are_overwritten(start, reply, is_saved):
    engine = start(layers=layouts.recurrent, blocks=48, prefix_match_unit=4)
    engine.turn(tokens(37), reply=8, sampling=hinted({"save": False}))
    request = engine.turn([*tokens(36), 1, 2], reply=reply)
    assert engine.cached(request) == 36
    assert engine.status["saves"]["published"] == is_saved


def test_ring_at_a_branch_has_none_of_the_tokens_after_it(start, store):
    engine = start(layers=layouts.ring, blocks=48)
    for seed in (1, 2):
        engine.stored_turn([*tokens(64), *tokens(9, seed)])
    branch = next(one for one in manifests(store) if one.num_tokens == 64)
    (page,) = branch.groups[1].ranks[0]
    (file,) = store.glob(f"pages/*{page.object_id.hex()}.data")
    assert not any(file.read_bytes())
    assert engine.cached(engine.turn([*tokens(64), 1])) == 64


def test_blocks_for_drafts_states_are_erased(start):
    """A prefill's checkpoint can land in one, and leaves its rows for drafts as they are."""
    engine = start(layers=layouts.exporting, blocks=48, drafts=2)
    engine.turn(tokens(40), reply=1)
    request = engine.add([*tokens(32), *tokens(55, seed=1)], reply=8)
    engine.jobs.clear()
    engine.run_until(lambda: request.num_output_tokens)
    assert engine.resumed_at(request) == 32
    kinds = [group["kind"] for group in engine.status["layout"]["groups"]]
    group = kinds.index("recurrent")
    erased = {i for job in engine.jobs if isinstance(job, Erase) for i in job.block_ids[group]}
    assert set(engine.manager.get_block_ids(request.request_id)[group][-2:]) <= erased


def test_rank_that_fails_to_erase_saves_no_more(start, store, log):
    engine = start()
    engine.saved_pages.checks_tokens = False
    engine.transfers().eraser._lane.erase = raises(RuntimeError("injected"))
    engine.turn(tokens(70))
    assert not list(store.glob("pages/*.data"))
    assert len(log.warnings("could not be erased")) == 1


OURS = KVTransferConfig("KVResumeConnector", kv_role="kv_both")


def beside_a(role):
    config = beside(OURS, 0, "OtherConnector", "kv_both")
    config.kv_connector_extra_config["connectors"][0]["kv_role"] = role
    return config


def multimodal_config(transfer_config, **fields):
    model = SimpleNamespace(multimodal_config=MultiModalConfig(**fields))
    return SimpleNamespace(
        model_config=model, kv_transfer_config=transfer_config, ec_transfer_config=None
    )


@pytest.mark.parametrize(
    ("transfer_config", "asked", "expected"),
    [
        (OURS, False, (False, False)),
        (OURS, True, (True, False)),
        (beside_a("kv_producer"), False, (False, False)),
        (beside_a("kv_consumer"), False, (True, True)),
        (KVTransferConfig("NixlConnector", kv_role="kv_both"), False, (True, True)),
    ],
)
def test_embedding_inputs_are_as_they_would_be_without_us(transfer_config, asked, expected):
    plugin.register()
    config = multimodal_config(transfer_config, enable_mm_embeds=asked)
    VllmConfig._resolve_mm_embedding_inputs(config)
    media = config.model_config.multimodal_config
    assert (media.enable_mm_embeds, media.allow_missing_mm_embeddings) == expected
    assert config.kv_transfer_config is transfer_config


@pytest.mark.slow
def test_multimodal_model_takes_no_embeddings_through_vllms_own_flags(tmp_path):
    from transformers import LlavaConfig

    from kvresume.tools.simulator.config import MODEL_CONFIG, engine_config

    config = LlavaConfig(text_config=dict(MODEL_CONFIG)).to_dict()
    config["architectures"] = ["LlavaForConditionalGeneration"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert not engine_config(tmp_path, {}).model_config.multimodal_config.enable_mm_embeds


def test_engine_that_did_not_load_the_plugin_says_so(log):
    config = multimodal_config(OURS)
    startup.warn_of_embedding_inputs(config, OURS)
    assert not log.warnings()
    config.model_config.multimodal_config.allow_missing_mm_embeddings = True
    startup.warn_of_embedding_inputs(config, OURS)
    assert log.warnings("add kvresume to VLLM_PLUGINS")
