"""All that we know about differences between vLLM's releases and its cache spec classes."""

import dataclasses
import inspect
import pkgutil
from dataclasses import dataclass
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1 import base

from kvresume.bridge.admission import RestoreAdmission

# Names that older engines lack. The gate says what that costs; importing must still work.
SupportsHMA: Any = getattr(base, "SupportsHMA", type("SupportsHMA", (), {}))
WorkerMetadata: Any = getattr(base, "KVConnectorWorkerMetadata", object)
HandshakeMetadata: Any = getattr(base, "KVConnectorHandshakeMetadata", object)

_CONNECTOR = f"{base.__name__}:KVConnectorBase_V1"
_MANAGER = "vllm.v1.core.kv_cache_manager:KVCacheManager"
_POOL = "vllm.v1.core.block_pool:BlockPool"
_OUTPUT = "vllm.v1.outputs:KVConnectorOutput"

_NEEDS = {
    "checkpoints": (
        (_CONNECTOR, "bind_gpu_block_pool"),
        (_CONNECTOR, "get_handshake_metadata"),
        (_CONNECTOR, "build_connector_worker_meta"),
        (_CONNECTOR, "reset_cache"),
        (_OUTPUT, "kv_connector_worker_meta"),
        (_POOL, "touch"),
        (_POOL, "free_blocks"),
        (_POOL, "reset_prefix_cache"),
    ),
    "restores": (
        (_CONNECTOR, "get_transfer_results"),
        (_OUTPUT, "failed_recving"),
        ("vllm.config:KVTransferConfig", "kv_load_failure_policy"),
    ),
    "reservations": (
        (_CONNECTOR, "bind_kv_cache_manager"),
        (_MANAGER, "allocate_slots"),
        (_MANAGER, "get_blocks"),
        (_MANAGER, "get_computed_blocks"),
        (_POOL, "get_num_free_blocks"),
    ),
    "early lookups": ((_CONNECTOR, "on_new_request"),),
    "saves on an idle engine": ((_CONNECTOR, "has_pending_push_work"),),
    "waiting for saves instead of preempting": ((_CONNECTOR, "has_pending_block_frees"),),
}


@dataclass(frozen=True)
class Support:
    missing: dict[str, list[str]]
    """What the engine lacks, by the feature that needs it."""

    def has(self, feature: str) -> bool:
        assert feature in _NEEDS
        return feature not in self.missing

    def __str__(self) -> str:
        return "; ".join(
            f"without {feature} (no {', '.join(names)})" for feature, names in self.missing.items()
        )


def check_engine() -> Support:
    missing = {
        feature: [
            f"{owner.partition(':')[2]}.{name}" for owner, name in needs if not _has(owner, name)
        ]
        for feature, needs in _NEEDS.items()
    }
    return Support({feature: names for feature, names in missing.items() if names})


def _has(owner_path: str, name: str) -> bool:
    try:
        owner = pkgutil.resolve_name(owner_path)
    except (ImportError, AttributeError):
        return False
    return hasattr(owner, name) or name in getattr(owner, "__dataclass_fields__", ())


def own_admission(manager: Any) -> RestoreAdmission | None:
    """The cache manager itself, if it has the whole restore-admission API."""
    for name, wanted in vars(RestoreAdmission).items():
        if not name.startswith("_"):
            method = getattr(manager, name, None)
            parameters = list(inspect.signature(wanted).parameters)[1:]
            if not callable(method) or list(inspect.signature(method).parameters) != parameters:
                return None
    admission: RestoreAdmission = manager
    return admission


def block_tokens(kv_cache_config: Any) -> tuple[int, ...]:
    return tuple(
        getattr(group, "kv_cache_spec", group).block_size
        for group in kv_cache_config.kv_cache_groups
    )


