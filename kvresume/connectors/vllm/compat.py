"""What differs between releases of vLLM, and what we read from its internals.

For a new release, raise ``NEWEST_VLLM`` in ``kvresume/releases.py``, ``VLLM`` in the Makefile and
the pin in pyproject.toml, and run ``make test-release``. What then fails is mended in one of:

- ``support.py``, if a hook or a method that we call has changed;
- ``patches.py``, if a method that we replace has changed;
- ``groups.py``, if it has a new kind of cache group;
- ``ledger.py``, if it counts a request's blocks in another way;
- this file, if a field has changed. ``protocols.py`` lists the fields that we read.

Fields are read directly, and one that only some releases have is read on just those. If vLLM
renames a field, reading it then fails and checkpoints turn off. A default for ``getattr`` would
hide that, and could give wrong KV.
"""

import re
from collections.abc import Sequence
from pathlib import Path

import vllm

from kvresume.connectors.vllm.protocols import (
    Block,
    CacheConfig,
    Config,
    Manager,
    Pool,
    Request,
    Step,
)
from kvresume.connectors.vllm.support import has
from kvresume.releases import NEWEST_VLLM, OLDEST_VLLM

_FIRST_IN = {
    (0, 34): ("vllm.v1.request:Request", "skip_reading_external_kv"),
    (0, 35): ("vllm.v1.kv_cache_interface", "KVCacheLayerConfig"),
    (0, 36): ("vllm.v1.core.kv_cache_manager:KVCacheManager", "defers_hit"),
}
"""For builds between tags: a name on a class or module, for each release that we tell apart."""


def release_of(version: str) -> tuple[int, int]:
    """A later release is taken to be like the newest. A build between tags shows what it has."""
    found = re.match(r"(\d+)\.(\d+)", version)
    release = max((int(found[1]), int(found[2])) if found else OLDEST_VLLM, OLDEST_VLLM)
    if "dev" in version or not found:
        release = max([release, *(first for first, name in _FIRST_IN.items() if has(*name))])
    return min(release, NEWEST_VLLM)


RELEASE = release_of(str(getattr(vllm, "__version__", "")))
HAS_LAYER_CONFIGS = RELEASE >= (0, 35)
"""A layer has a manager beside the spec of its page, where it had one spec class for both."""
HAS_V1_RUNNER = (Path(vllm.__file__).parent / "v1/worker/gpu_model_runner.py").exists()
"""It is gone by 0.36, and so is the field that chooses a runner."""


def draft_tokens(vllm_config: Config) -> int:
    """How far past a prompt's end its last step may need blocks."""
    return int(vllm_config.num_speculative_tokens + vllm_config.num_lookahead_tokens)


def lookahead_tokens(vllm_config: Config) -> int:
    """The fewest tokens in a prompt's last chunk. Some drafters read several tokens ahead."""
    return max(int(vllm_config.num_prefill_lookahead_tokens), 1)


def mistakes_chunks_for_drafts(vllm_config: Config) -> bool:
    """The V1 runner replays its graph for drafts on a prompt's chunk that has the same length."""
    has_graphs = vllm_config.num_speculative_tokens and not vllm_config.model_config.enforce_eager
    return bool(has_graphs and HAS_V1_RUNNER and not vllm_config.use_v2_model_runner)


def keeps_reply_edge(vllm_config: Config) -> bool:
    """Whether a request holds the state at the last edge of its reply until it ends."""
    return RELEASE >= (0, 35) and vllm_config.cache_config.prefix_cache_retention_interval == 0


def engine_identity(vllm_config: Config) -> tuple[str, str, int]:
    """Return a value that is equal on all of an engine's ranks, and on no other engine's."""
    engine_id, parallel = vllm_config.kv_transfer_config.engine_id, vllm_config.parallel_config
    return str(engine_id), str(vllm_config.instance_id), int(parallel.data_parallel_index)


def mark_branch(request: Request, num_tokens: int) -> None:
    """Have vLLM end a chunk there and set the states aside, as it does for branches that it finds.

    It has just set the field from its own cache, and does so again before each poll.
    """
    request.shared_prefix_boundary = max(request.shared_prefix_boundary, num_tokens)


def states_set_aside(step: Step, request_id: str) -> dict[int, dict[int, int]]:
    """The blocks that hold a recurrent state once the step has run, by token count, then group."""
    states: dict[int, dict[int, int]] = {}
    if (block_state := step.kv_connector_block_state) is not None:
        for group, block_id, num_tokens in block_state.boundary_state_offloads.get(request_id, ()):
            states.setdefault(num_tokens, {})[group] = block_id
    return states


def hits_inside_blocks(manager: Manager) -> bool:
    return bool(manager.coordinator.enable_partial_hash_hits)


def writes_new_blocks_early(kv_cache_config: CacheConfig, manager: Manager | None) -> bool:
    """vLLM zeroes reused blocks, or copies into them, before it gives a connector the step."""
    return manager is None or kv_cache_config.needs_kv_cache_zeroing or hits_inside_blocks(manager)


def skips_cache(request: Request) -> bool:
    """Whether the request bypasses caches, as one for prompt logprobs does."""
    if RELEASE >= (0, 34):
        return bool(request.skip_reading_external_kv)
    return bool(request.skip_reading_prefix_cache)


def allow_another_load(request: Request) -> None:
    """From 0.36 vLLM would ignore a shorter checkpoint after a failed load. We bound the tries."""
    if RELEASE >= (0, 36) and request.has_failed_kv_load:
        request.has_failed_kv_load = False


def tokens_with_kv(request: Request) -> int:
    computed_tokens = request.num_computed_tokens - request.num_in_flight_tokens
    return int(min(computed_tokens, request.num_tokens - 1))


def is_cached(pool: Pool, request: Request, group: int, block_tokens: int, num_tokens: int) -> bool:
    """Whether the GPU has the last whole block of the request's first tokens, if there is one."""
    num_hashes = num_tokens // block_tokens * block_tokens // pool.hash_block_size
    if not 0 < num_hashes <= len(request.block_hashes):
        return not num_hashes
    return bool(pool.get_cached_block(request.block_hashes[num_hashes - 1], [group]))


def is_unwritten(manager: Manager, hits: Sequence[Sequence[Block]], num_tokens: int) -> bool:
    """Whether the hit has a page that this step is yet to compute, so vLLM would refuse it."""
    coordinator = manager.coordinator
    if not num_tokens:
        return False
    if RELEASE >= (0, 36):
        return bool(
            coordinator.has_unmaterialized_hit(hits, num_tokens) or coordinator.defers_hit(hits)
        )
    return any(
        hit and hit[-1].block_hash in owner.cached_blocks_this_step
        for owner, hit in zip(coordinator.single_type_managers, hits, strict=True)
        if type(owner).__name__ == "MambaManager"
    )
