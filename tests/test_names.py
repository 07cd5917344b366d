"""The names that clients give conversations, from the HTTP request to the status and the store."""

import json
import subprocess
import sys
from types import SimpleNamespace

import msgspec
import pytest
from fastapi import FastAPI, Request
from fastapi.testclient import TestClient
from vllm.config import KVTransferConfig
from vllm.entrypoints.generate.base.serving import GenerateBaseServing
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest

from kvresume import plugin
from kvresume.connectors.vllm import api_server
from kvresume.connectors.vllm.session_ids import session_and_label, session_id_of
from tests.rig.engine import tokens
from tests.rig.faults import raises
from tests.rig.upkeep import run_store
from tests.test_privacy import OURS, beside_a
from tests.test_reasons import explained, spans

UUID = "54c1eb09-bc4c-4d2f-98eb-6d2ab2d5e2fe"
CLAUDE = {"X-Claude-Code-Session-Id": "claude"}


@pytest.fixture
def connect():
    """Makes one of vLLM's handlers, and returns a way to post to it and learn the session id."""
    plugin.register()
    api_server._warn.cache_clear()

    def connect(transfer_config=OURS):
        config = SimpleNamespace(kv_transfer_config=transfer_config)
        engine = SimpleNamespace(
            vllm_config=config, model_config=None, renderer=None, input_processor=None
        )
        handler, app = GenerateBaseServing(engine, None, request_logger=None), FastAPI()

        @app.post("/")
        def complete(request: CompletionRequest, raw_request: Request):
            return handler._get_session_id(request, raw_request)

        @app.post("/tokens")
        def generate(raw_request: Request):
            return handler._get_session_id_from_headers(raw_request)

        def post(headers=None, path="/", **body):
            headers = {"Content-Type": "application/json"} | (headers or {})
            content = json.dumps({"prompt": "hello"} | body)
            response = TestClient(app).post(path, content=content, headers=headers)
            return response.raise_for_status().json()

        post.handler = handler
        return post

    return connect


class TestApiServer:
    def test_each_name_wins_over_the_later_ones(self, connect):
        names = [
            ({}, {"session_id": "body"}, "body"),
            ({"X-Session-ID": "vllm"}, {}, "vllm"),
            ({}, {"vllm_xargs": {"session_id": "xargs"}}, "xargs"),
            (CLAUDE, {}, "claude"),
            ({"session-id": "codex"}, {}, "codex"),
            ({"session_id": "old codex"}, {}, "old codex"),
            ({"X-Session-Affinity": "opencode"}, {}, "opencode"),
            ({}, {"metadata": {"user_id": f"user_1f_account__session_{UUID}"}}, UUID),
            ({}, {"prompt_cache_key": "key"}, "prompt_cache_key:key"),
            ({}, {}, None),
        ]
        post, headers, body = connect(), {}, {}
        for more_headers, more_body, expected in reversed(names):
            headers, body = headers | more_headers, body | more_body
            assert post(headers, **body) == expected

    @pytest.mark.parametrize(
        ("headers", "expected"),
        [
            (CLAUDE | {"X-Claude-Code-Agent-Id": "a1"}, "claude/a1"),
            ({"session-id": "root", "thread-id": "root"}, "root"),
            ({"session-id": "root", "thread-id": "child"}, "root/child"),
            ({"session_id": "root", "thread_id": "child"}, "root/child"),
            ({"X-Session-ID": "router", "session-id": "root", "thread-id": "child"}, "router"),
            ({"thread-id": "child"}, None),
        ],
    )
    def test_sub_agent_has_a_name_of_its_own(self, connect, headers, expected):
        post = connect()
        assert post(headers) == post(headers, "/tokens") == expected

    @pytest.mark.parametrize("separators", [(",", ":"), None])
    def test_only_the_session_is_taken_from_a_user_id(self, connect, separators):
        post = connect()
        user = {"device_id": "1f", "account_uuid": UUID[::-1], "session_id": UUID}
        assert post(metadata={"user_id": json.dumps(user, separators=separators)}) == UUID
        assert post(metadata={"user_id": UUID}) is None

    @pytest.mark.parametrize("value", ["", None, 7, True, ["key"], {"user_id": 7}])
    def test_value_that_is_no_name_is_passed_over(self, connect, log, value):
        post = connect()
        assert post({"session-id": ""}, prompt_cache_key=value, metadata=value) is None
        assert post({"session-id": "", "session_id": "next", "thread-id": ""}) == "next"
        assert not log.warnings()

    def test_odd_names_become_short_and_distinct_and_can_be_sent_to_the_engine(self, connect):
        post = connect()
        found = [post(prompt_cache_key=key) for key in ("\ud800", "\ud801", "a\nb", "k" * 2**20)]
        found += [post({"session-id": value}) for value in (b"\xff\x85", "s" * 5000)]
        assert msgspec.msgpack.decode(msgspec.msgpack.encode(found)) == found
        names = {session or label for session, label in map(session_and_label, found)}
        assert [len(bytes.fromhex(name)) for name in names] == [32] * 6

    @pytest.mark.parametrize("header", ["X-Session-ID", "session-id"])
    @pytest.mark.parametrize("name", ["修复登录", "résumé 🚀"])
    def test_name_in_utf_8_stays_text(self, connect, header, name):
        post = connect()
        for found in (post({header: name.encode()}), post(session_id=name)):
            assert session_and_label(found) == (name, None)

    def test_request_id_header_of_a_response_finds_its_turn(self, connect, start, monkeypatch):
        def create_responses(self, request, raw_request=None):
            return request.to_sampling_params(16).extra_args

        monkeypatch.setattr(GenerateBaseServing, "create_responses", create_responses, False)
        http = Request({"type": "http", "headers": [(b"x-request-id", b"mine")]})
        request = ResponsesRequest(input="hello", vllm_xargs={"theirs": 1})
        arguments = connect().handler.create_responses(request, http)
        assert arguments["theirs"] == 1
        engine, request_id = start(), f"{request.request_id}_0-0123abcd"
        engine.submit(request_id, tokens(20), 1, sampling={"extra_args": arguments})
        engine.drain()
        for name in ("mine", request.request_id):
            (turn,) = engine.connector.reporting.history.explain(name, 0)
            assert turn["request_id"] == request_id

    def test_body_is_parsed_once(self, connect, monkeypatch):
        post, loads, parsed = connect(), json.loads, []
        monkeypatch.setattr(json, "loads", lambda x, **k: (parsed.append(x), loads(x, **k))[1])
        assert post(prompt_cache_key="key") == "prompt_cache_key:key"
        assert len([text for text in parsed if "hello" in str(text)]) == 1

    @pytest.mark.parametrize(
        ("transfer_config", "expected"),
        [
            (None, None),
            (KVTransferConfig("NixlConnector", kv_role="kv_both"), None),
            (beside_a("kv_consumer"), "claude"),
        ],
    )
    def test_only_engines_with_our_connector_change(self, connect, transfer_config, expected):
        ours, post = connect(), connect(transfer_config)
        assert (ours(CLAUDE), post(CLAUDE)) == ("claude", expected)

    def test_batch_job_has_no_http_request(self, connect, log):
        request = CompletionRequest(prompt="hello")
        assert connect().handler._get_session_id(request, raw_request=None) is None
        assert not log.warnings()

    def test_fault_of_ours_costs_the_name_and_one_warning(self, connect, log, monkeypatch):
        monkeypatch.setattr(api_server, "session_id_of", raises(KeyError("a prompt's text")))
        post = connect()
        assert [post(CLAUDE), post(CLAUDE), post({"X-Session-ID": "own"})] == [None, None, "own"]
        (warning,) = log.warnings()
        assert warning.endswith("names for conversations: internal error (KeyError)")

    def test_method_with_other_parameters_is_not_replaced(self, connect, log, monkeypatch):
        changed = staticmethod(lambda request, http: "theirs" if request.echo else None)
        monkeypatch.setattr(GenerateBaseServing, "_get_session_id", changed)
        connect(None)
        assert not log.warnings()
        assert (connect()(CLAUDE), connect()(CLAUDE, echo=True)) == (None, "theirs")
        (warning,) = log.warnings()
        assert "missing APIs: _get_session_id(request, raw_request)" in warning


