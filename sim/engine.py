"""The simulator's engine, with pages that carry tags and workers that check what they touch."""

from kvresume.simulator import engine, ranks
from sim.pages import ListLayer
from sim.violation import Violation
from tests.rig.model import TagModel


class CheckedRank(ranks.Rank):
    def __init__(self, index, page_bytes, manager, world):
        self._manager = manager
        self._blocks = manager.block_pool.blocks
        super().__init__(index, page_bytes, len(self._blocks), world)

    def write_blocks(self, request_id, segment):
        own = set(self._manager.get_block_ids(request_id)[segment.group])
        for block_id in segment.block_ids:
            if block_id not in own or self._blocks[block_id].ref_cnt != 1:
                raise Violation("ownership", f"a load wrote block {block_id}, not its own")
        super().write_blocks(request_id, segment)

    def read_blocks(self, block_ids):
        if not all(self._blocks[block_id].ref_cnt for block_id in block_ids):
            raise Violation("ownership", f"a save read a free block of {block_ids}")
        return super().read_blocks(block_ids)


class Engine(engine.Engine):
    def __init__(self, setup, world, *, tags=True):
        """Without tags the model reads and writes no pages, which benchmarks have no time for."""
        super().__init__(setup, world)
        owners = self.manager.coordinator.single_type_managers
        layers = [
            ListLayer(index, self.ranks[index].memory, owner, self.pool_tokens)
            for index, sizes in enumerate(self.page_bytes)
            for owner, size in zip(owners, sizes, strict=True)
            if size
        ]
        if tags:
            self.model = TagModel(layers, self.manager, b"weights", setup.drafts)

    def new_rank(self, index, page_bytes):
        return CheckedRank(index, page_bytes, self.manager, self.world)

    def drain(self):
        deadline = self.clock.now + 3600
        while not self.is_quiet:
            assert self.clock.now < deadline, self.status
            self.step()
