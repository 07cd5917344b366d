"""Decode context parallelism. Each rank of the rig's model holds only its turn of the tokens."""

import inspect

import pytest
import torch
import triton.language
from triton.runtime.interpreter import InterpretedFunction
from vllm.v1.worker.gpu import block_table

from kvresume.connectors.vllm import groups, worker_side
from kvresume.tools.doctor.weightless import layout_of
from kvresume.tools.simulator import config as configs
from tests.rig import engine as rig
from tests.rig import layouts, servers
from tests.rig.config import BLOCK, write_model
from tests.rig.engine import tokens
from tests.rig.pages import make_alike
from tests.test_partial_windows import needs_0_36

SPAN = 2 * BLOCK
"""The tokens in a block that two ranks divide."""
BUFFER = {"host_mode": "buffer"}


@pytest.fixture
def sharded(start):
    def sharded(settings=None, *, ranks=2, context_ranks=2, interleave=1, **options):
        options = {"layers": layouts.sparse, "blocks": 64, "max_model_len": 512} | options
        engine = start(
            {"host_memory": "64MiB"} | (settings or {}),
            ranks=ranks,
            context_ranks=context_ranks,
            cp_kv_cache_interleave_size=interleave,
            **options,
        )
        # A latent has no heads, so only their tokens tell two ranks' pages apart.
        latent = [x for x in engine.model.layers if not x.is_recurrent and x.cache.shape[1] == 1]
        make_alike(latent)
        return engine

    return sharded


def restored(engine, prompt, **options):
    """The tokens that were loaded for it, after which the model went on."""
    request = engine.turn(prompt, **options)
    assert engine.resumed_at(request) == engine.restored[request.request_id]
    engine.clear_gpu()
    return engine.resumed_at(request)


@pytest.mark.parametrize("interleave", [1, 4])
def test_rig_puts_each_token_where_vllms_kernel_does(sharded, interleave):
    engine = sharded(interleave=interleave)
    table, count = torch.tensor([5, 2, 7, 3, 9], dtype=torch.int32), 4 * SPAN + 3
    source = inspect.unwrap(block_table._compute_slot_mappings_kernel)
    source = getattr(source, "fn", source)
    names = vars(block_table) | {"tl": triton.language, "_load_ptr": lambda pointer, _: pointer}
    kernel = InterpretedFunction(type(source)(source.__code__, names))
    for layer in engine.model.layers:
        slots, one = torch.zeros(count, dtype=torch.int64), torch.ones(1, dtype=torch.int32)
        batch = count, 0 * one, torch.tensor([0, count]), torch.arange(count)
        group = table, one, BLOCK * one, one.bool(), one.bool()
        ranks = layer.rank, 2, interleave
        kernel[1, 2](*batch, *group, slots, count, *ranks, -1, 256)
        blocks, rows, values = layer._places(table.tolist(), list(range(count)), 0, count)
        assert (blocks * BLOCK + rows).tolist() == slots[slots >= 0].tolist()
        assert (values - layer._pattern)[:, 0, 0].tolist() == (slots >= 0).nonzero()[:, 0].tolist()


@pytest.mark.parametrize(
    ("layers", "interleave", "host_mode"),
    [
        (layouts.full, 1, "cache"),
        (layouts.sparse, BLOCK, "buffer"),
        (layouts.recurrent_latent, 1, "buffer"),
        (layouts.exporting, 4, "cache"),
    ],
)
def test_resumes_at_any_token_of_a_block(sharded, log, layers, interleave, host_mode):
    options = {"layers": layers, "interleave": interleave, "asynchronous": interleave > 1}
    engine = sharded({"host_mode": host_mode}, **options)
    # With 3 * SPAN + 1 tokens, the second rank has none of the last block's.
    for end in (3 * SPAN - 1, 3 * SPAN, 3 * SPAN + 1, 3 * SPAN + BLOCK):
        in_reply = engine.stored_turn(tokens(end - 3, seed=end))
        in_prompt = engine.stored_turn(tokens(end, seed=-end - 1000))[:end] + tokens(30, seed=1)
        assert restored(engine, in_reply) == end
        assert restored(engine, in_prompt) == end
    assert log.warnings() == []


def test_pooled_indexer_beside_a_ring_that_every_rank_has_whole(sharded, log):
    engine = sharded(layers=layouts.sharded_mixture, interleave=layouts.POOL)
    for end in (3 * SPAN, 3 * SPAN + 2, 3 * SPAN + BLOCK + 7):
        assert restored(engine, engine.stored_turn(tokens(end - 3, seed=end))) == end
    assert log.warnings() == []