IS_PATCHED = """
import sys, {module}, kvresume.plugin
kvresume.plugin.register()
serving = sys.modules.get("vllm.entrypoints.generate.base.serving")
print(serving and serving.GenerateBaseServing.__init__.is_kvresume_patch)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "expected"), [("vllm.entrypoints.cli.serve", "True"), ("vllm.config", "None")]
)
def test_plugin_finds_the_handlers_of_vllm_serve_and_imports_none(module, expected):
    command = [sys.executable, "-c", IS_PATCHED.format(module=module)]
    assert subprocess.check_output(command, text=True).split()[-1] == expected


def keyed(key):
    return {"session_id": session_id_of({}, {"prompt_cache_key": key})}


class TestPromptCacheKey:
    def test_conversations_that_share_a_key_stay_apart(self, start, store):
        engine = start(blocks=64, max_model_len=1024)
        prompts = [tokens(64) + tokens(100, seed) for seed in range(1, 4)]
        for _ in range(2):
            prompts = [engine.stored_turn(prompt, **keyed("team")) for prompt in prompts]
        assert not any(engine.status["recomputed"].values())
        turns = engine.connector.reporting.history.latest(0)["latest_turns"]
        assert [(turn["conversation"], turn["turn"]) for turn in turns] == [("team", 2)] * 3
        listed = run_store({"store": str(store)}, "list", "--conversation", "team", "--json")
        assert [row["conversation"] for row in json.loads(listed.stdout)] == ["team"]

    def test_rewritten_history_is_still_recognised_by_its_text(self, start):
        engine = start(blocks=64, max_model_len=1024)
        prompt = engine.stored_turn(tokens(600), **keyed("team"))
        prompt[20] = 7
        assert spans(engine, prompt, **keyed("team"))[0][0] == "history_rewritten"

    def test_conversation_goes_on_when_its_key_changes(self, start):
        engine = start()
        prompt = engine.stored_turn(tokens(70), **keyed("first run"))
        turn = explained(engine, engine.turn(prompt, **keyed("second run")))
        assert (turn["conversation"], turn["turn"]) == ("first run", 2)

    def test_key_wins_over_the_name_of_the_checkpoint_that_it_extends(self, start):
        first, second = start(), start()
        request = second.turn(first.stored_turn(tokens(70)), **keyed("team"))
        assert second.cached(request) == 73
        assert explained(second, request)["conversation"] == "team"


def test_sub_agent_is_not_taken_for_its_parents_rewritten_history(start):
    engine = start(blocks=64, max_model_len=1024)
    parent = {"session-id": "root", "thread-id": "root"}
    engine.stored_turn(tokens(600), session_id=session_id_of(parent, None))
    child = session_id_of(parent | {"thread-id": "child"}, None)
    assert spans(engine, tokens(64) + tokens(100, seed=1), session_id=child) == []
