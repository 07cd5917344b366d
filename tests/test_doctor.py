"""``kvresume doctor``. Most tests ask vLLM in this process, which saves importing it again."""

import dataclasses
import json
import os

import pytest
from typer.testing import CliRunner

from e2e import release
from kvresume.bridge.layout import Group, Kind, Layout
from kvresume.cli import app
from kvresume.connectors.vllm.compat import RELEASE
from kvresume.releases import LMCACHE
from kvresume.settings import Settings
from kvresume.tools import launch
from kvresume.tools.doctor import engine, memory, probe, setup, versions
from kvresume.tools.doctor.facts import Facts, ModelLayout, Step
from tests.rig import servers
from tests.rig.config import write_model
from tests.rig.engine import tokens
from tests.rig.folders import Disk
from tests.rig.machine import GIB
from tests.rig.upkeep import RESTORED


@pytest.fixture(autouse=True)
def device_for_an_official_release(monkeypatch):
    for name, value in release.ENVIRONMENT.items() if release.FOLDERS else ():
        monkeypatch.setenv(name, value)


def run(settings, *words):
    config = json.dumps({"kv_connector_extra_config": settings})
    result = CliRunner(env=RESTORED).invoke(
        app, ["doctor", *words, "--kv-transfer-config", config, "--json"]
    )
    report = json.loads(result.stdout[result.stdout.index("{\n") :])  # vLLM logs there too
    assert result.exit_code == (not report["ok"])
    assert "hunter2" not in result.output
    return report["findings"]


def problems(findings, check):
    return [
        f"{one['level']}: {one['text']} {one['fix']}"
        for one in findings
        if one["check"] == check and one["level"] != "ok"
    ]


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr(setup, "ask_vllm", lambda question: Facts(Step.DONE, device="cpu"))


@pytest.fixture
def in_process(monkeypatch):
    def ask(question):
        facts = []
        probe.learn(question, lambda one: facts.append(dataclasses.replace(one)))
        return facts[-1]

    monkeypatch.setattr(setup, "ask_vllm", ask)
    monkeypatch.setattr(os, "environ", os.environ.copy())  # vLLM sets variables for its workers


def test_sound_machine_and_model_pass_and_nothing_is_created(model, store):
    settings = {"store": str(store), "store_size": "1G", "host_memory": "64M"}
    findings = run(settings, str(model), "--block-size", "128", "--dtype", "float32")
    # A release that is unpacked over this environment really lacks its requirements.
    expected = ["versions"] * bool(release.FOLDERS)
    assert {one["check"] for one in findings if one["level"] != "ok"} <= set(expected)
    checks = {"versions", "settings", "engine", "admission", "model", "memory", "store"}
    assert {one["check"] for one in findings} == checks
    assert "1 full (128-token blocks, 128.0 KiB pages)" in str(findings)
    assert not store.exists()


@pytest.mark.parametrize(
    ("settings", "flags", "check", "text"),
    [
        ({"host_memory": "1M"}, [], "memory", "Set host_memory to 6MiB or more"),
        ({}, ["--no-such-flag"], "engine", "--no-such-flag"),
        ({}, ["--max-model-len", "99999999"], "engine", "max_model_len"),
        ({"stor": "x"}, [], "settings", "did you mean 'store'"),
        ({"store": "redis://:hunter2@host/x"}, [], "settings", "database number"),
    ],
)
def test_mistake_is_named(tmp_path, request, settings, flags, check, text):
    if not (release.FOLDERS and check == "memory"):  # this process imported vLLM without Triton
        request.getfixturevalue("in_process")
    model = write_model(tmp_path / "model")
    (problem,) = problems(run({"store": "memory"} | settings, str(model), *flags), check)
    assert problem.startswith("error")
    assert text in problem


