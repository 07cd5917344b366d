"""The connector inside the scheduler: vLLM's calls become the bridge's events, and its commands
are carried out. Nothing here blocks once the engine has started.
"""

import math
import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from kvresume.bridge.accounting import SaveOutcome
from kvresume.bridge.admission import RestoreAdmission
from kvresume.bridge.admission.decision import Verdict
from kvresume.bridge.admission.waiters import waiters
from kvresume.bridge.checkpoints import Ending
from kvresume.bridge.core import Bridge, Setup
from kvresume.bridge.explain.history import End
from kvresume.bridge.hints import Report, parse_hints
from kvresume.bridge.layout import Tables
from kvresume.bridge.messages import (
    Delete,
    Evicted,
    Keep,
    Loaded,
    Planned,
    SaveEnded,
    Stored,
    UseStore,
)
from kvresume.bridge.outbox import Outbox
from kvresume.bridge.request import Request
from kvresume.bridge.restore import Restore
from kvresume.bridge.save import deletion_of
from kvresume.connectors.log import Throttle
from kvresume.connectors.vllm import compat, protocols, replay, support
from kvresume.connectors.vllm.gate import Gate
from kvresume.connectors.vllm.kv_hints import hints_of
from kvresume.connectors.vllm.ledger import Ledger
from kvresume.connectors.vllm.new_blocks import NewBlocks
from kvresume.connectors.vllm.patches import Patches
from kvresume.connectors.vllm.pins import Pins
from kvresume.connectors.vllm.progress import Progress, min_last_chunk_tokens
from kvresume.connectors.vllm.prompts import is_cacheable, prompt_of
from kvresume.connectors.vllm.protocols import Blocks, Step, WorkerOutput
from kvresume.connectors.vllm.remote_kv import RemoteKv
from kvresume.connectors.vllm.reporting import Reporting
from kvresume.connectors.vllm.request_ids import client_id_of
from kvresume.connectors.vllm.resets import Resets
from kvresume.connectors.vllm.startup import EngineInfo
from kvresume.connectors.vllm.storage import Storage
from kvresume.connectors.vllm.weight_updates import WeightWatch
from kvresume.connectors.vllm.wire import StepReports
from kvresume.settings import Settings


