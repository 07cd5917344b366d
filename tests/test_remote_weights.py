"""Weights that aren't local files: those on a real S3 server, and those that an id names."""

import os
import sys

import pytest

from kvresume.connectors import buckets
from kvresume.settings import SettingsError, parse_settings
from tests.rig import servers
from tests.rig.config import write_model
from tests.rig.engine import tokens

URL = "s3://models/tiny"


class ModelServer(servers.S3):
    def command(self):
        return [word for word in super().command() if "path-style" not in word]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with ModelServer(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def client(server, tmp_path, monkeypatch):
    """With none of the machine's own endpoints or credentials in reach."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "RUNAI_"))]:
        monkeypatch.delenv(name)
    for name, value in {
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": str(tmp_path / "config"),
        "AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "credentials"),
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.port}",
        "AWS_ACCESS_KEY_ID": "access",
        "AWS_SECRET_ACCESS_KEY": server.SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_REQUEST_CHECKSUM_CALCULATION": "when_required",
        "RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING": "0",
    }.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("boto3.DEFAULT_SESSION", None)
    from runai_model_streamer_s3.files import files

    client = files._build_s3_client(None)
    client.create_bucket(Bucket="models")
    yield client
    for one in client.list_objects_v2(Bucket="models").get("Contents", ()):
        client.delete_object(Bucket="models", Key=one["Key"])
    client.delete_bucket(Bucket="models")


@pytest.fixture
def upload(client):
    def upload(key="tiny/model.safetensors", content=b"first weights"):
        client.put_object(Bucket="models", Key=key, Body=content)

    upload()
    return upload


def namespace(engine):
    return None if engine.status["namespace"]["private"] else engine.status["namespace"]["id"]


def identity(url=URL):
    buckets.note_before_loading(url)
    return buckets.identify(url)


def test_checkpoints_outlive_the_engine_until_the_weights_are_replaced(start, upload, log):
    prompt = start(model_weights=URL).stored_turn(tokens(70))
    start.close_all()
    engine = start(model_weights=URL)
    assert engine.restored[engine.turn(prompt).request_id] == 73
    assert engine.status["tokens"]["store"] == 73
    upload(content=b"other weights")  # of the same size
    engine = start(model_weights=URL)
    assert namespace(engine)
    assert engine.resumed_at(engine.turn(prompt)) == 0
    assert log.warnings() == []


@pytest.mark.any_release
class TestListing:
    @pytest.fixture(autouse=True)
    def own_environment(self, start):
        """That fixture puts the environment back."""

    def test_only_the_models_own_objects_count(self, upload):
        first = identity()
        for key in ("tiny/README.md", "tiny/.cache/x.safetensors", "tiny-2/model.safetensors"):
            upload(key, b"unrelated")
        upload()
        upload("copy/model.safetensors")
        assert identity() == identity(f"{URL}/") == identity("s3://models/copy") == first
        seen = {first}
        for key in ("modeling.py", "preprocessor_config.json", "mtp/model.safetensors"):
            upload(f"tiny/{key}")
            seen.add(identity())
        assert len(seen) == 4

    def test_is_followed_to_its_last_page(self, upload, client, monkeypatch):
        from botocore import handlers

        def one_at_a_time(params, **_):
            params["MaxKeys"] = 1

        paging = "before-parameter-build.s3.ListObjectsV2", one_at_a_time
        for shard in "abc":
            upload(f"tiny/{shard}.safetensors")
        whole = identity()
        monkeypatch.setattr(handlers, "BUILTIN_HANDLERS", [*handlers.BUILTIN_HANDLERS, paging])
        monkeypatch.setattr("boto3.DEFAULT_SESSION", None)
        assert identity() == whole

    @pytest.mark.parametrize("etag", ["0" * 32 + "-1", "65a1f-d"])
    def test_etag_that_is_no_hash_names_only_its_own_upload(self, etag):
        def known_as(url, version):
            return buckets._identity(url, buckets._Object("key", 13, etag, version))

        assert known_as(URL, "1") == known_as(f"{URL}/", "1")
        assert len({known_as(URL, "1"), known_as(URL, "2"), known_as(f"{URL}2", "1")}) == 3


@pytest.mark.any_release
class TestDoubt:
    def test_upload_that_began_before_the_engine_and_ended_after(self, start, upload, client, log):
        where = {"Bucket": "models", "Key": "tiny/model.safetensors"}
        where["UploadId"] = client.create_multipart_upload(**where)["UploadId"]
        part = client.upload_part(**where, PartNumber=1, Body=b"other weights")

        def while_loading(config):
            parts = [{"PartNumber": 1, "ETag": part["ETag"]}]
            client.complete_multipart_upload(**where, MultipartUpload={"Parts": parts})
            config.__post_init__()  # vLLM runs this again on copies of its config

        assert not namespace(start(model_weights=URL, edit=while_loading))
        assert log.warnings("changed after the engine started")

    def test_refused_credentials(self, start, upload, server, monkeypatch, log):
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong-hunter2")
        monkeypatch.setattr("boto3.DEFAULT_SESSION", None)
        engine = start(model_weights=URL)
        assert not namespace(engine)
        (warning,) = log.warnings()
        assert f"{URL} can't be listed (ClientError). Set weights_id" in warning
        assert engine.resumed_at(engine.turn(engine.stored_turn(tokens(70)))) == 73

    def test_listing_that_was_missed_before_loading(self, start, upload, monkeypatch, log):
        monkeypatch.setattr(buckets, "note_before_loading", lambda url: None)
        assert not namespace(start(model_weights=URL))
        assert log.warnings("wasn't listed before it was loaded")

    def test_prefix_without_weights(self, start, upload, log):
        assert not namespace(start(model_weights="s3://models/tin"))
        assert log.warnings("found no weight files")

    def test_streamer_that_is_missing(self, start, monkeypatch, log):
        monkeypatch.setitem(sys.modules, "runai_model_streamer_gcs.files.files", None)
        assert not namespace(start(model_weights="gs://models/tiny"))
        assert log.warnings("takes runai-model-streamer-gcs 0.17.1 or later")


@pytest.mark.any_release
class TestWeightsId:
    def test_names_weights_that_we_cant_read(self, start, tmp_path, log):
        def engine(weights_id, **options):
            return start({"weights_id": weights_id}, load_format="tensorizer", **options)

        prompt = engine("run-7").stored_turn(tokens(70))
        again = engine("run-7")
        assert again.restored[again.turn(prompt).request_id] == 73
        assert log.warnings() == []
        others = engine("run-8"), engine("run-7", model=write_model(tmp_path / "other"))
        assert len({None, namespace(again), *map(namespace, others)}) == 4
        assert not namespace(engine(None))

    def test_takes_the_place_of_a_listing(self, start, client, log):
        first, again = (start({"weights_id": 7}, model_weights=URL) for _ in range(2))
        assert namespace(first) == namespace(again) is not None
        assert log.warnings() == []

    def test_never_hides_a_change_of_local_files(self, start, model):
        settings = {"weights_id": "run-7"}
        plain, named = namespace(start()), namespace(start(settings))
        write_model(model, b"other weights")
        assert len({None, plain, named, namespace(start(settings))}) == 4

    @pytest.mark.parametrize("given", ["", " ", True, 1.10, ["a"], "$UNSET_REVISION", "$(REV)"])
    def test_that_could_name_two_sets_of_weights_is_refused(self, given):
        with pytest.raises(SettingsError, match="weights_id"):
            parse_settings({"weights_id": given})

    def test_can_come_from_a_variable(self, monkeypatch):
        monkeypatch.setenv("REVISION", "abc123")
        assert parse_settings({"weights_id": "v-${REVISION}"}).weights_id == "v-abc123"
