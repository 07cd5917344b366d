"""Turns resume where they really continue, though templates and clients rewrite the prompt."""

from dataclasses import replace

import pytest

from kvresume.bridge import habits
from kvresume.bridge.keys import Media
from kvresume.bridge.points import Role
from kvresume.connectors.vllm.compat import HAS_V1_RUNNER, RELEASE
from tests.rig import layouts
from tests.rig.chat import SYSTEM, USER, Agent, Message, Style, render
from tests.rig.config import BLOCK
from tests.rig.engine import tokens
from tests.test_checkpoints import manifests
from tests.test_layouts import EDGE, each

MAIN = [layouts.full, layouts.window, layouts.recurrent]
ROOMY = {"blocks": 200, "max_model_len": 1024}


def rewriting(engine, dropped_tokens, lengths, seed=0, **fields):
    """Each prompt replaces the last tokens of the one before. Returns where each resumed."""
    prompt, starts = [], []
    for length in lengths:
        prompt = prompt[: len(prompt) - dropped_tokens]
        prompt += tokens(length - len(prompt), seed + length)
        starts.append(engine.resumed_at(engine.turn(prompt, **fields)))
        engine.clear_gpu()
    return starts


@pytest.fixture
def full_store(tight):
    """An engine whose store is full of other conversations that have ended lately."""

    def filled(layers, host_memory="4MiB", **options):
        engine = tight(
            {"store": "memory", "host_memory": host_memory}, layers=layers, **ROOMY | options
        )
        seed = 1000
        while engine.status["saved_bytes"] < 1.1 * engine.directory.capacity_bytes:
            engine.stored_turn(tokens(900, seed := seed + 1), reply=1)
        engine.clock.now += 50
        return engine

    return filled


