"""What we use of vLLM's objects. mypy holds our code to these, and tests hold these to vLLM.

``compat.py`` reads the fields that only some releases have.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from enum import Enum
from typing import Any, Protocol

import torch

from kvresume.bridge.layout import Tables


class Request(Protocol):
    request_id: str
    status: Enum
    priority: int
    session_id: str | None
    kv_transfer_params: object
    kv_hints: object
    resumable: bool
    sampling_params: Any
    # What decides its KV.
    all_token_ids: list[int]
    cache_salt: str | None
    lora_request: Any
    mm_features: Sequence[Any]
    has_encoder_inputs: bool
    prompt_embeds: torch.Tensor | None
    prompt_is_token_ids: Sequence[bool] | None
    block_hashes: Sequence[bytes]
    # How far it has got.
    max_tokens: int
    num_tokens: int
    num_prompt_tokens: int
    num_output_tokens: int
    num_computed_tokens: int
    num_in_flight_tokens: int
    shared_prefix_boundary: int
    replay_start: int
    prefill_stats: Any
    skip_reading_prefix_cache: bool  # before 0.34
    skip_reading_external_kv: bool  # from 0.34
    has_failed_kv_load: bool  # from 0.36


class Block(Protocol):
    block_id: int
    block_hash: object
    ref_cnt: int
    is_null: bool


class Blocks(Protocol):
    """``KVCacheBlocks``."""

    blocks: Sequence[Sequence[Block]]

    def get_block_ids(self) -> Tables: ...


Hit = tuple[Blocks, int, int]
"""A hit in the GPU's prefix cache: its blocks, its tokens, and where the prompt branches off."""


class Pool(Protocol):
    """``BlockPool``."""

    blocks: Sequence[Block]
    num_gpu_blocks: int
    hash_block_size: int
    enable_kv_cache_events: bool
    kv_event_queue: list[Any]

    def get_num_free_blocks(self) -> int: ...
    def get_cached_block(self, block_hash: bytes, groups: list[int], /) -> object: ...
    def touch(self, blocks: Sequence[Block], /) -> None: ...
    def free_blocks(self, blocks: Iterable[Block], /) -> None: ...
    def evict_blocks(self, block_ids: set[int], /) -> None: ...
    def emit_cached_block_events(
        self, request: Request, num_blocks: int, block_tokens: int, group: int, /
    ) -> None: ...


class Manager(Protocol):
    """``KVCacheManager``."""

    block_pool: Pool
    coordinator: Any
    empty_kv_cache_blocks: Blocks
    kv_cache_event_metadata: Sequence[Any]
    max_model_len: int
    watermark_blocks: int

    def get_blocks(self, request_id: str, /) -> Blocks: ...
    def get_computed_blocks(self, request: Request, /) -> Hit: ...
    def free(self, request: Request, /) -> None: ...


class Step(Protocol):
    """``SchedulerOutput``."""

    num_scheduled_tokens: Mapping[str, int]
    preempted_req_ids: Collection[str] | None
    scheduled_cached_reqs: Any
    kv_cache_block_copies: Sequence[Any] | None
    kv_connector_block_state: Any
    has_sync_kv_loads: bool


class WorkerOutput(Protocol):
    """``KVConnectorOutput``."""

    kv_connector_worker_meta: Any
    finished_recving: set[str] | None
    failed_recving: set[str]
    invalid_block_ids: set[int]


class Config(Protocol):
    """``VllmConfig``. Its parts stay untyped: the namespace reads most of their fields by name."""

    additional_config: Any
    aux_output_config: Any
    cache_config: Any
    compilation_config: Any
    ec_transfer_config: Any
    kv_transfer_config: Any
    load_config: Any
    lora_config: Any
    model_config: Any
    parallel_config: Any
    scheduler_config: Any
    speculative_config: Any
    instance_id: str
    max_concurrent_batches: int
    max_in_flight_tokens: int
    num_speculative_tokens: int
    num_lookahead_tokens: int
    num_prefill_lookahead_tokens: int
    use_v2_model_runner: bool  # while there is a V1 runner


class CacheConfig(Protocol):
    """``KVCacheConfig``. ``groups.py`` reads its groups, whose classes differ by release."""

    kv_cache_groups: Sequence[Any]
    num_blocks: int
    needs_kv_cache_zeroing: bool
