"""A model's cache layout, from vLLM's own model code on torch's meta device."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backends import utils as backend_utils
from vllm.v1.worker.gpu import attn_utils

from kvresume.connectors.transfers.budget import HostBudget
from kvresume.connectors.vllm import groups, startup
from kvresume.connectors.vllm.compat import HAS_LAYER_CONFIGS
from kvresume.connectors.vllm.wire import RankReady
from kvresume.tools.doctor.facts import ModelLayout
from kvresume.tools.simulator.config import cache_configs

_POOL_BLOCKS = 1024
_USUAL_UTILIZATION = 0.92


def layout_of(config: Any) -> ModelLayout:
    """Raises ``UnsupportedError`` where the connector would turn checkpoints off."""
    layers, weight_bytes = _build(config)
    if not layers:
        raise groups.UnsupportedError("the model has no KV cache")
    order = config.cache_config.kv_cache_layout
    given_blocks = config.cache_config.num_gpu_blocks_override  # the next call replaces it
    own, by_rank = cache_configs(config, lambda _: layers, _POOL_BLOCKS, order)
    for cache in (own, *by_rank):
        groups.require_supported(config, cache)
    parallel = config.parallel_config
    ranks = [_handshake(parallel, rank, cache) for rank, cache in enumerate(by_rank)]
    layout = startup.settle_layout(config, own, ranks, has_manager=True)
    weight_bytes //= parallel.pipeline_parallel_size
    block_bytes = max(map(max, layout.page_bytes))
    pool_blocks = given_blocks or _pool_bytes(config.cache_config, weight_bytes) // block_bytes
    later_bytes = weight_bytes if config.model_config.enable_sleep_mode else 0
    if current_platform.is_cpu():
        later_bytes = weight_bytes + pool_blocks * block_bytes
    return ModelLayout(
        layout,
        parallel.data_parallel_size_local,
        config.model_config.max_model_len,
        parallel.tensor_parallel_size,
        pool_blocks,
        later_bytes,
    )


def _pool_bytes(cache_config: Any, weight_bytes: int) -> int:
    """For one rank. It leaves out activations, which only a run of the model can measure."""
    if cache_config.kv_cache_memory_bytes or not current_platform.is_cuda_alike():
        return cache_config.kv_cache_memory_bytes or 0
    utilization = cache_config.gpu_memory_utilization or _USUAL_UTILIZATION
    return max(int(current_platform.get_device_total_memory() * utilization) - weight_bytes, 0)


def _build(config: Any) -> tuple[dict[str, Any], int]:
    """The layers that have a cache, and the bytes of one tensor-parallel rank's weights."""
    with _as_first_rank(config.parallel_config), set_current_vllm_config(config):
        with torch.device("meta"), set_default_torch_dtype(config.model_config.dtype):
            model = initialize_model(vllm_config=config)
        current_platform.update_block_size_for_backend(config)
        if HAS_LAYER_CONFIGS:
            layers: dict[str, Any] = attn_utils.get_kv_cache_layer_configs(config)
        else:
            layers = attn_utils.get_kv_cache_spec(config)
        modules = config.compilation_config.static_forward_context
        backends = dict.fromkeys(modules[name].get_attn_backend() for name in layers)
        orders = [order.name for order in backend_utils.get_supported_kv_cache_layouts(backends)]
        backend_utils.resolve_kv_cache_layout(config, [orders], layers.values())
    return layers, sum(parameter.nbytes for parameter in model.parameters())


@contextmanager
def _as_first_rank(parallel: Any) -> Iterator[None]:
    """Layers ask their process groups only for sizes. One stage here has all the layers."""
    ranks, engines = parallel.tensor_parallel_size, parallel.data_parallel_size
    sizes = {
        **{"_WORLD": ranks, "_TP": ranks, "_ETP": ranks, "_PP": 1},
        **{"_DP": engines, "_EP": ranks * engines, "_EPLB": ranks * engines},
        "_DCP": parallel.decode_context_parallel_size,
        "_PCP": parallel.prefill_context_parallel_size,
    }
    before = {name: getattr(parallel_state, name) for name in sizes}
    vars(parallel_state).update({name: _group(size) for name, size in sizes.items()})
    try:
        yield
    finally:
        vars(parallel_state).update(before)


def _group(size: int) -> SimpleNamespace:
    return SimpleNamespace(
        world_size=size,
        rank=0,
        local_rank=0,
        rank_in_group=0,
        is_first_rank=True,
        is_last_rank=True,
        device_group=SimpleNamespace(size=lambda: size, rank=lambda: 0),
    )


def _handshake(parallel: Any, rank: int, cache: Any) -> RankReady:
    by_group = [groups.layer_specs(group).values() for group in cache.kv_cache_groups]
    page_bytes = [sum(map(groups.layer_page_bytes, specs)) for specs in by_group]
    pool_tokens = groups.pool_tokens(spec for specs in by_group for spec in specs)
    replicated = frozenset(
        index
        for index, specs in enumerate(by_group)
        if specs and all(map(groups.is_replicated, specs))
    )
    budget, first = HostBudget(0, page_bytes), rank - rank % parallel.local_world_size
    return RankReady(
        rank, page_bytes, budget, pool_tokens, b"", replicated, first_rank_of_host=first
    )
