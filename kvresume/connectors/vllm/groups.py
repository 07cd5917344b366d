"""Reads vLLM's cache groups and their layers' specs, and says which we can't checkpoint."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from vllm import envs

from kvresume.bridge.layout import Group, Kind, blocks_for
from kvresume.connectors.vllm.compat import HAS_LAYER_CONFIGS, RELEASE
from kvresume.connectors.vllm.protocols import CacheConfig, Config
from kvresume.connectors.vllm.support import can_tell_of_unmapping

# Exact names, since a subclass keeps its state in some other way.
_KIND_OF_SPEC = {
    "FullAttentionSpec": Kind.FULL,
    "MLAAttentionSpec": Kind.FULL,
    "SlidingWindowSpec": Kind.WINDOW,
    "SlidingWindowMLASpec": Kind.WINDOW,
    "ChunkedLocalAttentionSpec": Kind.CHUNKED,
    "MambaSpec": Kind.RECURRENT,
    "CircularBufferSpec": Kind.RING,
}
_KIND_OF_MANAGER = {  # from 0.35, a spec tells only what a page looks like
    "FullAttentionManager": Kind.FULL,
    "SlidingWindowManager": Kind.WINDOW,
    "DFlashSlidingWindowManager": Kind.WINDOW,
    "ChunkedLocalAttentionManager": Kind.CHUNKED,
    "MambaManager": Kind.RECURRENT,
    "CircularBufferManager": Kind.RING,
}
_PAGE_SPECS = {"AttentionSpec", "MLAAttentionSpec", "SelfAddressedMLASpec", "MambaSpec"}
_LATENT_SPECS = {"MLAAttentionSpec", "SlidingWindowMLASpec", "SelfAddressedMLASpec"}
_PAGE_FIELDS = (
    *("shapes", "dtypes", "mamba_type", "state_alignment"),
    *("kv_quant_mode", "cache_dtype_str", "tokens_per_state", "kv_head_major_slots"),
)


class UnsupportedError(Exception):
    """Why checkpoints must be off."""


def layer_specs(group: Any) -> dict[str, Any]:
    """Of the layers that this rank has. A pipeline stage may have none."""
    holder = group if HAS_LAYER_CONFIGS else group.kv_cache_spec
    if HAS_LAYER_CONFIGS or _is_several(holder):
        specs = holder.kv_cache_specs
        return {name: specs[name] for name in group.layer_names if name in specs}
    return dict.fromkeys(group.layer_names, holder)


def layer_page_bytes(spec: Any) -> int:
    """Without the padding that makes groups' pages equal, which the layer's tensor leaves out."""
    return int(spec.real_page_size_bytes)


def layer_format(spec: Any) -> str:
    """What decides a page's meaning besides its tensor's shape and type."""
    if type(spec).__name__ == "MambaSpec":
        required = {"shapes", "dtypes", "mamba_type"}
        required |= {"state_alignment"} if (0, 34) <= RELEASE <= (0, 35) else set()
    else:
        required = {"kv_quant_mode"}
        required |= {"kv_head_major_slots"} if RELEASE >= (0, 34) else set()
        required |= {"cache_dtype_str"} if is_replicated(spec) else set()
    names = (n for n in _PAGE_FIELDS if n in required | {"tokens_per_state"} or hasattr(spec, n))
    return repr({name: getattr(spec, name) for name in names})


def is_replicated(spec: Any) -> bool:
    """A latent page has no heads to divide, so the ranks that hold a token compute the same."""
    return type(spec).__name__ in _LATENT_SPECS


def shard_ranks(vllm_config: Config, spec: Any) -> int:
    """How many ranks divide a block's tokens, for a group or for one layer's spec."""
    context_ranks: int = vllm_config.parallel_config.decode_context_parallel_size
    return context_ranks if context_ranks > 1 and spec.dcp_sharded else 1


def ranks_with_same_tokens(rank: int, stage_ranks: int, num_shards: int) -> range:
    """Those of its stage, itself included. vLLM gives the shards to neighbouring ranks in turn."""
    first = rank - rank % stage_ranks
    return range(first + rank % num_shards, first + stage_ranks, num_shards)


def token_order(vllm_config: Config, specs: Iterable[Any]) -> list[object]:
    """What decides which tokens a rank's pages hold, or nothing if they hold them all.

    Ask a worker's config: beside NIXL, vLLM 0.32 changes the interleave only there.
    """
    shards = [shard_ranks(vllm_config, spec) for spec in specs]
    if max(shards, default=1) == 1:
        return []
    return [shards, vllm_config.parallel_config.cp_kv_cache_interleave_size]


def is_spread(spec: Any, tensor: Any, module: Any) -> bool:
    """Whether the layer's kernel keeps rows in the page's padding, which ``tensor`` leaves out.

    vLLM can give a kernel a view with smaller blocks, and spreads those over the padded page.
    """
    may_split = type(spec).__name__ == "SelfAddressedMLASpec" or pool_tokens([spec]) > 1
    if module is None or not may_split or spec.page_size_bytes == layer_page_bytes(spec):
        return False
    return len(module.kv_cache) > len(tensor)


def pool_tokens(specs: Iterable[Any]) -> int:
    """How many tokens these layers pool into one entry."""
    sizes = (spec.tokens_per_state for spec in specs)
    return math.lcm(*(size for size in sizes if isinstance(size, int) and size > 1))


def has_aligned_chunks(kv_cache_config: CacheConfig) -> bool:
    """A recurrent layer's prefill can't start at any token, as under VLLM_BATCH_INVARIANT."""
    kinds = map(_kind_of, kv_cache_config.kv_cache_groups)
    return RELEASE >= (0, 36) and any(
        kind is Kind.RECURRENT and fields.prefill_chunk_alignment > 1 for kind, fields in kinds
    )


def groups_of(vllm_config: Config, kv_cache_config: CacheConfig) -> tuple[Group, ...]:
    groups = []
    for index, group in enumerate(kv_cache_config.kv_cache_groups):
        try:
            groups.append(_group_of(vllm_config, group))
        except UnsupportedError as error:
            text = f"cache group {index} is {error}, which is not supported"
            raise UnsupportedError(text) from None
    if any(group.kind is Kind.REPLAYED for group in groups):
        _require_replay_at_edges(groups)
    return tuple(groups)


def require_supported(vllm_config: Config, kv_cache_config: CacheConfig) -> None:
    """Raises ``UnsupportedError`` if this engine does what we can't checkpoint safely."""
    if kv_cache_config is None or not kv_cache_config.kv_cache_groups:
        raise UnsupportedError("the engine gave us no KV cache groups")
    groups_of(vllm_config, kv_cache_config)
    _require_causal(vllm_config.compilation_config.static_forward_context)
    parallel, model = vllm_config.parallel_config, vllm_config.model_config
    modes = {
        "prefill context parallelism": parallel.prefill_context_parallel_size > 1,
        "a pooling model": model.runner_type != "generate",
        "a diffusion model": model.is_diffusion,
        # Such an engine unmaps the KV cache without waiting for copies, or telling us.
        "on this vLLM, sleep mode with VLLM_ENABLE_V1_MULTIPROCESSING=0": model.enable_sleep_mode
        and not envs.VLLM_ENABLE_V1_MULTIPROCESSING
        and not can_tell_of_unmapping(),
        # Such outputs are kept for each computed token, and a restore brings none of them back.
        "returning routed experts": vllm_config.aux_output_config.enabled,
    }
    for mode, is_used in modes.items():
        if is_used:
            raise UnsupportedError(f"{mode} is not supported")


