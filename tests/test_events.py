"""KV events, as a router that follows them sees the store."""

from collections import Counter, defaultdict
from typing import NamedTuple

import msgspec
import pytest
from vllm.config import KVEventsConfig
from vllm.distributed.kv_events import AllBlocksCleared, BlockStored, KVEventBatch
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import get_request_block_hasher

from kvresume.connectors.vllm import events
from kvresume.connectors.vllm.compat import RELEASE
from tests.rig import layouts
from tests.rig.config import BLOCK
from tests.rig.engine import tokens
from tests.rig.faults import eventually
from tests.rig.updates import update_weights
from tests.rig.upkeep import run_store

INDEXED_KINDS = {"full_attention", "mla_attention", "sink_full_attention"}


class Block(NamedTuple):
    prefix: list[int]
    extra_keys: tuple | None
    lookahead: list[int] | None
    spec: tuple


class Router:
    """It has the strictest rules of llm-d, Dynamo and vllm-router."""

    def __init__(self, engine):
        engine.scheduler.kv_event_publisher.publish = self._receive
        kinds = [kind for kind, _ in engine.manager.kv_cache_event_metadata]
        self._group = next((i for i, kind in enumerate(kinds) if kind in INDEXED_KINDS), None)
        self._references = Counter()
        self.tiers = defaultdict(dict)

    def warm_tokens(self, prompt, medium="STORAGE"):
        prefixes = (block.prefix for block in self.tiers[medium].values())
        return max((len(one) for one in prefixes if prompt[: len(one)] == one), default=0)

    def _receive(self, batch):
        for event in msgspec.msgpack.decode(
            msgspec.msgpack.encode(batch), type=KVEventBatch
        ).events:
            if isinstance(event, AllBlocksCleared):
                self.tiers.clear()
                self._references.clear()
                continue
            assert event.locality in (None, "LOCAL")
            if event.group_idx != self._group:
                assert event.medium == "GPU"
            elif isinstance(event, BlockStored):
                self._store(event)
            elif event.medium != "GPU":
                self._remove(event)

    def _store(self, event):
        """A block is known by its parent's hash, so the parent must have come first."""
        blocks, parent, size = self.tiers[event.medium], event.parent_block_hash, event.block_size
        assert len(event.token_ids) == len(event.block_hashes) * size > 0
        prefix = [] if parent is None else blocks[parent].prefix
        spec = event.kv_cache_spec_kind, event.kv_cache_spec_sliding_window
        lookaheads = getattr(event, "lookahead_token_ids", None) or [None] * len(event.block_hashes)
        each = zip(event.block_hashes, event.extra_keys, lookaheads, strict=True)
        for index, (one, extra_keys, lookahead) in enumerate(each):
            prefix = prefix + event.token_ids[index * size :][:size]
            blocks[one] = Block(prefix, extra_keys, lookahead, spec)
            self._references[event.medium, one] += 1

    def _remove(self, event):
        for one in event.block_hashes:
            self._references[event.medium, one] -= 1
            if self._references[event.medium, one] <= 0:
                del self.tiers[event.medium][one]


@pytest.fixture
def routed(start):
    def routed(settings=None, **options):
        config = KVEventsConfig(enable_kv_cache_events=True, publisher="null")
        engine = start(settings, kv_events_config=config, blocks=64, **options)
        return engine, Router(engine)

    return routed


def two_turns(engine, **options):
    first = engine.turn(tokens(70), reply=20, **options)
    return engine.turn([*first.all_token_ids, *tokens(40, 1)], **options)


def two_full_groups(config):
    return layouts.window(config) | {
        f"layers.{index}.attn": layouts.attention(config) for index in (3, 4, 5)
    }


@pytest.mark.parametrize(
    "layers", [*layouts.ALL, *layouts.REPLAYED, two_full_groups], ids=lambda f: f.__name__
)
def test_stored_blocks_are_announced_as_vllm_announces_its_own(routed, layers):
    engine, router = routed(layers=layers)
    two_turns(engine, cache_salt="salt")
    has_full_attention = layers not in (layouts.only_window, layouts.only_recurrent)
    assert len(router.tiers["STORAGE"]) == 133 // BLOCK * has_full_attention
    assert router.tiers["STORAGE"] == router.tiers["GPU"]


