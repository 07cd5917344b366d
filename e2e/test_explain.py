"""What a real engine says about its misses, against vLLM's own counters."""

import json
import subprocess
import sys
from collections import Counter

import pytest
from prometheus_client.parser import text_string_to_metric_families

from e2e.serving import cached, reply, serve, tokens
from kvresume.tools import launch
from tests.rig.browser import browser_page
from tests.rig.faults import eventually


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("store")


@pytest.fixture(scope="module")
def server(model, store, tmp_path_factory):
    settings = {"store": str(store), "host_memory": "20MiB", "host_mode": "buffer"}
    with serve(model, tmp_path_factory.mktemp("explain") / "log", settings) as server:
        yield server


def kvresume(*words):
    return subprocess.check_output([sys.executable, "-m", "kvresume", *words], text=True)


def scrape(server):
    """By name, with the value of a source or reason label."""
    totals = Counter()
    for family in text_string_to_metric_families(launch.fetch(f"{server.url}/metrics").decode()):
        for sample in family.samples:
            label = sample.labels.get("source") or sample.labels.get("reason")
            totals[sample.name.removeprefix("vllm:"), label] += sample.value
    return totals


@pytest.fixture(scope="module")
def misses(server, store):
    """A response for each reason."""
    server.run_small_workload()
    prompts = [tokens(500, seed) for seed in range(20, 24)]
    prompts = [prompt + reply(server.complete(prompt)) + [1000] for prompt in prompts]
    server.clear_gpu()
    answers = {
        "history_rewritten": server.complete(
            [*prompts[0][:300], 999, *prompts[0][301:]], n=2, temperature=1
        ),
        "other_namespace": server.complete(prompts[1], cache_salt="tenant"),
    }
    server.status()
    for file in store.glob("pages/*.data"):
        file.write_bytes(b"")
    answers["damaged_page"] = server.complete(prompts[2])
    server.status()
    kvresume("store", "delete", "--all", "--store", str(store))
    answers["evicted_from_store"] = server.complete(prompts[3])
    server.complete(prompts[3])  # a hit on the GPU
    return answers


def test_explain_takes_the_responses_id(server, misses):
    for reason, answer in misses.items():
        output = kvresume("explain", answer["id"], "--json", "--url", server.status_url)
        turns = json.loads(output)
        assert len(turns) == len(answer["choices"])
        (span,) = turns[0]["recomputed"]
        assert (span["reason"], span["end"], turns[0]["tokens"]["new"]) == (reason, 511, 2)
        assert span["start"] == (256 if reason == "history_rewritten" else cached(answer))


def test_sums_equal_vllms_counters(server, misses):
    status = server.status()
    tokens, recomputed = status["tokens"], sum(status["recomputed"].values())
    ours = {("kvresume_prompt_tokens_total", source): count for source, count in tokens.items()}
    ours |= {("kvresume_recomputed_tokens_total", k): v for k, v in status["recomputed"].items()}
    eventually(lambda: {key: scrape(server)[key] for key in ours} == ours, seconds=15)
    metrics = scrape(server)
    assert metrics["prompt_tokens_total", None] == sum(tokens.values()) + recomputed
    theirs = {k[1]: v for k, v in metrics.items() if k[0] == "prompt_tokens_by_source_total"}
    assert theirs == {
        "local_compute": tokens["new"] + recomputed,
        "local_cache_hit": tokens["gpu"],
        "external_kv_transfer": tokens["host"] + tokens["store"],
    }
    assert min(theirs.values()) > 0
    assert metrics["generation_tokens_total", None] == status["generated_tokens"]


def test_page_lists_each_cause(server, misses):
    with browser_page() as page:
        page.goto(server.status_url.removesuffix("/status"))
        for reason, answer in misses.items():
            page.locator("#reasons").get_by_text(reason, exact=True).wait_for()
            link = page.get_by_title(answer["id"])
            page.locator("#misses tr", has=link).get_by_text(reason).first.wait_for()