class TestRewrittenEnds:
    @each(layouts.ALL)
    def test_first_one_costs_at_most_a_block_more(self, start, layers):
        engine = start(layers=layers, blocks=64)
        for seed, (rest, dropped_tokens) in enumerate([(3, 4), (1, 16), (0, 2), (9, 12)]):
            lengths = EDGE + rest, EDGE + 40
            resumed = rewriting(engine, dropped_tokens, lengths, 1000 * seed)[1]
            assert resumed >= EDGE - engine.side._engine.layout.edge_tokens

    @each(layouts.REPLAYED)
    def test_exact_in_a_replayed_window(self, start, layers):
        engine = start(layers=layers, **ROOMY)
        assert rewriting(engine, 4, [300, 397, 482, 519, 600])[2:] == [393, 478, 515]

    @each(layouts.ALL)
    @pytest.mark.parametrize("asynchronous", [False, True])
    def test_exact_once_seen(self, start, log, layers, asynchronous):
        engine = start(layers=layers, asynchronous=asynchronous, **ROOMY)
        assert rewriting(engine, 4, [300, 396, 482, 516, 519, 600])[2:] == [392, 478, 512, 515]
        # The next conversation needn't show it again.
        assert rewriting(engine, 4, [101, 150], seed=1000) == [0, 97]
        assert log.warnings() == []

    @each([layouts.recurrent, layouts.exporting, layouts.mixture, layouts.window])
    @pytest.mark.parametrize(
        "options",
        [
            {"drafts": 3},
            {"max_num_batched_tokens": 64},
            {"prefix_match_unit": 4},
            {"ranks": 2},
        ],
        ids=lambda options: next(iter(options)),
    )
    def test_exact_in_other_modes(self, start, layers, options):
        if layers is layouts.mixture and "prefix_match_unit" in options and RELEASE >= (0, 36):
            pytest.skip("vLLM refuses a match unit for a state beside a window")
        engine = start(layers=layers, **ROOMY | options)
        assert rewriting(engine, 2, [40, 99, 162, 177, 230])[2:] == [97, 160, 175]

    def test_exact_without_prefix_caching(self, start):
        engine = start(layers=layouts.recurrent, enable_prefix_caching=False, **ROOMY)
        assert rewriting(engine, 2, [40, 99, 162]) == [0, BLOCK, 97]

    @each(MAIN)
    @pytest.mark.parametrize("dropped_tokens", [13, 70])
    def test_long_one_is_learnt_when_it_repeats(self, start, layers, dropped_tokens):
        lengths = range(200, 800, 101)
        starts = rewriting(start(layers=layers, **ROOMY), dropped_tokens, lengths)
        assert starts[3:] == [length - dropped_tokens for length in lengths[2:-1]]

    @each(MAIN)
    def test_two_templates_on_one_engine(self, start, layers):
        engine, endings = start(layers=layers, **ROOMY), ([1, 2], [3, 4, 5, 6, 7, 8, 9] * 2)
        lost = []
        for seed in range(8):
            history, ending = tokens(100 + seed, seed), endings[seed % 2]
            engine.stored_turn(history + ending)
            request = engine.turn(history + tokens(50, 100 + seed) + ending)
            lost.append(len(history) - engine.resumed_at(request))
        assert lost[4:] == [0] * 4

    def test_vllms_own_cache_stays_right_around_a_stop(self, start):
        """A step that starts inside a block mustn't run past its edge to a stop."""
        engine = start(layers=layouts.exporting, prefix_cache_retention_interval=None, **ROOMY)
        rewriting(engine, 2, [40, 99])
        prompt = tokens(38, 40) + tokens(61, 99)[:-2] + tokens(70, 1)
        assert engine.resumed_at(engine.turn(prompt)) == 97
        hits = [engine.turn([*prompt[:end], 1, 2]) for end in range(112, 161, BLOCK)]
        assert any(engine.resumed_at(hit) > 97 + engine.restored[hit.request_id] for hit in hits)

    def test_so_it_does_after_a_stop_from_which_a_kernel_can_export(self, start):
        options = {"prefix_cache_retention_interval": None, "prefix_match_unit": 4}
        engine, prompt = start(layers=layouts.exporting, **ROOMY | options), tokens(140)
        for length in (200, 301, 402, 503, 588):
            engine.clear_gpu()
            prompt = prompt[:-40] + tokens(length - len(prompt) + 40, length)
            request = engine.turn(prompt)
        assert engine.resumed_at(request) == 463
        assert engine.resumed_at(engine.turn(prompt[:560] + tokens(9, 3))) >= 548

    def test_attention_takes_no_extra_step_for_a_templates_tokens(self, start):
        engine = start(layers=layouts.window, **ROOMY)
        agent = Agent(engine, Style.DROPPED, seed=0)
        agent.ask(), agent.call_tool(), agent.call_tool()
        chunks, run = [], engine.model._run
        engine.model._run = lambda request, count, *rest: (
            chunks.append(count) or run(request, count, *rest)
        )
        assert [agent.call_tool(), agent.call_tool()] == [0, 0]
        assert sum(count > 1 for count in chunks) == 2

    def test_engine_that_cannot_end_a_step_early_keeps_the_prompts_end_and_edge(self, start, store):
        engine = start(layers=layouts.ring, enable_chunked_prefill=False, **ROOMY)
        assert rewriting(engine, 2, [40, 99, 166, 200]) == [0, 32, 96, 160]

    @pytest.mark.skipif(not HAS_V1_RUNNER, reason="this vLLM has only the V2 runner")
    def test_no_stop_where_the_runner_would_take_the_rest_for_drafts(self, start, monkeypatch):
        monkeypatch.setenv("VLLM_USE_V2_MODEL_RUNNER", "0")

        def with_graphs(config):
            config.model_config.enforce_eager = False

        engine = start(layers=layouts.recurrent, drafts=1, edit=with_graphs, **ROOMY)
        assert rewriting(engine, 2, [40, 99, 166]) == [0, 32, 96]

    def test_no_step_ends_inside_an_image(self, start):
        engine = start(layers=layouts.recurrent, **ROOMY)
        request = engine.add(tokens(99))
        ours = engine.side.bridge.requests[request.request_id]
        forecast = replace(ours.forecast, rewrites={10})
        for image, end in [(Media(60, 29, "a"), 89), (Media(60, 30, "a"), 99)]:
            prompt = replace(ours.restore.prompt, media=[image])
            points = engine.side.bridge.points.of(prompt, ours.turn, forecast, set())
            assert [point.num_tokens for point in points if point.role is Role.END] == [end]


