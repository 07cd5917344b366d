"""The namespace: everything besides a request that changes KV bytes."""

import dataclasses
import json
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
import vllm

from kvresume.bridge.keys import Prefixes, Prompt, digest
from kvresume.bridge.layout import Layout
from kvresume.connectors import buckets
from kvresume.connectors.log import logger
from kvresume.connectors.vllm.protocols import Config
from kvresume.connectors.weights import Adapters, UnknownWeightsError, Weights

_FILE_LOAD_FORMATS = {
    *("auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "mistral", "pt", "gguf"),
    *("bitsandbytes", "runai_streamer", "runai_streamer_sharded", "sharded_state"),
}
_WHERE_NOT_WHAT = {"_name_or_path", "name_or_path", "_commit_hash", "transformers_version"}
_FIELDS = {
    "model_config": (
        *("dtype", "quantization", "quantization_config", "model_impl", "model_class_overrides"),
        *("disable_sliding_window", "code_revision"),
        "max_model_len",  # LongRoPE picks its factors by it
    ),
    "cache_config": (
        *("cache_dtype", "kv_cache_dtype_skip_layers", "kv_cache_layout", "sliding_window"),
        *("kv_sharing_fast_prefill", "mamba_cache_dtype", "mamba_ssm_cache_dtype"),
    ),
    "parallel_config": (
        *("tensor_parallel_size", "pipeline_parallel_size"),
        *("data_parallel_size", "enable_expert_parallel"),
    ),
    "attention_config": ("use_non_causal", "indexer_kv_dtype"),
    "load_config": ("load_format", "ignore_patterns"),
    "lora_config": ("lora_dtype", "target_modules", "enable_tower_connector_lora"),
}
_MEDIA_FIELDS = (
    *("mm_processor_kwargs", "media_io_kwargs", "mm_device_do_normalize", "mm_hasher_algorithm"),
    *("mm_encoder_attn_dtype", "mm_encoder_fp8_scale_path"),
    *("video_pruning_rate", "video_pruning_method"),
)
_ENVIRONMENT = (
    *("VLLM_BATCH_INVARIANT", "VLLM_FLOAT32_MATMUL_PRECISION", "VLLM_KV_CACHE_LAYOUT"),
    *("VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT", "K_SCALE_CONSTANT", "V_SCALE_CONSTANT"),
    "VLLM_SSM_CONV_STATE_LAYOUT",
)


class Namespace:
    def __init__(
        self,
        vllm_config: Config,
        layout: Layout,
        page_formats: Sequence[bytes],
        digests: Path | None,
        hosts_weights: Sequence[list[bytes] | str] = (),
        given_id: str | None = None,
    ) -> None:
        """``hosts_weights`` has each host's ``identify_weights``, unless this is the only host.

        With no folder for ``digests`` nothing outlives the process, so no weights are read.
        """
        self._lasting_key: bytes | None = None
        self._suspended_key: bytes | None = None
        if digests:
            found = hosts_weights or [identify_weights(vllm_config, digests, given_id)]
            first, *others = found
            if cause := next((one for one in found if isinstance(one, str)), None):
                logger.warning("checkpoints will serve this run only: %s", cause)
            else:
                self._lasting_key = digest(
                    first if all(one == first for one in others) else found,
                    _engine_settings(vllm_config),
                    [(g.kind, g.block_tokens, g.reach_tokens) for g in layout.groups],
                    layout.page_bytes,
                    layout.is_exact,
                    page_formats,
                )
        self.key = self._lasting_key or os.urandom(32)
        # An adapter can then be swapped under a running request, and nothing tells us.
        swappable = vllm.envs.VLLM_ALLOW_RUNTIME_LORA_UPDATING
        # And another host's files of an adapter can't be read from here.
        are_known = not swappable and len(hosts_weights) < 2
        weights = Weights(digests) if digests and are_known else None
        self._adapters = Adapters(weights, _started_ns(vllm_config))

    @property
    def id(self) -> str:
        return self.key[:8].hex()

    @property
    def private(self) -> bool:
        return self.key != self._lasting_key

    def move(self) -> None:
        """The weights may have been replaced by ones that we can't know."""
        self.key, self._suspended_key = os.urandom(32), None
        self._adapters = Adapters(None, 0)

    def suspend(self) -> None:
        """Like ``move``, until ``resume``."""
        self.key, self._suspended_key = os.urandom(32), self._suspended_key or self.key

    def resume(self) -> None:
        self.key, self._suspended_key = self._suspended_key or self.key, None

    def prefixes_of(self, prompt: Prompt) -> Prefixes | None:
        """It hashes and reads files, so it runs on the directory's thread."""
        if prompt.adapter is None:
            return Prefixes(prompt)
        identity = self._adapters.identify(prompt.adapter)
        return Prefixes(prompt, identity) if identity else None


def identify_weights(vllm_config: Config, digests: Path, given_id: str | None) -> list[bytes] | str:
    """The digests of the weights that this host has loaded, or why they are unknown."""
    weights, started_ns = Weights(digests), _started_ns(vllm_config)
    try:
        return [
            _weights_digest(weights, model, load, started_ns, given_id)
            for model, load in _models(vllm_config)
        ]
    except (UnknownWeightsError, OSError, ValueError) as error:
        return str(error) or repr(error)


def note_buckets(vllm_config: Config) -> None:
    """Call before the weights are loaded, so that a later change to their objects is noticed."""
    for source in {_source(model) for model, _ in _models(vllm_config)}:
        if buckets.is_in_bucket(source):
            buckets.note_before_loading(source)


def _started_ns(vllm_config: Config) -> int:
    """vLLM's instance id is the time when its config was made, before any weights were read."""
    instance_id = str(vllm_config.instance_id)
    return int(instance_id) if instance_id.isdecimal() else time.time_ns()


def _models(vllm_config: Config) -> list[tuple[Any, Any]]:
    """Each model's config and load config. A drafter's layers have their KV in the pages too."""
    models = [(vllm_config.model_config, vllm_config.load_config)]
    drafting = vllm_config.speculative_config
    drafter = drafting and drafting.draft_model_config
    if drafter is not None and drafter is not vllm_config.model_config:
        models.append((drafter, drafting.draft_load_config or models[0][1]))
    return models


def _source(model: Any) -> str:
    return str(model.model_weights or model.model)


def _weights_digest(
    weights: Weights, model: Any, load: Any, started_ns: int, given_id: str | None
) -> bytes:
    """Local files are read whatever the operator says, so a stale id can't hide their change."""
    source, has_files = _source(model), load.load_format in _FILE_LOAD_FORMATS
    is_remote = "://" in source or vllm.envs.VLLM_USE_MODELSCOPE
    if has_files and (Path(source).exists() or not is_remote):
        content = _files_digest(weights, model, load, started_ns)
        return digest(content, given_id) if given_id else content
    if given_id:  # with the source, as several models may be given one id
        return digest("given", given_id, source.rstrip("/"))
    try:
        if not has_files:
            text = f"load format {load.load_format!r} has no files that we can read"
            raise UnknownWeightsError(text)
        if not buckets.is_in_bucket(source):
            raise UnknownWeightsError("the weights come from no folder, bucket or Hugging Face Hub")
        # The sharded format's pattern chooses among the objects.
        return digest(buckets.identify(source), load.model_loader_extra_config.get("pattern"))
    except UnknownWeightsError as error:
        raise UnknownWeightsError(f"{error}. Set weights_id to name the weights yourself") from None


def _files_digest(weights: Weights, model: Any, load: Any, started_ns: int) -> bytes:
    if Path(source := _source(model)).exists():
        return weights.identify(Path(source).absolute(), started_ns)
    snapshot = huggingface_hub.snapshot_download(
        source,
        revision=model.revision,
        cache_dir=load.download_dir,
        local_files_only=True,
        ignore_patterns="*",
    )
    # A snapshot is filled during start-up, but its files are never replaced.
    return weights.identify(Path(snapshot), None)


def _engine_settings(vllm_config: Config) -> str:
    model = vllm_config.model_config
    settings = {
        "vllm": vllm.__version__,
        "models": [(one.hf_config.to_dict(), one.quantization) for one, _ in _models(vllm_config)],
        "media": _fields_of(model.multimodal_config, *_MEDIA_FIELDS),
        "environment": {name: os.environ.get(name) for name in _ENVIRONMENT},
        "additional": vllm_config.additional_config,
    }
    for section, names in _FIELDS.items():
        settings[section] = _fields_of(getattr(vllm_config, section), *names)
    return json.dumps(_plain(settings), sort_keys=True)


def _fields_of(config: Any, *names: str) -> dict[str, Any]:
    """A section that the engine doesn't use is None."""
    return {} if config is None else {name: getattr(config, name) for name in names}


def _plain(value: Any) -> Any:
    """JSON that reads the same in every process, wherever the model lies."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {
            field.name: getattr(value, field.name)
            for field in dataclasses.fields(value)
            if hasattr(value, field.name)
        }
    if isinstance(value, dict):
        return {str(k): _plain(v) for k, v in value.items() if k not in _WHERE_NOT_WHAT}
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value if isinstance(value, str | int | float | None) else str(value)
