"""vLLM's own configuration objects for a model that is never loaded."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from vllm.config import KVTransferConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms import current_platform
from vllm.v1 import kv_cache_interface as interface
from vllm.v1.core import kv_cache_utils
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.engine import core

from kvresume.connectors.vllm.compat import HAS_LAYER_CONFIGS, RELEASE

HEADS = {"num_kv_heads": 2, "head_size": 32, "dtype": torch.float32}
MODEL_CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 50000,
    "max_position_embeddings": 16384,
    "torch_dtype": "float32",
}
Layers = Callable[[Any], dict[str, Any]]
"""From the engine's config to its cache layers, by name."""


def layer(
    spec_class: str,
    manager: str,
    fields: dict[str, Any],
    page_class: str = "AttentionSpec",
    **params: Any,
) -> Any:
    """The names are 0.32's class for the whole layer, and 0.35's manager and class for its page."""
    if HAS_LAYER_CONFIGS:
        spec = getattr(interface, page_class)(**fields)
        return getattr(managers, manager).layer_config(spec, **params)
    return getattr(interface, spec_class)(**fields, **params)


def attention(config: Any, **fields: Any) -> Any:
    fields = {"block_size": config.cache_config.block_size, **HEADS, **fields}
    return layer("FullAttentionSpec", "FullAttentionManager", fields)


def full(config: Any) -> dict[str, Any]:
    return {f"layers.{index}.attn": attention(config) for index in range(2)}


def engine_config(model: Path, settings: dict[str, Any], **arguments: Any) -> Any:
    defaults: dict[str, Any] = {"block_size": 16, "max_model_len": 256, "max_num_seqs": 64}
    defaults |= {"dtype": "float32", "enable_prefix_caching": True, "max_num_batched_tokens": 16384}
    engine_arguments = EngineArgs(
        model=str(model),
        served_model_name="rig",
        skip_tokenizer_init=True,
        enforce_eager=True,
        kv_transfer_config=KVTransferConfig(
            kv_connector="KVResumeConnector",
            kv_connector_module_path="kvresume.connectors.vllm",
            kv_role="kv_both",
            kv_connector_extra_config=settings,
        ),
        **(defaults | arguments),
    )
    # The platform's part is for running a model, which the official wheel can't do on a CPU.
    current_platform.check_and_update_config = lambda config: None
    try:
        return engine_arguments.create_engine_config()
    finally:
        del current_platform.check_and_update_config


def set_modes(
    config: Any, ranks: int, stages: int, asynchronous: bool, context_ranks: int = 1
) -> None:
    """Afterwards, because the platform would refuse what it has no devices for."""
    config.parallel_config.tensor_parallel_size = ranks
    config.parallel_config.pipeline_parallel_size = stages
    config.parallel_config.decode_context_parallel_size = context_ranks
    config.parallel_config.world_size = ranks * stages
    config.scheduler_config.async_scheduling = asynchronous


def cache_configs(
    config: Any, layers_of: Layers, blocks: int, layout: str
) -> tuple[Any, list[Any]]:
    """The scheduler's and each rank's, made as vLLM's engine core makes them."""
    cache, parallel = config.cache_config, config.parallel_config
    if not HAS_LAYER_CONFIGS:
        managers.register_all_kvcache_specs(config)
    layers = list(layers_of(config).items())
    size = -(-len(layers) // parallel.pipeline_parallel_size)
    stages = [dict(layers[start : start + size]) for start in range(0, len(layers), size)]
    by_rank = [dict(stage) for stage in stages for _ in range(parallel.tensor_parallel_size)]
    cache.kv_cache_layout = cache.kv_cache_layout or layout
    cache.num_gpu_blocks_override = cache.num_gpu_blocks = blocks + 1
    # vLLM would refuse a pool smaller than one request of the model's length, which tests need.
    length, config.model_config.max_model_len = config.model_config.max_model_len, 16
    own, results = _plan(config, by_rank)
    config.model_config.max_model_len = length
    for result in (own, *results):
        result.kv_cache_layout = cache.kv_cache_layout
    specs = [getattr(group, "kv_cache_spec", group) for group in own.kv_cache_groups]
    cache.block_size = min(spec.block_size for spec in specs if spec.prefix_cacheable)
    return own, results


def _plan(config: Any, by_rank: list[dict[str, Any]]) -> tuple[Any, list[Any]]:
    memory = [2**30] * len(by_rank)
    if HAS_LAYER_CONFIGS:
        from vllm.v1.core import kv_cache_planning as planning

        groups = planning.get_global_kv_cache_groups(config, by_rank)
        if RELEASE >= (0, 36):
            own, results = planning.plan_kv_cache(config, by_rank, memory, groups)
            return own, results
        results = planning.get_kv_cache_configs(config, by_rank, memory, groups)
    else:
        results = kv_cache_utils.get_kv_cache_configs(config, by_rank, memory)
    return core.generate_scheduler_kv_cache_config(results), results