class SchedulerSide:
    """For the scheduler's thread. A ``Request`` is the bridge's, and its ``handle`` is vLLM's."""

    def __init__(
        self,
        settings: Settings,
        engine: EngineInfo,
        storage: Storage,
        patches: Patches,
        reporting: Reporting,
        outbox: Outbox,
        clock: Callable[[], float],
    ) -> None:
        self._engine, self._config = engine, engine.vllm_config
        self._manager = engine.manager if engine.can_reserve else None
        self.storage, self._reporting, self._outbox, self._clock = storage, reporting, outbox, clock
        counters, history = reporting.counters, reporting.history
        self._log = Throttle()
        self._is_stalling = False
        self._arrivals: list[protocols.Request] = []
        if storage.is_lasting:
            outbox.workers.append(UseStore(storage.store.owner))

        self.ledger: Ledger | None = None
        api = self._choose_admission(settings.admission)
        self.bridge = Bridge(_setup(settings, engine, storage), api, outbox, counters, history)
        self.pins = Pins(engine.pool)
        self._new_blocks = NewBlocks(engine.layout, compat.draft_tokens(self._config))
        self.progress = Progress(
            engine, self.bridge, storage, self._new_blocks, patches, clock, self._flush
        )
        self.resets = Resets(engine, storage, self.bridge, self.pins, self._flush, clock)
        self._remote_kv = RemoteKv(storage.namespace, self._new_blocks, self.resets, outbox)
        self._gate: Gate | None = None
        if self.ledger and self.bridge.queue.enforces:
            assert self._manager
            self._gate = Gate(
                self._manager, self.ledger, self.bridge, counters, clock, self._receive
            )
            patches.gate(self._manager, self._gate)
        patches.watch_new_blocks(self._new_blocks.handed_out)
        patches.watch_resets(self.resets.before_gpu_reset, self.resets.after_gpu_reset)
        patches.watch_engine_core(WeightWatch(self.resets.weights_may_change).before_call)
        patches.keep_unlisted(self.resets.outdated)
        if engine.manager and self._config.scheduler_config.policy == "priority":
            patches.unlist_unwritten_on_preemption(engine.manager, engine.layout)

    def _choose_admission(self, mode: str) -> RestoreAdmission | None:
        if mode == "off" or self._manager is None:
            return None
        # An engine enforces its own reservations, so they are no use as a shadow.
        if mode == "on" and (own := support.own_admission(self._manager)):
            return own
        self.ledger = Ledger(
            self._manager,
            self._engine.layout.groups,
            compat.draft_tokens(self._config),
            lambda request_id: self.bridge.requests[request_id].handle,
        )
        return self.ledger

    # A request's life.

    def arrived(self, handle: protocols.Request) -> None:
        """A connector that hears of the request after us may yet shorten a prefill's prompt."""
        if self._engine.has_neighbours and parse_hints(handle.kv_transfer_params)[0].remote_decode:
            self._arrivals.append(handle)
        else:
            self._enqueue(handle)

    def _enqueue(self, handle: protocols.Request) -> None:
        """Also for a preempted request, which starts over."""
        self._receive()
        bridge, now, cacheable = self.bridge, self._clock(), is_cacheable(handle, self._config)
        prompt = prompt_of(handle, handle.num_tokens, self.storage.namespace.key)
        if request := bridge.requests.get(handle.request_id):
            self._stop_running(request, now)
            bridge.preempt(request, now)
        else:
            hints, num_ignored = hints_of(handle)
            self._reporting.counters.ignored_hints += num_ignored
            hints = replace(hints, save=hints.save and cacheable)
            if not self._engine.has_neighbours:
                hints = replace(hints, remote_prefill=False, remote_decode=False)
            priority = handle.priority * (self._config.scheduler_config.policy == "priority")
            stops = handle.sampling_params.all_stop_token_ids if handle.sampling_params else set()
            request = bridge.arrive(
                handle.request_id, handle, prompt, hints, priority, stops, client_id_of(handle), now
            )
            self.progress.arrived(request)
        self.resets.queued(handle)
        skips = compat.skips_cache(handle)  # vLLM ignores our answer for such a request
        is_brought = request.conversation.hints.remote_prefill and not request.was_admitted
        look_up = cacheable and not (skips or is_brought)
        bridge.enqueue(request, prompt, now, look_up=look_up, ends_pass=skips)
        self._flush()

    def matched_tokens(self, handle: protocols.Request, local_tokens: int) -> int | None:
        """Return how many tokens to load beyond the GPU's own hit, or None to be asked again."""
        if self._gate and (verdict := self._gate.take_verdict(handle)):
            return 0 if verdict is Verdict.STOP else None
        self._receive()
        queued = self.bridge.restores.queued
        if handle.request_id not in queued:  # vLLM has preempted it outside a pass
            self._enqueue(handle)
        restore = queued[handle.request_id]
        may_go = self.bridge.admission.decide(restore, local_tokens, self._clock()) is Verdict.GO
        if may_go:
            compat.mark_branch(handle, restore.shared_tokens)
            if self._manager and compat.hits_inside_blocks(self._manager):
                restore.partial_hit_tokens = self._local_hit_tokens(handle) or 0
        self._flush()
        return restore.missing_tokens if may_go else None

    def loaded_groups(self, handle: protocols.Request) -> tuple[int, ...]:
        """vLLM asks before a load and after it, by when checkpoints may have turned off."""
        restore = self.bridge.restores.queued.get(handle.request_id)
        offered_tokens = restore.selected_tokens if restore else 0
        layout = self._engine.layout
        loaded_tokens = layout.replay_tokens and handle.num_computed_tokens
        return replay.loaded_groups(layout, loaded_tokens or offered_tokens)

    def allocated(self, handle: protocols.Request, blocks: Blocks, external_tokens: int) -> None:
        request_id, tables, now = handle.request_id, blocks.get_block_ids(), self._clock()
        queued = self.bridge.restores.queued
        # Another connector fills blocks in its own way.
        foreign_tokens = queued[request_id].foreign_tokens if external_tokens else math.inf
        self._new_blocks.allocated(handle, tables, foreign_tokens)
        if external_tokens:
            self.bridge.restores.start_copy(queued[request_id], tables, external_tokens, now)
            self.resets.restore_blocks.copies[request_id] = []
            if self.ledger:
                self.ledger.loading(request_id)
        elif restore := queued.get(request_id):
            self.resets.admitted(handle)
            has_output = handle.num_output_tokens > 0
            if self._engine.has_neighbours and not restore.restored_tokens:
                self._note_other_load(restore, tables)
            self.bridge.admit(restore, handle.shared_prefix_boundary, now, has_output=has_output)
            self._reporting.is_awaited = True
            self.progress.prefilling[restore.request] = blocks
            if self.ledger:
                self.ledger.running(handle)

    def _note_other_load(self, restore: Restore, tables: Tables) -> None:
        request, stats = restore.request, restore.request.handle.prefill_stats
        if stats and stats.num_external_cached_tokens and not request.was_admitted:
            # vLLM computes the last token even if it is loaded.
            most_tokens = len(restore.prompt.tokens) - 1 - restore.local_tokens
            restore.other_tokens = min(stats.num_external_cached_tokens, most_tokens)
            if request.conversation.hints.has_remote_kv:
                self._remote_kv.began(request, tables)

    def finished(self, handle: protocols.Request, tables: Tables) -> Report:
        self._take_arrivals()
        request, now = self.bridge.requests.get(handle.request_id), self._clock()
        if request is None:
            return Report()
        hints = request.conversation.hints
        if request.run:
            self._stop_running(request, now)
        known_tokens = handle.num_prompt_tokens if hints.remote_decode else handle.num_tokens
        ending = Ending(
            known_tokens=known_tokens,
            kv_tokens=compat.tokens_with_kv(handle),
            computed_tokens=handle.num_computed_tokens,
            reply=handle.all_token_ids[handle.num_tokens - handle.num_output_tokens : known_tokens],
            failed=handle.status.name == "FINISHED_ERROR",
        )
        namespace = None
        if hints.remote_prefill or hints.remote_decode:
            namespace = self._remote_kv.vouched_namespace(request, tables, ending.kv_tokens)
        if cut := self.bridge.close(request, ending, _end_of(handle), now):
            self.progress.save(request, cut, tables, ending.computed_tokens)
        self._new_blocks.finished(handle, tables)
        self._flush()
        return Report(request.restored_tokens, request.store_tokens, hints, namespace)

    def _stop_running(self, request: Request, now: float) -> None:
        self.progress.stopped(request, now)
        self._remote_kv.loading.pop(request.id, None)
        if self.ledger:
            self.ledger.release_external_boundary_admission(request.id)

    # A step.

    def end_pass(self, step: Step) -> None:
        bridge, now = self.bridge, self._clock()
        is_blocked = bridge.admission.end_pass(now, is_idle=not step.num_scheduled_tokens)
        for request_id in step.preempted_req_ids or ():
            request = bridge.requests.get(request_id)
            if request and request.run and request.handle.status.name == "PREEMPTED":
                self._enqueue(request.handle)
        if self._gate:
            self._gate.end_pass(step)
        self._receive()
        bridge.run_timers(now)
        if erase := self._new_blocks.end_pass(step):
            self._outbox.workers.append(erase)
        if self.progress.prefilling:
            self.progress.end_pass(step, now)
        if bridge.saves.pending and (is_blocked or self._is_stalling):
            self._flush()
            for save in bridge.saves.late_pins(stalling=self._is_stalling):
                if self.pins.withholds(save.id):
                    bridge.saves.abandon(save, SaveOutcome.GAVE_WAY, now)
        self._is_stalling = False
        self._flush()
        if self.ledger:
            self.ledger.end_pass(step.num_scheduled_tokens)
        if self._reporting.is_awaited:
            self._reporting.is_awaited = not self._reporting.thread.idle

    def worker_reports(self, output: WorkerOutput) -> None:
        step: StepReports | None = output.kv_connector_worker_meta
        if output.finished_recving:
            self.resets.restore_blocks.copies_ended(output.finished_recving)
        if self._remote_kv.loading:
            self._remote_kv.workers_reported(output)
        if output.invalid_block_ids:  # other requests may have hit them in vLLM's cache
            self.bridge.saves.abandon_all(SaveOutcome.OTHER_LOAD_FAILED, self._clock())
        if step:
            self.storage.ranks = self.storage.ranks | step.ranks
            for report in step.reports:
                self.bridge.worker_reported(report, self._clock())
                if isinstance(report, Loaded) and report.request_id in self.bridge.requests:
                    compat.allow_another_load(self.bridge.requests[report.request_id].handle)
        self._flush()

    def will_free_blocks(self) -> bool:
        """vLLM asks this when a running request needs a block and there is none."""
        self._is_stalling = True
        if self._gate:
            return self._gate.stalls() or self.pins.withholds_any()
        # Only the gate can make that safe with adapters.
        return self._config.lora_config is None and self.pins.withholds_any()

    def needs_steps(self) -> bool:
        """A pause waits for this to be false, and the KV cache may be unmapped after one."""
        bridge = self.bridge
        in_flight = bridge.saves.pending or bridge.restores.num_copies or self._outbox.workers
        return bool(in_flight or self.storage.has_news or self._reporting.is_awaited)

    # The directory's events, and the bridge's commands.

    def _take_arrivals(self) -> None:
        arrivals, self._arrivals = self._arrivals, []
        for handle in arrivals:
            self._enqueue(handle)

    def _receive(self) -> None:
        inbox, saves = self.storage.inbox, self.bridge.saves
        if self._arrivals:
            self._take_arrivals()
        if inbox.empty():
            return
        while not inbox.empty():
            match event := inbox.get():
                case Planned():
                    self._planned(event)
                case SaveEnded():
                    saves.ended(event, self._clock())
                case Evicted(object_ids):
                    self._outbox.workers.append(Delete(object_ids))
                case Keep():
                    self._outbox.workers.append(event)
                case _:
                    self.bridge.directory_replied(event, self._clock())
        self._flush()

    def _planned(self, plan: Planned) -> None:
        saves, ledger, pool = self.bridge.saves, self.ledger, self._engine.pool
        if save := saves.pending.get(plan.save_id):
            spare_blocks = ledger.free_blocks if ledger else pool.get_num_free_blocks
            if self.pins.pin_from(save.id, saves.stored_before(plan), spare_blocks):
                saves.planned(plan, self._clock())
            else:
                saves.abandon(save, SaveOutcome.GAVE_WAY, self._clock())

    def _flush(self) -> None:
        """Carry out all commands but the workers' jobs, which wait for the step."""
        outbox = self._outbox
        while outbox.measures:
            command = outbox.measures.pop(0)
            hit_tokens = self._local_hit_tokens(self.bridge.requests[command.request_id].handle)
            self.bridge.hit_measured(command, hit_tokens, self._clock())
        if outbox.pins:
            commands, outbox.pins = outbox.pins, []
            self.pins.carry_out(commands)
            if self._gate:
                self._gate.keep_recounting()
        if outbox.directory:
            self.storage.service.send(outbox.directory)
            outbox.directory = []
        if outbox.explanations:
            self._reporting.explain(outbox.explanations)
            outbox.explanations = []
        while outbox.log:
            line = outbox.log.pop(0)
            self._log.log(line.level, line.kind, line.text, self._clock(), once=line.is_summary)

    def _local_hit_tokens(self, handle: protocols.Request) -> int | None:
        if self.ledger:
            return self.ledger.local_hit(handle)[1]
        return self._manager.get_computed_blocks(handle)[1] if self._manager else None

    # Status, and the end.

    @property
    def is_idle(self) -> bool:
        return not (self.bridge.requests or self.needs_steps())

    def status(self) -> dict[str, Any]:
        """Safe to call from another thread."""
        bridge, layout, pool = self.bridge, self._engine.layout, self._engine.pool
        num_blocks = pool.num_gpu_blocks - 1  # one stands for none
        free_blocks = pool.get_num_free_blocks()
        return {
            "model": str(self._config.model_config.served_model_name),
            "gpu": {
                "used_blocks": num_blocks - free_blocks,
                "capacity_blocks": num_blocks,
            },
            "waiting": waiters(bridge.queue, free_blocks, self._clock()),
            "max_wait_seconds": round(bridge.wait_limit.max_seconds, 1),
            "reservations": bridge.queue.enforces,
            "copies_in_flight": bridge.restores.num_copies,
            "saves_pending": len(bridge.saves.pending),
            "conversations": len(bridge.conversations),
            "more_room": bridge.more_room(),
            "layout": {
                "groups": [
                    {"kind": g.kind, "block_tokens": g.block_tokens, "reach_tokens": g.reach_tokens}
                    for g in layout.groups
                ],
                "exact": layout.is_exact,
                "exact_prompts": bridge.points.are_exact,
                "ranks": layout.num_ranks,
                "hosts": layout.num_hosts,
                "pool_blocks": pool.num_gpu_blocks,
            },
        } | self.storage.status()

    def step_aside(self) -> None:
        """Checkpoints are off: give vLLM its blocks back, and undo the unpublished saves."""
        self.resets.put_blocks_back()
        self._outbox.workers += self.bridge.saves.leave()
        self.pins.unpin_all()

    def clear_up(self, output: WorkerOutput) -> None:
        """In place of ``worker_reports``, once checkpoints are off."""
        self.resets.restore_blocks.copies_ended(output.finished_recving or set())
        step: StepReports | None = output.kv_connector_worker_meta
        for report in step.reports if step else ():
            if isinstance(report, Stored) and report.pages:
                self._outbox.workers.append(deletion_of(report.pages))
        while not self.storage.inbox.empty():
            if isinstance(event := self.storage.inbox.get(), Evicted):
                self._outbox.workers.append(Delete(event.object_ids))


