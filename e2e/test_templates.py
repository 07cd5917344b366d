"""Tool loops, follow-ups, retries and edits through a reasoning template, on a full store.

Each layout has one engine with kvresume, which serves the template's styles one after another, and
then one with no cache. With `-s`, the tests print the figures of docs/benchmarks.md.
"""

import itertools
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import pytest
from typer.testing import CliRunner

from e2e.chats import STYLES, TEMPLATE, Kind, Turn, converse, fit_for_chat
from e2e.models import FULL, RECURRENT, WINDOW, Model
from e2e.serving import reply, serve, tokens
from kvresume.cli import app
from kvresume.tools.bench.agents import Workload
from kvresume.tools.bench.writes import Writes

MAX_SHORTFALL_TOKENS = 16
# A reply is longer than that shortfall, and a tool loop is longer than the window and a block.
WORKLOAD = Workload(seed=0, prompt_tokens=300, reply_tokens=20, tool_tokens=48, tool_calls=4)
LOOP = [Kind.TOOL_RESULT] * 4
LOOP_WITH_RETRY = [Kind.TOOL_RESULT, Kind.RETRY, *LOOP[1:]]
FIRST_KINDS = [Kind.TASK, *LOOP_WITH_RETRY, Kind.FOLLOW_UP, Kind.EDIT]
"""The turns of the first three conversations in each style, from which kvresume may learn."""
KINDS = [
    *(Kind.TASK, *LOOP),
    *(Kind.FOLLOW_UP, *LOOP_WITH_RETRY),
    *(Kind.FOLLOW_UP, Kind.EDIT, Kind.TOOL_RESULT),
]


@dataclass(frozen=True)
class Layout:
    model: Model
    store_mib: int
    """Room for three conversations of 1,400 tokens, each with a few places to resume from."""
    noise: float
    """How far a logprob may move with the way that a prompt is batched and cut into chunks."""


LAYOUTS = {
    "full": Layout(FULL, store_mib=32, noise=0.001),
    "window": Layout(WINDOW, store_mib=36, noise=0.001),
    # In bfloat16, rounding moves a logprob by up to 0.08, and four tokens too many by over 0.3.
    "recurrent": Layout(RECURRENT, store_mib=24, noise=0.16),
}


@dataclass(frozen=True)
class Period:
    """The turns of three conversations, with the engine's status before and after them."""

    turns: list[Turn]
    before: dict
    after: dict

    @property
    def writes(self):
        return Writes.of(self.after).since(Writes.of(self.before))


@dataclass(frozen=True)
class Recording:
    periods: dict[str, Period]
    """By style."""
    bench: dict
    bench_writes: Writes


@pytest.fixture(scope="module", params=LAYOUTS)
def layout(request):
    return LAYOUTS[request.param]


@pytest.fixture(scope="module")
def built(layout, tmp_path_factory):
    folder = layout.model.build(tmp_path_factory.mktemp("model"), seed=0)
    return folder, fit_for_chat(folder)


@pytest.fixture(scope="module")
def recording(layout, built, tmp_path_factory):
    """The engine has stopped when this returns."""
    (folder, tokenizer), scratch = built, tmp_path_factory.mktemp("templates")
    settings = {"store": str(scratch / "store"), "store_size": f"{layout.store_mib}MiB"}
    settings |= {"host_memory": "64MiB"}
    flags = [*layout.model.flags, "--chat-template", str(TEMPLATE)]
    with serve(folder, scratch / "log", settings, flags) as server:
        fill_store(server)
        periods = {}
        for number, style in enumerate(STYLES):
            first_few, measured = (replace(WORKLOAD, seed=2 * number + one) for one in range(2))
            converse(server, tokenizer, style, first_few, FIRST_KINDS)
            before = server.status()
            turns = converse(server, tokenizer, style, measured, KINDS)
            periods[style] = Period(turns, before, server.status())
        before = Writes.of(server.status())
        return Recording(periods, run_bench(server), Writes.of(server.status()).since(before))


@pytest.fixture(scope="module")
def no_cache(layout, built, recording, tmp_path_factory):
    log = tmp_path_factory.mktemp("no-cache") / "log"
    with serve(built[0], log, flags=replace(layout.model, pool_blocks=1000).flags) as server:
        yield server


def fill_store(server):
    for seed in range(40):
        server.complete(tokens(2000, seed), max_tokens=1)
        status = server.status()
        if status["saved_bytes"] > status["store"]["capacity_bytes"]:
            return
    pytest.fail(f"the store doesn't fill: {status}")


def run_bench(server):
    command = ["bench", server.url, "--status-url", server.status_url, "--json", "--seed", "99"]
    command += ["--tool-calls", "2", "--agents", "2", "--turns", "5", "--gap", "0"]
    result = CliRunner().invoke(app, [*command, "--prompt-tokens", "600", "--reply-tokens", "4"])
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


