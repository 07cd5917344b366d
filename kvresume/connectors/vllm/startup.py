"""The scheduler's start-up: puts the workers' handshakes together into the engine's layout."""

import errno
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from kvresume.bridge.layout import Group, Kind, Layout, Writers
from kvresume.connectors.disk import NO_ROOM, require_direct_io
from kvresume.connectors.log import logger
from kvresume.connectors.vllm import compat
from kvresume.connectors.vllm.groups import (
    UnsupportedError,
    groups_of,
    has_aligned_chunks,
    ranks_with_same_tokens,
)
from kvresume.connectors.vllm.protocols import CacheConfig, Config, Manager, Pool
from kvresume.connectors.vllm.support import has_chunk_splitter
from kvresume.connectors.vllm.wire import RankReady, RankUnable
from kvresume.plugin import is_only_consumer
from kvresume.settings import Settings, bad_setting


@dataclass(frozen=True)
class EngineInfo:
    """What vLLM has handed to the connector by the end of its start-up."""

    vllm_config: Config
    layout: Layout
    ranks: Sequence[RankReady]
    pool: Pool
    manager: Manager | None
    can_reserve: bool
    can_capture_before_reuse: bool
    """A worker gets a step's jobs before anything writes to a block that the step has reused."""
    has_neighbours: bool
    """Other connectors run beside ours."""

    @property
    def paced_tokens(self) -> int:
        """A restored prompt must run token by token up to a multiple of this."""
        layout = self.layout
        return _pool_tokens(self.ranks) if layout.is_recurrent and not layout.needs_edges else 1

    @property
    def has_reply_edges(self) -> bool:
        """A reply's step leaves an exact state at an edge. With drafts, stages write it later."""
        has_stages = self.vllm_config.parallel_config.pipeline_parallel_size > 1
        is_late = has_stages and self.layout.is_recurrent and not self.layout.is_exact
        return not (is_late or self.layout.needs_edges)


def prepare_folder(settings: Settings) -> None:
    if folder := settings.folder:
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            if error.errno in (*NO_ROOM, errno.EIO):  # the store is down, and will be set aside
                return
            accepted = f"'memory' or a folder that can be created ({error.strerror})"
            raise bad_setting("store", settings.store, accepted) from None
        if settings.direct_io:
            require_direct_io(folder)


def recompute_failed_loads(transfer_config: Any) -> None:
    """The scheduler reads this just after it has created the connector."""
    if transfer_config.kv_load_failure_policy != "recompute":
        transfer_config.kv_load_failure_policy = "recompute"
        logger.info("set kv_load_failure_policy to 'recompute': no load may fail a request")


def warn_of_embedding_inputs(vllm_config: Config, transfer_config: Any) -> None:
    """The plugin keeps embedding inputs closed, unless vLLM didn't load it."""
    media = vllm_config.model_config.multimodal_config
    is_open = media is not None and media.allow_missing_mm_embeddings
    if is_open and vllm_config.ec_transfer_config is None and is_only_consumer(transfer_config):
        logger.warning("clients can send embedding tensors: add kvresume to VLLM_PLUGINS")


def engine_of(
    vllm_config: Config,
    kv_cache_config: CacheConfig,
    handshakes: Collection[RankReady | RankUnable],
    pool: Pool | None,
    manager: Manager | None,
    missing_for_reservations: Sequence[str],
    *,
    is_only_connector: bool,
) -> EngineInfo:
    """Raises ``UnsupportedError``."""
    ranks = _ready_ranks(vllm_config, handshakes)
    if pool is None:
        raise UnsupportedError("vLLM didn't bind its block pool")
    missing = missing_for_reservations or ["vLLM's cache manager"] * (manager is None)
    if manager is None and (
        vllm_config.scheduler_config.policy == "priority" or pool.enable_kv_cache_events
    ):
        raise UnsupportedError(f"priorities and KV events need {', '.join(missing)}")
    layout = settle_layout(vllm_config, kv_cache_config, ranks, has_manager=manager is not None)
    # Another connector's loads aren't ordered after our captures.
    captures_first = is_only_connector and not compat.writes_new_blocks_early(
        kv_cache_config, manager
    )
    if missing:
        text = "going on without reservations: this vLLM is missing APIs: %s"
        logger.warning(text, ", ".join(missing))
    _log_copies(ranks)
    return EngineInfo(
        vllm_config,
        layout,
        ranks,
        pool,
        manager,
        not missing,
        captures_first,
        not is_only_connector,
    )


