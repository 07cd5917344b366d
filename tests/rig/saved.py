"""Checks what is about to be stored: whose tokens a page holds, and which weights made them."""

from kvresume.bridge.messages import Capture, Store
from kvresume.bridge.save import State


class SavedPages:
    def __init__(self, engine):
        self._engine = engine
        self._weights_of = {}
        """By namespace."""
        self._seen_ids = set()
        self.checks_tokens = True

    def before_step(self, jobs):
        if self._engine.side is None:
            return
        for save in self._engine.side.bridge.saves.pending.values():
            if save.id not in self._seen_ids:
                self._seen_ids.add(save.id)
                self._check_weights(save)
        self._check_pages(jobs, before_step=True)

    def after_step(self, jobs):
        if self._engine.side is not None:
            self._check_pages(jobs, before_step=False)

    def _check_weights(self, save):
        weights = self._engine.model.weights_used(save.request.handle)
        known = self._weights_of.setdefault(save.prompt.namespace, weights)
        assert known == weights, "stale KV: two sets of weights share a namespace"

    def _check_pages(self, jobs, *, before_step):
        for job in jobs:
            if isinstance(job, Capture) and job.before_step == before_step:
                self._check(job.save_id, {group: [i] for group, i in job.block_ids.items()})
            elif isinstance(job, Store) and before_step:
                stored = (one for one in enumerate(job.block_ids) if one[0] not in job.blank_groups)
                self._check(job.save_id, {group: ids[-2:] for group, ids in stored})

    def _check(self, save_id, block_ids):
        model, save = self._engine.model, self._engine.side.bridge.saves.pending.get(save_id)
        if save is None or save.state is State.CANCELLING or not self.checks_tokens:
            return
        found, name = set(), save.request.id
        for layer in model.layers:
            ids = block_ids.get(layer.manager.kv_cache_group_id, ())
            pages = [layer.tags_in(block_id) for block_id in ids]
            assert all(pages[:-1]), f"unwritten KV in a page of {name}"  # a tail may have no row
            found.update(*pages)
        assert model.are_own(save.request.handle, found), f"foreign KV in a page of {name}"
