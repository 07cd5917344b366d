"""The scheduler's end of the store: its directory, its namespace, and how its tiers are doing."""

import queue
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any

from kvresume.bridge.explain.more_room import Tier
from kvresume.bridge.messages import DirectoryEvent, Evicted
from kvresume.connectors.directory.service import DirectoryService
from kvresume.connectors.directory.store import open_store
from kvresume.connectors.log import logger
from kvresume.connectors.thread import JobThread
from kvresume.connectors.vllm.events import Announcer
from kvresume.connectors.vllm.hosts import is_store_shared
from kvresume.connectors.vllm.namespace import Namespace
from kvresume.connectors.vllm.startup import EngineInfo
from kvresume.connectors.vllm.wire import RankState
from kvresume.connectors.weights import memo_folder
from kvresume.connectors.yardstick import Yardstick
from kvresume.settings import MEMORY_STORE, Settings, size_text


class Storage:
    def __init__(
        self,
        settings: Settings,
        engine: EngineInfo,
        thread: JobThread,
        clock: Callable[[], float],
    ) -> None:
        if not is_store_shared(settings, engine.ranks):
            settings = settings.model_copy(update={"store": MEMORY_STORE})
        self._settings = settings
        self._handshakes = engine.ranks
        self.inbox: queue.SimpleQueue[DirectoryEvent] = queue.SimpleQueue()
        self.ranks: dict[int, RankState] = {}
        self.announcer: Announcer | None = None
        rank_bytes = min(rank.budget.object_room_bytes for rank in engine.ranks)
        max_tokens = engine.vllm_config.model_config.max_model_len
        yardstick = partial(Yardstick.of, engine.layout, max_tokens, engine.pool.num_gpu_blocks - 1)
        self.store = store = open_store(
            settings,
            rank_bytes,
            engine.layout,
            str(engine.vllm_config.model_config.served_model_name),
            clock,
            self._evicted,
            yardstick(is_lasting=True).pool_bytes,
        )
        self.is_lasting = store.kind != "memory"
        self.keeps_copies = self.is_lasting and settings.host_mode == "cache"
        self._yardstick = yardstick(is_lasting=self.is_lasting)
        given_bytes = (settings.given_host_bytes or 0) * engine.layout.num_hosts
        self._host_bytes = given_bytes or sum(rank.budget.total_bytes for rank in engine.ranks)
        self._host_room_bytes = len(engine.ranks) * rank_bytes * (settings.host_mode == "cache")
        if self.is_lasting and engine.layout.writers:  # each host of a stage keeps its own copy
            stage_ranks = engine.vllm_config.parallel_config.tensor_parallel_size
            self._host_room_bytes //= max(stage_ranks // len(engine.layout.host_of(0)), 1)
        self._limited_by = next(filter(None, (rank.limited_by for rank in engine.ranks)), None)
        self._log_sizes()
        formats = [rank.page_format for rank in engine.ranks]
        digests = memo_folder(settings) if self.is_lasting else None
        weights = [rank.proof.weights for rank in engine.ranks if rank.proof]
        self.namespace = Namespace(
            engine.vllm_config, engine.layout, formats, digests, weights, settings.weights_id
        )
        layout, manager = engine.layout, engine.manager
        if manager and engine.pool.enable_kv_cache_events and Announcer.supports(layout):
            self.announcer = Announcer(store.directory, self.namespace, layout, manager, store.kind)
        self.service = DirectoryService(
            store.directory,
            self.namespace.prefixes_of,
            thread,
            self.inbox.put,
            engine.layout if self.keeps_copies else None,
            self.announcer,
        )

    @property
    def has_news(self) -> bool:
        return not self.inbox.empty() or bool(self.announcer and self.announcer.has_events)

    def tiers(self) -> list[Tier]:
        """Those whose misses a larger setting could have spared."""
        directory = self.store.directory
        store = Tier(
            "store_size" if self.is_lasting else "host_memory",
            "recompute",
            size_bytes=lambda: directory.capacity_bytes if self.is_lasting else self._host_bytes,
            capacity_blocks=lambda: directory.capacity_blocks,
            used_share=lambda: directory.used_bytes / max(directory.capacity_bytes, 1),
            keeps_running=not directory.running_is_spare,
            lifetime_seconds=self._settings.store_lifetime,
        )
        if not self.keeps_copies:
            return [store]
        host = Tier(
            "host_memory",
            "store_read",
            size_bytes=lambda: self._host_bytes,
            # Prefetching may take half of it, and what that reads counts as from the store.
            capacity_blocks=lambda: self._host_room_bytes // self._yardstick.block_bytes // 2,
            used_share=lambda: 1,  # only eviction takes from it what the store still has
            keeps_running=False,
            lifetime_seconds=None,
        )
        return [store, host]

    def status(self) -> dict[str, Any]:
        """Safe to call from another thread."""
        directory, ranks = self.store.directory, self.ranks.values()
        conversation_bytes = self._yardstick.conversation_bytes
        return {
            "conversation_size": {
                "tokens": self._yardstick.conversation_tokens,
                "bytes": conversation_bytes,
            },
            "namespace": {"id": self.namespace.id, "private": self.namespace.private},
            "store": {
                "kind": self.store.kind,
                "used_bytes": directory.used_bytes,
                "capacity_bytes": directory.capacity_bytes,
                "auto": self._is_store_auto,
                "conversations": directory.capacity_bytes // conversation_bytes,
                "set_aside": {
                    "directory": directory.health.cause,
                    "reads": next(filter(None, (rank.reads_cause for rank in ranks)), None),
                    "writes": next(filter(None, (rank.writes_cause for rank in ranks)), None),
                },
            },
            "host_memory": {
                "mode": self._settings.host_mode,
                "used_bytes": sum(rank.host_used_bytes for rank in ranks),
                "capacity_bytes": self._host_bytes,
                "auto": self._settings.given_host_bytes is None,
                "limited_by": self._limited_by,
                "conversations": self._host_room_bytes // conversation_bytes,
                "pinned": all(rank.is_pinned for rank in self._handshakes),
                "numa_nodes": [rank.numa_node for rank in self._handshakes],
            },
            "copies": [asdict(rank.copies) for rank in self._handshakes if rank.copies],
        }

    @property
    def _is_store_auto(self) -> bool:
        settings = self._settings
        return not (settings.given_store_bytes if self.is_lasting else settings.given_host_bytes)

    def _log_sizes(self) -> None:
        holds, store_bytes = self._yardstick.holds, self.store.directory.capacity_bytes
        how = "as set" if self._settings.given_host_bytes else "auto"
        if self._limited_by:
            how += f", limited by the free memory of {self._limited_by}"
        use = f"room for {holds(self._host_room_bytes)}"
        use = use if self._settings.host_mode == "cache" else "it only stages copies"
        logger.info("host_memory comes to %s (%s): %s", size_text(self._host_bytes), how, use)
        if self.is_lasting:
            how = "auto" if self._is_store_auto else "as set"
            text = "the store's size comes to %s (%s): room for %s"
            logger.info(text, size_text(store_bytes), how, holds(store_bytes))
        # Only of what the machine imposed. ``kvresume doctor`` also judges the user's own sizes.
        is_imposed = self._is_store_auto if self.is_lasting else self._limited_by
        if is_imposed and (cause := self._yardstick.shortfall(store_bytes)):
            text = "%s for checkpoints is too small to help much: %s"
            logger.warning(text, size_text(store_bytes), cause)

    def _evicted(self, object_ids: list[bytes]) -> None:
        self.inbox.put(Evicted(object_ids))
        if self.announcer:
            self.announcer.evicted(object_ids)