def _require_causal(modules: Mapping[str, Any]) -> None:
    """A prefix LM's KV depends on later tokens too. From 0.35 only a worker's layers say so."""
    for name, module in modules.items():
        if any(one.__name__ == "PrefillPrefixLMAttention" for one in type(module).__mro__):
            raise UnsupportedError(f"layer {name} is non-causal attention, which is not supported")


def _require_replay_at_edges(groups: Sequence[Group]) -> None:
    """vLLM replays a window only where all groups' blocks end, and we need that at every edge."""
    edge_tokens = math.lcm(*(group.block_tokens for group in groups if group.kind is Kind.FULL))
    for group in groups:
        if group.kind not in (Kind.FULL, Kind.REPLAYED, Kind.RING):
            raise UnsupportedError(
                f"a replayed window beside a {group.kind} group is not supported"
            )
        if edge_tokens % group.block_tokens:
            raise UnsupportedError(
                "a replayed window needs full attention, in blocks that the others' sizes divide"
            )


def _is_several(spec: Any) -> bool:
    return type(spec).__name__ == "UniformTypeKVCacheSpecs"


def _group_of(vllm_config: Config, group: Any) -> Group:
    kind, fields = _kind_of(group)
    sizes = group if HAS_LAYER_CONFIGS else group.kv_cache_spec
    size, step_tokens = sizes.block_size, vllm_config.max_in_flight_tokens
    if kind is not Kind.RING and not sizes.prefix_cacheable:
        # Some are rebuilt by another group's replay, or read further back than their own goes.
        if kind is not Kind.WINDOW or sizes.prefix_replay_tokens != _reach_tokens(fields) + 1:
            raise UnsupportedError("one that vLLM neither caches nor replays in full")
        kind = Kind.REPLAYED
    shards = shard_ranks(vllm_config, sizes)
    if shards > 1 and kind is not Kind.FULL:
        raise UnsupportedError(f"a {kind} group that decode context parallelism divides")
    match kind:
        case Kind.FULL:
            return Group(kind, size * shards, shard_ranks=shards)
        case Kind.RING:
            return Group(kind, size, max_blocks=1)
        case Kind.WINDOW if HAS_LAYER_CONFIGS and _is_drafters(group):
            return _drafters_window(vllm_config, group)
        case Kind.WINDOW | Kind.REPLAYED:
            reach = _reach_tokens(fields)
            return Group(kind, size, reach, blocks_for(reach + step_tokens, size) + 1)
        case Kind.CHUNKED:
            chunk = fields.attention_chunk_size
            return Group(kind, size, chunk, blocks_for(chunk + step_tokens, size))
        case Kind.RECURRENT:
            return _recurrent_group(vllm_config, size, fields)