def test_drafters_window_that_every_rank_has_whole(sharded):
    engine = sharded(layers=layouts.whole_window, drafts=2)
    sizes = {group["kind"]: group["block_tokens"] for group in engine.status["layout"]["groups"]}
    assert sizes == {"full": SPAN, "window": BLOCK}
    assert restored(engine, engine.stored_turn(tokens(3 * SPAN + 4))) == 3 * SPAN + 7


@pytest.fixture(params=["memory", "folder", "redis", "s3"])
def any_store(request, tmp_path, start):
    if request.param in ("memory", "folder"):
        yield {"store": "memory"} if request.param == "memory" else BUFFER
    elif request.param == "redis":
        yield BUFFER | {"store": request.getfixturevalue("redis").url}
    else:
        url = request.getfixturevalue("redis").url
        with servers.S3(tmp_path / "s3") as bucket:
            yield BUFFER | {"store": url, "pages": bucket.config}
            start.close_all()


@pytest.mark.any_release
def test_agents_that_overflow_the_pool_reuse_everything(sharded, any_store, log):
    engine = sharded(any_store, layers=layouts.recurrent_latent, interleave=4, blocks=20)
    prompts = [tokens(90 + 7 * agent, seed=agent) for agent in range(4)]
    reusable_tokens = reused_tokens = 0
    for turn in range(3):
        requests = [engine.add(prompt, reply=11) for prompt in prompts]
        engine.drain()
        reused_tokens += sum(map(engine.cached, requests))
        reusable_tokens += sum(len(prompt) - 21 for prompt in prompts) if turn else 0
        prompts = [[*request.all_token_ids, *tokens(20, seed=turn)] for request in requests]
    assert reused_tokens == reusable_tokens
    assert sum(engine.restored.values()) > reusable_tokens / 2
    assert log.warnings() == []


class TestLatentPages:
    @staticmethod
    def file_bytes(store):
        return sum(file.stat().st_size for file in store.glob("pages/*.data"))

    @pytest.mark.any_release
    @pytest.mark.parametrize(
        ("ranks", "stages", "writers", "mode", "tier"),
        [
            (2, 1, None, "cache", "host"),
            (4, 1, [0, 1, 0, 1], "cache", "host"),
            (4, 2, [0, 1, 0, 1, 4, 5, 4, 5], "buffer", "store"),
        ],
    )
    def test_each_token_is_stored_once(self, sharded, store, ranks, stages, writers, mode, tier):
        engine = sharded({"host_mode": mode, "host_memory": "128MiB"}, ranks=ranks, stages=stages)
        layout = engine.side._engine.layout
        assert (layout.writers and [own[0] for own in layout.writers]) == writers
        prompt = engine.stored_turn(tokens(3 * SPAN), reply=1)
        assert self.file_bytes(store) == 3 * SPAN * (128 * 4 + 132)
        assert restored(engine, prompt) == engine.status["tokens"][tier] == 3 * SPAN
        peers = set(engine.transfers(1).loader.peers)
        assert peers == ({3} if writers and mode == "cache" else set())

    @needs_0_36
    def test_that_kimis_kernels_address(self, sharded):
        engine = sharded(BUFFER, layers=layouts.self_addressed, ranks=4)
        assert restored(engine, engine.stored_turn(tokens(3 * SPAN + 2))) == 3 * SPAN + 5

    def test_of_another_rank_fail_the_model(self, sharded):
        engine = sharded()
        prompt = engine.stored_turn(tokens(3 * SPAN))
        for layer in engine.model.layers:  # each now expects the other's tokens
            layer.rank ^= 1
        with pytest.raises(AssertionError, match="read wrong KV"):
            engine.turn(prompt)


