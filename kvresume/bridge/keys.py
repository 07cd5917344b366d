"""Content keys: one digest for each prefix of a prompt.

The derivation is part of the stored format (docs/format.md). A change makes every store miss.
"""

import bisect
import hashlib
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import msgspec

MAX_CONVERSATION_CHARACTERS = 256


@dataclass(frozen=True)
class Media:
    """An image, clip or sound, standing in for a run of placeholder tokens."""

    offset: int
    length: int
    identifier: str


@dataclass(frozen=True)
class Adapter:
    """A LoRA adapter as a request names it."""

    number: int
    path: str
    reloaded: bool = False


@dataclass(frozen=True, repr=False, eq=False)
class Prompt:
    """Everything in a request that decides its KV bytes, and the conversation it names."""

    namespace: bytes
    tokens: list[int]
    salt: str | None = None
    adapter: Adapter | None = None
    media: Sequence[Media] = ()
    embeddings: Iterable[tuple[int, memoryview]] = ()
    """The position and bytes of each prompt embedding. It can be iterated more than once."""
    conversation: str | None = None
    """The request's session id. A save's prompt has the conversation's name here."""
    label: str | None = None
    """A name for the conversation that other conversations may share, so it identifies none."""

    @property
    def client_name(self) -> str | None:
        return self.conversation or self.label

    def with_tokens(self, tokens: list[int]) -> "Prompt":
        return replace(self, tokens=tokens)

    def under(self, namespace: bytes) -> "Prompt":
        return replace(self, namespace=namespace)

    def starts_with(self, other: "Prompt") -> bool:
        """Compare without hashing, to find a save to wait for. Only keys decide what is shared."""
        end = len(other.tokens)
        # Comparing the last few tokens first settles nearly every mismatch at no cost.
        return (
            self.tokens[max(end - 8, 0) : end] == other.tokens[-8:]
            and (self.salt, self.adapter) == (other.salt, other.adapter)
            and self.tokens[:end] == other.tokens
        )


def digest(*parts: object) -> bytes:
    """SHA-256 of plain values, encoded so that different values never read the same."""
    return hashlib.sha256(msgspec.msgpack.encode(parts, order="sorted")).digest()


def text_digest(text: str) -> bytes:
    """For clients' text, which JSON lets hold lone surrogates."""
    return hashlib.sha256(text.encode(errors="surrogatepass")).digest()


def conversation_name(session_id: str | None) -> str | None:
    if session_id and not (
        len(session_id) <= MAX_CONVERSATION_CHARACTERS and session_id.isprintable()
    ):
        return text_digest(session_id).hex()
    return session_id


class Prefixes:
    """The keys of a prompt's prefixes. Equal keys mean that the KV bytes are interchangeable."""

    def __init__(self, prompt: Prompt, adapter_identity: bytes | None = None) -> None:
        self.num_tokens = len(prompt.tokens)
        self.salt = text_digest(prompt.salt) if prompt.salt else None
        self._root = digest(prompt.namespace, self.salt, adapter_identity)
        self._tokens = memoryview(array("I", prompt.tokens))
        marks = [
            (item.offset, digest("media", item.offset, item.length, text_digest(item.identifier)))
            for item in prompt.media
        ]
        marks += [(at, digest("embedding", at, row)) for at, row in prompt.embeddings]
        marks.sort()
        self._mark_positions = [position for position, _ in marks]
        self._marks = [mark for _, mark in marks]

    def key(self, num_tokens: int) -> bytes:
        return next(self.keys([num_tokens]))

    def keys(self, ascending_ends: Iterable[int]) -> Iterator[bytes]:
        """The key at each token count, in one pass over the prompt."""
        tokens, marks = hashlib.sha256(), hashlib.sha256()
        position = next_mark = 0
        for end in ascending_ends:
            assert position <= end <= self.num_tokens
            tokens.update(self._tokens[position:end])
            end_mark = bisect.bisect_left(self._mark_positions, end)
            marks.update(b"".join(self._marks[next_mark:end_mark]))
            position, next_mark = end, end_mark
            yield hashlib.sha256(self._root + tokens.digest() + marks.digest()).digest()
