"""deploy/ and the commands in docs/routers.md, as the programs that they run read them."""

import os
import re
import shlex
import tomllib
from pathlib import Path
from types import SimpleNamespace

import kubernetes_validate
import pytest
import redis
import yaml
from typer.testing import CliRunner
from vllm.entrypoints.cli.serve import make_arg_parser
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm_router.launch_router import parse_router_args

from e2e.install import readme_command
from kvresume.cli import app
from kvresume.settings import TOKEN_VARIABLE, parse_settings, parse_size
from kvresume.settings.address import PASSWORD_VARIABLE
from kvresume.tools.launch import NO_REPORTING
from tests.rig.programs import program
from tests.rig.servers import Redis

ROOT = Path(__file__).parents[1]
MANIFESTS = ["one-engine.yaml", "fleet.yaml"]
VLLM_PROCESSES_BYTES = parse_size("24GiB")
"""The allowance that docs/kubernetes.md gives."""
EXIT_SECONDS = 20


def resources(manifest, *kinds):
    found = yaml.safe_load_all((ROOT / "deploy" / manifest).read_text())
    return [one for one in found if not kinds or one["kind"] in kinds]


def workload(manifest, container_name):
    for one in resources(manifest, "Deployment", "StatefulSet"):
        template = one["spec"]["template"]
        (container,) = template["spec"]["containers"]
        if container["name"] == container_name:
            return SimpleNamespace(
                claims=one["spec"].get("volumeClaimTemplates", []),
                labels=template["metadata"]["labels"],
                pod=template["spec"],
                container=container,
                ports={port["name"]: port["containerPort"] for port in container["ports"]},
                secrets={
                    variable["name"]: source["key"]
                    for variable in container["env"]
                    if (source := variable.get("valueFrom", {}).get("secretKeyRef"))
                },
                memory_bytes=quantity_bytes(container["resources"]["limits"]["memory"]),
            )
    raise LookupError(container_name)


def quantity_bytes(quantity):
    return parse_size(f"{quantity}B")


def documented_command(page, start):
    text = (ROOT / "docs" / page).read_text()
    return shlex.split(
        re.search(rf"^    {start} (.*?)\n\n", text, re.M | re.S)[1].replace("\\\n", "")
    )


@pytest.fixture(scope="module")
def read_engine_arguments():
    parser = make_arg_parser(FlexibleArgumentParser())

    def read(words):
        result = CliRunner().invoke(app, ["serve", "--dry-run", *words])
        assert result.exit_code == 0, result.output
        command = shlex.split(result.stdout)
        flags = parser.parse_args(command[command.index(words[0]) + 1 :])
        return flags, parse_settings(flags.kv_transfer_config.kv_connector_extra_config)

    return read


@pytest.fixture
def engine(read_engine_arguments, monkeypatch):
    def engine(manifest):
        one = workload(manifest, "engine")
        for name, key in one.secrets.items():
            monkeypatch.setenv(name, f"the-{key}")
        one.flags, one.settings = read_engine_arguments(one.container["args"])
        return one

    return engine


@pytest.mark.any_release
@pytest.mark.parametrize("release", ["1.30", "1.37"])
@pytest.mark.parametrize("manifest", MANIFESTS)
def test_manifest_fits_kubernetes_schemas(manifest, release):
    for one in resources(manifest):
        assert kubernetes_validate.validate(one, release, strict=True) == release


@pytest.mark.parametrize("manifest", MANIFESTS)
def test_engine_listens_where_its_pod_says(engine, manifest):
    one = engine(manifest)
    assert (one.flags.host, one.settings.status_host) == ("0.0.0.0", "0.0.0.0")
    assert one.ports == {"http": one.flags.port, "status": one.settings.status_port}
    assert {TOKEN_VARIABLE, "HF_TOKEN"} <= one.secrets.keys()
    created = " ".join(documented_command("kubernetes.md", "kubectl create secret"))
    assert all(f"={key}=" in created for key in one.secrets.values())


@pytest.mark.parametrize("manifest", MANIFESTS)
def test_memory_limit_covers_host_memory(engine, manifest):
    one = engine(manifest)
    (shm,) = (volume["emptyDir"] for volume in one.pod["volumes"] if volume["name"] == "shm")
    host_bytes = one.settings.given_host_bytes * one.flags.data_parallel_size
    assert one.memory_bytes >= host_bytes + quantity_bytes(shm["sizeLimit"]) + VLLM_PROCESSES_BYTES
    assert quantity_bytes(one.container["resources"]["requests"]["memory"]) == one.memory_bytes


