"""vLLM's KV events for the blocks that the store has, which cache-aware routers follow.

docs/routers.md says what each router does with them.
"""

import copy
import itertools
import queue
from collections import Counter, OrderedDict
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from msgspec.structs import replace
from vllm.distributed import kv_events

from kvresume.bridge.keys import Prefixes, Prompt
from kvresume.bridge.layout import Kind, Layout
from kvresume.bridge.manifest import object_writer
from kvresume.connectors.directory.directory import Directory
from kvresume.connectors.vllm.namespace import Namespace
from kvresume.connectors.vllm.protocols import Manager, Request

MAX_BLOCKS = 2**19
"""The most that routers know of. Past it, the blocks used longest ago are announced as removed."""
AUDITS_PER_CALL = 512
_TIERS: dict[str, dict[str, str | None]] = {
    "memory": {"medium": "CPU", "locality": "LOCAL"},
    "folder": {"medium": "STORAGE", "locality": "LOCAL"},
    # Dynamo drops a REMOTE event, and vllm-router can forget all that it knew of its engine.
    "redis": {"medium": "STORAGE", "locality": None},
}
_PER_BLOCK_FIELDS = "block_hashes", "extra_keys", "lookahead_token_ids"
_DYNAMO_SALT = "dynamo-cache-salt:"
"""Dynamo's worker starts each salt with this."""


@dataclass
class _Part:
    """The announced blocks of one checkpoint."""

    start_block: int
    hashes: list[Any] = field(default_factory=list)

    @property
    def end_block(self) -> int:
        return self.start_block + len(self.hashes)