@pytest.mark.parametrize("style", STYLES)
def test_full_store_evicts_and_supplies_the_cached_tokens(recording, style):
    period = recording.periods[style]
    before, after = period.before["store"], period.after["store"]
    evicted_bytes = before["used_bytes"] + period.writes.saved_bytes - after["used_bytes"]
    later = [turn for turn in period.turns if turn.kind is not Kind.TASK]
    reused = sum(min(turn.cached_tokens, turn.shared_tokens) for turn in later)
    print(
        f"\n{style}: reuse {reused / sum(turn.shared_tokens for turn in later):.3f}, "
        f"worst shortfall {max(turn.shortfall_tokens for turn in later)} tokens, "
        f"{period.writes.bytes_per_reused_token:,.0f} bytes written per reused token, "
        f"{evicted_bytes / after['capacity_bytes']:.1f} stores evicted"
    )
    assert min(before["used_bytes"], after["used_bytes"]) > 0.75 * after["capacity_bytes"]
    assert evicted_bytes > after["capacity_bytes"] / 2

    # The GPU supplies at most the system prompt, which another turn of the round has just restored.
    tasks = [turn.prompt for turn in period.turns if turn.kind is Kind.TASK]
    system_tokens = next(at for at, token in enumerate(tasks[0]) if token != tasks[1][at])
    assert max(turn.cached_tokens - turn.restored_tokens for turn in later) <= system_tokens
    from_store = period.after["tokens"]["store"] - period.before["tokens"]["store"]
    assert from_store == sum(turn.restored_tokens for turn in period.turns) > 0


@pytest.mark.parametrize("style", STYLES)
def test_template_rewrites_what_its_style_says(recording, style):
    """Otherwise the other tests could pass on prompts that only grow."""
    turns = recording.periods[style].turns
    for earlier, turn in itertools.pairwise(turns):
        whole_turn_tokens = len(earlier.prompt) + len(earlier.reply)
        if turn.kind is Kind.RETRY:
            assert turn.prompt == earlier.prompt
        elif turn.kind is Kind.EDIT:
            assert turn.shared_tokens < len(earlier.prompt) - MAX_SHORTFALL_TOKENS
        elif turn.kind is Kind.TASK:
            assert turn.shared_tokens == 0
        elif style == "dropped":
            assert 0 < len(earlier.prompt) - turn.shared_tokens <= 4
        elif style == "in_loop" and turn.kind is Kind.FOLLOW_UP:
            assert turn.shared_tokens < len(earlier.prompt) - 256 - 128
        else:
            assert turn.shared_tokens == whole_turn_tokens


@pytest.mark.parametrize("kind", [kind for kind in Kind if kind is not Kind.TASK])
@pytest.mark.parametrize("style", STYLES)
def test_turn_resumes_where_it_parts_from_earlier_turns(recording, style, kind):
    turns = [turn for turn in recording.periods[style].turns if turn.kind is kind]
    short = [str(turn) for turn in turns if turn.shortfall_tokens > MAX_SHORTFALL_TOKENS]
    assert turns
    assert not short, "\n".join(short)


def test_bench_reports_tool_loops_as_the_engine_counts_them(recording):
    summary, writes = recording.bench, recording.bench_writes
    assert summary["later_turns_with_hit"] == summary["later_turns"] == 8
    assert summary["cached_tokens"] == writes.reused_tokens
    assert summary["reuse"] > 0.8
    # The bench leaves out what its warm-up wrote.
    written_bytes = round(summary["written_bytes_per_reused_token"] * writes.reused_tokens)
    assert writes.saved_bytes / 2 < written_bytes <= writes.saved_bytes


def distances(server, turn):
    """Yields for each of the reply's tokens how far this engine is from giving it, in logprob.

    That is 0 for this engine's own greedy token, or the difference if the route gave a logprob.
    Rounding can flip a near tie, so after another token this engine goes on from the turn's.
    """
    done = 0
    while done < len(turn.reply):
        answer = server.complete(
            turn.prompt + turn.reply[:done],
            max_tokens=len(turn.reply) - done,
            logprobs=8,
            return_tokens_as_token_ids=True,
        )
        tops = answer["choices"][0]["logprobs"]["top_logprobs"]
        for own, top in zip(reply(answer), tops, strict=True):
            token = turn.reply[done]
            logprob = top.get(f"token_id:{token}", -float("inf"))
            yield max(top.values()) - logprob
            if turn.logprobs:
                yield abs(turn.logprobs[done] - logprob)
            done += 1
            if own != token:
                break


def test_replies_equal_those_of_an_engine_with_no_cache(recording, no_cache, layout):
    turns = [turn for period in recording.periods.values() for turn in period.turns]
    with ThreadPoolExecutor(21) as threads:
        worst = list(threads.map(lambda turn: max(distances(no_cache, turn)), turns))
    print(f"\nThe worst distance in logprob is {max(worst):.5f}")
    assert {str(turn): x for turn, x in zip(turns, worst, strict=True) if x > layout.noise} == {}
    assert len({tuple(turn.reply) for turn in turns}) > len(turns) / 2  # they depend on the prompt
