"""Compares two requests' tokens: where they first differ, and what is repeated after that.

A *text* is a request's token ids as bytes, four to a token, which Python compares at memory speed.
"""

import bisect
import zlib
from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvresume.bridge.keys import Media, text_digest

TOKEN_BYTES = 4
GRAM_TOKENS = 8
"""Repeated text is found by runs of this many tokens, so a shorter repeat isn't."""
_MIN_LONE_TOKENS = 16
"""A shorter repeat in the middle of new text is a common phrase."""
_MAX_ANCHORS = 1024
_MIXER = np.uint64(0x9E3779B97F4A7C15)


class Repeat(NamedTuple):
    """Tokens of an old text that a new one has too."""

    old_start: int
    start: int
    num_tokens: int

    @property
    def old_end(self) -> int:
        return self.old_start + self.num_tokens

    @property
    def end(self) -> int:
        return self.start + self.num_tokens


def text_of(tokens: Sequence[int], media: Sequence[Media] = ()) -> bytes:
    """An image's first placeholder gives way to its hash, so that two images differ."""
    ids = array("I", tokens)
    for one in media:
        if one.offset < len(ids):
            ids[one.offset] = zlib.crc32(text_digest(one.identifier)) | 2**31
    return ids.tobytes()


def length(text: bytes) -> int:
    return len(text) // TOKEN_BYTES


def part(text: bytes, start: int, end: int | None = None) -> bytes:
    return text[TOKEN_BYTES * max(start, 0) : None if end is None else TOKEN_BYTES * max(end, 0)]


def common_tokens(old: bytes, new: bytes, old_start: int = 0, start: int = 0) -> int:
    """For how many tokens the texts agree, from those places on."""
    rest, offset = memoryview(old)[TOKEN_BYTES * old_start :], TOKEN_BYTES * start
    if new.startswith(rest, offset):
        return length(old) - old_start
    ends = range(TOKEN_BYTES, len(rest) + 1, TOKEN_BYTES)
    return bisect.bisect_left(ends, True, key=lambda end: not new.startswith(rest[:end], offset))


def grams(text: bytes) -> NDArray[np.uint64]:
    """For each position, a hash of the ``GRAM_TOKENS`` tokens that start there."""
    ids = np.frombuffer(text, np.uint32).astype(np.uint64) + np.uint64(1)
    count = max(len(ids) - GRAM_TOKENS + 1, 0)
    hashes = np.zeros(count, np.uint64)
    for offset in range(GRAM_TOKENS):
        hashes += ids[offset : offset + count]
        hashes *= _MIXER
    return hashes


def repeats(old: bytes, new: bytes, common: int) -> list[Repeat]:
    """What ``new`` repeats of ``old`` after their common start, in the order of ``new``.

    Each repeat grows from a run that ``old`` has only once. An old token is repeated at most once,
    and whatever follows the repeat of the old text's end was appended.
    """
    distinct, places, counts = np.unique(
        grams(part(old, common)), return_index=True, return_counts=True
    )
    distinct, places = distinct[counts == 1], places[counts == 1] + common
    if not len(distinct):
        return []
    hashes = grams(part(new, common))
    nearest = np.minimum(np.searchsorted(distinct, hashes), len(distinct) - 1)
    is_anchor = distinct[nearest] == hashes
    starts, old_starts = np.flatnonzero(is_anchor) + common, places[nearest[is_anchor]]
    old_ids, ids = np.frombuffer(old, np.uint32), np.frombuffer(new, np.uint32)
    is_used = np.zeros(len(old_ids), bool)
    found: list[Repeat] = []
    position = end = common
    for _ in range(_MAX_ANCHORS):
        if (index := np.searchsorted(starts, position)) == len(starts):
            break
        old_start, start = int(old_starts[index]), int(starts[index])
        later_tokens = common_tokens(old, new, old_start, start)
        position = start + max(later_tokens, 1)
        room = min(old_start - common, start - end)
        earlier_tokens = _common_end(old_ids[:old_start], ids[start - room : start])
        one = Repeat(
            old_start - earlier_tokens, start - earlier_tokens, earlier_tokens + later_tokens
        )
        min_tokens = GRAM_TOKENS if one.start - end <= GRAM_TOKENS else _MIN_LONE_TOKENS
        # Two repeats may both end on the same markup of the template.
        if np.count_nonzero(~is_used[one.old_start : one.old_end]) >= min_tokens:
            is_used[one.old_start : one.old_end], end = True, one.end
            found.append(one)
            if one.old_end == len(old_ids):
                break
    return found


def _common_end(old_ids: NDArray[np.uint32], ids: NDArray[np.uint32]) -> int:
    """How many last tokens agree. ``ids`` is the shorter. The cost grows with the answer alone."""
    count = 0
    while count < len(ids):
        count = min(2 * count + GRAM_TOKENS, len(ids))
        if len(differences := np.flatnonzero(old_ids[-count:] != ids[-count:])):
            return count - 1 - int(differences[-1])
    return count
