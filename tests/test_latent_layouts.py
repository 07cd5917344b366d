"""DeepSeek V4's and V4.1's real cache groups, and the MLA pages that Kimi's kernels address."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tests.rig import layouts, targets
from tests.rig.engine import tokens
from tests.test_checkpoints import manifests
from tests.test_partial_windows import EDGE, needs_0_36, resumed


@pytest.mark.parametrize(
    ("target", "kinds", "replay_tokens"),
    [
        (targets.deepseek_v4_flash, {"full", "window"}, 0),
        (targets.deepseek_v4_1_flash, {"full", "replayed", "ring"}, 128),
    ],
    ids=["V4", "V4.1"],
)
@pytest.mark.parametrize("asynchronous", [False, True])
def test_deepseek_gets_every_byte_back(start, log, target, kinds, replay_tokens, asynchronous):
    def layers(config):
        with mock.patch.object(config.parallel_config, "tensor_parallel_size", 8):
            return target(config)

    options = {"max_model_len": 1024, "blocks": 200, "asynchronous": asynchronous}
    engine = start({"host_memory": "320MiB"}, layers=layers, **options)
    assert {group["kind"] for group in engine.status["layout"]["groups"]} == kinds
    request = engine.turn(tokens(248), reply=2)
    for end in (249, 256, 263):
        engine.clear_gpu()
        request = engine.turn([*request.all_token_ids, *tokens(5)], reply=2)
        assert resumed(engine, request) == (end - replay_tokens * (end == 256), end)
    assert log.warnings() == []


@needs_0_36
class TestSelfAddressedPages:
    def test_one_rank_stores_them_for_all(self, start, store, log):
        engine = start({"host_mode": "buffer"}, layers=layouts.self_addressed, blocks=48, ranks=2)
        assert engine.side._engine.layout.writers == ((0,), (0,))
        for layer, twin in zip(engine.model.layers[:2], engine.model.layers[2:], strict=True):
            twin._pattern = layer._pattern  # ranks compute the same latent
        prompt = engine.stored_turn(tokens(EDGE + 3))
        first, second = manifests(store)[0].groups[0].ranks
        assert first == second
        assert resumed(engine, engine.turn(prompt)) == (EDGE + 6, EDGE + 6)
        assert log.warnings() == []

    @pytest.mark.parametrize(("padding", "is_on"), [({}, True), ({"alignment": 1024}, False)])
    def test_smaller_kernel_blocks_must_not_reach_into_padding(self, start, padding, is_on):
        def bind_smaller_blocks(config):
            view = torch.empty(4 * 49, 4, 132)
            module = SimpleNamespace(kv_cache=view, get_attn_backend=lambda: SimpleNamespace)
            config.compilation_config.static_forward_context["layers.1.attn"] = module

        def layers(config):
            return layouts.self_addressed(config, **padding)

        engine = start(layers=layers, blocks=48, edit=bind_smaller_blocks)
        request = engine.turn(engine.stored_turn(tokens(EDGE + 3)))
        assert engine.resumed_at(request) == (EDGE + 6) * is_on
        assert is_on or "keeps KV in the padding" in engine.status["off_reason"]
