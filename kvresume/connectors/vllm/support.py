"""The check at start-up: whether this vLLM has the hooks and methods that we need.

It has three outcomes. All is there; only what reservations need is missing; or checkpoints are off.
"""

import inspect
import pkgutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kvresume.bridge.admission import RestoreAdmission
from kvresume.connectors.vllm import patches

_BASE = "vllm.distributed.kv_transfer.kv_connector.v1.base"
_CONNECTOR = f"{_BASE}:KVConnectorBase_V1"
_HYBRID = f"{_BASE}:SupportsHMA"

# By owner: each name, and for a method the parameters that we rely on. A hook of ours must have
# exactly those. A method that we call may have others after "...". ``patches.py`` lists the rest.
_Needs = dict[str, tuple[str, ...]]
_FOR_CHECKPOINTS: _Needs = {
    _CONNECTOR: (
        "bind_gpu_block_pool(gpu_block_pool)",
        "set_xfer_handshake_metadata_pp_aware(metadata)",
        "on_new_request(request)",
        "get_num_new_matched_tokens(request, num_computed_tokens)",
        "get_loaded_kv_cache_group_ids(request)",
        "update_state_after_alloc(request, blocks, num_external_tokens)",
        "build_connector_meta(scheduler_output)",
        "update_connector_output(connector_output)",
        "has_pending_block_frees()",
        "has_pending_push_work()",
        "reset_cache()",
        "register_kv_caches(kv_caches)",
        "get_handshake_metadata()",
        "bind_connector_metadata(connector_metadata)",
        "wait_for_save()",
        "get_transfer_results(finished_req_ids)",
        "build_connector_worker_meta()",
    ),
    _HYBRID: ("request_finished_all_groups(request, block_ids)",),
    f"{_BASE}:KVConnectorMetadata": (),
    f"{_BASE}:KVConnectorHandshakeMetadata": (),
    f"{_BASE}:KVConnectorWorkerMetadata": ("aggregate(other)",),
    f"{_BASE}:KVConnectorTransferResults": ("finished_recving", "failed_recving"),
    "vllm.v1.outputs:KVConnectorOutput": (
        *("kv_connector_worker_meta", "invalid_block_ids"),
        *("finished_recving", "failed_recving"),
    ),
    "vllm.config:KVTransferConfig": ("kv_load_failure_policy",),
    "vllm.v1.request:RequestStatus": ("RUNNING", "PREEMPTED", "FINISHED_ERROR"),
    "vllm.v1.core.kv_cache_utils:KVCacheBlock": ("block_id", "block_hash", "ref_cnt"),
    patches.POOL: (
        *("touch", "free_blocks", "evict_blocks"),
        *("get_num_free_blocks", "emit_cached_block_events"),
    ),
}
_FOR_RESERVATIONS: _Needs = {
    _CONNECTOR: ("bind_kv_cache_manager(kv_cache_manager)",),
    patches.MANAGER: ("get_blocks",),
    patches.POOL: ("get_cached_block",),
}


@dataclass(frozen=True)
class Support:
    """What the engine lacks, or has with other parameters."""

    for_checkpoints: list[str]
    for_reservations: list[str]

    @property
    def unused_hooks(self) -> list[str]:
        """The hooks of ours that vLLM mustn't call, as it may pass them other arguments."""
        needs = _FOR_RESERVATIONS[_CONNECTOR]
        if self.for_checkpoints:
            needs += _FOR_CHECKPOINTS[_CONNECTOR] + _FOR_CHECKPOINTS[_HYBRID]
        elif f"KVConnectorBase_V1.{needs[0]}" not in self.for_reservations:
            return []
        return [need.partition("(")[0] for need in needs]


def check_engine() -> Support:
    return Support(
        _missing(_FOR_CHECKPOINTS, patches.FOR_CHECKPOINTS),
        _missing(_FOR_RESERVATIONS, patches.FOR_RESERVATIONS),
    )


def own_admission(manager: Any) -> RestoreAdmission | None:
    """The cache manager itself, if it has the whole restore-admission API."""
    for name, wanted in vars(RestoreAdmission).items():
        if not name.startswith("_"):
            method = getattr(manager, name, None)
            if not callable(method) or _parameters(method) != _parameters(wanted):
                return None
    admission: RestoreAdmission = manager
    return admission


def has_chunk_splitter(scheduler_class: type) -> bool:
    return _has(scheduler_class, patches.CHUNK_SPLITTER)


def chunk_clipper(scheduler_class: type) -> str | None:
    """The name of the scheduler's method that has the last word on every chunk's length."""
    needs = (need for need in patches.CHUNK_CLIPPERS if _has(scheduler_class, need))
    return next((need.partition("(")[0] for need in needs), None)


def has(path: str, need: str) -> bool:
    return not _missing({path: (need,)})


def can_tell_of_unmapping() -> bool:
    return has(_CONNECTOR, "unregister_kv_caches()")


def base_class(name: str, module: str = _BASE) -> Any:
    """Return vLLM's class, or an empty one: kvresume must load on any vLLM to check it."""
    return _resolve(f"{module}:{name}") or type(name, (), {})


def _missing(*tables: Mapping[str, Sequence[str]]) -> list[str]:
    missing = []
    for path, names in (item for table in tables for item in table.items()):
        owner, owner_name = _resolve(path), path.partition(":")[2]
        if owner is None:
            missing.append(owner_name)
        else:
            missing += [f"{owner_name}.{name}" for name in names if not _has(owner, name)]
    return list(dict.fromkeys(missing))


def _resolve(path: str) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except Exception:  # whatever keeps it from us, it is missing
        return None


def _has(owner: type, need: str) -> bool:
    name, is_method, parameters = need.removesuffix(")").partition("(")
    if not is_method:
        return hasattr(owner, name) or name in getattr(owner, "__dataclass_fields__", ())
    if not callable(method := getattr(owner, name, None)):
        return False
    found = _parameters(method)
    first, has_more, later = parameters.partition("...")
    leading, named = (text.replace(",", " ").split() for text in (first, later))
    return (found[: len(leading)] if has_more else found) == leading and set(named) <= set(found)


def _parameters(method: Any) -> list[str]:
    try:
        return [name for name in inspect.signature(method).parameters if name != "self"]
    except (TypeError, ValueError):  # it is compiled
        return ["unknown"]
