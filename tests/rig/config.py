"""vLLM's own configuration objects for a model that is never loaded."""

import copy
import json
import time
from unittest import mock

from vllm.config import KVTransferConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms import current_platform
from vllm.v1 import kv_cache_interface as interface
from vllm.v1.core import kv_cache_utils
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.engine import core

# From vLLM 0.35 a layer has a manager beside its spec, where it had one spec class for both.
HAS_LAYER_CONFIGS = hasattr(interface, "KVCacheLayerConfig")
BLOCK = 16
NUM_LAYERS = 2
PAGE_BYTES = NUM_LAYERS * BLOCK * 2 * 2 * 32 * 4
MODEL_CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": NUM_LAYERS,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 50000,
    "max_position_embeddings": 16384,
    "torch_dtype": "float32",
}


def write_model(folder, weights=b"first weights", **config):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(MODEL_CONFIG | config))
    (folder / "model.safetensors").write_bytes(weights)
    time.sleep(0.011)  # file times advance in ticks of up to 10 ms
    return folder


def engine_config(model, settings, *, ranks, stages, asynchronous, **arguments):
    defaults = {"block_size": BLOCK, "max_model_len": 256, "max_num_batched_tokens": 16384}
    defaults |= {"dtype": "float32", "enable_prefix_caching": True, "max_num_seqs": 64}
    arguments = EngineArgs(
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
    with mock.patch.object(current_platform, "check_and_update_config"):
        config = arguments.create_engine_config()
    set_modes(config, ranks, stages, asynchronous)
    return config


def set_modes(config, ranks, stages, asynchronous):
    """Afterwards, because the platform would refuse what it has no devices for."""
    config.parallel_config.tensor_parallel_size = ranks
    config.parallel_config.pipeline_parallel_size = stages
    config.parallel_config.world_size = ranks * stages
    config.scheduler_config.async_scheduling = asynchronous


def cache_configs(config, layers_of, blocks, layout):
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
    length, config.model_config.max_model_len = config.model_config.max_model_len, BLOCK
    memory = [2**30] * len(by_rank)
    if HAS_LAYER_CONFIGS:
        from vllm.v1.core import kv_cache_planning as planning

        groups = planning.get_global_kv_cache_groups(config, by_rank)
        results = planning.get_kv_cache_configs(config, by_rank, memory, groups)
    else:
        results = kv_cache_utils.get_kv_cache_configs(config, by_rank, memory)
    config.model_config.max_model_len = length
    for result in results:
        result.kv_cache_layout = cache.kv_cache_layout
    own = core.generate_scheduler_kv_cache_config(results)
    specs = [getattr(group, "kv_cache_spec", group) for group in own.kv_cache_groups]
    cache.block_size = min(spec.block_size for spec in specs if spec.prefix_cacheable)
    return own, results


def for_rank(config, rank):
    own = copy.copy(config)
    own.parallel_config = copy.copy(config.parallel_config)
    own.parallel_config.rank = rank
    return own
