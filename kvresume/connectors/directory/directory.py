"""One engine's use of the tree of checkpoints: lookups, and saves from plan to publication.

Calls block, and must come from one thread at a time.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

from kvresume.bridge.accounting import SaveOutcome
from kvresume.bridge.keys import Prefixes
from kvresume.bridge.layout import Writers
from kvresume.bridge.manifest import (
    MAX_MANIFEST_PAGES,
    Checkpoint,
    GroupPages,
    Manifest,
    Page,
    encode_manifest,
)
from kvresume.bridge.messages import Claim, PlanSave, Retain
from kvresume.connectors.directory.chains import ChainError, Chains
from kvresume.connectors.directory.search import Match, Search
from kvresume.connectors.directory.sizes import Sizes
from kvresume.connectors.directory.tree import ChainLink, End, Entry, Tree
from kvresume.connectors.directory.updates import PendingUpdates
from kvresume.connectors.health import Health
from kvresume.connectors.log import logger

MAX_CANDIDATES = 6
"""The most chains that one lookup reads, if they are damaged or lack part of a window."""
_MAX_PLANS = 3
"""The most attempts to plan a save whose parents other engines keep evicting."""


@dataclass(frozen=True)
class Plan:
    """A checkpoint that has its room, and that lookups don't see yet."""

    entry: Entry
    blocks: list[range]
    """By group: the positions in the request's block table that are to be stored."""
    first_key: bytes
    writers: Writers
    extra_tokens: int


@dataclass(frozen=True)
class Overlap:
    """An unpublished checkpoint of this engine starts with the same new page."""

    first_key: bytes


