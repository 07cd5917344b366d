"""Copies whole pages between the KV cache and host memory. It needs torch and nothing else."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

Mark = torch.cuda.Event | None
"""A point in the compute stream. A CPU needs none: its step is over when the call returns."""


class GroupCache:
    """One cache group's tensors, addressed by block.

    A page is the group's layers one after another, each in the order of its bytes in memory.
    Backends arrange a block as they like, so a page is never cut by token.
    """

    def __init__(self, layers: Sequence[torch.Tensor], num_blocks: int) -> None:
        views = [_by_block(layer, num_blocks) for layer in layers]
        self.device = views[0].device
        self.page_bytes = sum(view[0].numel() for view in views)
        # Index kernels move one element per thread, so wide elements are much faster.
        self._word = torch.int64 if all(map(_is_word_aligned, views)) else torch.uint8
        self.runs = list(_merge_layers([view.view(self._word) for view in views]))

    def parts(self, pages: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Pair each run of layers with its share of ``pages``, whose last dimension is a page."""
        words, start = pages.view(self._word), 0
        for run in self.runs:
            end = start + math.prod(run.shape[1:])
            yield run, words[..., start:end].unflatten(-1, run.shape[1:])
            start = end

    def gather(self, block_ids: Sequence[int], pages: torch.Tensor) -> None:
        index = self._index(block_ids)
        for run, part in self.parts(pages):
            torch.index_select(run, 0, index, out=part)

    def scatter(self, block_ids: Sequence[int], pages: torch.Tensor) -> None:
        index = self._index(block_ids)
        for run, part in self.parts(pages):
            run.index_copy_(0, index, part)

    @torch.inference_mode()
    def capture(self, block_id: int, page: torch.Tensor) -> None:
        """Copy on the compute stream: after this step's writes and before the next one's."""
        for run, part in self.parts(page):
            part.copy_(run[block_id], non_blocking=True)

    def _index(self, block_ids: Sequence[int]) -> torch.Tensor:
        """A copy from unpinned memory would wait for all that is queued on the stream."""
        index = torch.tensor(block_ids, device="cpu", pin_memory=self.device.type == "cuda")
        return index.to(self.device, non_blocking=True)


def device_of(caches: Mapping[int, GroupCache]) -> torch.device:
    return next(iter(caches.values())).device


def mark_compute_stream(device: torch.device) -> Mark:
    """Call on the engine's thread, once the step's kernels are queued."""
    if device.type != "cuda":
        return None
    event = torch.cuda.Event(blocking=True)
    event.record(torch.cuda.current_stream(device))
    return event


@dataclass(frozen=True)
class Batch:
    cache: GroupCache
    block_ids: Sequence[int]
    pages: Sequence[torch.Tensor]
    """In host memory, one for each block."""


class CpuLane:
    """Copies straight between blocks and host pages.

    NumPy does that with memcpy, which torch's own loop doesn't match. It releases the GIL too.
    """

    def save(self, batch: Batch, after: Mark) -> None:
        for block, part in self._pairs(batch):
            part[...] = block

    def load(self, batch: Batch, after: Mark) -> None:
        for block, part in self._pairs(batch):
            block[...] = part

    def wait(self, mark: Mark) -> None:
        """There is nothing to wait for."""

    @staticmethod
    def _pairs(batch: Batch) -> Iterator[tuple[Any, Any]]:
        runs = [run.numpy() for run in batch.cache.runs]
        for block_id, page in zip(batch.block_ids, batch.pages, strict=True):
            rest = page.numpy().view(runs[0].dtype)
            for run in runs:
                block = run[block_id]
                yield block, rest[: block.size].reshape(block.shape)
                rest = rest[block.size :]


class CudaLane:
    """A stream and a staging buffer, for one thread. Calls return when the copy is complete.

    A page is scattered over the layers, so a kernel packs a batch into staging and each page
    then crosses the bus in one piece.
    """

    def __init__(self, device: torch.device, batch_bytes: int) -> None:
        self._stream = torch.cuda.Stream(device)
        with torch.cuda.stream(self._stream):
            self._staging = torch.empty(batch_bytes, dtype=torch.uint8, device=device)

    def save(self, batch: Batch, after: Mark) -> None:
        with self._ordered(batch, after) as staged:
            batch.cache.gather(batch.block_ids, staged)
            torch._foreach_copy_(list(batch.pages), staged.unbind(), non_blocking=True)

    def load(self, batch: Batch, after: Mark) -> None:
        with self._ordered(batch, after) as staged:
            torch._foreach_copy_(staged.unbind(), list(batch.pages), non_blocking=True)
            batch.cache.scatter(batch.block_ids, staged)

    def wait(self, mark: Mark) -> None:
        """Block until the compute stream has got to the mark."""
        assert mark is not None
        self._select_device()
        mark.synchronize()

    def _select_device(self) -> None:
        """A new thread starts on device 0, where any call would take memory for a context."""
        torch.cuda.set_device(self._staging.device)

    @contextmanager
    def _ordered(self, batch: Batch, after: Mark) -> Iterator[torch.Tensor]:
        assert after is not None
        self._select_device()
        shape = (len(batch.block_ids), batch.cache.page_bytes)
        with torch.inference_mode(), torch.cuda.stream(self._stream):
            self._stream.wait_event(after)
            try:
                yield self._staging[: math.prod(shape)].view(shape)
            finally:
                # Also after an error: the caller is about to give the blocks and pages back.
                self._stream.synchronize()


Lane = CpuLane | CudaLane


def open_lane(device: torch.device, batch_bytes: int) -> Lane:
    return CudaLane(device, batch_bytes) if device.type == "cuda" else CpuLane()


def _by_block(layer: torch.Tensor, num_blocks: int) -> torch.Tensor:
    view: torch.Tensor = layer.view(torch.uint8).unflatten(0, (num_blocks, -1))
    inner = sorted(range(1, view.dim()), key=view.stride, reverse=True)
    return view.permute(0, *inner)


def _is_word_aligned(view: torch.Tensor) -> bool:
    sizes = (view.storage_offset(), view.shape[-1], *view.stride()[:-1])
    return view.stride(-1) == 1 and all(size % 8 == 0 for size in sizes)


def _merge_layers(views: list[torch.Tensor]) -> Iterator[torch.Tensor]:
    """One view for all layers if they are evenly spaced in one allocation."""
    first = views[0]
    step = views[-1].storage_offset() - first.storage_offset()
    step //= max(len(views) - 1, 1)
    if step > 0 and all(
        view.untyped_storage().data_ptr() == first.untyped_storage().data_ptr()
        and (view.shape, view.stride()) == (first.shape, first.stride())
        and view.storage_offset() == first.storage_offset() + index * step
        for index, view in enumerate(views)
    ):
        size = (first.shape[0], len(views), *first.shape[1:])
        yield first.as_strided(size, (first.stride(0), step, *first.stride()[1:]))
    else:
        yield from views
