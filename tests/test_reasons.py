"""Each recomputed token gets the reason that an operator would give it."""

import random
from types import SimpleNamespace

import pytest
from vllm.v1.request import RequestStatus

from kvresume.bridge.explain import history, transcripts
from kvresume.bridge.keys import Media, Prompt
from kvresume.bridge.layout import Group, Kind, Layout
from tests.rig import layouts
from tests.rig.chat import ASSISTANT, END, NEWLINE, START, THINK, USER, Agent, Style, _common_tokens
from tests.rig.config import BLOCK
from tests.rig.engine import tokens
from tests.rig.talk import hinted
from tests.rig.upkeep import run_store

LAYERS = [layouts.full, layouts.window, layouts.recurrent]
OPENING = [END, NEWLINE, START, ASSISTANT, NEWLINE, THINK, NEWLINE]
CHAT = {"sampling": {"stop_token_ids": [END]}}


def explained(engine, request):
    engine.catch_up()
    (turn,) = engine.connector.reporting.history.explain(request.request_id, engine.clock())
    return turn


def spans(engine, prompt, **options):
    """Of one more turn. With its new tokens, they are just what the model ran."""
    request = engine.turn(prompt, **options)
    turn = explained(engine, request)
    found = [(x["reason"], x["start"], x["end"], x["detail"]) for x in turn["recomputed"]]
    recomputed = sum(end - start for _, start, end, _ in found)
    assert recomputed + turn["tokens"]["new"] == len(prompt) - engine.cached(request)
    return found


@pytest.fixture
def engine(start):
    return start(blocks=64, max_model_len=1024)


@pytest.mark.parametrize("layers", LAYERS)
def test_first_turns_and_whole_hits_recompute_nothing(start, layers):
    engine = start(layers=layers, blocks=64)
    assert spans(engine, engine.stored_turn(tokens(100))) == []
    assert spans(engine, tokens(100, seed=2)) == []


@pytest.mark.parametrize("layers", LAYERS)
def test_evicted_from_the_store(start, store, layers):
    engine = start(layers=layers, blocks=64)
    prompt = engine.stored_turn(tokens(100))
    run_store({"store": str(store)}, "delete", "--all")
    assert spans(engine, prompt) == [("evicted_from_store", 0, 103, "")]


def test_evicted_from_host_memory_in_part(tight):
    engine = tight({"store": "memory"})
    prompt = engine.stored_turn(tokens(40 * BLOCK))
    engine.clock.now += 3600
    engine.stored_turn(tokens(30 * BLOCK, seed=1))
    ((reason, start, end, _),) = spans(engine, prompt)
    assert (reason, start > 0, end) == ("evicted_from_host", True, 40 * BLOCK + 3)


def test_only_the_gpu_had_it(tight):
    engine = tight({"store": "memory"})
    prompt = engine.stored_turn(tokens(100), sampling=hinted({"save": False}))
    assert spans(engine, prompt) == [
        ("evicted_from_gpu", 0, 103, "not stored: the request said not to")
    ]
    prompt = engine.stored_turn(tokens(60 * BLOCK, seed=1))
    assert spans(engine, prompt) == [("evicted_from_gpu", 0, 963, "not stored: store_full")]


