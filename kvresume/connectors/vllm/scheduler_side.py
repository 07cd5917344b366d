"""The connector inside the scheduler: turns vLLM's calls into the bridge's events.

Nothing here blocks once the engine has started.
"""

import queue
import sqlite3
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from kvresume.bridge.accounting import Counters
from kvresume.bridge.admission import RestoreAdmission
from kvresume.bridge.layout import Layout
from kvresume.bridge.lookups import Lookups
from kvresume.bridge.messages import (
    Copied,
    Delete,
    DirectoryEvent,
    Evicted,
    Loaded,
    Outbox,
    Planned,
    SaveEnded,
    Stored,
)
from kvresume.bridge.restores import Restores
from kvresume.bridge.saves import Saves
from kvresume.bridge.waits import Waits
from kvresume.connectors.directory.service import DirectoryService
from kvresume.connectors.directory.store import OpenStore, open_folder, open_memory
from kvresume.connectors.log import logger
from kvresume.connectors.loop import SideLoop
from kvresume.connectors.vllm import compat
from kvresume.connectors.vllm.ledger import Ledger
from kvresume.connectors.vllm.namespace import Namespace
from kvresume.connectors.vllm.pins import Pins
from kvresume.connectors.vllm.prompts import is_cacheable, prompt_of
from kvresume.connectors.vllm.wire import RankReady, StepReports
from kvresume.settings import Settings

CLOSE_SECONDS = 2.0


@dataclass(frozen=True)
class Engine:
    """What vLLM has handed to the connector by the end of its start-up."""

    vllm_config: Any
    support: compat.Support
    layout: Layout
    ranks: Sequence[RankReady]
    pool: Any
    manager: Any | None


@dataclass
class _Tracked:
    request: Any
    namespace: bytes | None = None
    """What its KV was computed under. None until it runs, and if it can't be cached."""
    saved_tokens: int = 0
    restored_tokens: int = 0