@pytest.mark.parametrize("order", [1, -1], ids=["NIXL first", "ours first"])
def test_prefill_engine_beside_nixl(in_process, order):
    ours = launch.connector_config({"store": "memory"})
    children = [
        one | {"kv_role": "kv_producer"} for one in ({"kv_connector": "NixlConnector"}, ours)
    ]
    config = {"kv_connector": "MultiConnector", "kv_role": "kv_producer"}
    config["kv_connector_extra_config"] = {"connectors": children[::order]}
    found = setup.read_setup(None, ["--kv-transfer-config", json.dumps(config)])
    findings = [*engine.check_settings(found), *engine.check_engine(found)]
    faults = [one.text for one in findings if one.level != "ok"]
    assert len(faults) == (RELEASE < (0, 35))
    assert all("beside NixlConnector needs vLLM 0.35" in text for text in faults)


def test_host_memory_is_judged_for_one_host():
    layout = Layout((Group(Kind.FULL, 16),), ((2**20,),) * 4, host_starts=(0, 2))
    one_host = dataclasses.replace(layout, host_starts=(0,))
    findings = [
        memory._against_the_model(Settings(), ModelLayout(one, 1, 16), 16 * 2**20).text
        for one in (layout, one_host)
    ]
    assert findings[0].startswith("This model's minimum is 12MiB.")
    assert findings[1] == "host_memory is under this model's minimum, 24MiB."


def test_missing_admission_hook_is_named(in_process, monkeypatch):
    from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1

    monkeypatch.delattr(KVConnectorBase_V1, "bind_kv_cache_manager")
    assert "bind_kv_cache_manager" in str(problems(run({"store": "memory"}), "admission"))


def test_vllm_that_crashes_on_import_is_reported(tmp_path, monkeypatch):
    (tmp_path / "vllm.py").write_text("import os; os.abort()")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    (problem,) = problems(run({}), "engine")
    assert "vLLM can't be imported: the process was killed" in problem


def test_folder(quick, start, store):
    engine = start()
    engine.turn(tokens(70))
    assert problems(run({"store": str(store), "store_size": "1G"}), "store") == []
    assert (
        "Lower store_size" in problems(run({"store": str(store), "store_size": "900T"}), "store")[0]
    )
    assert "can write to" in problems(run({"store": f"{__file__}/store"}), "store")[0]
    engine.close()
    (store / "directory.sqlite").write_bytes(b"garbage" * 1000)
    assert "not a database" in problems(run({"store": str(store)}), "store")[0]


def test_folder_without_direct_io(quick, store, monkeypatch):
    monkeypatch.setattr("kvresume.connectors.disk.ALIGN_BYTES", 1)
    settings = {"store": str(store), "store_size": "1M", "direct_io": True}
    (problem,) = problems(run(settings), "store")
    assert "Turn direct_io off" in problem


def test_server(quick, tmp_path):
    with servers.Redis(tmp_path / "server", password="right") as server:
        url = f"redis://:right@127.0.0.1:{server.port}"
        assert problems(run({"store": url, "store_size": "1G"}), "store") == []
        assert server.client.keys("{*") == []
        assert "password" in problems(run({"store": url.replace("right", "hunter2")}), "store")[0]
        assert (
            "pages is not valid"
            in problems(run({"store": url, "pages": {"type": "s3"}}), "store")[0]
        )
        server.client.config_set("maxmemory", 2**30, "maxmemory-policy", "allkeys-lru")
        policy, size = problems(run({"store": url, "store_size": "2GiB"}), "store")
        assert ("noeviction" in policy, "1.0 GiB, is under store_size" in size) == (True, True)
        server.client.hset("{kvresume}:records", "format", 3)
        assert "it has format 3" in problems(run({"store": url}), "store")[-1]
    assert "Connect call failed" in problems(run({"store": url}), "store")[0]


@pytest.mark.parametrize(("limit_gib", "level"), [(3, "error"), (6, "warning"), (16, "ok")])
def test_host_memory_against_a_containers_limit(quick, machine, limit_gib, level):
    machine.cgroup(limit_gib * GIB, 3 * GIB)
    (finding,) = memory.check_memory(
        dataclasses.replace(setup.read_setup(None, []), settings=Settings(host_memory="4GiB"))
    )
    assert finding.level == level


