"""The cache layers of the largest agent models, from vLLM's model code on no device.

Each function aligns the config's ``cache_config`` and resolves its layout as a start on a GPU
does, and returns what the model runner collects. The rig's own model stays in the config.
The layer of an MTP drafter is not included.
"""

import copy
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch
from transformers import DeepseekV4Config, Glm5NextConfig, Qwen4ExpConfig
from vllm.config import ModelConfig, set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.model_executor.layers import rotary_embedding
from vllm.model_executor.layers.attention import mla_attention
from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn
from vllm.model_executor.models import ModelRegistry
from vllm.models.deepseek_v4.nvidia import flashmla as v4_attention
from vllm.models.deepseek_v4.nvidia import model as v4_model
from vllm.models.deepseek_v41.nvidia import flashmla as v41_attention
from vllm.models.deepseek_v41.nvidia import vl_model as v41_model
from vllm.models.glm5next.common import model as glm_model
from vllm.models.qwen4_exp.nvidia import model as qwen_model
from vllm.models.qwen4_exp.nvidia import ple_layer, qsa
from vllm.platforms.interface import Platform
from vllm.transformers_utils.configs.deepseek_v41 import DeepseekV41Config
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backends import utils as backend_utils
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.worker.gpu import attn_utils

from kvresume.connectors.vllm.compat import HAS_LAYER_CONFIGS

# Neither config.json could be read from the Hub. What isn't listed is transformers' default.
# GLM: the defaults are zai-org/GLM-5.3-Flash's, except that they pool 16 tokens. These values
# are from public projects that quote the checkpoint's config.
GLM = {"index_kpool": 4, "mla_use_nope": True, "indexer_rope_interleave": True, "mhc": True}
# Qwen: from several public projects that quote Qwen/Qwen3.8-Flash-Next's config, and agree.
QWEN = {
    "hidden_size": 2560,
    "num_hidden_layers": 48,
    "num_attention_heads": 24,
    "max_position_embeddings": 262144,
    "linear_num_value_heads": 48,
    "mamba_ssm_dtype": "float32",
    "output_gate_type": "sigmoid",
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 128,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
    "ple_layer_ids": [2],
    "eos_token_id": 248044,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10_000_000,
        "partial_rotary_factor": 0.25,
        "mrope_section": [11, 11, 10],
        "mrope_interleaved": True,
    },
}
# V4.1: from vLLM's recipe for deepseek-ai/DeepSeek-V4.1-Flash, and from several public projects
# that quote its config. The numbers of heads and ranks shape only weights.
DEEPSEEK = {
    "vocab_size": 50000,
    "hidden_size": 5120,
    "num_hidden_layers": 40,
    "num_attention_heads": 64,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "q_lora_rank": 1280,
    "o_lora_rank": 1024,
    "o_groups": 8,
    "rms_norm_eps": 1e-6,
    "sliding_window": 128,
    "compress_ratios": [0] * 2 + [2] * 18 + [1] * 20,
    "kv_source_layer_ids": [2, 8, 14, 20],
    "index_source_layer_ids": [2, 8, 14, 20, 24, 28, 32, 36],
    "index_n_heads": 32,
    "index_head_dim": 128,
    "index_topk": 512,
    "max_position_embeddings": 1048576,
    "rope_theta": 10_000,
    "compress_rope_theta": 160_000,
    "rope_parameters": {
        "rope_type": "yarn",
        "factor": 16,
        "original_max_position_embeddings": 65536,
    },
}


def deepseek_v4_flash(config):
    """With transformers' default dimensions."""
    published = DeepseekV4Config()
    if not HAS_LAYER_CONFIGS:  # earlier releases read the config as the checkpoint has it
        published.compress_ratios = [published.compress_rates[one] for one in published.layer_types]
        published.rope_parameters = dict(DEEPSEEK["rope_parameters"])
    build = partial(_deepseek_attention, v4_attention, block_tokens=256)
    return _layers(config, v4_model.DeepseekV4ForCausalLM, published, build, fp8=True)


def deepseek_v4_1_flash(config):
    published = DeepseekV41Config(text_config=copy.deepcopy(DEEPSEEK))
    build = partial(_deepseek_attention, v41_attention, block_tokens=128)
    return _layers(config, v41_model.DeepseekV41ForCausalLM, published, build, fp8=True)


def _deepseek_attention(module, config, *, block_tokens):
    """The attention layers with FlashMLA, which own all of the model's caches."""
    config.kernel_config = copy.copy(config.kernel_config)
    config.kernel_config.enable_jit_warmup = False
    config.cache_config.block_size = block_tokens
    config.cache_config.user_specified_block_size = True
    with (
        mock.patch.object(torch.cuda, "Event"),
        mock.patch.object(module, "compute_fp8_einsum_recipe", return_value=(None, None)),
        # vLLM 0.32 replays a window only with that runner.
        mock.patch.object(type(config), "use_v2_model_runner", True, create=True),
    ):
        for index in range(config.model_config.hf_config.num_hidden_layers):
            module.DeepseekV4FlashMLAAttention(config, f"model.layers.{index}.attn")


