"""The stored format is a promise. If a literal here has to change, users' stores have broken."""

import dataclasses
import gzip
import random
import tarfile
import zlib
from contextlib import closing
from functools import partial
from pathlib import Path

import msgspec
import pytest

from kvresume.bridge import manifest as codec
from kvresume.bridge.keys import Media, Prefixes, Prompt, text_digest
from kvresume.bridge.manifest import (
    GroupPages,
    Manifest,
    ManifestError,
    Page,
    decode_manifest,
    encode_manifest,
    object_id,
)
from kvresume.settings import parse_settings
from kvresume.tools.upkeep import Selection, open_upkeep
from tests import stores
from tests.rig.tenants import counted_bytes, listed_bytes
from tests.rig.trees import NAMESPACE, User

PROMPT = Prompt(
    namespace=bytes(32),
    tokens=list(range(40)),
    salt="salt",
    media=[Media(10, 5, "image")],
    embeddings=[(20, memoryview(b"row"))],
)
MANIFEST = Manifest(
    id=b"i" * 16,
    parent=b"p" * 16,
    start_tokens=16,
    num_tokens=20,
    model="model",
    salt=None,
    conversation="talk",
    groups=(GroupPages(1, (b"key",), ((Page(object_id(b"i" * 16, 1, 2), 64, 32, 16, 2**63),),)),),
)
ENCODED = bytes.fromhex(
    "4b56524d0001e67188c388a26964c41069696969696969696969696969696969a6706172656e74c4107070707070"
    "7070707070707070707070ac73746172745f746f6b656e7310aa6e756d5f746f6b656e7314a56d6f64656ca56d6f"
    "64656ca473616c74c0ac636f6e766572736174696f6ea474616c6ba667726f7570739183ab66697273745f626c6f"
    "636b01a46b65797391c4036b6579a572616e6b73919195c416696969696969696969696969696969690001000000"
    "02402010cf8000000000000000"
)


def test_keys_are_stable():
    key = Prefixes(PROMPT, b"adapter").key(33)
    assert key.hex() == "969b256623a13df5a73d9eead0eee17208391461de0460f008b435e79bce17b8"


def test_manifest_encoding_is_stable():
    assert decode_manifest(ENCODED) == MANIFEST
    assert encode_manifest(MANIFEST) == ENCODED


def test_every_flipped_bit_and_truncation_of_a_manifest_is_refused():
    for index in range(len(ENCODED)):
        flips = [bytes([ENCODED[index] ^ 1 << bit]) + ENCODED[index + 1 :] for bit in range(8)]
        for rest in (b"", *flips):
            with pytest.raises(ManifestError):
                decode_manifest(ENCODED[:index] + rest)


@pytest.mark.parametrize("seed", range(20))
def test_keys_agree_exactly_up_to_the_first_difference(seed):
    chance = random.Random(seed)
    at = chance.randrange(40)
    change = chance.choice(
        [
            {"tokens": [*range(at), 99, *range(at + 1, 40)]},
            {"media": [*PROMPT.media, Media(at, 1, "another")]},
            {"embeddings": [*PROMPT.embeddings, (at, memoryview(b"another"))]},
        ]
    )
    one, other = Prefixes(PROMPT), Prefixes(dataclasses.replace(PROMPT, **change))
    equal = [key == other.key(end) for end, key in enumerate(one.keys(range(41)))]
    assert equal == [True] * (at + 1) + [False] * (40 - at)


def random_manifest(chance):
    def pages(count):
        numbers = partial(chance.randrange, 2 ** chance.choice([1, 8, 40, 63]))
        return tuple(
            Page(chance.randbytes(22), *(numbers() for _ in range(4))) for _ in range(count)
        )

    def group(count):
        keys = tuple(chance.randbytes(32) for _ in range(count))
        return GroupPages(chance.randrange(99), keys, (pages(count), pages(0), pages(count)))

    text = "".join(map(chr, chance.choices(range(0xD800), k=chance.randrange(20))))
    groups = tuple(group(chance.randrange(6)) for _ in range(chance.randrange(4)))
    parent, salt = (chance.choice([None, chance.randbytes(16)]) for _ in range(2))
    return Manifest(chance.randbytes(16), parent, 16, 2**33, text, salt, text[::-1], groups)


