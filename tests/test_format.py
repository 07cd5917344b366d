"""The stored format is a promise. If a literal here has to change, users' stores have broken."""

import dataclasses
import random

import pytest

from kvresume.bridge.keys import Media, Prefixes, Prompt
from kvresume.bridge.manifest import (
    GroupPages,
    Manifest,
    ManifestError,
    Page,
    decode_manifest,
    encode_manifest,
    object_id,
)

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
