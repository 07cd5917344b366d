"""Every method of vLLM that we replace.

``support.py`` checks the signatures below at start-up. A patch calls vLLM's own method whatever our
part does, and gives our errors to ``failed``. Only the gate answers in vLLM's place.
"""

import functools
import weakref
from collections.abc import Callable, Container, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from kvresume.bridge.layout import Layout

if TYPE_CHECKING:
    from kvresume.connectors.vllm.gate import Gate
    from kvresume.connectors.vllm.protocols import Block, Hit, Manager, Pool, Request

MANAGER = "vllm.v1.core.kv_cache_manager:KVCacheManager"
POOL = "vllm.v1.core.block_pool:BlockPool"
_CORE_METHODS = "collective_rpc", "add_request", "reset_prefix_cache", "reset_mm_cache"

# Each method with the parameters that we rely on. In place of "..." it may have others, which
# the patch passes on. Those before it must come first, and those after it are passed by name.
FOR_CHECKPOINTS = {
    MANAGER: ("free(request)",),
    POOL: (
        *("reset_prefix_cache(...)", "get_new_blocks(...)"),
        *("cache_full_blocks(request, ...)", "cache_partial_block(request, ...)"),
    ),
    "vllm.v1.engine.core:EngineCore": (
        "collective_rpc(method, ...)",
        *(f"{name}(...)" for name in _CORE_METHODS[1:]),
    ),
}
FOR_RESERVATIONS = {
    MANAGER: (
        "get_computed_blocks(request, ...)",
        "allocate_slots(request, ..., reserved_blocks, has_scheduled_reqs)",
    ),
}
CHUNK_SPLITTER = (
    "_mamba_block_aligned_split(request, num_new_tokens, num_new_local_computed_tokens, "
    "num_external_computed_tokens)"
)
CHUNK_CLIPPERS = tuple(
    f"{name}(request, num_computed_tokens, num_new_tokens)"
    for name in ("_clip_prefill_chunk_end", "_reserve_prefill_lookahead")  # by release
)
COORDINATOR = "vllm.v1.core.kv_cache_coordinator:KVCacheCoordinator"
BLOCK_RELEASER = "remove_skipped_blocks(request_id, ...)"
SERVING = "vllm.entrypoints.generate.base.serving:GenerateBaseServing"
FOR_SESSION_IDS = (
    "_get_session_id(request, raw_request)",
    "_get_session_id_from_headers(raw_request)",
)

Method = Callable[..., Any]
_ENGINES: "weakref.WeakValueDictionary[int, Patches]" = weakref.WeakValueDictionary()
"""By block pool. A connector is never given its scheduler or its engine core, so their classes get
patched, and each call looks up whose engine it is."""


