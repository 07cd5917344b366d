from pathlib import Path

import pytest

from kvresume.settings import SettingsError, parse_settings
from kvresume.settings.address import RedisAddress


@pytest.mark.parametrize(
    ("text", "size_bytes"),
    [("20MiB", 20 * 2**20), ("16GB", 16 * 10**9), ("1.5 GiB", 3 * 2**29), (2**21, 2**21)]
    + [(text, 2**34) for text in ("16G", "16 GiB", "16gib", "16Gi", " 16384M ")]
    + [("16g", 16 * 10**9)],
)
def test_sizes(text, size_bytes):
    assert parse_settings({"host_memory": text}).host_memory == size_bytes


@pytest.mark.parametrize(
    "text", ["auto", "Auto", " AUTO ", "'auto'", "\u201cauto\u201d", "automatic"]
)
def test_auto_as_it_is_typed_is_the_default(text):
    settings = parse_settings({"host_memory": text, "store_size": text})
    assert settings == parse_settings({})
    assert (settings.given_host_bytes, settings.given_store_bytes) == (None, None)


@pytest.mark.parametrize(
    ("cap", "size_bytes"),
    [("25%", 250), (" 12.5 % ", 125), ("'100%'", 1000), ("2GiB", 2**31), ("2G", 2**31)]
    + [(off, None) for off in ("off", "None", False, None)],
)
def test_cap_on_a_tenant(cap, size_bytes):
    assert parse_settings({"tenant_size": cap}).tenant_cap_bytes(1000) == size_bytes


def test_store_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert parse_settings({}).folder == tmp_path / "kvresume"
    assert parse_settings({"store": "~/kv"}).folder == Path.home() / "kv"
    assert parse_settings({"store": "memory"}).folder is None


@pytest.mark.parametrize("off", ["off", False, None])
def test_status_port_can_be_switched_off(off):
    assert parse_settings({"status_port": off}).status_port is None


@pytest.mark.parametrize(
    ("key", "value", "accepted"),
    [
        *(("host_memory", size, "20MiB") for size in ("lots", "16 gigs", 16, -1, True, "1,5GiB")),
        *(("store_size", size, "20MiB") for size in ("16GiB extra", "8Gbit", None, [1], "1e3MB")),
        *(("tenant_size", cap, "25%") for cap in (25, 0.25, "0%", "120%", "-5%", "auto", True, [])),
        ("host_mode", "disk", "'cache' or 'buffer'"),
        *(("lookup_timeout", seconds, "seconds") for seconds in (0, "5s", float("inf"), True)),
        ("direct_io", "maybe", "true or false"),
        ("max_wait", -1, "seconds"),
        ("make_way_after", 0, "seconds"),
        *(("store_lifetime", time, "7d") for time in (0, "soon", "-1h", True, "1y")),
        ("admission", True, "'on', 'shadow' or 'off'"),
        *(("status_port", port, "'off'") for port in (70000, True, "http")),
        ("status_host", "", "host name"),
        *(("store", store, "a folder, 'memory'") for store in ("", 5, "~nobody-of-this-name/kv")),
    ],
)
def test_bad_value_names_the_key_the_value_and_what_is_accepted(key, value, accepted):
    with pytest.raises(SettingsError) as raised:
        parse_settings({key: value})
    assert f"{key}={value!r}" in str(raised.value)
    assert accepted in str(raised.value)


def test_misspelt_key_gets_a_suggestion():
    with pytest.raises(SettingsError, match=r"'host_memroy': did you mean 'host_memory'\?"):
        parse_settings({"host_memroy": "1GiB"})


def test_every_problem_is_reported_at_once():
    with pytest.raises(SettingsError, match=r"max_wait='x'.*no setting 'zzz'"):
        parse_settings({"zzz": 1, "max_wait": "x"})


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("s3://user:hunter2@bucket", "its scheme"),
        ("redis://:hunter2@", "no host"),
        ("redis://:hunter2/x@host", "%2F"),
        ("redis://user:hunter2", "port"),
        ("redis://:hunter2@host/pages", "database number"),
        ("redis://host?password=hunter2", "only options"),
        ("redis://:hunter2@host/1?cluster=true", "only database 0"),
        ("redis://:hunter2@host?name=a@b", "name takes"),
        ("redis:/:hunter2@host", "a URL such as"),
    ],
)
def test_bad_url_names_the_cause_and_not_the_password(url, cause):
    with pytest.raises(SettingsError, match=cause) as raised:
        parse_settings({"store": url})
    assert "hunter2" not in str(raised.value)


def test_url_wins_over_the_environment(monkeypatch):
    monkeypatch.setenv("KVRESUME_STORE_PASSWORD", "other")
    settings = parse_settings({"store": "valkeys://me:hunter%32@[::1]:7000/2?name=a"})
    assert settings.address == RedisAddress("::1", 7000, 2, True, False, "a", "me", "hunter2")
    assert "hunter" not in f"{settings!r} {settings.address} {settings.address!r}"
    assert parse_settings({"store": "redis://host"}).address.password == "other"


def test_pages_take_values_from_the_environment(monkeypatch):
    given = {"store": "redis://host", "pages": {"type": "s3", "aws_secret_access_key": "${KEY}"}}
    with pytest.raises(SettingsError, match="KEY is not set"):
        parse_settings(given)
    monkeypatch.setenv("KEY", "hunter2")
    assert parse_settings(given).pages["aws_secret_access_key"] == "hunter2"
    with pytest.raises(SettingsError, match="needs a directory on Redis"):
        parse_settings({"pages": given["pages"]})


def test_buffer_mode_needs_a_folder():
    with pytest.raises(SettingsError, match="host_mode='buffer'"):
        parse_settings({"store": "memory", "host_mode": "buffer"})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_wiat": 5}, "did you mean 'max_wait'"),
        ({"host_memory": "1MiB"}, r"host_memory=1048576 .* at least 6MiB for this model"),
        ({"host_memory": "900TiB"}, "host_memory=.* this host can allocate"),
        ({"store": __file__}, "store=.* a folder that can be created"),
    ],
)
def test_bad_setting_stops_the_engines_start(start, settings, message):
    with pytest.raises(SettingsError, match=message):
        start(settings)
