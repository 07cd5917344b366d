"""Drives a directory as an engine's service does, with no engine and no pages."""

import os
import time

from kvresume.bridge.accounting import SaveOutcome
from kvresume.bridge.keys import Prefixes, Prompt
from kvresume.bridge.manifest import Page, object_id
from kvresume.bridge.messages import Claim, PlanSave
from kvresume.connectors.directory.directory import Plan
from kvresume.connectors.directory.store import open_store
from kvresume.settings import parse_settings

NAMESPACE = bytes(32)
CLAIM = Claim(0, 1)


class User:
    """``objects`` stands for the pages: each id maps to the tokens that its page was made from."""

    def __init__(self, settings, layout, objects=None, clock=time.monotonic, model="model"):
        self.layout, self.objects = layout, {} if objects is None else objects
        store = open_store(parse_settings(settings), 2**30, layout, model, clock, self._evicted)
        self.directory = store.directory
        assert self.directory.health.cause is None

    def close(self):
        self.directory.close()

    def plan(self, tokens, claim=CLAIM, **fields):
        prompt = Prompt(NAMESPACE, list(tokens), **fields)
        held_from = [group.live_blocks(len(tokens)).start for group in self.layout.groups]
        prefixes = Prefixes(prompt)
        plan = self.directory.plan(os.urandom(16), prefixes, PlanSave(0, prompt, claim, held_from))
        return (plan, prefixes, prompt.tokens) if isinstance(plan, Plan) else plan

    def publish(self, planned):
        plan, prefixes, tokens = planned
        ranks, written = [], {}
        for rank, sizes in enumerate(self.layout.page_bytes):
            ranks.append([])
            first = len(written)
            for group, blocks, size in zip(self.layout.groups, plan.blocks, sizes, strict=True):
                ranks[-1].append([])
                for end in group.page_ends(blocks, plan.entry.end.num_tokens):
                    identifier = object_id(plan.entry.id, rank, len(written) - first)
                    written[identifier] = tokens, end
                    ranks[-1][-1].append(Page(identifier, size, 0, size, 2**63))
        if not self.directory.publish(plan, prefixes, ranks):
            self.directory.abandon(plan.entry.id)
            return False
        self.objects.update(written)
        return True

    def save(self, tokens, claim=CLAIM, **fields):
        planned = self.plan(tokens, claim, **fields)
        return planned if isinstance(planned, SaveOutcome) else self.publish(planned)

    def look_up(self, tokens, holder=0, claim=CLAIM, **fields):
        """The checkpoint stays leased to the holder."""
        prefixes = Prefixes(Prompt(NAMESPACE, list(tokens), **fields))
        return self.directory.lookup(holder, prefixes, claim, len(tokens) - 1)[0]

    def found(self, tokens, **fields):
        checkpoint = self.look_up(tokens, holder=-1, **fields)
        self.directory.release(-1)
        return checkpoint.num_tokens if checkpoint else 0

    def _evicted(self, object_ids):
        for identifier in object_ids:
            del self.objects[identifier]
