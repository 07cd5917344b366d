"""Small models of each cache layout: functions from the engine's config to its cache layers."""

from dataclasses import replace

import torch
from vllm.v1 import kv_cache_interface as interface

from kvresume.connectors.vllm.compat import HAS_LAYER_CONFIGS, RELEASE
from kvresume.tools.simulator.config import HEADS, attention, full, layer
from tests.rig.config import BLOCK

WINDOW = 40
CHUNK = 3 * BLOCK
POOL = 4
LAYER_PAGE_BYTES = BLOCK * 2 * 2 * 32 * 4
_LATENT = {"num_kv_heads": 1, "head_size": 128, "dtype": torch.float32}


def _window(block=BLOCK, **fields):
    fields = {"block_size": block, **HEADS, **fields}
    return layer("SlidingWindowSpec", "SlidingWindowManager", fields, sliding_window=WINDOW)


def _chunked():
    names = ("ChunkedLocalAttentionSpec", "ChunkedLocalAttentionManager")
    return layer(*names, {"block_size": BLOCK, **HEADS}, attention_chunk_size=CHUNK)


def _latent(**fields):
    fields = {"block_size": BLOCK, **_LATENT, **fields}
    return layer("MLAAttentionSpec", "FullAttentionManager", fields, "MLAAttentionSpec")


def _replayed(**params):
    fields = {"block_size": BLOCK, **_LATENT}
    names = "SlidingWindowMLASpec", "SlidingWindowManager"
    params = params or {"bounded_replay": True}
    return layer(*names, fields, "MLAAttentionSpec", sliding_window=WINDOW, **params)


def _drafters_window(config):
    return layer(
        None,
        "DFlashSlidingWindowManager",
        {"block_size": BLOCK, **HEADS},
        sliding_window=WINDOW,
        num_speculative_tokens=config.num_speculative_tokens,
        max_in_flight_steps=config.max_concurrent_batches,
        num_lookahead_tokens=config.num_lookahead_tokens,
    )


def _ring(config, **more):
    rows = POOL * (1 + -(-config.num_speculative_tokens * 2 // POOL))
    fields = {"block_size": rows, "num_kv_heads": 1, "head_size": 8, "dtype": torch.float32}
    return layer("CircularBufferSpec", "CircularBufferManager", fields | more)


def _state(config, **params):
    cache, caching = config.cache_config, config.cache_config.enable_prefix_caching
    cache.mamba_block_size = BLOCK if caching else config.model_config.max_model_len
    fields = {
        "block_size": cache.mamba_block_size,
        "shapes": ((3, 64), (2, 24, 32)),
        "dtypes": (torch.float32, torch.float32),
        "page_size_padded": LAYER_PAGE_BYTES,
    }
    params["num_speculative_blocks"] = config.num_speculative_tokens
    if HAS_LAYER_CONFIGS:
        params["enable_prefix_caching"] = caching
    else:
        params["mamba_cache_mode"] = cache.mamba_cache_mode = "align" if caching else "none"
    return layer("MambaSpec", "MambaManager", fields, "MambaSpec", **params)


def _named(*layers):
    return {f"layers.{index}.attn": one for index, one in enumerate(layers)}


def padded(config):
    return _named(*[attention(config, page_size_padded=2 * LAYER_PAGE_BYTES)] * 2)


def quantized(config):
    """Eight-bit values, each token's and head's with their scales beside them."""
    mode = interface.KVQuantMode.INT8_PER_TOKEN_HEAD
    fields = {"dtype": torch.int8, "kv_quant_mode": mode, "state_content_bytes": 2 * (32 + 4)}
    return _named(attention(config, **fields), _window(**fields))


def window(config):
    return _named(_window(), _window(), attention(config))


def only_window(config):
    return _named(_window(), _window())


def uneven_window(config):
    """Half the bytes a token, so vLLM gives the window blocks of twice the tokens."""
    return _named(_window(head_size=16), attention(config))


def chunked(config):
    return _named(_chunked(), attention(config))


def recurrent(config):
    return _named(_state(config), _state(config), attention(config))


def recurrent_latent(config):
    """As Kimi K3."""
    return _named(_state(config), _state(config), _latent())


def only_recurrent(config):
    return _named(_state(config), _state(config))


def exporting(config):
    """Its prefill kernel sets the last edge's state aside, instead of a chunk ending there."""
    state = _state(config, num_prefill_checkpoint_blocks=1, prefill_checkpoint_alignment=1)
    return _named(state, attention(config))


def aligned(config):
    """As a gated delta net under VLLM_BATCH_INVARIANT, from vLLM 0.36."""
    exports = {"num_prefill_checkpoint_blocks": 1, "prefill_checkpoint_alignment": BLOCK}
    return _named(_state(config, prefill_chunk_alignment=BLOCK, **exports), attention(config))


def sparse(config):
    """MLA with an indexer page beside it."""
    return _named(_latent(), _latent(head_size=132, dtype=torch.uint8))


def ring(config):
    config.cache_config.kv_cache_layout = "BLNHC"
    return _named(_latent(), _latent(head_size=32, tokens_per_state=POOL), _ring(config))


def mixture(config):
    return _named(_state(config), _window(), *ring(config).values())


def sharded_mixture(config):
    """As GLM-5.3-Flash, whose ring decode context parallelism leaves whole."""
    *attention_layers, _ = ring(config).values()
    return _named(_state(config), *attention_layers, _ring(config, dcp_sharded=False))


def whole_window(config):
    """With the window of a drafter that doesn't use decode context parallelism."""
    return _named(_latent(), _window(dcp_sharded=False))


def replayed(config):
    """vLLM keeps the window out of its prefix cache, and after a hit runs its tokens again."""
    return _named(_replayed(), _latent())


def replayed_with_ring(config):
    """As DeepSeek V4.1."""
    return _named(_replayed(), *ring(config).values())


def rebuilt(config):
    """As DeepSeek V4's compressor on ROCm, if another connector asks for that. From vLLM 0.36."""
    return _named(_replayed(), _replayed(rebuilt_by_replay=True), _latent())


def dflash(config):
    """Full attention with a DFlash drafter's window, from vLLM 0.36."""
    return _named(attention(config), _drafters_window(config))


def recurrent_dflash(config):
    return _named(_state(config), *dflash(config).values())


def self_addressed(config, **fields):
    """MLA with Kimi K3.1's indexer page beside it, from vLLM 0.36."""
    from vllm.models.kimi_k3.common.dsa_cache import SelfAddressedMLASpec

    indexer = _latent(head_size=132, dtype=torch.uint8, **fields)
    return _named(_latent(), replace(indexer, spec=SelfAddressedMLASpec.from_spec(indexer.spec)))


def unknown(config):
    fields = {"block_size": BLOCK, **HEADS}
    return _named(*[layer("RSWASpec", "RSWAManager", fields, rswa_window=WINDOW)] * 2)


WITHOUT_STATE = [full, padded, quantized, window, only_window, uneven_window, chunked, sparse]
WITH_STATE = [recurrent, only_recurrent, exporting, ring, mixture]
ALL = WITHOUT_STATE + WITH_STATE
REPLAYED = [replayed, replayed_with_ring]
"""These aren't in ``ALL``, because at a block's edge they resume a window earlier."""
DRAFTED = [dflash, recurrent_dflash] if RELEASE >= (0, 36) else []