class SchedulerSide:
    def __init__(
        self,
        settings: Settings,
        engine: Engine,
        side_loop: SideLoop,
        outbox: Outbox,
        counters: Counters,
        clock: Callable[[], float],
    ) -> None:
        self._settings = settings
        self._engine = engine
        self._side_loop = side_loop
        self._outbox = outbox
        self._clock = clock
        self._inbox: queue.SimpleQueue[DirectoryEvent] = queue.SimpleQueue()
        self._requests: dict[str, _Tracked] = {}
        self._prefilling: dict[str, Any] = {}  # its blocks, until the step that ends its prompt
        self._blocks_wanted = False
        self._host_used_bytes: dict[int, int] = {}

        self._store = self._open_store()
        if self._store.use_folder:
            outbox.workers.append(self._store.use_folder)
        formats = [rank.page_format for rank in engine.ranks]
        self._namespace = Namespace(engine.vllm_config, engine.layout, formats, self._store.folder)
        self.service = DirectoryService(
            self._store.directory, self._namespace.prefixes_of, side_loop.loop, self._inbox.put
        )
        self.pins = Pins(engine.pool)
        self.ledger: Ledger | None = None
        self._admission = self._choose_admission()
        num_slots = min(rank.budget.num_slots for rank in engine.ranks)
        self.saves = Saves(engine.layout, num_slots, outbox, counters)
        self.lookups = Lookups(settings.lookup_timeout, self.saves, outbox, counters)
        self.restores = Restores(
            engine.layout,
            self._admission,
            self.lookups,
            Waits(settings.max_wait, outbox, counters),
            outbox,
            counters,
            enforce=settings.admission == "on",
        )

    def new_request(self, request: Any) -> None:
        """Also for a preempted request, which starts over."""
        self._receive()
        self._requests.setdefault(request.request_id, _Tracked(request)).namespace = None
        look_up = (
            self._engine.support.has("restores")
            and not compat.skips_cache(request)
            and is_cacheable(request, self._engine.vllm_config)
        )
        prompt = prompt_of(request, request.num_tokens, self._namespace.key)
        resumed = request.num_preemptions > 0
        manager = self._engine.manager if self._engine.support.has("reservations") else None
        self.restores.begin(
            request.request_id,
            prompt,
            self._clock(),
            look_up=look_up,
            resumed=resumed,
            local_hit=partial(compat.local_hit_tokens, manager, request) if manager else None,
        )
        self._flush()

    def matched_tokens(self, request: Any, local_tokens: int) -> int | None:
        self._receive()
        if request.request_id not in self.restores:
            self.new_request(request)
        answer = self.restores.poll(request.request_id, local_tokens, self._clock())
        self._flush()
        return answer

    def allocated(self, request: Any, blocks: Any, external_tokens: int) -> None:
        request_id = request.request_id
        if external_tokens:
            self.restores.start_copy(request_id, blocks.get_block_ids(), external_tokens)
        elif request_id in self.restores:
            restore, tracked = self.restores.admitted(request_id), self._requests[request_id]
            if self.ledger:
                self.ledger.running(request_id)
            if not restore.resumed:
                tracked.restored_tokens = restore.restored_tokens
            if is_cacheable(request, self._engine.vllm_config):
                tracked.namespace = restore.prompt.namespace
                if tracked.saved_tokens == 0:
                    self._prefilling[request_id] = blocks

    def end_pass(self, scheduled_tokens: dict[str, int]) -> None:
        now = self._clock()
        self._blocks_wanted |= self.restores.end_pass(now)
        self._receive()
        self.saves.end_step(now)
        self.restores.tick(now)
        self._checkpoint_prompts(scheduled_tokens)
        if self._blocks_wanted:
            for save_id in self.saves.late_pins():
                if self.pins.withholds(save_id):
                    self.saves.give_way(save_id, now)
        self._blocks_wanted = False
        self._flush()

    def worker_reports(self, step: StepReports) -> None:
        now = self._clock()
        self._host_used_bytes = self._host_used_bytes | step.host_used_bytes
        for report in step.reports:
            match report:
                case Copied():
                    self.saves.copied(report)
                case Stored():
                    self.saves.stored(report, now)
                case Loaded():
                    self.restores.loaded(report, now)
        self._flush()

    def finished(self, request: Any, block_ids: Sequence[Sequence[int]]) -> int:
        """Returns how many of its prompt tokens were restored."""
        request_id = request.request_id
        if request_id not in self._requests:
            return 0
        self._prefilling.pop(request_id, None)
        if self.ledger:
            self.ledger.finished(request_id)
        tracked = self._requests.pop(request_id)
        if request_id in self.restores:
            self.restores.cancel(request_id)
        elif request.status.name != "FINISHED_ERROR":
            # Aborts too: that is how a stop string reaches the scheduler.
            self._checkpoint(tracked, compat.tokens_with_kv(request), block_ids, running=False)
        self._flush()
        return tracked.restored_tokens

    def will_free_blocks(self) -> bool:
        """vLLM asks this when a running request needs a block and there is none."""
        self._blocks_wanted = True
        return self.pins.withholds_any()

    def needs_steps(self) -> bool:
        return bool(len(self.saves) or self._outbox.workers or not self._inbox.empty())

    def reset(self) -> None:
        self._namespace.move()
        self._start_over()
        logger.info("the cache was reset: this engine now has a namespace of its own")

    def gpu_reset_ended(self, succeeded: bool) -> None:
        """vLLM raises, and never resets us, if blocks stay held after it has preempted everyone.

        A restore can't be preempted, so that can follow a weight update. From here it looks like
        any other refused reset, and only the next one that succeeds tells them apart.
        """
        key = self._namespace.key
        statuses = (tracked.request.status.name for tracked in self._requests.values())
        if succeeded:
            self._namespace.resume()
        elif "RUNNING" not in statuses:
            self._namespace.suspend()
            logger.warning("a cache reset was refused: the store is set aside until one succeeds")
        if self._namespace.key != key:
            self._start_over()

    def status(self) -> dict[str, Any]:
        """Safe to call from another thread."""
        return {
            "waiting": self.restores.waiters(self._clock()),
            "reservations": self._admission is not None and self._settings.admission == "on",
            "copies_in_flight": self.restores.num_copies,
            "saves_pending": len(self.saves),
            "namespace": {"id": self._namespace.key[:8].hex(), "private": self._namespace.private},
            "store": {
                "kind": "folder" if self._store.folder else "memory",
                "used_bytes": self._store.directory.used_bytes,
                "capacity_bytes": self._store.capacity_bytes,
            },
            "host_memory": {
                "used_bytes": sum(self._host_used_bytes.values()),
                "capacity_bytes": int(self._settings.host_memory),
            },
        }

    def close(self) -> None:
        if self._side_loop.run(self.service.close(CLOSE_SECONDS), 3 * CLOSE_SECONDS):
            self._store.resources.close()

    def _open_store(self) -> OpenStore:
        def evicted(object_ids: list[bytes]) -> None:
            self._inbox.put(Evicted(object_ids))

        engine, folder = self._engine, self._settings.folder
        model = str(engine.vllm_config.model_config.served_model_name)
        if folder:
            try:
                return open_folder(folder, self._settings.store_size, engine.layout, model, evicted)
            except (sqlite3.Error, OSError) as error:
                logger.warning(
                    "using host memory only: the store in %s can't be used (%s). It is left as it "
                    "is; move it away or set store to another folder",
                    folder,
                    error,
                )
        room_bytes = min(rank.budget.object_room_bytes for rank in engine.ranks)
        return open_memory(room_bytes * len(engine.ranks), engine.layout, model, evicted)

    def _choose_admission(self) -> RestoreAdmission | None:
        engine = self._engine
        if self._settings.admission == "off" or not engine.support.has("reservations"):
            return None
        if engine.manager is None:
            logger.warning("going on without reservations: vLLM didn't bind its cache manager")
            return None
        # An engine enforces its own reservations, so they are no use as a shadow.
        if self._settings.admission == "on" and (own := compat.own_admission(engine.manager)):
            return own
        self.ledger = Ledger(
            engine.manager, engine.layout.block_tokens, lambda id_: self._requests[id_].request
        )
        if self._settings.admission == "on":
            self.ledger.enforce()
        return self.ledger

    def _checkpoint_prompts(self, scheduled_tokens: dict[str, int]) -> None:
        for request_id, blocks in list(self._prefilling.items()):
            tracked = self._requests[request_id]
            num_tokens = tracked.request.num_prompt_tokens
            step_tokens = scheduled_tokens.get(request_id, 0)
            if step_tokens and tracked.request.num_computed_tokens + step_tokens >= num_tokens:
                del self._prefilling[request_id]
                block_ids = compat.block_ids(self._engine.manager, request_id, blocks)
                self._checkpoint(tracked, num_tokens, block_ids, running=True)

    def _checkpoint(
        self, tracked: _Tracked, num_tokens: int, blocks: Sequence[Sequence[int]], *, running: bool
    ) -> None:
        if tracked.namespace != self._namespace.key or num_tokens <= tracked.saved_tokens:
            return
        request = tracked.request
        prompt = prompt_of(request, num_tokens, self._namespace.key)
        save = self.saves.begin(request.request_id, prompt, blocks, self._clock(), running=running)
        if save:
            self.pins.pin(save.id, save.block_ids)
            tracked.saved_tokens = len(save.prompt.tokens)

    def _start_over(self) -> None:
        now = self._clock()
        self.saves.reset(now)
        self.restores.reset(self._namespace.key, now)
        self._flush()

    def _receive(self) -> None:
        while not self._inbox.empty():
            match event := self._inbox.get():
                case Planned():
                    self.saves.planned(event)
                case SaveEnded():
                    self.saves.ended(event, self._clock())
                case Evicted(object_ids):
                    self._outbox.workers.append(Delete(object_ids))
                case _:
                    self.lookups.replied(event, self._clock())

    def _flush(self) -> None:
        """Carry out all but the workers' jobs, which wait for the step."""
        outbox = self._outbox
        if outbox.directory:
            self.service.send(outbox.directory)
            outbox.directory = []
        while outbox.unpin:
            self.pins.unpin(outbox.unpin.pop())
        for line in outbox.log:
            logger.log(line.level, "%s", line.text)
        outbox.log.clear()
