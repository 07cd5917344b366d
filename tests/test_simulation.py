"""The simulation replays, and finds what is planted in the connector."""

import dataclasses
from contextlib import closing

import pytest

from kvresume.bridge import restore
from kvresume.bridge.admission.fairness import LimitedBackfill
from kvresume.bridge.admission.queue import Queue
from kvresume.bridge.admission.wait_limit import FixedLimit
from kvresume.bridge.admission.warm_set import WarmSet
from kvresume.bridge.core import Bridge
from kvresume.bridge.layout import blocks_for
from kvresume.bridge.save import Saves
from kvresume.connectors.directory.sqlite.eviction import Eviction
from kvresume.connectors.vllm import new_blocks
from kvresume.connectors.vllm.gate import Gate
from kvresume.connectors.vllm.ledger import Ledger
from kvresume.connectors.vllm.namespace import Namespace
from kvresume.connectors.vllm.new_blocks import NewBlocks
from kvresume.connectors.vllm.pins import Pins
from kvresume.connectors.vllm.resets import Resets
from kvresume.tools.simulator.engine import Setup
from kvresume.tools.simulator.world import World
from tests.rig import layouts
from tests.rig.config import BLOCK
from tests.rig.engine import tokens
from tests.rig.leaks import check_side_is_empty
from tests.simulation import __main__ as command
from tests.simulation.engine import CheckedEngine
from tests.simulation.scenario import Scenario


def then(patch, owner, name, afterwards):
    method = getattr(owner, name)

    def both(*arguments, **options):
        result = method(*arguments, **options)
        afterwards(*arguments)
        return result

    patch.setattr(owner, name, both)


def early_free(patch):
    def unpin(saves, plan, _):
        for group, blocks in enumerate(saves.pending[plan.save_id].block_ids):
            saves._unpin_first(saves.pending[plan.save_id], group, len(blocks))

    then(patch, Saves, "planned", unpin)


def double_release(patch):
    then(patch, Pins, "_release", lambda pins, blocks: pins._pool.free_blocks(blocks[:1]))


def missed_unpin(patch):
    patch.setattr(Pins, "unpin", lambda pins, save_id: pins._saves.pop(save_id))


def pages_in_the_wrong_order(patch):
    segments_of = restore.segments_of

    def reversed_segments(*arguments):
        return (
            dataclasses.replace(s, block_ids=s.block_ids[::-1]) for s in segments_of(*arguments)
        )

    patch.setattr(restore, "segments_of", reversed_segments)


def forgotten_waiter(patch):
    class Unforgetting(dict):
        def pop(self, *_):
            pass

    then(patch, Queue, "__init__", lambda queue, *_: setattr(queue, "since", Unforgetting()))
    no_barrier(patch)


def no_barrier(patch):
    patch.setattr(LimitedBackfill, "overdue_waiter", lambda *_: None)


def backfill_gets_no_room(patch):
    patch.setattr(LimitedBackfill, "_spare_beside", lambda *_: 0)


def ledger_overestimates(patch):
    measure = Ledger._measure

    def twice(ledger, *arguments):
        capacity = measure(ledger, *arguments)
        needed_blocks = min(2 * capacity.needed_blocks, ledger._pool_blocks)
        return dataclasses.replace(capacity, needed_blocks=needed_blocks)

    patch.setattr(Ledger, "_measure", twice)


def room_goes_unnoticed(patch):
    patch.setattr(Gate, "_has_gained_room", lambda _: False)


def pins_do_not_stall(patch):
    patch.setattr(Pins, "withholds_any", lambda _: False)


def promises_are_not_kept(patch):
    patch.setattr(Ledger, "_blocks_to_add", lambda *_, **__: 0)


def holds_ignore_max_wait(patch):
    patch.setattr(FixedLimit, "hold_end", lambda _, restore, now: now + 1)


def holds_ignore_an_idle_engine(patch):
    patch.setattr(WarmSet, "excludes", lambda *_: True)


def shared_pages_are_evicted(patch):
    patch.setattr(Eviction, "_trim", lambda eviction, number, _: eviction.remove(number))


def blocks_are_not_erased(patch):
    patch.setattr(NewBlocks, "handed_out", lambda *_: None)


def moved_states_are_erased(patch):
    patch.setattr(new_blocks, "_next_state", lambda *_: ())


def others_loads_are_erased(patch):
    patch.setattr(NewBlocks, "_hit_blocks", lambda *_: ())


def others_tails_are_stored(patch):
    patch.setattr(NewBlocks, "has_foreign_tail", lambda *_: False)