class Directory:
    def __init__(
        self,
        open_tree: Callable[[], Tree],
        sizes: Sizes,
        *,
        model: str,
        capacity_bytes: int,
        room_bytes: Callable[[int], int] = int,
        tenant_cap_bytes: Callable[[int], int | None] = lambda _: None,
        lifetime_seconds: float | None,
        in_memory: bool,
        evicted: Callable[[list[bytes]], None],
    ) -> None:
        """``capacity_bytes`` applies until the tree opens. ``room_bytes`` gives the pages' share.

        ``tenant_cap_bytes`` gives the most of that share that one tenant may hold.
        ``evicted`` gets the ids of the objects that no checkpoint lists any more.
        """
        self._open_tree = open_tree
        self._sizes = sizes
        self._layout = layout = sizes.layout
        self._model = model
        self._first_capacity_bytes = capacity_bytes
        self._room_bytes = room_bytes
        self._tenant_cap_bytes = tenant_cap_bytes
        self._lifetime_seconds = lifetime_seconds
        self._evicted = evicted
        self._chains = Chains(layout)
        self._block_bytes = max(sizes.block_bytes(None if in_memory else layout.writers))
        # A running conversation's checkpoint is then spare: its next save copies it all again.
        self.running_is_spare = in_memory and layout.resumes_anywhere
        self.needs_upkeep = not in_memory or lifetime_seconds is not None
        self.updates = PendingUpdates(running_is_spare=self.running_is_spare)
        self.health = Health("the directory is")
        self._writing: dict[bytes, bytes] = {}  # manifest id -> first key
        self._holders: set[int] = set()
        # Clean-ups stay here until they succeed, or a passing fault would pin room for good.
        self._released: set[int] = set()
        self._dropped: set[bytes] = set()

    @cached_property
    def tree(self) -> Tree:
        """The tree is opened lazily, so that an engine can start while its store is down."""
        return self._open_tree()

    @property
    def used_bytes(self) -> int:
        """Safe to read from another thread."""
        return self.tree.used_bytes if "tree" in vars(self) else 0

    @property
    def capacity_bytes(self) -> int:
        """Safe to read from another thread."""
        return self.tree.capacity_bytes if "tree" in vars(self) else self._first_capacity_bytes

    @property
    def capacity_blocks(self) -> int:
        return max(self._room_bytes(self.capacity_bytes), 0) // self._block_bytes

    @property
    def tenant_cap_bytes(self) -> int | None:
        return self._tenant_cap_bytes(max(self._room_bytes(self.capacity_bytes), 0))

    @property
    def tenant_cap_blocks(self) -> float:
        cap_bytes = self.tenant_cap_bytes
        return math.inf if cap_bytes is None else cap_bytes // self._block_bytes

    def lookup(
        self,
        holder: int,
        prefixes: Prefixes,
        claim: Claim,
        max_tokens: int,
        known: Checkpoint | None = None,
    ) -> tuple[Checkpoint | None, int]:
        """The longest checkpoint, and how far the prompt follows a stored one."""
        # Without states, a checkpoint of the whole prompt serves for all but its last token.
        limit_tokens = min(max_tokens + (not self._layout.has_state), prefixes.num_tokens)
        tried: set[Match] = set()
        self.updates.flush(self.tree)
        for _ in range(MAX_CANDIDATES):
            search = Search(self.tree, self._layout, prefixes, limit_tokens)
            match = next((m for m in search.candidates() if m not in tried), None)
            if match is None:
                break
            if known and match.num_tokens < known.num_tokens and self.is_listed(known.id):
                break
            tried.add(match)
            if not self._lease(holder, match, claim):
                continue
            num_tokens = min(match.num_tokens, max_tokens)
            if known and (known.id, known.num_tokens) == (match.head.id, num_tokens):
                return known, search.shared_tokens
            if chain := self._chain(match, prefixes):
                checkpoint = Checkpoint(chain, num_tokens)
                if checkpoint.is_whole(self._layout):
                    return checkpoint, search.shared_tokens
        # Newer checkpoints that lack part of a window can hide one that is still listed.
        return known if known and self.is_listed(known.id) else None, search.shared_tokens

    def is_listed(self, manifest_id: bytes) -> bool:
        return self.tree.kept_tokens([manifest_id])[0] > 0

    def stored_chain(self, prefixes: Prefixes) -> tuple[list[ChainLink], int]:
        """The checkpoints that hold the prompt up to its last stored boundary, and that count."""
        last = Search(self.tree, self._layout, prefixes, prefixes.num_tokens).boundary
        if last is None:
            return [], 0
        return self.tree.chain(last.head.id), last.num_tokens

    def retain(self, prefixes: Prefixes, command: Retain) -> None:
        self.updates.flush(self.tree)
        ends = [self._end(prefixes, end) for end in command.ends]
        for head in self.tree.ending_at(ends, has_state=self._layout.has_state):
            self.tree.reuse(head.id, command.claim, command.before_turn, is_whole=True)

    def plan(
        self, manifest_id: bytes, prefixes: Prefixes, save: PlanSave
    ) -> Plan | Overlap | SaveOutcome:
        """Make room for the pages of ``prefixes`` that aren't stored yet."""
        self.abandon(manifest_id)  # this may be the repeat of a call that failed half way
        self.catch_up()
        for _ in range(_MAX_PLANS):
            plan = self._plan(manifest_id, prefixes, save)
            if isinstance(plan, Plan):
                plan = self._reserve(plan, prefixes, save.claim)
            if plan is not SaveOutcome.PARENT_GONE:
                break
        return plan

    def publish(self, plan: Plan, prefixes: Prefixes, pages: list[list[list[Page]]]) -> bool:
        """Returns False if the parent was dropped meanwhile. ``pages`` go by rank, then group."""
        layout, entry = self._layout, plan.entry
        start, end = entry.start_tokens, entry.end.num_tokens
        groups = tuple(
            GroupPages(
                first_block=blocks.start,
                keys=tuple(prefixes.keys(group.page_ends(blocks, end))),
                ranks=tuple(tuple(rank[index]) for rank in pages),
            )
            for index, (group, blocks) in enumerate(zip(layout.groups, plan.blocks, strict=True))
        )
        manifest = Manifest(
            *(entry.id, entry.parent, start, end, entry.model, entry.salt, entry.conversation),
            groups,
            plan.extra_tokens if end % layout.boundary_tokens else 0,
        )
        ends = range(start + layout.boundary_tokens, end + 1, layout.boundary_tokens)
        boundaries = list(zip(prefixes.keys(ends), ends, strict=True))
        objects = list(self._sizes.objects(groups, plan.writers))
        if not self.tree.publish(entry.id, encode_manifest(manifest), boundaries, objects):
            return False
        del self._writing[entry.id]
        return True

    def release(self, *holders: int) -> None:
        self._released |= self._holders.intersection(holders)
        self._holders.difference_update(holders)
        self.catch_up()

    def abandon(self, manifest_id: bytes) -> None:
        """Give back the room of a checkpoint, if it was planned and not published."""
        if self._writing.pop(manifest_id, None):
            self.drop(manifest_id)

    def drop(self, manifest_id: bytes) -> None:
        """Remove a checkpoint, published or not, and all that extend it."""
        self._dropped.add(manifest_id)
        self.catch_up()

    def catch_up(self) -> None:
        if not self.health.cause:
            self._clean_up()

    def keep_up(self) -> None:
        self.tree.keep_up()
        self._clean_up()
        if self._lifetime_seconds is not None:
            self._removed(self.tree.expire(self._lifetime_seconds))

    def probe(self) -> None:
        self.tree.probe()
        self._clean_up()

    def close(self) -> None:
        if "tree" in vars(self):
            self.tree.close()

    def _clean_up(self) -> None:
        self.updates.flush(self.tree)
        for holder in list(self._released):
            self.tree.release(holder)
            self._released.remove(holder)
        for manifest_id in list(self._dropped):
            self._removed(self.tree.drop(manifest_id))
            self._dropped.remove(manifest_id)

    def _lease(self, holder: int, match: Match, claim: Claim) -> bool:
        self._holders.add(holder)  # first, since a call that fails may have taken effect
        self._released.discard(holder)  # its earlier leases now end with this one
        # Where a conversation starts from another's checkpoint, more are likely to.
        if claim.turn == 0 and match.num_tokens == match.head.num_tokens:
            claim = replace(claim, turn=None)
        needs_state = self._layout.has_state
        return self.tree.lease(holder, match.head, match.num_tokens, claim, needs_state=needs_state)

    def _chain(self, match: Match, prefixes: Prefixes) -> list[Manifest]:
        """The match's manifests, or none if it is gone. A damaged one is dropped."""
        try:
            return self._chains.read(self.tree, match.head.id, match.num_tokens, prefixes)
        except ChainError as error:
            if self.is_listed(match.head.id):  # else another engine has just dropped it
                logger.warning("dropping a damaged manifest: %s", error)
                self.drop(error.manifest_id)
            return []

    def _plan(
        self, manifest_id: bytes, prefixes: Prefixes, save: PlanSave
    ) -> Plan | Overlap | SaveOutcome:
        layout, num_tokens = self._layout, prefixes.num_tokens
        search = Search(self.tree, layout, prefixes, num_tokens)
        parent, start_tokens = search.boundary, search.shared_tokens
        parent_tokens = parent.head.num_tokens if parent else 0
        blocks = layout.new_blocks(save.held_from, start_tokens, parent_tokens, num_tokens)
        exact = next(search.past_boundary(), None)
        longest = exact or parent
        is_stored = (exact and exact.num_tokens == num_tokens) or (
            start_tokens == num_tokens and not any(blocks)
        )
        if longest and is_stored:
            head, before_turn = longest.head, save.claim.turn or 0
            self.tree.reuse(
                head.id, save.claim, before_turn, is_whole=head.num_tokens <= num_tokens
            )
            return SaveOutcome.ALREADY_STORED
        first_key = prefixes.key(min(start_tokens + layout.boundary_tokens, num_tokens))
        if first_key in self._writing.values():
            return Overlap(first_key)
        entry = Entry(
            manifest_id,
            parent.head.id if parent else None,
            start_tokens,
            self._end(prefixes, num_tokens),
            self._sizes.total_bytes(blocks, save.writers),
            layout.has_state,
            self._model,
            prefixes.salt,
            save.prompt.conversation or "",
            layout.num_ranks,
            num_pages=sum(map(len, blocks)),
            tenant_cap_bytes=self.tenant_cap_bytes,
        )
        return Plan(entry, blocks, first_key, save.writers, save.extra_tokens)

    def _reserve(self, plan: Plan, prefixes: Prefixes, claim: Claim) -> Plan | SaveOutcome:
        """Evict to fit a plan. If only its start fits, and can be resumed from, shorten it."""
        layout, entry, step = self._layout, plan.entry, self._layout.boundary_tokens
        limits_bytes = self._room_bytes(self.capacity_bytes), entry.tenant_cap_bytes
        is_too_large = any(one is not None and entry.size_bytes > one for one in limits_bytes)
        # An oversized first turn would empty the store for a conversation that may never return.
        if (is_too_large and not claim.turn) or (
            entry.num_pages * entry.num_ranks > MAX_MANIFEST_PAGES
        ):
            return SaveOutcome.STORE_FULL
        one_step = [group.live_blocks(step) for group in layout.groups]
        step_bytes = self._sizes.total_bytes(one_step, plan.writers)
        may_lack_bytes = max(entry.size_bytes - step_bytes, 0) if layout.resumes_anywhere else 0
        self._writing[entry.id] = plan.first_key  # first: a call that fails may take effect
        room = self.tree.reserve(entry, claim, claim.turn or 0, may_lack_bytes)
        if room:
            self._removed(room.evicted_ids)
        if room is None or room.lacking_bytes > may_lack_bytes:
            del self._writing[entry.id]
            if room is None:
                return SaveOutcome.PARENT_GONE
            return SaveOutcome.STORE_FULL if is_too_large else SaveOutcome.OUTRANKED
        if not room.lacking_bytes:
            return plan
        end = entry.start_tokens + (entry.size_bytes - room.lacking_bytes) // step_bytes * step
        blocks = [group.missing_blocks(entry.start_tokens, end) for group in layout.groups]
        size_bytes = self._sizes.total_bytes(blocks, plan.writers)
        entry = replace(entry, end=self._end(prefixes, end), size_bytes=size_bytes)
        self.tree.shorten(entry)
        return replace(plan, entry=entry, blocks=blocks)

    def _end(self, prefixes: Prefixes, end: int) -> End:
        anchor, key = prefixes.keys([end - end % self._layout.boundary_tokens, end])
        return End(anchor, end, key)

    def _removed(self, object_ids: list[bytes]) -> None:
        if object_ids:
            self._evicted(object_ids)
