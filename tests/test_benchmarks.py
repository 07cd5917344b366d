"""The benchmarks run at a small size, and their own checks raise if a run is invalid."""

import gc
from collections import namedtuple

import numpy as np
import pytest

from perf import control, fleet, folder, lookups, steps
from perf.admission import step_cost, throughput
from perf.offloading import CopyWorker

pytestmark = [pytest.mark.any_release, pytest.mark.slow]
BlockIDs = namedtuple("BlockIDs", "block_ids")


def test_step_cost_measures_each_arm(monkeypatch, log):
    monkeypatch.setattr(step_cost, "ROUNDS", 1)
    monkeypatch.setattr(step_cost, "STEPS_IN_A_ROUND", 2)
    ratio, _ = step_cost.compare_steps(step_cost.Queue(1, 0, stored=False), scaling=False)
    assert ratio > 0
    assert len(log.warnings("after an internal error")) == 1  # the idle connector's arm
    assert log.warnings("may stay pinned") == []


def test_throughput_runs_a_batch_in_which_requests_wait():
    outcome = throughput.run_agents("on", seed=0, blocks=4000, steady=False)
    assert (len(outcome.waits), outcome.preemptions) == (48 * 4, 0)
    assert outcome.decisions["wait"] > 0


def test_lookups(monkeypatch, capsys):
    monkeypatch.setattr(lookups, "CHECKPOINTS", (64, 80))
    monkeypatch.setattr(lookups, "PROMPT_TOKENS", 2**12)
    lookups.main()
    assert "among 80: " in capsys.readouterr().out


def test_restart_on_a_folder(tmp_path, capsys):
    folder.fill(tmp_path, 1000)
    folder.restart(tmp_path, 1000, 2**60)
    assert "with 1,000 pages" in capsys.readouterr().out


def test_fleet(monkeypatch, capsys):
    for name, value in {"ENGINES": 2, "CONVERSATIONS": 8, "TURNS": 4}.items():
        monkeypatch.setattr(fleet, name, value)
    fleet.main()
    assert "whole turns: " in capsys.readouterr().out


def test_control(monkeypatch, capsys):
    monkeypatch.setattr(control, "LONG_TOKENS", 2**12)
    monkeypatch.setattr(control, "CONVERSATIONS", (24,))
    monkeypatch.setattr(gc, "freeze", lambda: None)
    control.stalls()
    control.memory()
    printed = capsys.readouterr().out
    assert (printed.count("vLLM alone"), printed.count("after 24: ")) == (3, 1)


def test_offloading_worker_brings_blocks_back_to_other_places():
    pool = [np.random.default_rng(seed).integers(-128, 128, (6, 32), np.int8) for seed in (0, 1)]
    before = [rows.copy() for rows in pool]
    worker = CopyWorker(pool, num_chunks=3)
    worker.submit_store(7, BlockIDs([4, 1]), BlockIDs([0, 2]))
    for rows in pool:
        rows[:] = 0
    worker.submit_load(8, BlockIDs([2, 0]), BlockIDs([3, 5]))
    for rows, original in zip(pool, before, strict=True):
        assert (rows[[3, 5]] == original[[1, 4]]).all()
        assert not rows[[0, 1, 2, 4]].any()
    assert [(job.job_id, job.transfer_size) for job in worker.get_finished()] == [
        (7, 128),
        (8, 128),
    ]
    assert worker.get_finished() == []


@pytest.mark.parametrize(
    ("held", "our_steps", "late", "expected"),
    [
        ([0, 0], [100, 200], 0, ["met", "met"]),
        ([0, 1], [110, 220], 0, ["MISSED", "MISSED"]),
        ([0, 0], [120, 190], 0, ["met", "MISSED, within the noise"]),
        ([0, 0], [100, 200], 3, ["met", "met, but the machine was too busy to keep the pace"]),
    ],
)
def test_verdicts_on_steps(held, our_steps, late, expected):
    figures = {
        steps.HELD: {steps.OURS: held},
        steps.MODEL_STEPS: {steps.OURS: our_steps, steps.ALONE: [100, 200]},
        steps.EMPTY_STEPS: {steps.OURS: [5, 6], steps.ALONE: [1, 2]},
        steps.LATE_SECONDS: {steps.OURS: [0, late], steps.ALONE: [0, 0]},
        "seconds": {steps.OURS: [20, 20], steps.ALONE: [20, 20]},
    }
    results = {f"{figure}, agents_with_gaps": by_arm for figure, by_arm in figures.items()}
    endings = [line.rpartition(": ")[2] for line in steps.verdicts(results)]
    assert endings == [*expected, "11 against 3"]