def sealed(body):
    return ENCODED[:6] + zlib.crc32(body).to_bytes(4) + body


@pytest.mark.parametrize("seed", range(20))
def test_manifests_round_trip_and_mangled_ones_raise_nothing_else(seed):
    chance = random.Random(seed)
    manifest = random_manifest(chance)
    assert decode_manifest(encode_manifest(manifest)) == manifest
    refused = 0
    for _ in range(200):
        body = bytearray(encode_manifest(manifest)[10:])
        at = chance.randrange(len(body))
        body[at : at + chance.randrange(3)] = chance.randbytes(chance.randrange(3))
        try:  # with a right checksum, as a hostile writer would give it
            mangled = decode_manifest(sealed(body))
            codec.check_shape(mangled, stores.LAYOUT)
            codec.check_prefix(mangled, 32, bytes(32), stores.LAYOUT)
        except ManifestError:
            refused += 1
    assert refused == 200


@pytest.mark.parametrize(
    "body",
    [b"\x81\xa6groups\xdd\xff\xff\xff\xff", b"\x81\xa1x" + b"\x91" * 10**6],
    ids=["four billion groups", "deep"],
)
def test_manifest_that_would_exhaust_the_reader_is_refused(body):
    with pytest.raises(ManifestError):
        decode_manifest(sealed(body))


@pytest.mark.parametrize(
    ("limit", "value"), [("MAX_MANIFEST_BYTES", 99), ("MAX_MANIFEST_PAGES", 0)]
)
def test_manifest_past_a_limit_is_refused(monkeypatch, limit, value):
    monkeypatch.setattr(codec, limit, value)
    with pytest.raises(ManifestError, match=r"limit on size|more than 0 pages"):
        decode_manifest(ENCODED)


@pytest.fixture(params=sorted(Path(stores.__file__).parent.glob("*.gz")), ids=lambda f: f.name)
def old_store(request, store):
    if request.param.name.startswith("folder"):
        with tarfile.open(request.param) as archive:
            archive.extractall(store, filter="data")
        return {"store": str(store)}
    server = request.getfixturevalue("redis")
    contents = msgspec.msgpack.decode(gzip.decompress(request.param.read_bytes()))
    server.client.hset("{kvresume}:records", mapping=contents["records"])
    server.client.zadd("{kvresume}:index", dict.fromkeys(contents["index"], 0))
    server.client.mset(contents["objects"])
    return {"store": server.url}


def read_page(upkeep, page):
    item = upkeep._host.allocate(page.object_id, page.object_bytes, 0)
    assert upkeep._objects.read([item]) == [True]
    return item.data[page.offset :][: page.length].tobytes()


def test_store_of_every_format_opens_whole(old_store):
    user = User(old_store, stores.LAYOUT)
    with closing(user), open_upkeep(parse_settings(old_store)) as upkeep:
        listings = upkeep.select(Selection(model="model"))
        assert (len(listings), upkeep.check(listings, lambda: None)) == (len(stores.PROMPTS), {})
        held = counted_bytes(user.directory.tree)
        assert held == listed_bytes(upkeep.tree)
        assert (len(held), held[text_digest("tenant")]) == (2, 2 * (3 * 64 + 32))
        for tokens, fields in stores.PROMPTS:
            checkpoint = user.look_up([*tokens, 0], **fields)
            assert checkpoint.num_tokens == len(tokens)
            assert checkpoint.chain[-1].conversation == fields["conversation"]
            prefixes = Prefixes(Prompt(NAMESPACE, list(tokens), **fields))
            for index, group in enumerate(stores.LAYOUT.groups):
                live = group.live_blocks(len(tokens))
                keys = list(prefixes.keys(group.page_ends(live, len(tokens))))
                parts = checkpoint.sources(index, group, live)
                for rank in range(2):
                    pages = [p for m, own in parts for p in m.groups[index].pages_of(own)[rank]]
                    expected = [stores.page_data(key, rank, index) for key in keys]
                    assert [read_page(upkeep, page) for page in pages] == expected
        assert user.save(range(90)) is True
        assert user.look_up(range(91)).chain[0].num_tokens == 40
