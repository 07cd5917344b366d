"""The cache layers of a model that has windows or recurrent states beside full attention."""

from typing import Any

import torch

from kvresume.connectors.vllm.compat import HAS_LAYER_CONFIGS
from kvresume.tools.simulator.config import HEADS, Layers, attention, full, layer
from kvresume.tools.sizing import Plan


def layers_of(plan: Plan, grain: int) -> Layers:
    """One layer stands for each of vLLM's cache groups, whose pages are all of one size."""

    def hybrid(config: Any) -> dict[str, Any]:
        other = _state(config) if plan.state_bytes else _window(config, plan.window_tokens // grain)
        layers = [attention(config), *[other] * plan.hybrid_ratio]
        return {f"layers.{index}.attn": one for index, one in enumerate(layers)}

    return hybrid if plan.is_hybrid else full


def _window(config: Any, window_ids: int) -> Any:
    fields = {"block_size": config.cache_config.block_size, **HEADS}
    names = "SlidingWindowSpec", "SlidingWindowManager"
    return layer(*names, fields, sliding_window=max(window_ids, 2))


def _state(config: Any) -> Any:
    cache = config.cache_config
    cache.mamba_block_size = cache.block_size
    fields = {
        "block_size": cache.block_size,
        "shapes": ((1, 1),),
        "dtypes": (torch.float32,),
        "page_size_padded": 2 * cache.block_size * HEADS["num_kv_heads"] * HEADS["head_size"] * 4,
    }
    params: dict[str, Any] = {"enable_prefix_caching": True}
    if not HAS_LAYER_CONFIGS:
        cache.mamba_cache_mode = "align"
        params = {"mamba_cache_mode": cache.mamba_cache_mode}
    return layer("MambaSpec", "MambaManager", fields, "MambaSpec", **params)