@each(MAIN)
@pytest.mark.parametrize("style", Style)
def test_agents_on_a_full_store(full_store, log, layers, style):
    engine = full_store(layers)
    script = ["ask", *["call_tool"] * 3, "retry", "ask", "edit", "call_tool", "ask", "ask"]
    script += ["call_tool", "edit", "compact", "call_tool"]
    lost = []
    for first_seed in (0, 2):
        agents = [Agent(engine, style, seed) for seed in (first_seed, first_seed + 1)]
        lost.append([(step, getattr(agent, step)()) for step in script for agent in agents])
    assert [(step, count) for step, count in lost[1] if count > 16] == []
    assert log.warnings() == []


class TestOnAFullStore:
    @each([layouts.window, layouts.recurrent, layouts.mixture])
    @pytest.mark.parametrize("style", [Style.IN_LOOP, Style.EMPTIED])
    @pytest.mark.parametrize("session_id", [None, "named"])
    def test_follow_up_after_a_long_loop(self, full_store, layers, style, session_id):
        engine = full_store(layers, max_model_len=2048, blocks=400)
        agent, lost = Agent(engine, style, seed=0, session_id=session_id), []
        agent.ask()
        for _ in range(2):
            for _ in range(11):
                agent.call_tool()
            lost.append(agent.ask())
        assert lost[0] < 2 * BLOCK  # nothing had shown what the template does
        assert lost[1] == 0
        engine.catch_up()
        records = list(engine.connector.reporting.history.records)[-25:]
        assert len({record.conversation.name for record in records}) == 1

    @pytest.mark.parametrize("detour", ["edit", "fork"])
    def test_follow_up_after_a_detour_in_the_loop(self, full_store, detour):
        engine = full_store(layouts.recurrent, max_model_len=2048, blocks=400)
        agent = Agent(engine, Style.IN_LOOP, seed=0)
        agent.ask(), agent.ask(), agent.call_tool(), agent.call_tool()
        if detour == "edit":
            agent.edit()
        else:
            fork = agent.fork(seed=1)
            fork.call_tool(), fork.call_tool()
        for _ in range(10):
            agent.call_tool()
        assert agent.ask() == 0

    def test_follow_up_would_be_lost_without_its_claim(self, full_store, monkeypatch):
        monkeypatch.setattr("kvresume.bridge.core.renewed_claims", lambda *_: [])
        agent = Agent(full_store(layouts.recurrent), Style.IN_LOOP, seed=0)
        agent.ask()
        for _ in range(5):
            agent.call_tool()
        assert agent.ask() > 80

    @each([layouts.window, layouts.recurrent])
    @pytest.mark.parametrize("style", [Style.KEPT, Style.IN_LOOP, Style.DROPPED])
    @pytest.mark.parametrize("session_id", [None, "fork"])
    def test_parent_goes_on_after_its_fork_has_run(self, full_store, layers, style, session_id):
        parent = Agent(full_store(layers), style, seed=0)
        parent.ask(), parent.call_tool(), parent.call_tool(), parent.call_tool()
        fork = parent.fork(seed=1, session_id=session_id)
        assert fork.ask() < 2 * BLOCK
        for _ in range(4):
            fork.call_tool()
        assert parent.call_tool() == 0

    def test_spare_states_go_before_any_that_a_conversation_needs(self, full_store):
        engine = full_store(layouts.recurrent, "1536KiB")
        agents = [Agent(engine, Style.KEPT, seed, system_tokens=10) for seed in range(2)]
        for agent in agents:
            agent.ask()
        assert [agent.call_tool() for _ in range(7) for agent in agents] == [0] * 14


