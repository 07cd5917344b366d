"""The metrics, through vLLM's own classes, and the dashboard that reads them."""

import json
import re
from functools import partial
from pathlib import Path

import msgspec
import prometheus_client
import pytest
from prometheus_client.parser import text_string_to_metric_families
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorLogging, KVConnectorProm

from tests.rig.engine import tokens
from tests.rig.timed import ROOMY, measure_rate

DASHBOARD = Path(__file__).parents[1] / "docs" / "grafana.json"


@pytest.fixture
def metered(start, monkeypatch, request):
    """An engine, a call that scrapes it, and vLLM's summary for the log."""
    engine = start({"host_mode": "buffer"}, **getattr(request, "param", {}))
    registry = prometheus_client.CollectorRegistry()
    for kind in ("Gauge", "Counter", "Histogram"):
        create = partial(getattr(prometheus_client, kind), registry=registry)
        monkeypatch.setattr(KVConnectorProm, f"_{kind.lower()}_cls", create)
    config, take = engine.scheduler.vllm_config, engine.connector.get_kv_connector_stats
    prom = KVConnectorProm(config, ["model_name", "engine"], {0: ["rig", "0"]})
    summary = KVConnectorLogging(config.kv_transfer_config)

    def take_and_send():
        if stats := take():
            for receiver in (prom, summary):
                receiver.observe(msgspec.msgpack.decode(msgspec.msgpack.encode(stats.data)))
        return stats

    def scrape():
        families = text_string_to_metric_families(
            prometheus_client.generate_latest(registry).decode()
        )
        return [sample for family in families for sample in family.samples]

    engine.connector.get_kv_connector_stats = take_and_send
    return engine, scrape, summary


def test_metrics_are_current_when_the_engine_goes_idle(metered):
    engine, scrape, summary = metered
    labels = [sample.labels for sample in scrape()]
    prompt = engine.stored_turn(tokens(100), session_id="talk")
    prompt[40] = 7
    make_room = engine.hog(15)
    engine.add(prompt, session_id="talk")
    engine.step(7, seconds=1)

    def value(name, **wanted):
        samples = (x for x in scrape() if x.name == f"vllm:kvresume_{name}")
        return sum(x.value for x in samples if wanted.items() <= x.labels.items())

    assert value("num_requests_waiting", cause="gpu_capacity") == 1
    make_room()
    engine.drain()
    assert value("num_requests_waiting") == 0
    assert value("prompt_tokens_total") == 209
    assert value("prompt_tokens_total", source="store") == 32
    assert value("recomputed_tokens_total", reason="history_rewritten") == 71
    assert value("checkpoints_total", outcome="published") == 4
    assert value("phase_time_seconds_sum", phase="wait") == 6
    assert 0 < value("usage_perc", tier="store") < 1
    assert value("copy_path") == value("copy_path", path="memmove") == 1
    (copies,) = engine.status["copies"]
    assert value("copy_bytes_per_second", direction="save") == copies["save_bytes_per_second"]
    assert [sample.labels for sample in scrape()] == labels
    lines = []
    summary.log(lambda text, *values: lines.append(text % values))
    assert "store tokens=32, recomputed tokens=71, new tokens=106" in lines[0]


@pytest.mark.parametrize("metered", [ROOMY], indirect=True)
def test_prefill_seconds_saved_and_lost(metered):
    engine, scrape, _ = metered
    measure_rate(engine, 100)
    prompt = engine.stored_turn(tokens(100), session_id="talk")
    prompt[40] = 7
    engine.add(prompt, session_id="talk")
    engine.drain()
    name = "vllm:kvresume_estimated_prefill_seconds_total"
    seconds = {x.labels["effect"]: x.value for x in scrape() if x.name == name}
    assert seconds == pytest.approx({"saved": 0.32, "lost": 0.71})


def test_dashboard_uses_every_metric_and_only_real_names_and_labels(metered):
    real = {}
    for sample in metered[1]():
        for label, value in sample.labels.items():
            real.setdefault(sample.name, {}).setdefault(label, set()).add(value)
    dashboard, used = json.loads(DASHBOARD.read_text()), set()
    for target in (target for panel in dashboard["panels"] for target in panel["targets"]):
        selectors = re.findall(r"([\w:]+)\{(.*?)\}", target["expr"])
        assert len(selectors) == target["expr"].count("vllm:") > 0
        for name, matchers in selectors:
            used.add(name)
            for label, values in re.findall(r'(\w+)(?:=~?|!=)"([^$"]*)', matchers):
                assert set(filter(None, values.split("|"))) <= real[name][label]
            grouped = re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", target["expr"])))
            shown = re.findall(r"\{\{(\w+)\}\}", target["legendFormat"])
            assert set(shown) <= set(grouped) <= real[name].keys()
    assert used == {name for name in real if not name.endswith(("_created", "_sum", "_count"))}
    queries = [variable["query"] for variable in dashboard["templating"]["list"][1:]]
    assert queries == ["label_values(vllm:kvresume_enabled, model_name)"]
