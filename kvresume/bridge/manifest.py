"""Manifests, their encoding, and the checkpoint that a chain of them describes.

docs/format.md defines the format. Stores written by any release must stay readable.
"""

import struct
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import msgspec

from kvresume.bridge.keys import Prefixes
from kvresume.bridge.layout import Layout

FORMAT_VERSION = 1
MANIFEST_ID_BYTES = 16
_MAGIC = b"KVRM"
_HEADER = struct.Struct(">4sHI")  # magic, format version, CRC-32 of the body
_OBJECT_ID = struct.Struct(f">{MANIFEST_ID_BYTES}sHI")  # manifest id, rank, serial


class ManifestError(ValueError):
    """A manifest that can't be trusted."""


def object_id(manifest_id: bytes, rank: int, serial: int) -> bytes:
    """Objects are named by their writer, not their content, so no two saves write the same one."""
    return _OBJECT_ID.pack(manifest_id, rank, serial)


def object_writer(identifier: bytes) -> tuple[bytes, int]:
    """The manifest and the rank that an object was written for."""
    manifest_id, rest = identifier[:MANIFEST_ID_BYTES], identifier[MANIFEST_ID_BYTES:]
    return manifest_id, int.from_bytes(rest[:2])


class Page(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A range of a stored object."""

    object_id: bytes
    object_bytes: int
    offset: int
    length: int
    checksum: int


class GroupPages(msgspec.Struct, frozen=True):
    """The consecutive blocks of one cache group that a manifest adds to its parent."""

    first_block: int
    keys: tuple[bytes, ...]
    ranks: tuple[tuple[Page, ...], ...]


class Manifest(msgspec.Struct, frozen=True):
    """The pages from ``start_tokens`` to ``num_tokens``. The parent's chain has the rest."""

    id: bytes
    parent: bytes | None
    start_tokens: int
    num_tokens: int
    model: str
    salt: bytes | None
    conversation: str
    groups: tuple[GroupPages, ...]

    def object_ids(self) -> set[bytes]:
        return {page.object_id for group in self.groups for rank in group.ranks for page in rank}


_DECODER = msgspec.msgpack.Decoder(Manifest)


def encode_manifest(manifest: Manifest) -> bytes:
    body = msgspec.msgpack.encode(manifest)
    return _HEADER.pack(_MAGIC, FORMAT_VERSION, zlib.crc32(body)) + body


def decode_manifest(encoded: bytes) -> Manifest:
    body = encoded[_HEADER.size :]
    if encoded[: _HEADER.size] != _HEADER.pack(_MAGIC, FORMAT_VERSION, zlib.crc32(body)):
        raise ManifestError("its header or checksum is wrong")
    try:
        return _DECODER.decode(body)
    except msgspec.DecodeError as error:
        raise ManifestError(str(error)) from error


def check_manifest(manifest: Manifest, end_tokens: int, prefixes: Prefixes, layout: Layout) -> None:
    """Raise unless the manifest holds this prompt's pages up to ``end_tokens``."""
    start_tokens = manifest.start_tokens
    if not 0 <= start_tokens < end_tokens <= manifest.num_tokens:
        raise ManifestError("it doesn't cover its tokens")
    if (manifest.parent is None) != (start_tokens == 0):
        raise ManifestError("it has no parent for its earlier tokens")
    if len(manifest.groups) != len(layout.block_tokens):
        raise ManifestError("it has other cache groups")
    key = prefixes.key(end_tokens)
    for index, group in enumerate(manifest.groups):
        blocks = layout.blocks(index, start_tokens, manifest.num_tokens)
        if (
            group.first_block != blocks.start
            or len(group.keys) != len(blocks)
            or [len(pages) for pages in group.ranks] != [len(blocks)] * layout.num_ranks
        ):
            raise ManifestError("it has too few or too many pages")
        # A key covers every token before it, so the last one vouches for the others.
        if group.keys[len(layout.blocks(index, start_tokens, end_tokens)) - 1] != key:
            raise ManifestError("it belongs to another prompt")


@dataclass(frozen=True)
class Checkpoint:
    """A directory's answer: a parsed and checked chain of manifests, oldest first."""

    chain: Sequence[Manifest]
    num_tokens: int
    """It can stop short of the last manifest's end, where the prompt branches off."""

    @property
    def id(self) -> bytes:
        return self.chain[-1].id

    def spans(self, start_tokens: int, end_tokens: int) -> Iterator[tuple[Manifest, int, int]]:
        """Each manifest that holds some of these tokens, with the first and the end of them."""
        ends = [child.start_tokens for child in self.chain[1:]] + [self.num_tokens]
        for manifest, manifest_end in zip(self.chain, ends, strict=True):
            start, end = max(manifest.start_tokens, start_tokens), min(manifest_end, end_tokens)
            if start < end:
                yield manifest, start, end
