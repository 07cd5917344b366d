"""Times a rank's reads and copies, and tells when a restore would be slower than a recompute."""

from collections.abc import Callable, Sequence

from kvresume.bridge.costs import MIN_DECLINED_SECONDS, CopyCost
from kvresume.connectors.lmcache.host import HostObject
from kvresume.connectors.lmcache.objects import ObjectStore


class Speeds:
    def __init__(self, batch_bytes: int, clock: Callable[[], float]) -> None:
        self.clock = clock
        self._reads = CopyCost(batch_bytes)
        self.copies = CopyCost(batch_bytes)
        """From host memory into blocks, checksums included."""

    def read(self, store: ObjectStore, items: Sequence[HostObject]) -> None:
        """Sets ``in_store`` on those that were filled."""
        started_at = self.clock()
        for item, is_filled in zip(items, store.read(items), strict=True):
            item.in_store = is_filled
        self._reads.measured(sum(len(item.data) for item in items), started_at, self.clock())

    def is_slower(self, read_bytes: int, copy_bytes: int, recompute_seconds: float) -> bool:
        now = self.clock()
        # Reads and copies overlap.
        seconds = max(self._reads.seconds(read_bytes, now), self.copies.seconds(copy_bytes, now))
        return seconds > max(recompute_seconds, MIN_DECLINED_SECONDS)
