"""vLLM's own configuration objects for a model that is never loaded."""

import copy
import json
import time

import torch
from vllm.config import KVTransferConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.v1.core.kv_cache_utils import get_kv_cache_configs
from vllm.v1.core.single_type_kv_cache_manager import register_all_kvcache_specs
from vllm.v1.kv_cache_interface import FullAttentionSpec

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
    config = EngineArgs(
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
    ).create_engine_config()
    # Set afterwards, because the platform would refuse what it has no devices for.
    config.parallel_config.tensor_parallel_size = config.parallel_config.world_size = ranks
    config.scheduler_config.async_scheduling = asynchronous
    return config


def full_attention(config):
    spec = FullAttentionSpec(
        block_size=config.cache_config.block_size, num_kv_heads=2, head_size=32, dtype=torch.float32
    )
    return dict.fromkeys(LAYERS, spec)


def cache_config(config, specs, blocks, layout):
    register_all_kvcache_specs(config)
    config.cache_config.kv_cache_layout = layout
    config.cache_config.num_gpu_blocks_override = config.cache_config.num_gpu_blocks = blocks + 1
    # vLLM would refuse a pool smaller than one request of the model's length, which tests need.
    length, config.model_config.max_model_len = config.model_config.max_model_len, BLOCK
    (result,) = get_kv_cache_configs(config, [specs], [2**30])
    config.model_config.max_model_len = length
    result.kv_cache_layout = layout
    return result


def for_rank(config, rank):
    own = copy.copy(config)
    own.parallel_config = copy.copy(config.parallel_config)
    own.parallel_config.rank = rank
    return own