def _end_of(handle: protocols.Request) -> End:
    if handle.status.name == "FINISHED_ABORTED":
        has_stop_strings = handle.sampling_params and handle.sampling_params.stop
        return End.STOPPED if has_stop_strings and handle.num_output_tokens else End.ABORTED
    return End.FAILED if handle.status.name == "FINISHED_ERROR" else End.FINISHED


def _setup(settings: Settings, engine: EngineInfo, storage: Storage) -> Setup:
    directory = storage.store.directory
    return Setup(
        engine.layout,
        pool_blocks=engine.pool.num_gpu_blocks - 1,
        capture_slots=min(rank.budget.num_slots for rank in engine.ranks),
        can_capture_before_reuse=engine.can_capture_before_reuse,
        min_last_chunk_tokens=min_last_chunk_tokens(engine),
        has_reply_edges=engine.has_reply_edges,
        store_blocks=lambda: directory.capacity_blocks,
        tenant_cap_blocks=lambda: directory.tenant_cap_blocks,
        store_is_lasting=storage.is_lasting,
        workers_keep_copies=storage.keeps_copies,
        running_is_spare=directory.running_is_spare,
        enforce_admission=settings.admission == "on",
        lookup_timeout_seconds=settings.lookup_timeout,
        make_way_seconds=settings.make_way_after,
        max_wait_seconds=None if settings.max_wait == "auto" else settings.max_wait,
        name_seed=os.urandom(16),
        tiers=storage.tiers(),
    )