@pytest.mark.any_release
class TestNamespace:
    def test_serves_a_restart_and_no_other_order_of_tokens(self, sharded):
        prompt = sharded().stored_turn(tokens(4 * SPAN))
        for other in ({"interleave": 4}, {"context_ranks": 1}):
            assert restored(sharded(**other), prompt) == 0
        assert restored(sharded(), prompt) == 4 * SPAN + 3

    def test_follows_an_interleave_that_only_the_workers_know(self, sharded, monkeypatch):
        def as_beside_nixl(config, rank, for_rank=rig.for_rank):
            own = for_rank(config, rank)
            own.parallel_config.cp_kv_cache_interleave_size = BLOCK
            return own

        keys = [sharded(interleave=n).side.storage.namespace.key for n in (1, BLOCK)]
        monkeypatch.setattr(rig, "for_rank", as_beside_nixl)
        assert keys[0] != sharded().side.storage.namespace.key == keys[1]

    def test_without_shards_the_interleave_plays_no_part(self, sharded):
        prompt = sharded(context_ranks=1).stored_turn(tokens(SPAN))
        assert restored(sharded(context_ranks=1, interleave=4), prompt) == SPAN + 3

    def test_is_all_that_keeps_other_slots_out(self, sharded, monkeypatch):
        monkeypatch.setattr(worker_side, "token_order", lambda *_: [])
        prompt = sharded().stored_turn(tokens(3 * SPAN))
        with pytest.raises(AssertionError, match="read wrong KV"):
            sharded(interleave=4).turn(prompt)


class TestStatesInsideAnAttentionBlock:
    """Four ranks divide attention's blocks, so each spans four blocks of the state."""

    SYSTEM = tokens(6 * BLOCK + 5, seed=100)

    @pytest.fixture(params=[layouts.recurrent_latent, layouts.exporting], ids=["plain", "exports"])
    def engine(self, request, sharded):
        return sharded(layers=request.param, ranks=4, context_ranks=4, blocks=96)

    def test_retry_resumes_at_the_states_last_edge(self, engine):
        prompt = tokens(7 * BLOCK + 9)
        engine.stored_turn(prompt, reply=20)
        assert restored(engine, prompt, reply=1) == 7 * BLOCK

    def test_system_prompt_that_two_agents_share_serves_the_third(self, engine):
        for agent in range(2):
            engine.turn(self.SYSTEM + tokens(100, seed=agent))
        engine.clear_gpu()
        assert restored(engine, self.SYSTEM + tokens(100, seed=9)) >= 4 * BLOCK

    def test_block_that_vllm_copied_is_stored_only_once_it_is_overwritten(self, engine):
        """The rig also checks each saved page for another conversation's tokens."""
        unsaved = {"extra_args": {"kv_transfer_params": {"kvresume": {"save": False}}}}
        engine.turn(tokens(5 * BLOCK + 2), reply=60, sampling=unsaved)
        short, long = (engine.turn(tokens(5 * BLOCK) + tokens(n, seed=n)) for n in (9, 60))
        assert engine.resumed_at(short) == engine.resumed_at(long) == 5 * BLOCK
        engine.clear_gpu()
        assert restored(engine, [*long.all_token_ids, 1]) == long.num_tokens - 1
        assert restored(engine, [*short.all_token_ids, 1]) == 0


def test_reply_with_drafts_resumes_at_attentions_last_edge(sharded):
    engine = sharded(layers=layouts.recurrent_latent, drafts=2)
    assert restored(engine, engine.stored_turn(tokens(2 * SPAN + 5), reply=50)) == 3 * SPAN
    assert restored(engine, engine.stored_turn(tokens(2 * SPAN + 5, seed=1))) == 2 * SPAN + 5


@needs_0_36
def test_state_that_resumes_only_at_edges_is_refused(sharded):
    engine = sharded(layers=layouts.aligned)
    assert engine.resumed_at(engine.turn(engine.stored_turn(tokens(3 * SPAN + 1)))) == 0
    assert "context parallelism with aligned prefill chunks" in engine.status["off_reason"]


@pytest.mark.any_release
@pytest.mark.usefixtures("start")  # which puts the environment back
def test_doctor_finds_the_blocks_in_vllms_own_model_code(tmp_path):
    config = configs.engine_config(write_model(tmp_path / "gqa", num_key_value_heads=1), {})
    configs.set_modes(config, 2, 1, False, context_ranks=2)
    (group,) = layout_of(config).layout.groups
    assert (group.block_tokens, group.shard_ranks) == (2 * config.cache_config.block_size, 2)


def test_divided_window_is_refused(start):
    engine = start(layers=layouts.window, blocks=32)
    config = engine.side._engine.vllm_config
    config.parallel_config.decode_context_parallel_size = 2
    with pytest.raises(groups.UnsupportedError, match="window group that decode context"):
        groups.groups_of(config, engine.scheduler.kv_cache_config)
