"""What ``kvresume simulate`` models, and its answer to how many agents an engine serves."""

import json
import math
from contextlib import closing
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from kvresume.bridge import core
from kvresume.cli import app
from kvresume.connectors.vllm import ledger
from kvresume.tools.capacity import page
from kvresume.tools.capacity.search import compare_machines, search
from kvresume.tools.simulator import compare
from kvresume.tools.simulator.agents import Agents
from kvresume.tools.simulator.disk import Disk, Priority
from kvresume.tools.simulator.disk_engine import DiskEngine
from kvresume.tools.simulator.engine import Setup
from kvresume.tools.simulator.grain import Grain, choose_grain, scaled_thresholds
from kvresume.tools.simulator.world import World
from kvresume.tools.sizing import MAX_AGENTS, Arm, Outcome, Percentiles, Plan, block_tokens_for
from kvresume.tools.traces import Request, Trace
from tests.rig.browser import browser_page

TOKEN_BYTES = Plan.bytes_per_token


def conversation(first_tokens=4096, turns=4, gap_seconds=5, reply_tokens=40):
    sizes = range(first_tokens, first_tokens + 300 * turns, 300)
    return Trace(64, [Request(n, reply_tokens, range(n // 64), gap_seconds) for n in sizes])


def run(arm, traces=None, **fields):
    """By default, six conversations take turns in a pool that holds one."""
    traces = traces or [conversation()] * 6
    defaults = {"host_tokens": 40_000, "gpu_tokens": 8000, "prefill_tokens_per_second": 4000}
    plan = Plan(agents=len(traces), turns=0, **defaults | fields)
    return compare.simulate(plan, traces, arm, lambda: None)


@pytest.mark.parametrize("arm", [Arm.KVRESUME, Arm.VLLM_LRU])
def test_a_coarse_run_agrees_with_an_exact_one(arm):
    traces = [conversation(66_000 + 700 * n, reply_tokens=9 + 50 * n) for n in range(3)]
    sizes = {"host_tokens": 300_000, "gpu_tokens": 150_000, "prefill_tokens_per_second": 15_000}
    assert choose_grain(Plan(**sizes), traces).tokens == 64
    coarse, exact = (run(arm, traces, exact=exact, **sizes) for exact in (False, True))
    assert coarse.reuse == pytest.approx(exact.reuse, abs=0.005)
    assert coarse.turns_per_hour == pytest.approx(exact.turns_per_hour, rel=0.02)
    assert coarse.ttft_seconds.mean == pytest.approx(exact.ttft_seconds.mean, rel=0.05)


@pytest.mark.parametrize("state_bytes", [0, 2**25])
def test_context_parallelism_costs_only_a_cache_of_whole_blocks_any_reuse(state_bytes):
    block_tokens = block_tokens_for(state_bytes, Plan.hybrid_ratio, TOKEN_BYTES, context_ranks=6)
    assert block_tokens == 6 * Plan.block_tokens
    fields = {"block_tokens": block_tokens, "context_ranks": 6, "state_bytes": state_bytes}
    fields |= {"gpu_tokens": 12_000, "host_tokens": 200_000}
    assert run(Arm.KVRESUME, **fields).reuse > 0.99 > run(Arm.VLLM_LRU, **fields).reuse > 0.5


def test_the_connectors_thresholds_follow_the_grain():
    before = core.MIN_PREFILL_TOKENS, ledger.REPLY_TOKENS
    with scaled_thresholds(16):
        assert before == (16 * core.MIN_PREFILL_TOKENS, 16 * ledger.REPLY_TOKENS)
    assert before == (core.MIN_PREFILL_TOKENS, ledger.REPLY_TOKENS)


@pytest.mark.parametrize("arm", [Arm.KVRESUME, Arm.VLLM_LRU, Arm.VLLM_ARC])
def test_each_cache_serves_what_vllm_alone_recomputes(arm):
    assert run(arm).reuse > 0.97 > 0.3 > run(Arm.VLLM_ALONE).reuse


@pytest.mark.parametrize("arm", [Arm.KVRESUME, Arm.VLLM_LRU])
def test_a_disk_serves_what_host_memory_lacks_by_its_size_and_rate(arm):
    traces = [conversation(gap_seconds=20)] * 6
    small, large, fast = (
        run(arm, traces, host_tokens=12_000, disk_tokens=tokens, disk_bytes_per_second=rate)
        for tokens, rate in [(6000, 4e9), (60_000, 1.5e9), (60_000, 20e9)]
    )
    assert min(large.reuse, fast.reuse) > 0.97 > 0.7 > small.reuse
    assert fast.ttft_seconds.mean < large.ttft_seconds.mean


def test_the_connector_prefetches_from_the_disk():
    reports = []

    class Engine(DiskEngine):
        def _end_workers(self, scheduled):
            reports.extend(self.ranks[0].reports)
            return super()._end_workers(scheduled)

    setup = Setup(100, store_pages=200, disk_pages=999, page_bytes=2**23, block_tokens=64)
    with closing(Engine(replace(setup, max_tokens=6400), World(4000))) as engine:
        traces = iter([conversation(gap_seconds=20)] * 6)
        assert len(list(Agents(engine, traces, 6, 60, Grain(1, 64)).run())) == 24
    loads = [report for report in reports if hasattr(report, "prefetched_bytes")]
    read_bytes = sum(load.store_bytes for load in loads)
    assert sum(load.prefetched_bytes for load in loads) > read_bytes / 2 > 0


def test_a_disk_is_shared_within_a_priority_and_serves_reads_first():
    disk, ended = Disk(page_seconds=1), []
    for name, priority, num_pages in [
        ("ahead", Priority.AHEAD, 1),
        ("write", Priority.WRITE, 1),
        ("long", Priority.URGENT, 4),
        ("short", Priority.URGENT, 2),
    ]:
        disk.submit(priority, num_pages, lambda name=name: ended.append((name, second + 1)))
    for second in range(8):
        disk.run(second, second + 1)
    assert ended == [("short", 4), ("long", 6), ("write", 7), ("ahead", 8)]
    assert disk.next_event_at == math.inf


@pytest.mark.parametrize(("window_tokens", "read_tokens"), [(0, 4146), (512, 4146 + 3 * 512)])
def test_a_decode_step_grows_with_what_it_reads(window_tokens, read_tokens):
    traces, sizes = [conversation(turns=1, reply_tokens=101)] * 2, {"gpu_tokens": 10**5}
    flat, growing = (
        run(Arm.VLLM_ALONE, traces, window_tokens=window_tokens, **sizes, **fields)
        for fields in ({}, {"kv_read_bytes_per_second": 1e11})
    )
    added_seconds = 2 * 3600 * (1 / growing.turns_per_hour - 1 / flat.turns_per_hour)
    assert added_seconds == pytest.approx(100 * 2 * read_tokens * TOKEN_BYTES / 1e11, rel=0.02)


@pytest.mark.parametrize("arm", [Arm.KVRESUME, Arm.VLLM_LRU])
@pytest.mark.parametrize("layout", [{"window_tokens": 256}, {"state_bytes": 2**24}], ids=str)
def test_hybrids_are_restored(arm, layout):
    sizes = {"host_tokens": 200_000, "gpu_tokens": 9000, "chunk_tokens": 512}
    assert (
        run(arm, **sizes, **layout).reuse > 0.9 > 0.5 > run("vllm_alone", **sizes, **layout).reuse
    )


def test_a_state_sets_the_block_size():
    assert block_tokens_for(0, 3, 24 * 2**10) == 64
    assert block_tokens_for(37 * 2**20, 3, 24 * 2**10) == 576


def outcome(seconds):
    return Outcome(1, 1, 1, 1, Percentiles.of([seconds]), seconds, 0)


@pytest.mark.parametrize("guess", [0, 8, 300])
@pytest.mark.parametrize(
    ("seconds", "expected"), [(6, (0, 2)), (0.25, (20, 60)), (0.01, (500, MAX_AGENTS))]
)
def test_search_finds_the_last_number_within_each_limit(guess, seconds, expected):
    tried = []

    def simulate(plan, arm):
        tried.append(plan.agents)
        return outcome(plan.agents * seconds)

    curve = search(Plan(1), Arm.KVRESUME, [15, 5], simulate, guess)
    assert curve.agents == dict(zip((5, 15), expected, strict=True))
    assert len(set(tried)) == len(tried) < 32


def test_the_page_plots_each_run_and_keeps_text_as_text(tmp_path):
    def simulate(plan, arm):
        room = plan.host_tokens + plan.disk_tokens / 4
        return outcome(plan.agents * (1 if arm is Arm.KVRESUME else 2) * 8192 / room)

    machines = compare_machines(Plan(8192), [Arm.KVRESUME, Arm.LRU], [5], simulate)
    name = "<script>alert(1)</script>"
    page.ReportFile(tmp_path / "a.html").write(page.render(machines, {"traces": name}))
    with browser_page() as tab:
        tab.goto((tmp_path / "a.html").as_uri())
        assert [row.split("\t")[1:] for row in tab.locator("tbody tr").all_inner_texts()] == [
            ["as given: 1 GiB, no disk", "5", "2"],
            ["twice the memory: 2 GiB, no disk", "10", "5"],
            ["with a disk: 1 GiB, 8 GiB of disk", "15", "n/a"],
        ]
        assert name in tab.inner_text("body")
        first = tab.locator("figure").first
        dot = first.locator("circle", has_text="kvresume, 5 agents: 5.0 s")
        assert dot.get_attribute("cy") == first.locator(".limit").get_attribute("y1")
        assert tab.locator("circle").count() == sum(len(c.runs) for m in machines for c in m.curves)


def invoke(arguments, *more):
    return CliRunner().invoke(app, ["simulate", *arguments.split(), *map(str, more)])


SMALL = "--max-tokens 2000 --gpu-tokens 4000 --host-memory 512MiB --turns 10 --json"


def test_the_command_finds_agents_and_writes_a_report(tmp_path):
    arguments = f"{SMALL} --max-gap 0 --prefill-rate 500 --ttft-limit 3 --arm vllm_arc --report"
    result = invoke(arguments, tmp_path / "a.html")
    machines = json.loads(result.stdout)["machines"]
    sizes = [(one["host_memory_bytes"], one["disk_bytes"]) for one in machines]
    assert sizes == [(2**29, 0), (2**30, 0), (2**29, 2**32)]
    for (curve,) in (machine["curves"] for machine in machines):
        agents = curve["agents"]["3.0"]
        within, over = (curve["runs"][str(n)]["ttft_seconds"]["p90"] for n in (agents, agents + 1))
        assert within <= 3 < over
    assert "connector, ARC" in (tmp_path / "a.html").read_text()


@pytest.mark.parametrize(
    ("flag", "setting"),
    [("", {}), ("--max-wait 9", {"max_wait": 9}), ("--max-wait auto", {"max_wait": "auto"})],
)
def test_max_wait_is_passed_only_if_given(monkeypatch, flag, setting):
    seen, new_engine = [], compare._engine

    def engine(arm, setup, world):
        seen.append({name: value for name, value in setup.settings.items() if name == "max_wait"})
        return new_engine(arm, setup, world)

    monkeypatch.setattr(compare, "_engine", engine)
    assert invoke(f"{SMALL} --agents 1 --arm vllm_alone {flag}").exit_code == 0
    assert seen == [setting]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--disk 1MiB", "the disk holds 8 tokens"),
        ("--disk 1TB --arm lru", "use vllm_lru"),
        ("--disk-rate 0", "not a size"),
        ("--window 128 --state-size 1MiB", "not both"),
        ("--window 128 --dcp 2", "no decode context parallelism"),
        ("--dcp 64 --gpu-tokens 4096", "the pool holds 4096 tokens"),
        ("--window 900000", "pool is too small"),
        ("--state-size 1TB", "needs blocks"),
        ("--max-wait soon", "seconds or auto"),
        ("--max-wait nan", "above 0"),
        ("--ttft-limit 0", "above 0"),
        ("--ttft-limit 5 --turns 0", "--turns above 0"),
    ],
)
def test_bad_options_are_refused(arguments, cause):
    result = invoke(arguments)
    assert (result.exit_code, cause in result.stderr) == (2, True)


def test_a_report_replaces_no_other_file(tmp_path):
    (tmp_path / "notes").write_text("mine")
    for path, cause in [("notes", "so it stays"), ("", "so it stays"), ("no/a", "isn't a folder")]:
        result = invoke("--report", tmp_path / path)
        assert (result.exit_code, cause in result.stderr) == (1, True)
    assert (tmp_path / "notes").read_text() == "mine"