class Patches:
    """One engine's patches. For the scheduler's thread."""

    def __init__(self, pool: "Pool", failed: Callable[[Exception], None]) -> None:
        self._pool = pool
        self._failed = failed
        self._replaced: list[tuple[object, str, Method]] = []
        self._before_core_call: Method | None = None
        self._paced_tokens, self._state_block_tokens = 1, 0
        self._next_stop: Callable[[Request, int], int | None] | None = None
        _ENGINES[id(pool)] = self

    def remove(self) -> None:
        """Give vLLM its own methods back, but for those that restored prompts may still need."""
        self._before_core_call = self._next_stop = None
        while self._replaced:
            setattr(*self._replaced.pop())

    def gate(self, manager: "Manager", gate: "Gate") -> None:
        """Make vLLM's scheduler keep to admission's decisions. ``gate.py`` says how."""
        queued, prefilling = gate.queued, gate.prefilling

        def get_computed_blocks(request: "Request", *arguments: Any, **options: Any) -> "Hit":
            try:
                if gate.decides_without_lookup(request):
                    return manager.empty_kv_cache_blocks, 0, 0
            except Exception as error:
                self._failed(error)
            hit: Hit = look_up(request, *arguments, **options)
            self._guarded(gate.looked_up, request, hit)
            return hit

        def allocate_slots(request: "Request", *arguments: Any, **options: Any) -> Any:
            limits: dict[str, Any] | None = {}
            is_queued = False
            try:  # this runs for each running request in each step, and mostly has nothing to do
                if (is_queued := request.request_id in queued) or prefilling:
                    limits = gate.allocation_limits(request)
            except Exception as error:
                self._failed(error)
            if limits is None:
                return None
            blocks = allocate(request, *arguments, **(options | limits if limits else options))
            if is_queued and blocks is None:
                gate.counters.engine_refusals += 1
            return blocks

        look_up = self._replace(manager, "get_computed_blocks", get_computed_blocks)
        allocate = self._replace(manager, "allocate_slots", allocate_slots)

    def watch_resets(self, before: Callable[[], None], after: Callable[[bool], None]) -> None:
        """vLLM tells a connector of a reset only afterwards, and only if asked to.

        ``after`` learns whether the reset succeeded.
        """

        def reset_prefix_cache(*arguments: Any, **options: Any) -> Any:
            self._guarded(before)
            succeeded = False
            try:
                return (succeeded := reset(*arguments, **options))
            finally:
                if self._replaced:
                    self._guarded(after, succeeded)

        reset = self._replace(self._pool, "reset_prefix_cache", reset_prefix_cache)

    def watch_new_blocks(self, handed_out: Callable[[Sequence["Block"]], None]) -> None:
        """vLLM tells a connector of a request's first blocks, but not of every block."""

        def get_new_blocks(*arguments: Any, **options: Any) -> Any:
            blocks = get(*arguments, **options)
            self._guarded(handed_out, blocks)
            return blocks

        get = self._replace(self._pool, "get_new_blocks", get_new_blocks)

    def keep_unlisted(self, requests: Container["Request"]) -> None:
        """Let vLLM's prefix cache have no further blocks of whichever ``requests`` there are."""

        def for_others(cache: Method, request: "Request", *arguments: Any, **options: Any) -> Any:
            if self._guarded(requests.__contains__, request):
                return None
            return cache(request, *arguments, **options)

        for name in ("cache_full_blocks", "cache_partial_block"):
            wrapper = functools.partial(for_others, getattr(self._pool, name))
            self._replace(self._pool, name, wrapper)

    def unlist_unwritten_on_preemption(self, manager: "Manager", layout: Layout) -> None:
        """Keep blocks that were never written out of vLLM's prefix cache, and so out of the store.

        vLLM lists a block in its cache when it schedules the step that will write it. With
        priorities it can then preempt that request in the same pass, and leave the block listed.
        """

        def unlist(request: "Request") -> None:
            if request.status.name == "RUNNING":  # so it hasn't ended
                tables = manager.get_blocks(request.request_id).get_block_ids()
                for group, table in zip(layout.groups, tables, strict=True):
                    first = request.num_computed_tokens // group.block_tokens
                    self._pool.evict_blocks(set(table[first:]))

        def free(request: "Request") -> None:
            self._guarded(unlist, request)
            free_blocks(request)

        free_blocks = self._replace(manager, "free", free)

    def watch_engine_core(self, before_call: Method) -> None:
        """vLLM tells no connector of an update of the weights. See ``weight_updates.py``.

        ``before_call`` gets the engine core, the method's name and the call's arguments.
        """
        from vllm.v1.engine.core import EngineCore

        self._before_core_call = before_call
        for name in _CORE_METHODS:
            _patch_class(EngineCore, name, functools.partial(_call_core, name))

    def pace(self, scheduler_class: type, pool_tokens: int) -> None:
        """Run a restored prompt token by token until it reaches the start of an indexer's pool.

        An indexer may pool several tokens into one entry, and keep an unfinished pool in its ring.
        vLLM starts a recurrent model's chunks on block edges, and GLM-5.3-Flash's prefill kernel
        relies on it: it pools rows of the batch and never reads the ring. A step of one token takes
        the decode kernel, which does.
        """
        self._paced_tokens = pool_tokens
        _patch_class(scheduler_class, CHUNK_SPLITTER.partition("(")[0], _split_chunk)

    def realign(self, scheduler_class: type, block_tokens: int) -> None:
        """End a recurrent model's step at the next edge if it starts inside a block.

        vLLM omits that stop for a kernel that exports states. Before 0.36 it may then list the
        state that the step started from as the state at that edge.
        """
        self._state_block_tokens = block_tokens
        _patch_class(scheduler_class, CHUNK_SPLITTER.partition("(")[0], _split_chunk)

    def stop_chunks(
        self, scheduler_class: type, clipper: str, next_stop: Callable[["Request", int], int | None]
    ) -> None:
        """End a prompt's step where ``next_stop`` says, given the token at which it starts."""
        self._next_stop = next_stop
        _patch_class(scheduler_class, CHUNK_SPLITTER.partition("(")[0], _split_chunk)
        _patch_class(scheduler_class, clipper, _clip_chunk)

    def watch_releases(self, manager: "Manager", before: Callable[[str], None]) -> None:
        """vLLM frees a request's earlier states and windows without telling a connector."""

        def remove_skipped_blocks(request_id: str, *arguments: Any, **options: Any) -> Any:
            self._guarded(before, request_id)
            return remove(request_id, *arguments, **options)

        remove = self._replace(manager.coordinator, "remove_skipped_blocks", remove_skipped_blocks)

    def _tokens_to_stop(self, request: "Request", start_tokens: int, chunk_tokens: int) -> int:
        stop = self._next_stop(request, start_tokens) if self._next_stop else None
        return min(chunk_tokens, stop - start_tokens) if stop else chunk_tokens

    def _shape_recurrent_chunk(
        self, request: "Request", hit_tokens: int, chunk_tokens: int, split: Callable[[int], int]
    ) -> int:
        start_tokens = request.num_computed_tokens + hit_tokens
        if start_tokens >= max(request.num_prompt_tokens, request.num_tokens - 1):
            return chunk_tokens
        if start_tokens % self._paced_tokens:
            return 1
        if (size := self._state_block_tokens) and start_tokens % size:
            chunk_tokens = min(chunk_tokens, -start_tokens % size)
        stop_tokens = self._tokens_to_stop(request, start_tokens, chunk_tokens)
        # vLLM takes a block to hold its edge's state, so its stops at edges come first.
        return split(stop_tokens) or stop_tokens if stop_tokens < chunk_tokens else chunk_tokens

    def _replace(self, owner: object, name: str, wrapper: Method) -> Method:
        """Returns vLLM's own method."""
        method: Method = getattr(owner, name)
        self._replaced.append((owner, name, method))
        setattr(owner, name, wrapper)
        return method

    def _guarded(self, call: Method, *arguments: Any, **options: Any) -> Any:
        try:
            return call(*arguments, **options)
        except Exception as error:
            self._failed(error)