@pytest.fixture
def llama(monkeypatch):
    """An 8B model on an H100: 128 KiB a token, and a pool of 50 GiB."""
    model = ModelLayout(Layout((Group(Kind.FULL, 16),), ((2**21,),)), 1, 131072, 1, 25600)
    facts = Facts(Step.DONE, device="cuda", layout=model)
    monkeypatch.setattr(setup, "ask_vllm", lambda question: facts)


@pytest.mark.parametrize(
    ("size", "text"),
    [
        ("8GiB", "0.6 conversations of 100,000 tokens. That is too small to help much: one"),
        ("32GiB", "2.6 conversations of 100,000 tokens. That is too small to help much: vLLM's"),
        ("auto", "The store's 800.0 GiB has room for 65 conversations"),
    ],
)
def test_store_that_is_too_small_to_help(llama, store, monkeypatch, size, text):
    Disk(monkeypatch, store, 4000 * GIB)
    findings = run({"store": str(store), "store_size": size})
    assert text in " ".join(one["text"] for one in findings)
    assert len(problems(findings, "store")) == (size != "auto")


def test_auto_goes_by_the_size_that_the_store_has_recorded(llama, start, shared):
    engine = start(shared | {"store_size": "1GiB"})
    engine.turn(tokens(70))
    (problem,) = problems(run(shared), "store")
    assert "The store's 1.0 GiB has room for 0 conversations" in problem


def test_auto_goes_by_the_servers_maxmemory(llama, redis):
    redis.client.config_set("maxmemory", 20 * GIB)
    (problem,) = problems(run({"store": redis.url}), "store")
    assert "The store's 15.0 GiB has room for 1.2 conversations" in problem


@pytest.mark.parametrize(
    ("free_gib", "text", "levels"),
    [
        (900, "at most 128.0 GiB. This", "ok ok"),
        (90, "at most 20.0 GiB, limited by the free memory of this host", "ok warning"),
        (0, "checkpoints will be off", "error"),
    ],
)
def test_what_auto_host_memory_comes_to(llama, machine, free_gib, text, levels):
    machine.host(1000 * GIB, free_gib * GIB)
    found = [one for one in run({"store": "memory"}) if one["check"] == "memory"]
    assert text in " ".join(f"{one['text']} {one['fix'] or ''}".strip() for one in found)
    assert [one["level"] for one in found] == levels.split()


def test_pool_is_estimated_from_the_flags(model):
    findings = run({"store": "memory"}, str(model), "--kv-cache-memory-bytes", str(2**26))
    assert "host_memory is auto, and would come to at most 256.0 MiB." in str(findings)


@pytest.mark.parametrize(
    ("vllm", "needs", "installed", "worst", "text"),
    [
        ("0.33.0", ">=1.27", "1.40.0", "ok", "vllm 0.33.0"),
        ("0.36.0", ">=1.45", "1.40.0", "error", "lmcache's: pip install 'vllm==0.36.0'"),
        ("0.36.0", ">=1.45", "1.45.1", "ok", "vllm 0.36.0"),
        ("0.11.0", ">=1.27", "1.40.0", "warning", "outside the known releases"),
    ],
)
def test_conflicts_with_lmcaches_pins(tmp_path, vllm, needs, installed, worst, text):
    for name, version, requires in (
        ("lmcache", LMCACHE, "opentelemetry-api<=1.40.0"),
        ("vllm", vllm, f"opentelemetry-api{needs}"),
        ("opentelemetry_api", installed, "nothing"),
    ):
        (folder := tmp_path / f"{name}-{version}.dist-info").mkdir()
        (folder / "METADATA").write_text(
            f"Name: {name}\nVersion: {version}\nRequires-Dist: {requires}"
        )
    findings = list(versions.check_versions([str(tmp_path)]))
    assert {one.level for one in findings} == {"ok", worst}
    assert text in " ".join(f"{one.text} {one.fix}" for one in findings)
