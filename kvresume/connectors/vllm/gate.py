"""Makes vLLM's scheduler keep to admission's decisions, from inside its cache manager's methods.

To poll a request, vLLM looks up its prefix, asks the connector, and then allocates its blocks. A
connector can only answer "ask again", after which vLLM goes on to the next request, and repeats
this one's lookup in every step. The gate spares the lookup of a request that can't fit, and ends
the pass at once when none can.
"""

from collections.abc import Callable
from typing import Any

from kvresume.bridge.accounting import Counters, Mechanism
from kvresume.bridge.admission.decision import Verdict
from kvresume.bridge.core import Bridge
from kvresume.connectors.vllm import compat
from kvresume.connectors.vllm.ledger import Ledger
from kvresume.connectors.vllm.protocols import Hit, Manager, Request, Step

RECOUNT_PASSES = 16
"""Room can appear while the pool's free count doesn't rise.

A promise shrinks as a reply in a window nears its end. And replies can take as many of their
promised blocks as come free, when a pin ends or the steps in flight for an ended request do.
"""
MAX_IDLE_PASSES = 64
"""Nothing may run for a while, as steps in flight end or vLLM paces prompts."""


class Gate:
    """For the scheduler's thread. ``Patches.gate`` connects it to vLLM."""

    def __init__(
        self,
        manager: Manager,
        ledger: Ledger,
        bridge: Bridge,
        counters: Counters,
        clock: Callable[[], float],
        receive: Callable[[], None],
    ) -> None:
        """``receive`` gives the bridge the new requests, and the directory's replies."""
        self._manager = manager
        self._pool = manager.block_pool
        self._ledger = ledger
        self._admission = bridge.admission
        self.queued, self.prefilling = bridge.restores.queued, ledger.prefilling
        self.counters = counters
        self._clock = clock
        self._receive = receive
        self._verdict: tuple[Request, Verdict] | None = None
        self._skipped_passes = self._recount_until = self._idle_passes = 0
        self._pool_free_blocks = self._ledger_free_blocks = 0
        """As of the last pass that went through the queue."""
        self._is_walking = False
        """This pass goes through the queue."""
        self._prompt_is_short = self._is_shut = False

    # One poll, in vLLM's order.

    def decides_without_lookup(self, request: Request) -> bool:
        self._receive()  # what came during the step may free blocks, or end a wait
        admission, restore = self._admission, self.queued.get(request.request_id)
        if restore is None:
            return False
        verdict: Verdict | None = Verdict.STOP
        if not (self._is_shut or self._skips_pass()):
            now = self._clock()
            admission.withdraw_offer(now)
            self._start_walking()
            verdict = admission.repeat_decision(restore, now, may_fit=self._ledger.may_fit(request))
        elif request.has_encoder_inputs:
            # With "no hit", vLLM would want the media that a hit covers before it asks for blocks.
            verdict = Verdict.WAIT
        self._verdict = verdict and (request, verdict)
        return verdict is not None

    def looked_up(self, request: Request, hit: Hit) -> None:
        self._ledger.polled(request, hit)
        blocks, num_tokens, _ = hit  # if it has another shape, so must the patch's own answer
        is_unwritten = compat.is_unwritten(self._manager, blocks.blocks, num_tokens)
        self._verdict = (request, Verdict.WAIT) if is_unwritten else None

    def take_verdict(self, request: Request) -> Verdict | None:
        """Return what the connector must answer, or None if admission has yet to decide.

        For STOP it answers "no hit". The gate then refuses the blocks, which ends the pass.
        """
        last, self._verdict = self._verdict, None
        return last[1] if last and last[0] is request else None

    def allocation_limits(self, request: Request) -> dict[str, Any] | None:
        """Return the arguments to change in vLLM's own check, or None to refuse the blocks."""
        request_id = request.request_id
        restore = self.queued.get(request_id)
        if restore is None:  # a running request may not take what is promised to a prompt ahead
            ahead_blocks = self._ledger.owed_ahead_of(request_id)
            self._prompt_is_short = bool(ahead_blocks) or request_id in self.prefilling
            kept_blocks = min(ahead_blocks, self._pool.get_num_free_blocks())
            return {"reserved_blocks": kept_blocks} if kept_blocks else {}
        if self._is_shut:
            return None
        if self._admission.is_offered(restore):
            # vLLM's allowance for prompts in flight includes those whose load has failed, and
            # which hold no blocks. It would refuse any connector's load for as long as they wait.
            return {"reserved_blocks": 0}
        if self._ledger.external_boundary_admission_ready(request_id):
            return {"has_scheduled_reqs": False}  # the watermark was kept when it was reserved
        return None

    # Around the polls.

    def stalls(self) -> bool:
        """Whether the running request that was just refused should wait, and preempt nobody.

        A prompt's blocks can only have gone to replies that run before it, and come back when
        those end. If nothing else moves, waiting is of no use.
        """
        # vLLM 0.32 would admit an adapter too many, as it counts only the requests that it ran.
        self._is_shut = True
        stalls = self._prompt_is_short and self._idle_passes < MAX_IDLE_PASSES
        self.counters.decisions[Mechanism.STALL] += stalls
        return stalls

    def keep_recounting(self) -> None:
        """Blocks have come free, or are about to."""
        self._recount_until = self._skipped_passes + 2 * RECOUNT_PASSES

    def end_pass(self, step: Step) -> None:
        self._idle_passes = 0 if step.num_scheduled_tokens else self._idle_passes + 1
        self._prompt_is_short = self._is_shut = self._is_walking = False
        # Waiters may share a prompt's new blocks. And an engine that runs nothing has time to
        # spare, and no later event to count on.
        if self.prefilling or (self._idle_passes and not self._idle_passes % MAX_IDLE_PASSES):
            self._admission.invalidate()

    def _skips_pass(self) -> bool:
        is_settled = self._admission.skip_pass()
        if is_settled and self._has_gained_room():
            self._admission.invalidate()
            return False
        return is_settled

    def _start_walking(self) -> None:
        if not self._is_walking:  # a save may end later in the pass, after others were refused
            self._is_walking, self._ledger.hit_was_in_the_way = True, False
            self.keep_recounting()
            self._pool_free_blocks = self._pool.get_num_free_blocks()
            self._ledger_free_blocks = self._ledger.free_blocks()

    def _has_gained_room(self) -> bool:
        self._skipped_passes += 1
        ledger = self._ledger
        if self._pool.get_num_free_blocks() > self._pool_free_blocks:
            return True
        recount = not self._skipped_passes % RECOUNT_PASSES and (
            ledger.recycles or self._skipped_passes <= self._recount_until
        )
        return recount and (
            ledger.hit_was_in_the_way or ledger.free_blocks() > self._ledger_free_blocks
        )