def keep_embedding_inputs_closed(config_class: type, is_ours: Callable[[Any], bool]) -> None:
    """vLLM lets clients send tensors to any engine that receives KV, as a decode engine needs.

    A tensor of the wrong shape can end the engine, and kvresume needs none. If a release does this
    elsewhere, the connector warns at start-up. ``is_ours`` gets the KV transfer config.
    """

    def resolve_without_us(resolve: Method, config: Any, *arguments: Any, **options: Any) -> Any:
        hidden = None
        with suppress(AttributeError):  # every engine runs this, with kvresume or without it
            if config.kv_transfer_config is not None and is_ours(config.kv_transfer_config):
                hidden, config.kv_transfer_config = config.kv_transfer_config, None
        try:
            return resolve(config, *arguments, **options)
        finally:
            if hidden is not None:
                config.kv_transfer_config = hidden

    if hasattr(config_class, "_resolve_mm_embedding_inputs"):
        _patch_class(config_class, "_resolve_mm_embedding_inputs", resolve_without_us)


def watch_new_configs(config_class: type, before: Callable[[Any], None]) -> None:
    """Call ``before`` with each engine's config, as the user gave it and before any weights load.

    vLLM finishes a config again in its copies and in other processes, which have its id by then.
    """

    def finish(own: Method, config: Any, *arguments: Any, **options: Any) -> Any:
        with suppress(Exception):  # every engine runs this, and what ``before`` misses is a doubt
            if not config.instance_id:
                before(config)
        return own(config, *arguments, **options)

    if hasattr(config_class, "__post_init__"):
        _patch_class(config_class, "__post_init__", finish)


