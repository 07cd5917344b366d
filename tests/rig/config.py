"""vLLM's own configuration objects for a model that is never loaded."""

import copy
import json
import time
from unittest import mock

import torch
from vllm.config import KVTransferConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms import current_platform
from vllm.v1 import kv_cache_interface as interface
from vllm.v1.core import kv_cache_utils
from vllm.v1.core import single_type_kv_cache_manager as managers

# From vLLM 0.35 a layer has a manager beside its spec, where it had one spec class for both.
HAS_LAYER_CONFIGS = hasattr(interface, "KVCacheLayerConfig")
BLOCK = 16
LAYERS = ("layers.0.attn", "layers.1.attn")
PAGE_BYTES = len(LAYERS) * BLOCK * 2 * 2 * 32 * 4
MODEL_CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": len(LAYERS),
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


def engine_config(model, settings, *, ranks, asynchronous, **arguments):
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
    # Set afterwards, because the platform would refuse what it has no devices for.
    config.parallel_config.tensor_parallel_size = config.parallel_config.world_size = ranks
    config.scheduler_config.async_scheduling = asynchronous
    return config


def attention_layer(block_size, window=None, **fields):
    fields |= {"block_size": block_size, "num_kv_heads": 2, "head_size": 32, "dtype": torch.float32}
    windowed = {"sliding_window": window} if window else {}
    if HAS_LAYER_CONFIGS:
        manager = managers.SlidingWindowManager if window else managers.FullAttentionManager
        return manager.layer_config(interface.AttentionSpec(**fields), **windowed)
    spec_class = interface.SlidingWindowSpec if window else interface.FullAttentionSpec
    return spec_class(**fields, **windowed)


def cache_group(name, layer):
    if HAS_LAYER_CONFIGS:
        return interface.KVCacheGroup.from_layers({name: layer})
    return interface.KVCacheGroupSpec([name], layer)


def cache_config(config, layer_options, blocks, layout):
    layers = {
        name: attention_layer(config.cache_config.block_size, **options)
        for name, options in zip(LAYERS, layer_options, strict=True)
    }
    config.cache_config.kv_cache_layout = layout
    config.cache_config.num_gpu_blocks_override = config.cache_config.num_gpu_blocks = blocks + 1
    # vLLM would refuse a pool smaller than one request of the model's length, which tests need.
    length, config.model_config.max_model_len = config.model_config.max_model_len, BLOCK
    if HAS_LAYER_CONFIGS:
        from vllm.v1.core import kv_cache_planning as planning

        groups = planning.get_global_kv_cache_groups(config, [layers])
        (result,) = planning.get_kv_cache_configs(config, [layers], [2**30], groups)
    else:
        managers.register_all_kvcache_specs(config)
        (result,) = kv_cache_utils.get_kv_cache_configs(config, [layers], [2**30])
    config.model_config.max_model_len = length
    result.kv_cache_layout = layout
    return result


def for_rank(config, rank):
    own = copy.copy(config)
    own.parallel_config = copy.copy(config.parallel_config)
    own.parallel_config.rank = rank
    return own