@pytest.mark.parametrize("manifest", MANIFESTS)
def test_grace_period_lets_saves_finish(engine, manifest):
    one = engine(manifest)
    sleep_seconds = one.container["lifecycle"]["preStop"]["sleep"]["seconds"]
    assert one.flags.shutdown_timeout > 0
    needed_seconds = sleep_seconds + one.flags.shutdown_timeout + EXIT_SECONDS
    assert one.pod["terminationGracePeriodSeconds"] >= needed_seconds


def test_folder_is_on_a_volume_that_holds_it(engine):
    one = engine("one-engine.yaml")
    (claim,) = one.claims
    mounts = {mount["name"]: mount["mountPath"] for mount in one.container["volumeMounts"]}
    assert one.settings.folder.is_relative_to(mounts[claim["metadata"]["name"]])
    volume_bytes = quantity_bytes(claim["spec"]["resources"]["requests"]["storage"])
    assert volume_bytes > one.settings.given_store_bytes


def test_fleets_redis_takes_the_engines_password_and_holds_their_store(
    engine, tmp_path, monkeypatch
):
    one, pod = engine("fleet.yaml"), workload("fleet.yaml", "redis")
    address = one.settings.address
    (service,) = (
        x for x in resources("fleet.yaml", "Service") if x["spec"]["selector"] == pod.labels
    )
    assert (address.host, address.port) == (service["metadata"]["name"], pod.ports["redis"])
    assert pod.secrets == {"REDIS_PASSWORD": one.secrets[PASSWORD_VARIABLE]}

    server = Redis(tmp_path / "redis", password=address.password)
    on_loopback = tmp_path / "redis-server"
    flags = f"--bind 127.0.0.1 --port {server.port}"
    on_loopback.write_text(f'#!/bin/sh\nexec {program("redis-server")} "$@" {flags}\n')
    on_loopback.chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("REDIS_PASSWORD", os.environ[PASSWORD_VARIABLE])
    server.command = lambda: pod.container["command"] + pod.container["args"]
    with server:
        config = server.client.config_get("maxmemory*")
        with pytest.raises(redis.AuthenticationError):
            redis.Redis("127.0.0.1", server.port, protocol=2, retry=None).ping()
    assert config["maxmemory-policy"] == "noeviction"
    assert one.settings.given_store_bytes * 4 / 3 <= int(config["maxmemory"]) < pod.memory_bytes


def test_fleets_router_finds_the_engines():
    pod, engines = workload("fleet.yaml", "router"), workload("fleet.yaml", "engine")
    flags = parse_router_args(pod.container["args"])
    assert flags.port == pod.ports["http"]
    assert flags.service_discovery
    assert (flags.selector, flags.service_discovery_port) == (engines.labels, engines.ports["http"])


def test_documented_router_subscribes_where_its_engines_publish(read_engine_arguments):
    flags, _ = read_engine_arguments(documented_command("routers.md", "kvresume serve"))
    router = parse_router_args(documented_command("routers.md", "vllm-router"))
    events = flags.kv_events_config
    assert events.enable_kv_cache_events
    assert router.kv_event_block_size == flags.block_size
    for sources, endpoint in (
        (router.kv_event_source, events.endpoint),
        (router.kv_event_replay_source, events.replay_endpoint),
    ):
        hosts = [url.removeprefix("http://").removesuffix(":8000") for url in router.worker_urls]
        assert sources == [f"http://{host}:8000={endpoint.replace('*', host)}" for host in hosts]


def test_image_installs_what_is_tested_and_reports_no_usage():
    dockerfile = (ROOT / "deploy" / "Dockerfile").read_text()
    groups = tomllib.loads((ROOT / "pyproject.toml").read_text())["dependency-groups"]
    (vllm,) = (one for one in groups["cuda"] if one.startswith("vllm"))
    assert f"vllm/vllm-openai:v{vllm.removeprefix('vllm==')}\n" in dockerfile
    assert re.search(r"vllm-router==\S+", dockerfile)[0] in groups["dev"]
    assert readme_command().rpartition("pip install ")[2] in dockerfile
    assert all(f"{name}={value}" in dockerfile for name, value in NO_REPORTING.items())