def layer_specs(group: Any) -> dict[str, Any]:
    spec = getattr(group, "kv_cache_spec", group)  # from 0.35 the group holds the specs itself
    specs: dict[str, Any] = getattr(spec, "kv_cache_specs", None) or {}
    return specs or dict.fromkeys(group.layer_names, spec)


def unsupported_reason(vllm_config: Any, kv_cache_config: Any) -> str | None:
    """What this engine does that we can't checkpoint safely, if anything."""
    if kv_cache_config is None or not kv_cache_config.kv_cache_groups:
        return "the engine gave us no KV cache groups"
    for index, group in enumerate(kv_cache_config.kv_cache_groups):
        if kind := _other_kind(group):
            return f"cache group {index} is {kind}, and only full attention is supported"
    parallel, model = vllm_config.parallel_config, vllm_config.model_config
    modes = {
        "speculative decoding": vllm_config.speculative_config is not None,
        "pipeline parallelism": parallel.pipeline_parallel_size > 1,
        "decode context parallelism": getattr(parallel, "decode_context_parallel_size", 1) > 1,
        "prefill context parallelism": getattr(parallel, "prefill_context_parallel_size", 1) > 1,
        "a pooling model": model.runner_type != "generate",
        "a diffusion model": getattr(model, "is_diffusion", False),
        "calculating KV scales": getattr(vllm_config.cache_config, "calculate_kv_scales", False),
        # Such outputs are kept for each computed token, and a restore brings none of them back.
        "returning routed experts": getattr(model, "enable_return_routed_experts", False)
        or getattr(getattr(vllm_config, "aux_output_config", None), "enabled", False),
    }
    return next((f"{mode} is not supported" for mode, used in modes.items() if used), None)


def _other_kind(group: Any) -> str | None:
    if getattr(group, "host_resident", False) or not getattr(group, "enable_kv_transfer", True):
        return "closed to connectors"
    # Exact names, since a subclass keeps its state in some other way.
    if manager := getattr(group, "manager_cls", None):
        if manager.__name__ != "FullAttentionManager":
            return str(manager.__name__)
        plain = "AttentionSpec"
    else:
        plain = "FullAttentionSpec"
    for spec in layer_specs(group).values():
        if type(spec).__name__ != plain:
            return type(spec).__name__
        if getattr(spec, "non_causal", False):
            return "non-causal attention"
    return None


def skips_cache(request: Any) -> bool:
    """True for prompt logprobs, for one."""
    flags = ("skip_reading_prefix_cache", "skip_reading_external_kv")
    return any(getattr(request, flag, False) for flag in flags)


def tokens_with_kv(request: Any) -> int:
    in_flight = getattr(request, "num_in_flight_tokens", 0)
    return int(min(request.num_computed_tokens - in_flight, request.num_tokens - 1))


def local_hit_blocks(manager: Any, request: Any) -> tuple[list[Any], ...]:
    blocks: tuple[list[Any], ...] = manager.get_computed_blocks(request)[0].blocks
    return blocks


def local_hit_tokens(manager: Any, request: Any) -> int:
    return int(manager.get_computed_blocks(request)[1])


def block_ids(manager: Any, request_id: str, admitted_with: Any) -> tuple[list[int], ...]:
    """Without the manager there are only the blocks that the request was admitted with."""
    blocks = manager.get_blocks(request_id) if hasattr(manager, "get_blocks") else admitted_with
    ids: tuple[list[int], ...] = blocks.get_block_ids()
    return ids


def watermark_blocks(manager: Any) -> int:
    return int(getattr(manager, "watermark_blocks", 0))


def transfer_results(finished: set[str], failed: set[str]) -> Any:
    return base.KVConnectorTransferResults(finished_recving=finished, failed_recving=failed)


def settings_of(config: Any, *names: str) -> dict[str, Any]:
    """Those of these fields that this release has. With no names, all of them."""
    names = names or tuple(field.name for field in dataclasses.fields(config))
    return {name: getattr(config, name) for name in names if hasattr(config, name)}
