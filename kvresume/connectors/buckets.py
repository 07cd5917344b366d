"""Identifies weights in object storage by the store's own checksums, without reading them.

The listing uses the clients of Run:ai's streamer, which vLLM loads such weights with, so it has the
same endpoint and credentials.

An object's time can't show that it is older than the engine: S3 dates a multipart upload by its
start. So the objects are listed before the weights are loaded, and again afterwards. The first
listing's digest reaches the engine's other processes through the environment.
"""

import base64
import importlib
import os
import re
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from kvresume.bridge.keys import digest, text_digest
from kvresume.connectors.weights import UnknownWeightsError, is_model_file

_HASH = r"(?!0{32})[0-9a-f]{32}(-\d+)?"
"""An ETag that stands for the content. Other servers make theirs of a time, or give a constant."""


class _Object(NamedTuple):
    key: str
    size_bytes: int
    checksum: str
    version: str
    """It changes whenever the object is written."""


def is_in_bucket(source: str) -> bool:
    return source.partition("://")[0] in _LISTERS and "://" in source


def note_before_loading(url: str) -> None:
    """Call before the engine's processes are started. It raises nothing."""
    try:
        os.environ[_variable(url)] = digest(_list(url)).hex()
    except UnknownWeightsError:
        os.environ.pop(_variable(url), None)


def identify(url: str) -> bytes:
    """The objects' digest. Raises unless they are as they were before the engine loaded them."""
    objects = _list(url)
    if (noted := os.environ.get(_variable(url))) is None:
        raise UnknownWeightsError(
            f"{url} wasn't listed before it was loaded, which takes kvresume in VLLM_PLUGINS"
        )
    if noted != digest(objects).hex():
        raise UnknownWeightsError(f"the objects in {url} changed after the engine started")
    return digest({name: _identity(url, one) for name, one in objects.items()})


def _identity(url: str, one: _Object) -> tuple[object, ...]:
    """With a hash, a copy in another bucket is the same. Without, only this very upload is."""
    where = () if re.fullmatch(_HASH, one.checksum) else (url.rstrip("/"), one.version)
    return one.size_bytes, one.checksum, *where


def _variable(url: str) -> str:
    # Of a prefix that vLLM copies to workers on Ray.
    return f"LMCACHE_KVRESUME_LISTING_{text_digest(url)[:8].hex()}"


def _list(url: str) -> dict[str, _Object]:
    """The model's objects, by relative name."""
    scheme, _, path = url.partition("://")
    bucket, _, prefix = path.partition("/")
    prefix = f"{prefix.rstrip('/')}/".removeprefix("/")
    package, lister = _LISTERS[scheme]
    try:
        files = importlib.import_module(f"runai_model_streamer_{package}.files.files")
        objects = {one.key.removeprefix(prefix): one for one in lister(files, bucket, prefix)}
    except (ImportError, AttributeError) as error:
        text = f"listing {url} takes runai-model-streamer-{package} 0.17.1 or later ({error})"
        raise UnknownWeightsError(text) from None
    except Exception as error:  # its text may quote a signed URL
        raise UnknownWeightsError(f"{url} can't be listed ({type(error).__name__})") from None
    objects = {name: one for name, one in objects.items() if is_model_file(PurePosixPath(name))}
    if not any(name.endswith(".safetensors") for name in objects):
        raise UnknownWeightsError(f"found no weight files in {url}")
    if not all(one.checksum for one in objects.values()):
        raise UnknownWeightsError(f"the store gives no checksums for {url}")
    return objects


def _list_s3(files: Any, bucket: str, prefix: str) -> Iterator[_Object]:
    paginator = files._build_s3_client(None).get_paginator("list_objects_v2")
    for page in paginator.paginate(Bucket=bucket, Prefix=prefix):
        for one in page.get("Contents", ()):
            etag = one.get("ETag", "").strip('"').lower()
            yield _Object(one["Key"], one["Size"], etag, one["LastModified"].isoformat())


def _list_gcs(files: Any, bucket: str, prefix: str) -> Iterator[_Object]:
    """A composite object has only a CRC, which is too short to stand for its content."""
    for blob in files._create_client().list_blobs(bucket, prefix=prefix):
        checksum = base64.b64decode(blob.md5_hash or blob.crc32c or "").hex()
        yield _Object(blob.name, blob.size, checksum, str(blob.generation))


def _list_azure(files: Any, container: str, prefix: str) -> Iterator[_Object]:
    """A blob's MD5 is whatever its uploader says, so the ETag is all that can be trusted."""
    client = files._create_client().get_container_client(container)
    for blob in client.list_blobs(name_starts_with=prefix):
        yield _Object(blob.name, blob.size, blob.etag, blob.last_modified.isoformat())


_LISTERS = {"s3": ("s3", _list_s3), "gs": ("gcs", _list_gcs), "az": ("azure", _list_azure)}
"""By scheme: the streamer's package, and what lists with it."""
