"""Work that only explains stays out of the engine's step, and can't turn checkpoints off."""

import json
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvresume.bridge.explain import explainer, history, transcripts
from kvresume.connectors.vllm import metrics, reporting
from tests.rig import layouts
from tests.rig.engine import tokens
from tests.rig.faults import raises
from tests.rig.upkeep import run_store
from tests.test_reasons import explained


def test_rewritten_prompt_is_hashed_on_another_thread(start, monkeypatch):
    threads, marks = set(), transcripts.grams
    monkeypatch.setattr(
        transcripts, "grams", lambda x: (threads.add(threading.current_thread().name), marks(x))[1]
    )
    engine = start()
    prompt = engine.stored_turn(tokens(200))
    prompt[20] = 7
    assert explained(engine, engine.turn(prompt))["recomputed"][0]["reason"] == "history_rewritten"
    assert threads == {"kvresume-explain"}


def test_restores_go_on_while_explaining_is_stuck_and_the_status_then_has_them(start):
    engine = start({"status_port": 0})
    prompt = engine.stored_turn(tokens(70))
    gate = engine.gate(engine.side.bridge._explainer, "arrived")
    request = engine.add(prompt)
    engine.run_until(request.is_finished)
    assert engine.cached(request) == 73
    assert engine.connector.has_pending_push_work()  # or the metrics would never get its tokens
    with ThreadPoolExecutor() as pool:
        response = pool.submit(
            urllib.request.urlopen, f"{engine.connector.status_server.url}/status"
        )
        with pytest.raises(TimeoutError):
            response.result(0.2)
        gate.open()
        assert sum(json.load(response.result())["tokens"].values()) == 70 + len(prompt)


def test_long_backlog_is_not_searched_for_rewritten_histories(start, monkeypatch):
    monkeypatch.setattr(explainer, "MAX_BACKLOG", 1)
    engine = start(blocks=64)
    prompt = engine.stored_turn(tokens(200), reply=20)
    prompt[20] = 7
    gate = engine.gate(engine.side.bridge._explainer, "arrived")
    requests = [engine.add(prompt), engine.add(prompt, cache_salt="other")]
    gate.open()
    engine.drain()
    assert [bool(explained(engine, one)["recomputed"]) for one in requests] == [False, True]


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        *((explainer.Explainer, name) for name in ("arrived", "admitted", "ended")),
        *((history.Record, name) for name in ("note", "save_began", "save_ended")),
        (metrics.Meter, "take"),
        (reporting.Reporting, "hit_sources"),
    ],
)
def test_bug_in_reporting_leaves_checkpoints_on(start, log, monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, raises(KeyError("injected")))
    engine = start()
    request = engine.add(engine.stored_turn(tokens(70)))
    engine.connector.get_kv_connector_stats()
    engine.connector.get_external_cache_hit_sources(request, 1)
    engine.drain()
    assert (engine.status["enabled"], engine.cached(request)) == (True, 73)
    (warning,) = log.warnings()
    assert "can't explain requests or report metrics" in warning


class TestNames:
    @staticmethod
    def listed(store):
        rows = json.loads(run_store({"store": str(store)}, "list", "--json").stdout)
        return {row["conversation"] for row in rows}

    @pytest.mark.parametrize("session_id", [None, "talk"])
    @pytest.mark.parametrize("layers", [layouts.full, layouts.recurrent])
    def test_one_name_everywhere_and_on_every_engine(self, start, store, layers, session_id):
        engines, prompt, names = [start(layers=layers, blocks=32) for _ in "ab"], tokens(50), set()
        for engine in [*engines, *engines]:
            request = engine.turn(prompt, session_id=session_id)
            prompt = [*request.all_token_ids, *tokens(9)]
            names.add(explained(engine, request)["conversation"])
            names |= {
                x["conversation"]
                for x in engine.connector.reporting.history.latest(0)["latest_turns"]
            }
        (name,) = names
        assert self.listed(store) == {name}
        assert name == session_id or len(bytes.fromhex(name)) == 16

    def test_template_that_rewrites_the_prompts_end_keeps_the_name(self, start, store):
        engine = start()
        engine.turn(tokens(70))
        request = engine.turn(tokens(66) + tokens(20, seed=1))
        assert self.listed(store) == {explained(engine, request)["conversation"]}

    @pytest.mark.parametrize("layers", [layouts.full, layouts.window, layouts.recurrent])
    def test_agents_with_one_system_prompt_have_their_own_names(self, start, store, layers):
        engine = start(layers=layers, blocks=64)
        requests = [engine.turn(tokens(64) + tokens(40, seed)) for seed in range(1, 5)]
        names = {explained(engine, request)["conversation"] for request in requests}
        assert (len(names), self.listed(store)) == (4, names)
        assert engine.cached(requests[-1]) == 64

    @pytest.mark.parametrize("session_id", ["talk", "0123456789abcdef" * 2])
    def test_stranger_does_not_get_a_session_id_with_a_shared_prefix(self, start, session_id):
        first, second = (start(layers=layouts.recurrent, blocks=32) for _ in "ab")
        first.turn(tokens(70), session_id=session_id)
        request = second.turn(tokens(64) + tokens(40, seed=1))
        assert second.cached(request) == 64
        assert explained(second, request)["conversation"] != session_id