class Announcer:
    """``take`` and ``clear`` are for the scheduler's thread, and the rest for the directory's.

    The first full-attention group stands for the checkpoint, as routers match on no other.
    Routers count references, so a block is announced once and removed once.
    """

    def __init__(
        self,
        directory: Directory,
        namespace: Namespace,
        layout: Layout,
        manager: Manager,
        store_kind: str,
    ) -> None:
        self._directory = directory
        self._namespace, self._namespace_seen = namespace, namespace.key
        self._manager = manager
        self._group = [group.kind for group in layout.groups].index(Kind.FULL)
        self._block_tokens = layout.groups[self._group].block_tokens
        self._tier = _TIERS[store_kind]
        self.requests: WeakKeyDictionary[Prompt, Request] = WeakKeyDictionary()
        """By each save's prompt, from the scheduler's thread. vLLM makes events from a request."""
        self._parts: OrderedDict[bytes, _Part] = OrderedDict()
        self._copies: Counter[Any] = Counter()
        """By block hash. Two engines can store the same block at once."""
        self._suspects: set[bytes] = set()
        self._unaudited: list[bytes] = []
        self._events: queue.SimpleQueue[tuple[int, Any]] = queue.SimpleQueue()
        self._clears = self._clears_seen = 0

    @staticmethod
    def supports(layout: Layout) -> bool:
        return any(group.kind is Kind.FULL for group in layout.groups)

    @property
    def has_events(self) -> bool:
        return not self._events.empty()

    def take(self) -> list[Any]:
        events = (self._events.get() for _ in range(self._events.qsize()))
        return [event for clears, event in events if clears == self._clears]

    def clear(self) -> None:
        """vLLM has told routers to forget all that this engine announced."""
        self._clears += 1

    def evicted(self, object_ids: list[bytes]) -> None:
        self._suspects.update(self._parts.keys() & {object_writer(one)[0] for one in object_ids})

    def keep_up(self) -> None:
        """Other engines evict without telling this one."""
        self._unaudited = self._unaudited or list(self._parts)
        self._suspects.update(self._unaudited[-AUDITS_PER_CALL:])
        del self._unaudited[-AUDITS_PER_CALL:]
        self._audit()

    def stored(self, prompt: Prompt, prefixes: Prefixes) -> None:
        self._audit()
        if prompt.namespace != self._namespace_seen:  # a save of earlier weights
            return
        links, end_tokens = self._directory.stored_chain(prefixes)
        token_edges = [*(link.start_tokens for link in reversed(links)), end_tokens]
        edges = [num_tokens // self._block_tokens for num_tokens in token_edges]
        whole = None
        for link, (start, end) in zip(reversed(links), itertools.pairwise(edges), strict=True):
            part = self._parts.setdefault(link.id, _Part(start))
            if part.end_block < end:
                whole = whole or self._whole_event(self.requests[prompt], edges[-1])
                if whole:
                    self._extend(part, end, whole)
        for link in links:  # a prefix goes after its tails
            self._parts.move_to_end(link.id)
        while len(self._copies) > MAX_BLOCKS:
            self._shorten(next(iter(self._parts)), 0)

    def _audit(self) -> None:
        if self._clears_seen != self._clears:
            self._clears_seen = self._clears
            self._parts.clear()
            self._copies.clear()
        if self._namespace_seen != self._namespace.key:  # the engine can restore none of them now
            self._namespace_seen = self._namespace.key
            for manifest_id in list(self._parts):
                self._shorten(manifest_id, 0)
        if ids := list(self._parts.keys() & self._suspects):
            for manifest_id, kept in zip(ids, self._directory.tree.kept_tokens(ids), strict=True):
                self._shorten(manifest_id, kept)
        self._suspects.clear()

    def _whole_event(self, request: Request, num_blocks: int) -> Any | None:
        """vLLM's code makes it, so hashes and extra keys are as routers know them.

        It can be short: a hash that covers a drafter's next tokens waits for those tokens.
        """
        pool = copy.copy(self._manager.block_pool)
        pool.kv_event_queue = []
        hashed_blocks = len(request.block_hashes) * pool.hash_block_size // self._block_tokens
        pool.emit_cached_block_events(
            request, min(num_blocks, hashed_blocks), self._block_tokens, self._group
        )
        return next(iter(pool.kv_event_queue), None)

    def _extend(self, part: _Part, end_block: int, whole: Any) -> None:
        start, hashes = part.end_block, whole.block_hashes[part.end_block : end_block]
        for is_announced, run in itertools.groupby(hashes, self._copies.__contains__):
            end = start + len(list(run))
            if not is_announced:
                self._events.put((self._clears_seen, self._cut(whole, start, end)))
            start = end
        part.hashes += hashes
        self._copies.update(hashes)

    def _cut(self, whole: Any, start_block: int, end_block: int) -> Any:
        fields = {
            name: values[start_block:end_block]
            for name in _PER_BLOCK_FIELDS
            if (values := getattr(whole, name, None))
        }
        # vLLM gives a salt with block 0 alone, and Dynamo carries it on only outside STORAGE.
        if start_block and (salts := _dynamo_salts(whole)):
            fields["extra_keys"][0] = (*(fields["extra_keys"][0] or ()), *salts)
        kind, window_tokens = self._manager.kv_cache_event_metadata[self._group]
        size = self._block_tokens
        return replace(
            whole,
            parent_block_hash=whole.block_hashes[start_block - 1] if start_block else None,
            token_ids=whole.token_ids[start_block * size : end_block * size],
            kv_cache_spec_kind=kind,
            kv_cache_spec_sliding_window=window_tokens,
            **fields,
            **self._tier,
        )

    def _shorten(self, manifest_id: bytes, kept_tokens: int) -> None:
        part, gone = self._parts[manifest_id], []
        while part.hashes and part.end_block * self._block_tokens > kept_tokens:
            block_hash = part.hashes.pop()
            self._copies[block_hash] -= 1
            if not self._copies[block_hash]:
                del self._copies[block_hash]
                gone.append(block_hash)
        if gone:
            event = kv_events.BlockRemoved(gone, group_idx=self._group, **self._tier)
            self._events.put((self._clears_seen, event))
        if not part.hashes:
            del self._parts[manifest_id]


def _dynamo_salts(event: Any) -> list[str]:
    keys = event.extra_keys[0] if event.extra_keys else None
    return [key for key in keys or () if isinstance(key, str) and key.startswith(_DYNAMO_SALT)]