class TestReplies:
    @each(MAIN)
    def test_not_stored_while_they_never_come_back(self, start, store, layers):
        engine = start(layers=layers, **ROOMY)
        agent = Agent(engine, Style.DROPPED, seed=0)
        agent.ask()
        for _ in range(habits.MIN_DROPPED_REPLIES):
            agent.call_tool()
        before = len(manifests(store))
        assert [agent.call_tool() for _ in range(3)] == [0] * 3
        assert len(manifests(store)) - before == 3

    @each(MAIN)
    def test_stored_again_for_a_client_that_sends_them_back(self, start, layers):
        engine = start(layers=layers, **ROOMY)
        dropping, keeping = Agent(engine, Style.DROPPED, 0), Agent(engine, Style.KEPT, 1)
        dropping.ask()
        for _ in range(8):
            dropping.call_tool()
        keeping.ask()
        assert keeping.call_tool() > 16
        (miss, *_) = engine.connector.reporting.history.latest(0)["latest_misses"]
        assert miss["recomputed"][0]["detail"] == "not stored: earlier replies weren't sent back"
        assert [keeping.call_tool(), keeping.call_tool()] == [0, 0]

    def test_stored_for_a_client_that_goes_on_from_one_of_several_samples(self, start):
        engine, samples = start(**ROOMY), []
        run = engine.model._run

        def sample(request, *arguments):
            shift = request in samples[1:] and not request.num_output_tokens
            return [token + shift for token in run(request, *arguments)]

        engine.model._run = sample
        for seed in range(7):
            samples[:] = [engine.add([*tokens(100, seed), 1, 2], 40) for _ in range(2)]
            engine.drain()
            engine.clear_gpu()
            request = engine.turn([*samples[1].all_token_ids, *tokens(20, 99 + seed), 1, 2])
            assert engine.resumed_at(request) == 141

    @each([layouts.full, layouts.window])
    def test_end_that_a_stop_string_takes_off(self, start, layers):
        engine, prompt, lost = start(layers=layers, **ROOMY), tokens(50), []
        for seed in range(1, 5):
            request = engine.turn(prompt, reply=30)
            engine.clear_gpu()
            lost.append(len(prompt) - 20 - engine.resumed_at(request))
            prompt = request.all_token_ids[:-4] + tokens(20, seed)
        assert lost[2:] == [0, 0]


@each(MAIN)
def test_system_prompts_checkpoint_has_nothing_of_the_first_user(start, layers):
    """The rig checks whose tokens each stored page holds."""
    engine = (
        start(layers=layers, block_size=64, **ROOMY)
        if layers is layouts.full
        else start(layers=layers, **ROOMY)
    )
    first = Agent(engine, Style.KEPT, seed=0, system_tokens=61)
    second = first.fork(seed=1)
    first.ask()
    second.messages[1:] = []
    second.ask()
    assert max(engine.restored.values()) == 65


@pytest.mark.parametrize("note_tokens", [8, 30])
def test_dropped_end_of_one_clients_prompt_stays_out_of_anothers_page(start, note_tokens):
    engine, note = start(block_size=64, **ROOMY), tokens(note_tokens, 99)
    for length in (70, 120, 170, 220):
        engine.stored_turn(tokens(length) + note)
    system = tokens(90, 900)
    engine.stored_turn(system + note)
    request = engine.turn(system + tokens(3, 5), reply=1)
    assert engine.restored[request.request_id] == 90


def test_first_message_of_one_token_joins_no_other_conversation(start):
    engine, system = start(**ROOMY), Message(SYSTEM, tokens(100))
    for content in ([77], tokens(30, 1), [78], tokens(30, 2)):
        engine.turn(render([system, Message(USER, content)], Style.KEPT))
    assert (engine.status["conversations"], engine.status["returns"]) == (4, 0)
