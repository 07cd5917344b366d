"""Sets up a worker's host memory: sized, pinned, self-checked, and open to its peers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch

from kvresume.bridge.keys import digest
from kvresume.connectors.host.agreement import Agreement
from kvresume.connectors.host.buffer import HostBuffer
from kvresume.connectors.host.claim import claim
from kvresume.connectors.host.memory import HostMemory
from kvresume.connectors.host.peers import Lender, Peer
from kvresume.connectors.host.share import Needs, plan_share
from kvresume.connectors.log import logger
from kvresume.connectors.pages.cache import GroupCache, device_of
from kvresume.connectors.pages.check import choose_lane
from kvresume.connectors.transfers.budget import HostBudget
from kvresume.connectors.vllm import compat
from kvresume.connectors.vllm.groups import UnsupportedError
from kvresume.connectors.vllm.protocols import Config
from kvresume.settings import Settings, bad_setting


class WorkerMemory:
    def __init__(
        self,
        settings: Settings,
        vllm_config: Config,
        caches: Mapping[int, GroupCache],
        num_blocks: int,
        clock: Callable[[], float],
        *,
        num_host_ranks: int,
        peer_ranks: Sequence[int],
    ) -> None:
        """Its peers are on its host, and have pages equal to its own.

        Raises ``SettingsError``, ``UnsupportedError`` or ``CopyCheckError``.
        """
        self._config = vllm_config
        self._device = device_of(caches)
        self._num_host_ranks, self._peer_ranks = num_host_ranks, peer_ranks
        self._new_buffer = HostBuffer.shareable if peer_ranks else HostBuffer
        self._lender: Lender | None = None
        self._agreement: Agreement | None = None
        self.peers: dict[int, Peer] = {}
        self.limited_by: str | None = None
        budget = HostBudget(0, [cache.page_bytes for cache in caches.values()])
        if given_bytes := settings.given_host_bytes:
            buffer = self._given_buffer(given_bytes, budget.minimum_bytes)
        else:
            pool_bytes = num_blocks * max(budget.page_bytes)  # the groups share the blocks
            buffer = self._fitted_buffer(settings, pool_bytes, budget.minimum_bytes)
        self.budget = budget = replace(budget, total_bytes=len(buffer.bytes))
        self.host = HostMemory(
            buffer,
            clock,
            keep_copies=settings.host_mode == "cache",
            tenant_cap_bytes=settings.tenant_cap_bytes(budget.object_room_bytes),
        )
        try:
            pin_failure = buffer.pin(self._device)
            scratch = buffer.tensor[: budget.batch_bytes]  # nothing is allocated yet
            self.new_lane, self.copies = choose_lane(caches, scratch, pin_failure)
        except BaseException:
            self.close()
            raise
        if peer_ranks:
            try:
                self._lender = Lender(self._name_of(vllm_config.parallel_config.rank), self.host)
            except OSError as error:
                logger.warning("this rank can't share its host memory: %s", error)

    def meet_peers(self) -> None:
        """Call once every rank has its memory."""
        if self._agreement:
            self._agreement.close()
        for rank in set(self._peer_ranks) - self.peers.keys():
            try:
                self.peers[rank] = Peer(self._name_of(rank), self._device)
            except (OSError, MemoryError) as error:
                text = "rank %d can't share its host memory, so its pages come from the store: %s"
                logger.warning(text, rank, error)

    def close(self) -> None:
        """No copy may be under way."""
        if self._lender:
            self._lender.close()
        if self._agreement:
            self._agreement.close()
        for buffer in (self.host.buffer, *(peer.buffer for peer in self.peers.values())):
            buffer.close()

    def _given_buffer(self, given_bytes: int, minimum_bytes: int) -> HostBuffer:
        num_ranks = self._num_host_ranks
        if given_bytes // num_ranks < minimum_bytes:
            accepted = f"at least {-(-minimum_bytes * num_ranks // 2**20)}MiB for this model"
            raise bad_setting("host_memory", given_bytes, accepted)
        try:
            return self._new_buffer(given_bytes // num_ranks)
        except MemoryError as error:
            accepted = f"an amount that this host can allocate ({error})"
            raise bad_setting("host_memory", given_bytes, accepted) from error

    def _fitted_buffer(self, settings: Settings, pool_bytes: int, minimum_bytes: int) -> HostBuffer:
        parallel = self._config.parallel_config
        needs = Needs(
            pool_bytes,
            minimum_bytes,
            local_ranks=self._num_host_ranks * max(parallel.data_parallel_size_local, 1),
            has_gpu=self._device.type == "cuda",
            num_peers=len(self._peer_ranks),
            later_bytes=self._later_bytes(pool_bytes),
        )
        self._agreement = agreement = Agreement(self._name_of("share"), plan_share(settings, needs))
        try:
            buffer, share = claim(agreement.share, minimum_bytes, self._new_buffer, self._device)
        except MemoryError as error:
            agreement.close()
            raise UnsupportedError(f"rank {parallel.rank} gets no host memory: {error}") from error
        self.limited_by = share.limited_by
        return buffer

    def _later_bytes(self, pool_bytes: int) -> int:
        if self._device.type == "cpu":  # the other ranks may be yet to allocate their pools
            return pool_bytes - pool_bytes // self._num_host_ranks
        if self._config.model_config.enable_sleep_mode:  # which moves all but the pool to the host
            free_bytes, total_bytes = torch.cuda.mem_get_info(self._device)
            return max(total_bytes - free_bytes - pool_bytes, 0)
        return 0

    def _name_of(self, part: int | str) -> str:
        return digest(compat.engine_identity(self._config), part)[:16].hex()
