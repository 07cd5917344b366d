"""The verifier's arithmetic, and its verdicts on a stand-in server. e2e/ runs it against vLLM."""

import asyncio
import json
import math
import zlib

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from typer.testing import CliRunner

from kvresume.cli import app
from kvresume.tools.verify.distance import Continuation, distance, kl_divergence


def logprobs(**chances):
    return {token: math.log(chance) for token, chance in chances.items()}


def test_kl_of_known_distributions():
    even, uneven = logprobs(a=0.5, b=0.5), logprobs(a=0.9, b=0.1)
    assert kl_divergence(even, even) == 0
    assert kl_divergence(even, uneven) == pytest.approx(math.log(5 / 3))
    # The same proportions, though nearly all the mass is on tokens that aren't listed.
    assert kl_divergence(logprobs(a=5e-4, b=5e-4), logprobs(a=9e-4, b=1e-4)) == pytest.approx(
        math.log(5 / 3)
    )
    assert kl_divergence(uneven, logprobs(c=0.9, b=0.1)) > 1
    assert kl_divergence(even, {"a": math.nan, "b": 0}) == math.inf


def test_positions_after_the_first_other_token_are_not_compared():
    even, uneven = logprobs(a=0.5, b=0.5), logprobs(a=0.9, b=0.1)
    reference = Continuation([1, 2, 3], [even, even, even])
    result = distance(reference, Continuation([1, 9, 3], [even, uneven, logprobs(z=1)]))
    assert (result.tokens, result.agreeing_tokens, result.identical) == (3, 1, False)
    assert result.kl == pytest.approx(math.log(5 / 3) / 2)


class StandIn:
    """It remembers each salt's turn, and says that it restored what a prompt shares with that."""

    def __init__(self, fault=None, host_mode="cache"):
        self.fault, self.host_mode = fault, host_mode
        self.turns, self.prompt_tokens = {}, {}
        self.tokens = {"host": 0, "store": 0}

    async def models(self, _):
        return web.json_response({"data": [{"id": "m", "max_model_len": 512}]})

    async def status(self, _):
        groups = [{"kind": "full", "block_tokens": 16, "reach_tokens": 0}]
        return web.json_response(
            {
                "enabled": self.fault != "off",
                "off_reason": "a reason",
                "layout": {
                    "groups": groups,
                    "exact": True,
                    "exact_prompts": True,
                    "pool_blocks": 40,
                },
                "host_memory": {"mode": self.host_mode},
                "store": {"kind": "folder"},
                "tokens": self.tokens,
            }
        )

    async def complete(self, request):
        body = await request.json()
        hints, history = body["kv_transfer_params"]["kvresume"], list(body["prompt"])
        stored = self.turns.get(body["cache_salt"], [])[:-1]
        restored = sum(a == b for a, b in zip(stored, history[:-1], strict=False))
        fault = self.fault if restored and not hints["save"] else None
        if fault == "not a number":
            return web.Response(status=400, text="Out of range float values are not JSON compliant")
        if fault == "overloaded":
            return web.Response(status=503, text="busy")
        for _ in range(body["max_tokens"]):
            history.append(zlib.crc32(repr(history).encode()) % 1000)
        if hints["save"]:
            self.turns[body["cache_salt"]] = history
            self.prompt_tokens[body["cache_salt"]] = len(body["prompt"])
        reply = history[len(body["prompt"]) :]
        other = {"wrong": -0.2, "rounding": -2.0001}.get(fault, -2)
        cached, tier = restored, hints.get("read_from", "host")
        tier = {"always host": "host", "always store": "store"}.get(fault, tier)
        restored = {"recomputes": 0, "on the GPU": restored - 16}.get(fault, restored)
        if fault == "whole blocks":
            cached = restored = restored // 16 * 16
        if fault == "only appends" and restored < self.prompt_tokens[body["cache_salt"]]:
            cached = restored = restored // 16 * 16
        self.tokens[tier] += restored * (fault != "uncounted")
        ours = {"restored_tokens": restored, "store_tokens": restored * (tier == "store")}
        top = [{str(token): -0.1, "other": other} for token in reply]
        return web.json_response(
            {
                "choices": [{"token_ids": reply, "logprobs": {"top_logprobs": top}}],
                "usage": {"prompt_tokens_details": {"cached_tokens": cached}},
                "kv_transfer_params": None if fault == "no connector" else {"kvresume": ours},
            }
        )

    async def verify(self, *flags):
        server_app = web.Application()
        server_app.router.add_get("/v1/models", self.models)
        server_app.router.add_get("/status", self.status)
        server_app.router.add_post("/v1/completions", self.complete)
        async with TestServer(server_app, host="127.0.0.1") as server:
            url = str(server.make_url("/"))
            command = ["verify", url, "--status-url", url, "--prompt-tokens", "40", *flags]
            return await asyncio.to_thread(CliRunner().invoke, app, command)


@pytest.mark.parametrize(
    ("fault", "flags", "exit_status", "text"),
    [
        (None, ["--exact"], 0, "PASS: "),
        ("rounding", [], 0, "0 of 6"),
        ("rounding", ["--exact"], 1, "FAIL: "),
        ("wrong", [], 1, "FAIL: "),
        ("wrong", ["--max-kl", "5"], 0, "no run's KL is over 5"),
        ("not a number", [], 1, "NaN"),
        ("recomputes", [], 3, "nothing was restored"),
        ("on the GPU", [], 3, "part of the hit was still on the GPU"),
        ("whole blocks", [], 3, "only 32 tokens were restored"),
        ("only appends", [], 3, "rewritten end, at 46 tokens: only 32 tokens were restored"),
        ("only appends", [], 3, "follow-up, at 49 tokens: only 48 tokens were restored"),
        ("always host", [], 3, "store: logprobs match, at 47 tokens: pages came from host memory"),
        ("always host", ["--tier", "host"], 0, "tokens from the host tier were restored"),
        ("always store", [], 3, "pages came from the store"),
        ("uncounted", [], 3, "/status counts 0 of the"),
        ("off", [], 3, "checkpoints are off: a reason"),
        ("overloaded", [], 3, "answered 503: busy"),
        ("no connector", [], 3, "Does this engine run kvresume?"),
    ],
)
async def test_verdict(fault, flags, exit_status, text):
    result = await StandIn(fault).verify(*flags)
    assert (result.exit_code, text in result.stdout) == (exit_status, True), result.output


async def test_only_the_tiers_that_the_engine_has_are_tested():
    result = await StandIn(host_mode="buffer").verify("--json")
    assert list(json.loads(result.stdout)["restored_tokens"]) == ["store"]
    result = await StandIn(host_mode="buffer").verify("--tier", "host")
    assert (result.exit_code, "keeps no checkpoints in the tier" in result.stdout) == (3, True)