def read_clients_ids(
    serving_class: type,
    is_ours: Callable[[Any], bool],
    find: Callable[[Any], str | None],
    before_response: Callable[[Any, Any], None],
    failed: Callable[[Exception], None],
) -> None:
    """Where vLLM's API server finds no session id, have it ask ``find`` with the HTTP request.

    Each route has a handler of ``serving_class``. ``is_ours`` gets its engine's KV transfer config.
    ``before_response`` gets each request to ``/v1/responses``, and its HTTP request.
    """

    def create_responses(own: Method, *arguments: Any, **options: Any) -> Any:
        try:
            named = dict(zip(("request", "raw_request"), arguments, strict=False)) | options
            if named.get("raw_request") is not None:
                before_response(named["request"], named["raw_request"])
        except Exception as error:
            failed(error)
        return own(*arguments, **options)

    def or_ours(own: Method, *arguments: Any, **options: Any) -> Any:
        if session_id := own(*arguments, **options):
            return session_id
        try:
            raw_request = options["raw_request"] if "raw_request" in options else arguments[-1]
            return None if raw_request is None else find(raw_request)
        except Exception as error:
            failed(error)

    def construct(initialise: Method, handler: Any, *arguments: Any, **options: Any) -> None:
        initialise(handler, *arguments, **options)
        transfer_config = None
        with suppress(AttributeError):  # every engine runs this, with kvresume or without it
            transfer_config = handler.engine_client.vllm_config.kv_transfer_config
        try:
            if transfer_config is not None and is_ours(transfer_config):
                for name in (need.partition("(")[0] for need in FOR_SESSION_IDS):
                    setattr(handler, name, functools.partial(or_ours, getattr(handler, name)))
                if own := getattr(handler, "create_responses", None):
                    handler.create_responses = functools.partial(create_responses, own)
        except Exception as error:
            failed(error)

    _patch_class(serving_class, "__init__", construct)


def _patch_class(owner: type, name: str, wrapper: Method) -> None:
    """Once for all engines of the process. ``wrapper`` gets vLLM's own method first."""
    method = getattr(owner, name)
    if getattr(method, "is_kvresume_patch", False):
        return

    @functools.wraps(method)
    def patched(*arguments: Any, **options: Any) -> Any:
        return wrapper(method, *arguments, **options)

    vars(patched)["is_kvresume_patch"] = True
    setattr(owner, name, patched)


def _patches_of(find_scheduler: Callable[[], Any]) -> Patches | None:
    try:
        return _ENGINES.get(id(find_scheduler().kv_cache_manager.block_pool))
    except Exception as error:  # the call may be any engine's
        for patches in list(_ENGINES.values()):
            patches._failed(error)
        return None


def _call_core(name: str, method: Method, core: Any, /, *arguments: Any, **options: Any) -> Any:
    is_starting = "scheduler" not in vars(core)
    patches = None if is_starting else _patches_of(lambda: core.scheduler)
    if patches and patches._before_core_call:
        patches._guarded(patches._before_core_call, core, name, arguments, options)
    return method(core, *arguments, **options)


def _split_chunk(
    split: Method,
    scheduler: Any,
    request: "Request",
    num_new_tokens: int,
    num_new_local_computed_tokens: int = 0,
    num_external_computed_tokens: int = 0,
) -> int:
    hit_tokens = num_new_local_computed_tokens, num_external_computed_tokens

    def split_at_most(num_tokens: int) -> int:
        return int(split(scheduler, request, num_tokens, *hit_tokens))

    chunk_tokens = split_at_most(num_new_tokens)
    if chunk_tokens > 1 and (patches := _patches_of(lambda: scheduler)):
        arguments = request, sum(hit_tokens), chunk_tokens, split_at_most
        return patches._guarded(patches._shape_recurrent_chunk, *arguments) or chunk_tokens
    return chunk_tokens


def _clip_chunk(
    clip: Method, scheduler: Any, request: "Request", num_computed_tokens: int, num_new_tokens: int
) -> int:
    """A recurrent model's chunk has passed ``_split_chunk``, and so runs past no stop."""
    if num_new_tokens > 1 and (patches := _patches_of(lambda: scheduler)):
        arguments = request, num_computed_tokens, num_new_tokens
        num_new_tokens = patches._guarded(patches._tokens_to_stop, *arguments) or num_new_tokens
    return int(clip(scheduler, request, num_computed_tokens, num_new_tokens))