@pytest.mark.parametrize("session_id", [None, "talk"])
@pytest.mark.parametrize(
    ("edit", "at", "end"),
    [
        (lambda old: [*old[:20], 7, *old[21:]], 20, 603),
        (lambda old: [*old[:300], 7, 8, 9, *old[300:]], 300, 606),
        (lambda old: old[:50] + old[350:], 50, 303),
    ],
    ids=["timestamp", "insertion", "old turns dropped"],
)
def test_history_rewritten(engine, edit, at, end, session_id):
    prompt = edit(engine.stored_turn(tokens(600), session_id=session_id))
    found = spans(engine, prompt, session_id=session_id)
    assert found == [("history_rewritten", at // BLOCK * BLOCK, end, f"at token {at}")]


@pytest.mark.parametrize("repeated", [slice(100, 200), slice(500, 603)], ids=["middle", "end"])
def test_text_that_is_appended_again_is_new(engine, repeated):
    """Such as a tool's output, when it is called twice."""
    prompt = engine.stored_turn(tokens(600))
    found = spans(engine, prompt + prompt[repeated], cache_salt="tenant")
    assert found == [("other_namespace", 0, 603, "under another cache_salt")]
    prompt = engine.stored_turn(tokens(600, seed=1))
    prompt[20] = 7
    found = spans(engine, prompt + prompt[repeated])
    assert found == [("history_rewritten", 16, 603, "at token 20")]


def test_summary_is_new_and_the_turns_that_it_keeps_are_not(engine):
    prompt = engine.stored_turn(tokens(600), session_id="talk")
    found = spans(engine, tokens(64) + tokens(100, seed=1) + prompt[500:], session_id="talk")
    assert found == [("history_rewritten", 164, 267, "at token 64")]


def test_session_id_alone_blames_nobody_and_says_that_it_cannot_tell(engine):
    first = engine.turn(tokens(600), session_id="talk")
    turn = explained(engine, engine.turn(tokens(70) + tokens(100, seed=1), session_id="talk"))
    assert (turn["recomputed"], turn["turn"]) == ([], 2)
    assert turn["compared_with"]["request_id"] == first.request_id
    assert "can't tell a sub-agent from a compaction" in turn["compared_with"]["text"]


def test_history_that_ran_elsewhere_is_said_to_be_unknown(engine):
    compared = explained(engine, engine.turn(tokens(600)))["compared_with"]
    assert (compared["request_id"], compared["relation"]) == (None, "unknown")


@pytest.mark.parametrize("session_ids", ["abc", [None] * 3, "aaa"])
def test_questions_before_one_document_are_new_and_get_advice(engine, session_ids):
    turns = [
        explained(engine, engine.turn(tokens(32) + tokens(20, seed) + tokens(400, 9), session_id=x))
        for seed, x in enumerate(session_ids, 1)
    ]
    assert [(turn["recomputed"], turn["tokens"]["new"]) for turn in turns[1:]] == [([], 420)] * 2
    assert turns[2]["compared_with"]["request_id"] == turns[1]["request_id"]
    assert "shares 400 later tokens" in turns[2]["compared_with"]["text"]
    assert "Put text that prompts share before" in turns[2]["compared_with"]["text"]
    assert engine.status["late_shared_tokens"] == 800


@pytest.mark.parametrize("session_id", [None, "default"])
@pytest.mark.parametrize("question_seed", [1, 2], ids=["same question", "another"])
def test_tenant_learns_nothing_of_anothers_text(engine, question_seed, session_id):
    prompts = [tokens(300) + tokens(20, seed) + tokens(100, 9) for seed in (1, question_seed)]
    engine.turn(prompts[0], cache_salt="pepper", session_id=session_id)
    turn = explained(engine, engine.turn(prompts[1], cache_salt="paprika", session_id=session_id))
    assert (turn["recomputed"], turn["tokens"]["new"]) == ([], 420)
    assert (turn["compared_with"]["request_id"], engine.status["late_shared_tokens"]) == (None, 0)


@pytest.mark.parametrize("changed", [[], [7]], ids=["same prompt", "another"])
def test_short_answer_does_not_join_two_tenants(engine, changed):
    first = engine.turn(tokens(200), reply=2, cache_salt="pepper")
    prompt = [*first.all_token_ids[:100], *changed, *first.all_token_ids[100:], *tokens(9, 1)]
    turn = explained(engine, engine.turn(prompt, cache_salt="paprika"))
    assert (turn["recomputed"], turn["compared_with"]["request_id"]) == ([], None)


def test_retry_is_not_taken_for_a_checkpoint_before_its_last_token(engine):
    for _ in range(2):
        engine.stored_turn(tokens(70), reply=1)
    found = spans(engine, [*tokens(70)[:69], *tokens(9, seed=1)])
    assert not [span for span in found if span[0].startswith("evicted")]


def test_follow_up_is_compared_with_its_own_conversation(start):
    engine = start(blocks=64, max_model_len=1024)
    agents = [Agent(engine, Style.IN_LOOP, seed, session_id=f"agent {seed}") for seed in range(5)]
    for agent in agents:
        agent.messages[0] = agents[0].messages[0]
        agent.ask()
    for agent in agents:
        agent.call_tool()
    for agent in agents:
        agent.ask()
    records = engine.connector.reporting.history
    for seed in range(5):
        first, second, third = records.explain(f"agent {seed}", 0)
        assert third["compared_with"]["request_id"] == second["request_id"]
        assert {(x["reason"], x["detail"]) for x in third["recomputed"]} == {
            ("reply_rewritten", f"at token {first['prompt_tokens'] - 2}")
        }


@pytest.mark.parametrize("session_id", [None, "talk"])
def test_dropped_reasoning_names_the_template_and_leaves_unseen_tokens_new(engine, session_id):
    first = engine.turn(tokens(300) + OPENING, reply=221, session_id=session_id, **CHAT)
    answer = first.output_token_ids[200:220]
    prompt = [*first.prompt_token_ids[:-2], *answer, END, NEWLINE, START, USER, NEWLINE]
    prompt += tokens(168, seed=1) + OPENING
    turn = explained(engine, engine.turn(prompt, session_id=session_id, **CHAT))
    ((span,), new_tokens) = turn["recomputed"], turn["tokens"]["new"]
    assert (span["reason"], span["end"], new_tokens) == ("reply_rewritten", 325, 180)
    assert (span["compared_with"], "chat template" in span["advice"]) == (first.request_id, True)


def test_reply_that_is_rendered_anew_does_not_blame_the_client(engine):
    prompt = engine.stored_turn(tokens(600), reply=40)
    prompt[610] = 7
    assert spans(engine, prompt) == [("reply_rewritten", 608, 639, "at token 610")]


@pytest.mark.parametrize("layers", [layouts.window, layouts.recurrent])
def test_evicted_state_of_a_follow_up_is_evicted_as_far_as_it_would_have_served(
    start, store, layers
):
    follow_ups = []
    for is_deleted in (False, True):
        engine = start(layers=layers, blocks=128, max_model_len=1024)
        agent = Agent(engine, Style.IN_LOOP, int(is_deleted), session_id="talk")
        agent._chance.seed(0)
        for act in (agent.ask, agent.call_tool, agent.ask, agent.call_tool, agent.call_tool):
            act()
        if is_deleted:
            run_store({"store": str(store)}, "delete", "--all")
        agent.ask()
        engine.catch_up()
        follow_ups.append(engine.connector.reporting.history.explain("talk", 0)[-1])
    kept, (evicted, rewritten, *_) = follow_ups[0]["tokens"], follow_ups[1]["recomputed"]
    assert (evicted["reason"], rewritten["reason"]) == ("evicted_from_store", "reply_rewritten")
    assert (evicted["start"], evicted["end"]) == (0, kept["host"] + kept["store"])


@pytest.mark.parametrize("layers", LAYERS)
@pytest.mark.parametrize("block_size", [16, 128])
def test_unrelated_chats_miss_nothing_for_their_templates_first_tokens(start, layers, block_size):
    engine = start(layers=layers, block_size=block_size)
    for seed in range(1, 6):
        engine.turn(tokens(24) + tokens(12, seed) + OPENING, **CHAT)
    assert not any(engine.status["recomputed"].values())


def test_trivial_misses_bury_no_other(engine, monkeypatch):
    monkeypatch.setattr(history, "MAX_LISTED", 3)
    prompt = engine.stored_turn(tokens(600))
    real = engine.turn([7, *prompt[1:]])
    for seed in range(1, 5):
        prompt = engine.stored_turn(tokens(100, seed), reply=20)
        assert spans(engine, [*prompt[:115], 7]) == [("reply_rewritten", 112, 115, "at token 115")]
    misses = engine.connector.reporting.history.latest(0)["latest_misses"]
    assert (len(misses), misses[0]["request_id"]) == (3, real.request_id)


@pytest.mark.parametrize(
    ("steps", "stop", "state"),
    [(0, None, "aborted"), (5, None, "aborted"), (0, ["."], "aborted"), (5, ["."], "stopped")],
)
def test_aborted_request_is_not_finished(engine, steps, stop, state):
    request = engine.add(tokens(100), reply=50, sampling={"stop": stop})
    engine.step(steps)
    engine.scheduler.finish_requests(request.request_id, RequestStatus.FINISHED_ABORTED)
    turn = explained(engine, request)
    assert (turn["state"], turn["ended_seconds"]) == (state, 0)


def test_prompts_that_share_a_header_and_a_footer_are_new(engine):
    for seed in range(1, 9):
        assert spans(engine, tokens(64) + tokens(400, seed) + tokens(100, seed=99)) == []


def test_a_common_phrase_does_not_make_strangers_one_conversation(engine):
    for seed in range(1, 9):
        start, phrase = [*tokens(5), seed, *tokens(60, seed=98)], tokens(64, seed=99)
        assert spans(engine, start + tokens(400, seed) + phrase) == []


def test_eviction_and_a_rewrite_each_get_their_part(engine, store):
    prompt = engine.stored_turn(tokens(600))
    run_store({"store": str(store)}, "delete", "--all")
    prompt[200] = 7
    assert spans(engine, prompt) == [
        ("evicted_from_store", 0, 192, ""),
        ("history_rewritten", 192, 603, "at token 200"),
    ]


def test_state_is_not_at_the_rewrite(start):
    engine = start(layers=layouts.recurrent, blocks=64)
    prompt = engine.stored_turn(tokens(200))
    prompt[70] = 7
    assert spans(engine, prompt) == [("history_rewritten", 0, 203, "at token 70")]
    prompt = engine.stored_turn(tokens(200, seed=1))
    assert spans(engine, prompt[:150]) == [("no_checkpoint_there", 0, 149, "")]


def test_other_namespace(engine):
    prompt = engine.stored_turn(tokens(100), cache_salt="pepper")
    found = spans(engine, prompt, cache_salt="paprika")
    assert found == [("other_namespace", 0, 103, "under another cache_salt")]
    prompt = engine.stored_turn(tokens(100, seed=1))
    assert engine.scheduler.reset_prefix_cache(reset_connector=True)
    assert spans(engine, prompt) == [("other_namespace", 0, 103, "after a cache reset")]


def test_lookup_that_times_out_leaves_the_new_tokens_new(engine):
    prompt = engine.stored_turn(tokens(100)) + tokens(50, seed=1)
    engine.gate(engine.directory, "lookup")
    request = engine.add(prompt)
    engine.run_until(request.is_finished, seconds=1)
    turn = explained(engine, request)
    assert [(x["reason"], x["end"]) for x in turn["recomputed"]] == [("lookup_timeout", 103)]
    assert engine.status["tokens"]["new"] == 100 + 56


def test_timeline(start):
    engine = start({"host_mode": "buffer"})
    prompt = engine.stored_turn(tokens(100))
    make_room = engine.hog(13)
    request = engine.add(prompt)
    engine.step(3, seconds=1)
    assert explained(engine, request)["state"] == "queued"
    make_room()
    engine.drain()
    turn = explained(engine, request)
    events = [one["event"] for one in turn["timeline"] if one["event"] != "checkpoint"]
    assert events == ["lookup", "answer", "wait", "copy", "copied", "admitted", "finished"]
    assert turn["timeline"][2]["detail"].startswith("for GPU capacity")
    assert [one["seconds"] for one in turn["timeline"][:4]] == [0, 1, 1, 3]
    assert (turn["turn"], turn["tokens"]) == (2, {"gpu": 0, "host": 0, "store": 103, "new": 6})


@pytest.mark.parametrize(
    ("client_id", "matches"),
    [("chatcmpl-ab", 2), ("ab", 3), ("cmpl-ab", 1), ("abc", 1), ("a", 0), (".*", 0), ("", 0)],
)
def test_explain_takes_the_clients_id(client_id, matches):
    records, talk = history.History(), SimpleNamespace(name="talk")
    for name in ("0_chatcmpl-ab", "1_chatcmpl-ab", "cmpl-ab-0", "chatcmpl-abc"):
        records.records.append(history.Record(f"{name}-0123abcd", talk, 0, 1, 0))
    assert len(records.explain(client_id, 0)) == matches


@pytest.mark.parametrize(
    "request_id",
    [
        *("mine_0", "mine_12", "chatcmpl-mine_1", "2_cmpl-mine-1", "generate-tokens-mine"),
        *("generative-scoring-mine-3", "decision-mine-prefix", "transcribe-mine-1-fallback-2"),
        "chatcmpl-mine-9455f96e7bb62aaa-beam-2",
    ],
)
def test_explain_finds_the_id_on_each_of_vllms_routes(request_id):
    records, talk = history.History(), SimpleNamespace(name="talk")
    records.records.append(history.Record(f"{request_id}-0123abcd", talk, 0, 1, 0))
    assert [len(records.explain(name, 0)) for name in ("mine", "min", "ine")] == [1, 0, 0]


def test_history_is_bounded():
    records, talk = history.History(), SimpleNamespace(name="talk")
    for number in range(history.MAX_RECORDS + 1):
        records.records.append(record := history.Record(f"r{number}", talk, 0, 1, 0))
    for step in range(1000):
        record.note(step, "wait")
    assert (records.explain("r0", 0), len(records.explain("r1", 0))) == ([], 1)
    assert [at for at, *_ in record.events] == [*range(16), *range(984, 1000)]
    assert len(history.Record("x" * 10**6, talk, 0, 1, 0).request_id) == 256


def remember(known, prompt):
    """Returns what was known of it."""
    transcript, overlap = known.arrive("id", prompt, 0, history.Saved(), search=True)
    known.end(transcript, [], len(prompt.tokens))
    transcript.saved.checkpoints.append((len(prompt.tokens) // 2 + 1, None))
    return overlap


def new_transcripts():
    return transcripts.Transcripts(Layout((Group(Kind.FULL, BLOCK),), ((1,),)))


@pytest.mark.parametrize(
    ("limit", "value"), [("MAX_TOKENS", 200), ("MAX_NODES", 30), ("MAX_TRANSCRIPTS", 9)]
)
def test_transcripts_are_bounded_and_know_the_longest_start_of_those_they_keep(
    monkeypatch, limit, value
):
    monkeypatch.setattr(transcripts, limit, value)
    chance, known, prompts = random.Random(0), new_transcripts(), []
    for number in range(300):
        kept = prompts[len(prompts) - len(known._ended) :]
        start = chance.choice(kept).tokens[: chance.randint(0, 60)] if kept else []
        more = chance.choices([1, 2], k=chance.randint(not start, 30))
        prompt = Prompt(b"", start + more, chance.choice([None, "a"]), conversation=str(number))
        alike = [one.tokens for one in kept if one.salt == prompt.salt]
        longest = max((_common_tokens(one, prompt.tokens) for one in alike), default=0)
        assert remember(known, prompt).same_tokens == longest
        prompts.append(prompt)
        sizes = known._tree.num_tokens, known._tree.num_nodes, len(known._ended)
        assert (
            dict(zip(("MAX_TOKENS", "MAX_NODES", "MAX_TRANSCRIPTS"), sizes, strict=True))[limit]
            <= value
        )
    assert len(known._by_session) == len(known._ended)
    while known._ended:
        known._forget_oldest()
    assert (known._tree._roots, known._tree.num_tokens, known._tree.num_nodes) == ({}, 0, 0)


@pytest.mark.parametrize("seed", range(30))
def test_first_difference_is_found_exactly(seed):
    chance, old = random.Random(seed), tokens(random.Random(seed).randint(1, 3000), seed)
    at = chance.randrange(len(old))
    edited = Prompt(b"", [*old[:at], 1, *old[at + 1 :]])
    pictured = Prompt(b"", old, media=[Media(at, 1, "image")])
    for prompt in (edited, pictured):
        remember(known := new_transcripts(), Prompt(b"", old))
        assert remember(known, prompt).same_tokens == at
