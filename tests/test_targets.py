"""GLM-5.3-Flash and Qwen3.8-Flash-Next: their real cache groups, as one of eight ranks has them."""

from unittest import mock

import pytest

from tests.rig import targets
from tests.rig.engine import tokens

MODELS = {"glm": targets.glm_5_3_flash, "qwen": targets.qwen3_8_flash_next}


def start_target(start, name, host_mode="cache", fp8=False, **options):
    def layers(config):
        with mock.patch.object(config.parallel_config, "tensor_parallel_size", 8):
            return MODELS[name](config, fp8=fp8)

    settings = {"host_memory": "320MiB", "host_mode": host_mode}
    engine = start(settings, layers=layers, max_model_len=4096, **{"blocks": 16} | options)
    groups = engine.status["layout"]["groups"]
    assert sorted(group["kind"] for group in groups) == ["full", *["recurrent"] * 4, "ring"]
    return engine, max(group["block_tokens"] for group in groups)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    "options",
    [{"host_mode": "cache"}, {"host_mode": "buffer", "fp8": True, "asynchronous": True}],
    ids=["cache", "buffer, fp8, asynchronous"],
)
def test_every_byte_comes_back(start, log, name, options):
    engine, edge = start_target(start, name, **options)
    # Each turn ends one token later in a pool of four, the second on a block's edge.
    request = engine.turn(tokens(edge - 8), reply=2)
    for end in (edge - 7, edge, edge + 7, edge + 14):
        engine.clear_gpu()
        request = engine.turn([*request.all_token_ids, *tokens(5)], reply=2)
        assert engine.resumed_at(request) == engine.restored[request.request_id] == end
    assert log.warnings() == []


@pytest.mark.parametrize("name", MODELS)
def test_restore_without_the_ring_would_be_caught(start, name):
    engine, _ = start_target(start, name)
    prompt = engine.stored_turn(tokens(7))
    kinds = [group["kind"] for group in engine.status["layout"]["groups"]]
    engine.saved_pages.checks_tokens = False
    loader = engine.transfers().loader
    loader._caches = {i: cache for i, cache in loader._caches.items() if kinds[i] != "ring"}
    with pytest.raises(AssertionError, match="read wrong KV"):
        engine.turn(prompt)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("asynchronous", [False, True])
def test_with_drafts_they_resume_at_the_prompts_exact_end(start, name, asynchronous):
    engine, edge = start_target(start, name, drafts=3, blocks=32, asynchronous=asynchronous)
    prompt = tokens(edge + 30)
    engine.stored_turn(prompt)
    for added_tokens in (7, 9, 6):  # so the ends are at different places in a pool of four
        request = engine.turn(prompt + tokens(added_tokens, seed=added_tokens), reply=8)
        assert engine.resumed_at(request) == engine.restored[request.request_id] == len(prompt)
        prompt = request.prompt_token_ids
        engine.clear_gpu()
    assert engine.model.accepted_drafts > 0