def others_loads_count_as_admission(patch):
    def mark_as_run(bridge, restore, *_):
        restore.request.run.was_scheduled = True

    then(patch, Bridge, "admit", mark_as_run)


def updates_go_unnoticed(patch):
    patch.setattr(Resets, "weights_may_change", lambda *_, **__: None)


def updates_keep_the_namespace(patch):
    patch.setattr(Namespace, "move", lambda _: None)


def updates_spare_restores(patch):
    patch.setattr(Resets, "_take_back_restores", lambda _: None)


def outages_count_as_damage(patch):
    loaded = restore.Restores.loaded

    def blame(owner, report, now):
        copy = next(r for own in owner._copying for r in own if r.request.id == report.request_id)
        blamed = None if report.ok else copy.checkpoint.id
        loaded(owner, dataclasses.replace(report, damaged_manifest=blamed), now)

    patch.setattr(restore.Restores, "loaded", blame)


BUGS = {
    early_free: {"ownership"},
    double_release: {"ownership"},
    missed_unpin: {"ownership"},
    pages_in_the_wrong_order: {"wrong page"},
    forgotten_waiter: {"leak"},
    no_barrier: {"overdue waiter overtaken"},
    ledger_overestimates: {"wasted room"},
    backfill_gets_no_room: {"wasted room"},
    room_goes_unnoticed: {"wasted room", "deadlock"},
    pins_do_not_stall: {"preemption for a pin"},
    promises_are_not_kept: {"preemption for a prompt", "deadlock"},
    holds_ignore_max_wait: {"held too long"},
    holds_ignore_an_idle_engine: {"held on an idle engine"},
    shared_pages_are_evicted: {"leak", "lost page"},
    blocks_are_not_erased: {"foreign KV"},
    moved_states_are_erased: {"wrong page"},
    others_loads_are_erased: {"wrong page"},
    others_tails_are_stored: {"foreign KV"},
    others_loads_count_as_admission: {"unwritten KV", "foreign KV"},
    updates_go_unnoticed: {"wrong page", "stale KV"},
    updates_keep_the_namespace: {"wrong page", "stale KV"},
    updates_spare_restores: {"wrong page"},
    outages_count_as_damage: {"lost data"},
}


@pytest.mark.any_release
@pytest.mark.slow
@pytest.mark.parametrize("plant", BUGS, ids=lambda plant: plant.__name__)
def test_planted_bug_is_found(monkeypatch, plant):
    plant(monkeypatch)
    violations = (Scenario(seed).run().violation for seed in range(400))
    assert any(violation and violation.kind in BUGS[plant] for violation in violations)


def test_seed_replays_exactly():
    first, again = ([Scenario(seed).run() for seed in range(3)] for _ in range(2))
    assert first == again
    assert len({result.trace for result in first}) == 3


def test_failure_prints_its_seed(monkeypatch, capsys):
    double_release(monkeypatch)
    assert not command.run_seeds([7], "on", processes=1)
    assert "python -m tests.simulation --replay 7" in capsys.readouterr().out


@pytest.mark.parametrize("layers", [layouts.full, layouts.window, layouts.recurrent])
@pytest.mark.parametrize("count", [1, 2, 3])
def test_long_prompts_in_a_pool_that_barely_admits_them(layers, count):
    """Cold, and then restored."""
    length, reply, chunk, steps = 120_000 // count, 4, 8192, 1 + (count == 2)
    recycled_blocks = {
        layouts.full: 0,
        layouts.window: 2 * (blocks_for(layouts.WINDOW - 1 + steps * chunk, BLOCK) + 1),
        layouts.recurrent: 2 * (1 + steps),
    }
    setup = Setup(
        blocks=count * (blocks_for(length + reply - 1, BLOCK) + recycled_blocks[layers]),
        layers=layers,
        asynchronous=steps == 2,
        max_tokens=2**17,
        store_pages=2**16,
        scheduler={"max_num_batched_tokens": chunk},
    )
    prompts = [tokens(length, seed) for seed in range(count)]
    with closing(CheckedEngine(setup, World())) as engine:
        for turn in ("cold", "restored"):
            requests = [engine.submit(f"{turn} {i}", p, reply) for i, p in enumerate(prompts)]
            engine.drain()
            assert [(r.num_output_tokens, r.num_preemptions) for r in requests] == [(4, 0)] * count
            assert engine.scheduler.reset_prefix_cache()
        assert all(engine.restored[r.request_id] >= length - BLOCK for r in requests)
        # A state that is being saved takes a block for a moment.
        assert engine.status["waits"] <= (layers is layouts.recurrent)
        assert engine.status["engine_refusals"] == 0
        check_side_is_empty(engine)