def _ready_ranks(
    vllm_config: Config, handshakes: Collection[RankReady | RankUnable]
) -> list[RankReady]:
    ranks = []
    for handshake in handshakes:
        if isinstance(handshake, RankUnable):
            raise UnsupportedError(handshake.reason)
        ranks.append(handshake)
    ranks.sort(key=lambda rank: rank.rank)
    if [rank.rank for rank in ranks] != list(range(vllm_config.parallel_config.world_size)):
        raise UnsupportedError("this executor doesn't put all ranks under one scheduler")
    return ranks


def _log_copies(ranks: Sequence[RankReady]) -> None:
    for rank in ranks:
        if (copies := rank.copies) is None:
            continue
        if cause := copies.fallback_cause:
            logger.warning("rank %d's fast copies failed their check: %s", rank.rank, cause)
        logger.info(
            "rank %d copies pages on the %s path: %.1f GB/s into blocks, %.1f GB/s out of them",
            *(rank.rank, copies.path),
            *(copies.load_bytes_per_second / 1e9, copies.save_bytes_per_second / 1e9),
        )


def settle_layout(
    vllm_config: Config,
    kv_cache_config: CacheConfig,
    ranks: Sequence[RankReady],
    *,
    has_manager: bool,
) -> Layout:
    groups = groups_of(vllm_config, kv_cache_config)
    recurrent = [group for group in groups if group.kind is Kind.RECURRENT]
    # Without prefix caching a state stays in one block, and vLLM doesn't shape the chunks.
    stays_in_place = any(group.max_blocks == 1 for group in recurrent)
    # A reply's state may have taken in drafts that were rejected.
    has_drafts = vllm_config.speculative_config is not None and any(g.is_state for g in groups)
    obstacle = None
    if has_aligned_chunks(kv_cache_config):
        obstacle = "aligned prefill chunks"
    elif recurrent and compat.lookahead_tokens(vllm_config) > 1:
        # From inside a block, vLLM must stop at the next edge, but not that close to the end.
        obstacle = "a drafter that reads several tokens ahead"
    elif recurrent and _pool_tokens(ranks) > 1:
        scheduler_class = vllm_config.scheduler_config.get_scheduler_cls()
        can_pace = has_manager and has_chunk_splitter(scheduler_class)
        if stays_in_place or not can_pace:
            obstacle = "pooled attention entries"
    if stays_in_place and (cause := "speculative decoding" if has_drafts else obstacle):
        raise UnsupportedError(f"a recurrent model with {cause} needs --enable-prefix-caching")
    if obstacle and any(group.shard_ranks > 1 for group in groups):
        # vLLM sets states aside at their own edges, which are seldom those of attention.
        raise UnsupportedError(f"decode context parallelism with {obstacle} is not supported")
    if obstacle:
        logger.info(
            "with %s, this model's checkpoints end only at block edges in prompts", obstacle
        )
    elif has_drafts:
        logger.info("with speculative decoding, replies' checkpoints end only at block edges")
    page_bytes = tuple(tuple(rank.page_bytes) for rank in ranks)
    writers = _writers(groups, ranks, vllm_config.parallel_config.tensor_parallel_size)
    # Batch invariance would be lost to a last chunk of one token, which runs on decode kernels.
    min_run_tokens = 1 + has_aligned_chunks(kv_cache_config)
    is_exact = not (obstacle or has_drafts)
    host_starts = tuple(sorted({rank.first_rank_of_host for rank in ranks}))
    return Layout(
        groups, page_bytes, is_exact, writers, min_run_tokens, obstacle is not None, host_starts
    )


def _pool_tokens(ranks: Sequence[RankReady]) -> int:
    return math.lcm(*(rank.pool_tokens for rank in ranks))


def _writers(groups: Sequence[Group], ranks: Sequence[RankReady], stage_ranks: int) -> Writers:
    writers = tuple(
        tuple(
            ranks_with_same_tokens(rank.rank, stage_ranks, group.shard_ranks)[0]
            if index in rank.replicated
            else rank.rank
            for index, group in enumerate(groups)
        )
        for rank in ranks
    )
    is_shared = any(set(own) != {rank} for rank, own in enumerate(writers))
    return writers if is_shared else None