def glm_5_3_flash(config, *, fp8=False):
    """As on Hopper, or with ``fp8`` as on Blackwell, which is how vLLM's recipe pairs them."""
    backend = AttentionBackendEnum["FLASHINFER_MLA_SPARSE" + ("" if fp8 else "_SM90")].get_class()
    kernels = SimpleNamespace(is_sparse=True, supports_dense_mha_prefill=False, dcp_world_size=1)

    def build(own):
        with (
            mock.patch.object(glm_model, "Glm5NextMoE", _Absent),
            mock.patch.object(mla_attention, "get_attn_backend", return_value=backend),
            mock.patch.object(backend, "get_impl_cls", return_value=lambda **_: kernels),
        ):
            model = glm_model.Glm5NextModel(vllm_config=own, prefix="language_model.model")
        for layer in model.modules():
            # It decides the prefill checkpoints. Set afterwards, since the kernel wouldn't load.
            if hasattr(layer, "kda_prefill_backend"):
                layer.kda_prefill_backend = "flashkda"

    published = Glm5NextConfig(text_config=copy.deepcopy(GLM))
    return _layers(config, glm_model.Glm5NextForConditionalGeneration, published, build, fp8)


def qwen3_8_flash_next(config, *, fp8=False):
    """As on Hopper or Blackwell. ``fp8`` is for the attention pages, not for the indexer's."""

    def build(own):
        with (
            mock.patch.object(qwen_model, "Qwen4ExpSparseMoeBlock", _Absent),
            mock.patch.object(qsa, "Qwen4ExpQSAFlashAttentionImpl", create=True),  # vLLM 0.32's
            mock.patch.object(ple_layer, "Qwen4ExpNGramEmbedding", _Absent),
            mock.patch.object(
                qwen_gdn_linear_attn,
                "_resolve_gdn_prefill_backend",
                return_value=("auto", "flashinfer"),
            ),
        ):
            qwen_model.Qwen4ExpModel(vllm_config=own, prefix="language_model.model")

    published = Qwen4ExpConfig(text_config=copy.deepcopy(QWEN))
    return _layers(config, qwen_model.Qwen4ExpForConditionalGeneration, published, build, fp8)


class _Absent(torch.nn.Identity):
    """For experts and embedding tables, which own no cache and need more process groups."""


def _layers(config, model_class, published, build, fp8):
    published.architectures, published.dtype = [model_class.__name__], torch.bfloat16
    own = copy.copy(config)
    own.compilation_config = copy.copy(config.compilation_config)
    own.compilation_config.static_forward_context = {}
    cache = config.cache_config
    cache.cache_dtype = "fp8" if fp8 else "auto"
    cache.user_specified_block_size = False
    with ExitStack() as stack:
        # The registry would inspect a class that it knows only by name in a new process.
        stack.enter_context(mock.patch.dict(ModelRegistry.models))
        ModelRegistry.register_model(model_class.__name__, model_class)
        own.model_config = ModelConfig(
            model=config.model_config.model,
            hf_overrides=lambda _: published,
            dtype="bfloat16",
            max_model_len=config.model_config.max_model_len,
            skip_tokenizer_init=True,
            enforce_eager=True,
        )
        own.try_verify_and_update_config()
        ranks = config.parallel_config.tensor_parallel_size
        for name, size in {"_TP": ranks, "_PP": 1}.items():
            group = SimpleNamespace(
                world_size=size, rank_in_group=0, is_first_rank=True, is_last_rank=True
            )
            stack.enter_context(mock.patch.object(parallel_state, name, group))
        stack.enter_context(mock.patch.dict(rotary_embedding._ROPE_DICT, clear=True))
        stack.enter_context(set_current_vllm_config(own))
        with torch.device("meta"), set_default_torch_dtype(torch.bfloat16):
            build(own)
        # The base class's is the one that CUDA uses.
        Platform.update_block_size_for_backend(own)
        if HAS_LAYER_CONFIGS:
            layers = attn_utils.get_kv_cache_layer_configs(own)
        else:
            layers = attn_utils.get_kv_cache_spec(own)
        modules = own.compilation_config.static_forward_context
        backends = dict.fromkeys(modules[name].get_attn_backend() for name in layers)
        layouts = [layout.name for layout in backend_utils.get_supported_kv_cache_layouts(backends)]
        backend_utils.resolve_kv_cache_layout(own, [layouts], layers.values())
    return layers
