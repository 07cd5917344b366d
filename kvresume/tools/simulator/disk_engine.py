"""An engine whose connector keeps its checkpoints on a simulated disk."""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

from kvresume.connectors.directory import store
from kvresume.connectors.directory.calls import Calls
from kvresume.connectors.directory.sqlite.tree import SqliteTree
from kvresume.tools.simulator.disk_rank import DiskRank
from kvresume.tools.simulator.engine import Setup, SimulatedEngine
from kvresume.tools.simulator.ranks import Rank
from kvresume.tools.simulator.world import World


class _FolderInMemory(SqliteTree):
    """A folder's directory without its file, which would answer to this machine's free space."""

    def __init__(self, folder: Path, *arguments: Any) -> None:
        super().__init__(*arguments)

    def join(self, **options: Any) -> None:
        pass


class DiskEngine(SimulatedEngine):
    def __init__(self, setup: Setup, world: World) -> None:
        assert setup.page_bytes
        self._folder = tempfile.TemporaryDirectory()
        settings = {"store": self._folder.name, "store_size": setup.disk_pages * setup.page_bytes}
        # The watchdog is a real thread, and looks after faults and other engines.
        with (
            mock.patch.object(store, "FolderTree", _FolderInMemory),
            mock.patch.object(Calls, "_watch"),
        ):
            super().__init__(replace(setup, settings=setup.settings | settings), world)

    def new_rank(self, index: int, page_bytes: list[int]) -> Rank:
        assert self.disk
        return DiskRank(index, self.host_budget(page_bytes), self.world, self.disk, self.clock)

    def close(self) -> None:
        super().close()
        self._folder.cleanup()