def test_host_memory_as_the_store_is_announced_as_cpu(routed):
    engine, router = routed({"store": "memory"})
    two_turns(engine)
    assert len(router.tiers["CPU"]) == 133 // BLOCK
    assert router.tiers["CPU"] == router.tiers["GPU"]


def test_dynamo_gets_the_salt_at_the_start_of_each_event(routed):
    engine, router = routed()
    salt = "dynamo-cache-salt:tenant"
    two_turns(engine, cache_salt=salt)
    salted = [block for block in router.tiers["STORAGE"].values() if block.extra_keys]
    assert {block.extra_keys for block in salted} == {(salt,)}
    assert [len(block.prefix) // BLOCK for block in salted] == [1, 70 // BLOCK + 1, 89 // BLOCK + 1]


if RELEASE >= (0, 36):

    def test_hashes_that_cover_a_drafters_next_token(routed):
        engine, router = routed(edit=lambda config: setattr(config, "num_hash_lookahead_tokens", 1))
        engine._hasher = get_request_block_hasher(BLOCK, sha256, 1)
        two_turns(engine)
        assert [len(block.lookahead) for block in router.tiers["STORAGE"].values()] == [1] * 8
        assert router.tiers["STORAGE"] == router.tiers["GPU"]


def test_router_is_right_about_a_store_that_evicts(routed):
    engine, router = routed({"store_size": "1MiB"})
    prompts = [tokens(32) + tokens(130, seed) for seed in range(1, 9)]
    for prompt in prompts:
        engine.turn(prompt, reply=1)
    believed = [router.warm_tokens(prompt) for prompt in prompts]
    assert 32 in believed
    assert 160 in believed
    engine.clear_gpu()
    unsaved = {"extra_args": {"kv_transfer_params": {"kvresume": {"save": False}}}}
    for prompt, warm_tokens in zip(prompts, believed, strict=True):
        assert engine.cached(engine.turn(prompt, sampling=unsaved)) // BLOCK * BLOCK == warm_tokens
        engine.clear_gpu()


def test_what_others_store_and_delete_is_announced(routed, start, shared):
    prompt = start(shared).stored_turn(tokens(70))
    engine, router = routed(shared)
    engine.turn(prompt)
    assert router.warm_tokens(prompt) == 64
    run_store(shared, "delete", "--all")
    eventually(lambda: engine.step() or not router.tiers["STORAGE"])


def test_block_that_was_stored_twice_is_gone_with_its_last_copy(routed, start, shared):
    (engine, router), other = routed(shared), start(shared)
    prompts = [tokens(64) + tokens(40, seed) for seed in (1, 2)]
    held = other.gate(other.directory, "publish")
    request = other.add(prompts[0], reply=1)
    other.run_until(lambda: held.blocked_threads)
    engine.turn(prompts[1], reply=1)
    held.open()
    other.drain()
    engine.turn(list(request.all_token_ids), reply=1)
    assert max(engine.side.storage.announcer._copies.values()) == 2
    assert [router.warm_tokens(prompt) for prompt in prompts] == [96, 96]
    run_store(shared, "delete", "--all")
    eventually(lambda: engine.step() or not router.tiers["STORAGE"])


def test_blocks_of_earlier_weights_are_withdrawn(routed):
    engine, router = routed()
    engine.turn(tokens(70))
    assert router.warm_tokens(tokens(70)) == 64
    still_saving = engine.add(tokens(70, 1), reply=1)
    engine.run_until(still_saving.is_finished)
    assert engine.status["saves_pending"]
    update_weights(engine, b"new weights")
    engine.drain()
    engine.turn(tokens(40))
    assert [router.warm_tokens(tokens(70, seed)) for seed in (0, 1)] == [32, 0]


def test_blocks_are_announced_again_after_routers_were_told_to_forget_all(routed):
    engine, router = routed()
    prompt = engine.stored_turn(tokens(70))
    engine.step()
    assert router.warm_tokens(prompt) == 0
    engine.turn(prompt)
    assert router.warm_tokens(prompt) == 64


def test_announced_blocks_are_bounded(routed, monkeypatch):
    monkeypatch.setattr(events, "MAX_BLOCKS", 10)
    engine, router = routed()
    for seed in range(5):
        engine.turn(tokens(70, seed))
    assert [router.warm_tokens(tokens(70, seed)) for seed in range(5)] == [0, 0, 0, 64, 64]
