"""Manifests, their encoding, and the checkpoint that a chain of them describes.

docs/format.md defines the format. Stores written by any release must stay readable.
"""

import struct
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import msgspec

from kvresume.bridge.layout import Group, Layout

FORMAT_VERSION = 1
MANIFEST_ID_BYTES = 16
MAX_MANIFEST_BYTES = 96 * 2**20
MAX_MANIFEST_PAGES = 2**20
"""The most pages in a manifest, over all ranks. With their keys they fit ``MAX_MANIFEST_BYTES``."""
_MAX_PACKED_BYTES = 2**21
"""The most bytes by which an object may exceed one page."""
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


_Count = Annotated[int, msgspec.Meta(ge=0)]
_ObjectId = Annotated[bytes, msgspec.Meta(min_length=_OBJECT_ID.size, max_length=_OBJECT_ID.size)]
_FEW_ENOUGH = msgspec.Meta(max_length=MAX_MANIFEST_PAGES)


class Page(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A range of a stored object."""

    object_id: _ObjectId
    object_bytes: int
    offset: _Count
    length: int
    checksum: int


class Extent(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """What a rank must know of an object to read it ahead, and take its pages' checksums."""

    object_bytes: int
    page_bytes: int


def sharing_ranks(pages: Sequence[Sequence[Page]], rank: int, host_ranks: range) -> list[int]:
    """The ranks of its host that list the same objects. ``pages`` are some blocks', by rank."""
    first_id = pages[rank][0].object_id
    return [one for one in host_ranks if pages[one] and pages[one][0].object_id == first_id]


def home_rank(identifier: bytes, sharers: Sequence[int]) -> int:
    """Which of a host's ranks that share an object keeps it in memory for them all."""
    return sharers[zlib.crc32(identifier) % len(sharers)]


class GroupPages(msgspec.Struct, frozen=True):
    """The consecutive blocks of one cache group that a manifest adds to its parent."""

    first_block: int
    keys: Annotated[tuple[bytes, ...], _FEW_ENOUGH]
    ranks: Annotated[tuple[Annotated[tuple[Page, ...], _FEW_ENOUGH], ...], _FEW_ENOUGH]
    """A rank that has none of the group's layers has no pages."""

    def pages_of(self, blocks: range) -> list[tuple[Page, ...]]:
        """The pages of these blocks, by rank."""
        own = slice(blocks.start - self.first_block, blocks.stop - self.first_block)
        return [pages[own] for pages in self.ranks]


class Manifest(msgspec.Struct, frozen=True, omit_defaults=True):
    """The pages live at ``num_tokens``, less any before ``start_tokens`` that its parents have."""

    id: bytes
    parent: bytes | None
    start_tokens: int
    num_tokens: int
    model: str
    salt: bytes | None
    conversation: str
    groups: Annotated[tuple[GroupPages, ...], _FEW_ENOUGH]
    extra_tokens: _Count = 0
    """How many tokens after ``num_tokens`` its tail pages may hold."""


_DECODER = msgspec.msgpack.Decoder(Manifest)


def encode_manifest(manifest: Manifest) -> bytes:
    body = msgspec.msgpack.encode(manifest)
    return _HEADER.pack(_MAGIC, FORMAT_VERSION, zlib.crc32(body)) + body


def decode_manifest(encoded: bytes) -> Manifest:
    if not 0 < len(encoded) <= MAX_MANIFEST_BYTES:
        raise ManifestError("it is missing, or past the limit on size")
    body = encoded[_HEADER.size :]
    if encoded[: _HEADER.size] != _HEADER.pack(_MAGIC, FORMAT_VERSION, zlib.crc32(body)):
        raise ManifestError("its header or checksum is wrong")
    try:
        manifest = _DECODER.decode(body)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise ManifestError(str(error)) from error
    if sum(len(pages) for group in manifest.groups for pages in group.ranks) > MAX_MANIFEST_PAGES:
        raise ManifestError(f"it has more than {MAX_MANIFEST_PAGES} pages")
    return manifest


def check_shape(manifest: Manifest, layout: Layout) -> None:
    """Raise unless the manifest has the pages that this layout gives its tokens."""
    if (manifest.parent is None) != (manifest.start_tokens == 0):
        raise ManifestError("it has no parent for its earlier tokens")
    if len(manifest.groups) != len(layout.groups):
        raise ManifestError("it has other cache groups")
    for index, (group, stored) in enumerate(zip(layout.groups, manifest.groups, strict=True)):
        live, count = group.live_blocks(manifest.num_tokens), len(stored.keys)
        expected = [count if rank[index] else 0 for rank in layout.page_bytes]
        if (
            not 0 <= stored.first_block == live.stop - count
            or (group.is_state and count != len(live))
            or [len(pages) for pages in stored.ranks] != expected
        ):
            raise ManifestError("it has too few or too many pages")
        for sizes, pages in zip(layout.page_bytes, stored.ranks, strict=True):
            size, limit = sizes[index], max(sizes) + _MAX_PACKED_BYTES
            if not all(
                p.length == size and p.offset + size <= p.object_bytes <= limit for p in pages
            ):
                raise ManifestError("a page has the wrong size")


def check_prefix(manifest: Manifest, end_tokens: int, key: bytes, layout: Layout) -> None:
    """Raise unless the manifest's pages up to ``end_tokens`` belong to the prefix with this key.

    Its shape must have been checked. This takes no longer for many pages than for one.
    """
    if not 0 <= manifest.start_tokens <= end_tokens <= manifest.num_tokens:
        raise ManifestError("it doesn't cover its tokens")
    for group, stored in zip(layout.groups, manifest.groups, strict=True):
        if group.is_state:
            used = int(end_tokens == manifest.num_tokens)
        else:
            used = group.live_blocks(end_tokens).stop - stored.first_block
        # A key covers every token before it, so the last one vouches for the others.
        if used > 0 and stored.keys[used - 1] != key:
            raise ManifestError("it belongs to another prompt")


@dataclass(frozen=True)
class Checkpoint:
    """A directory's answer: a parsed and checked chain of manifests, oldest first."""

    chain: Sequence[Manifest]
    num_tokens: int
    """This is less than the last manifest's if the prompt branches off before its end."""

    @property
    def id(self) -> bytes:
        return self.chain[-1].id

    def is_whole(self, layout: Layout) -> bool:
        """Whether the chain has every page that the next token reads."""
        return all(
            self.sources(index, group, group.live_blocks(self.num_tokens)) is not None
            for index, group in enumerate(layout.groups)
        )

    def kept_objects(self, layout: Layout) -> list[dict[bytes, Extent]]:
        """The objects that a restore reads, by the rank that keeps them in host memory."""
        kept: list[dict[bytes, Extent]] = [{} for _ in range(layout.num_ranks)]
        for index, group in enumerate(layout.groups):
            live = group.live_blocks(self.num_tokens)
            for manifest, blocks in self.sources(index, group, live) or ():
                by_rank = manifest.groups[index].pages_of(blocks)
                for rank, pages in enumerate(by_rank):
                    sharers = sharing_ranks(by_rank, rank, layout.host_of(rank)) if pages else []
                    if sharers[:1] != [rank]:
                        continue
                    for page in pages:
                        home = rank if len(sharers) == 1 else home_rank(page.object_id, sharers)
                        kept[home][page.object_id] = Extent(page.object_bytes, page.length)
        return kept

    def sources(
        self, index: int, group: Group, blocks: range
    ) -> list[tuple[Manifest, range]] | None:
        """The manifests that hold these blocks of a group, oldest first, or None if any lacks."""
        if group.is_state:
            last = self.chain[-1]
            return [(last, blocks)] if last.num_tokens == self.num_tokens else None
        found, stop = [], blocks.stop
        for manifest in reversed(self.chain):
            first = max(manifest.groups[index].first_block, blocks.start)
            if first < stop:
                found.append((manifest, range(first, stop)))
                stop = first
            if stop <= blocks.start:
                return found[::-1]
            if stop > manifest.start_tokens // group.block_tokens:
                break  # the parent's pages from there on are another prompt's
        return None