def _kind_of(group: Any) -> tuple[Kind, Any]:
    """Also returns whichever object has the kind's parameters."""
    if group.host_resident or not group.enable_kv_transfer:
        raise UnsupportedError("closed to connectors")
    if group.role != "default":
        raise UnsupportedError(str(getattr(group.role, "value", group.role)))
    if HAS_LAYER_CONFIGS:
        manager = group.manager_cls.__name__
        if manager not in _KIND_OF_MANAGER:
            raise UnsupportedError(manager)
        for spec in group.kv_cache_specs.values():
            if type(spec).__name__ not in _PAGE_SPECS:
                raise UnsupportedError(type(spec).__name__)
        return _KIND_OF_MANAGER[manager], group.manager_config.params
    spec = group.kv_cache_spec
    specs = list(spec.kv_cache_specs.values()) if _is_several(spec) else [spec]
    for spec in specs:
        if (kind := _KIND_OF_SPEC.get(type(spec).__name__)) is None:
            raise UnsupportedError(type(spec).__name__)
        if kind is Kind.FULL and spec.non_causal:
            raise UnsupportedError("non-causal attention")
    return _KIND_OF_SPEC[type(specs[0]).__name__], specs[0]  # vLLM groups only one kind together


def _reach_tokens(fields: Any) -> int:
    return int(fields.sliding_window - 1 + fields.extra_retained_tokens)


def _is_drafters(group: Any) -> bool:
    return bool(group.manager_cls.__name__ == "DFlashSlidingWindowManager")


def _drafters_window(vllm_config: Config, group: Any) -> Group:
    """A DFlash drafter reads only past a prompt's end, so a chunk has blocks only for its tail."""
    config, size = group.manager_config, group.block_size
    reach, step_tokens = _reach_tokens(config.params), vllm_config.max_in_flight_tokens
    if reach > config.params.tail_tokens:  # a load wouldn't get blocks for all of it
        raise UnsupportedError("a drafter's window that is longer than its tail")
    max_tokens = vllm_config.model_config.max_model_len
    most = group.manager_cls.max_admission_blocks(config, size, step_tokens, max_tokens)
    return Group(Kind.WINDOW, size, reach, most, gap_blocks=blocks_for(step_tokens, size))


def _recurrent_group(vllm_config: Config, size: int, fields: Any) -> Group:
    drafts = fields.num_speculative_blocks
    if HAS_LAYER_CONFIGS:
        mode = "align" if fields.enable_prefix_caching else "none"
    else:
        mode = fields.mamba_cache_mode
    if mode == "align":
        # The state moves to a new block as the tokens do, and the old one is held meanwhile.
        each_step = 1 + fields.num_prefill_checkpoint_blocks
        most = 1 + vllm_config.max_concurrent_batches * each_step
        is_sharded = vllm_config.parallel_config.decode_context_parallel_size > 1
        # From 0.35 these replies also keep their last edge's state, which is then a third one.
        most += drafts + bool(drafts or is_sharded)
        return Group(Kind.RECURRENT, size, max_blocks=most, draft_blocks=drafts)
    if mode != "none" or size < vllm_config.model_config.max_model_len:
        raise UnsupportedError(f"recurrent in cache mode {mode!r} with blocks of {size} tokens")
    return Group(Kind.RECURRENT, size, max_blocks=1)
