"""The copy path. It needs only torch, and the CUDA cases need a GPU."""

import pytest
import torch

from kvresume.connectors.pages import Batch, GroupCache, mark_compute_stream, open_lane

BLOCKS = 12
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_cuda)]
LAYOUTS = {
    "one allocation": lambda new: list(new(3, BLOCKS, 2, 4, 16)),
    "tokens before heads": lambda new: list(new(3, BLOCKS, 4, 2, 16).transpose(2, 3)),
    "blocks outermost": lambda new: list(new(BLOCKS, 3, 2, 4, 16).transpose(0, 1)),
    "heads outermost": lambda new: list(new(3, 2, BLOCKS, 4, 16).transpose(1, 2)),
    "kernel blocks": lambda new: list(new(3, 2 * BLOCKS, 2, 2, 16)),
    "separate and odd": lambda new: [new(BLOCKS, 2, 4, 16), new(BLOCKS, 1, 4, 3)],
}


def layers_of(layout, device):
    generator = torch.Generator().manual_seed(0)
    return LAYOUTS[layout](lambda *shape: torch.rand(shape, generator=generator).half().to(device))


def block(layers, block_id):
    return torch.cat([layer.unflatten(0, (BLOCKS, -1))[block_id].flatten() for layer in layers])


def host_pages(cache, count):
    pinned = cache.device.type == "cuda"
    return list(torch.zeros(count, cache.page_bytes, dtype=torch.uint8, pin_memory=pinned))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_pages_move_to_other_blocks_and_touch_no_more(layout, device):
    layers = layers_of(layout, device)
    expected = [block(layers, block_id) for block_id in range(BLOCKS)]
    cache = GroupCache(layers, BLOCKS)
    lane, pages = open_lane(cache.device, 3 * cache.page_bytes), host_pages(cache, 3)
    lane.save(Batch(cache, [7, 2, 11], pages), mark_compute_stream(cache.device))
    lane.load(Batch(cache, [0, 9, 4], pages), mark_compute_stream(cache.device))
    expected[0], expected[9], expected[4] = expected[7], expected[2], expected[11]
    assert all(torch.equal(block(layers, index), expected[index]) for index in range(BLOCKS))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_staged_direct_and_captured_pages_are_the_same_bytes(layout, device):
    """On a CPU this runs the gather and scatter that the CUDA lane uses."""
    layers = layers_of(layout, device)
    cache = GroupCache(layers, BLOCKS)
    pages = host_pages(cache, 3)
    cache.capture(5, pages[2])
    lane = open_lane(cache.device, 2 * cache.page_bytes)
    lane.save(Batch(cache, [1, 5], pages[:2]), mark_compute_stream(cache.device))
    staged = torch.zeros(2, cache.page_bytes, dtype=torch.uint8, device=device)
    cache.gather([1, 5], staged)
    assert torch.equal(staged.cpu(), torch.stack(pages[:2]))
    assert torch.equal(pages[2], pages[1])
    cache.scatter([3, 0], staged)
    assert torch.equal(block(layers, 0), block(layers, 5))
    assert torch.equal(block(layers, 3), block(layers, 1))


def test_layers_in_one_allocation_move_in_one_launch():
    cache = GroupCache(layers_of("tokens before heads", "cpu"), BLOCKS)
    ((run, _),) = cache.parts(host_pages(cache, 1)[0])
    assert run.dtype == torch.int64


@needs_cuda
class TestOrderAgainstTheComputeStream:
    @pytest.fixture
    def cache(self):
        self.layers = layers_of("one allocation", "cuda")
        return GroupCache(self.layers, BLOCKS)

    def write_late(self, value):
        torch.cuda._sleep(200_000_000)
        for layer in self.layers:
            layer.fill_(value)

    def test_save_sees_the_steps_writes(self, cache):
        lane, pages = open_lane(cache.device, cache.page_bytes), host_pages(cache, 1)
        self.write_late(1)
        lane.save(Batch(cache, [3], pages), mark_compute_stream(cache.device))
        assert bool((pages[0].view(torch.half) == 1).all())

    def test_load_comes_after_a_queued_zeroing(self, cache):
        lane, pages = open_lane(cache.device, cache.page_bytes), host_pages(cache, 1)
        pages[0].view(torch.half).fill_(2)
        self.write_late(0)
        lane.load(Batch(cache, [3], pages), mark_compute_stream(cache.device))
        assert bool((block(self.layers, 3) == 2).all())

    def test_capture_lies_between_two_steps(self, cache):
        (page,) = host_pages(cache, 1)
        self.write_late(1)
        cache.capture(3, page)
        for layer in self.layers:
            layer.fill_(2)
        mark_compute_stream(cache.device).synchronize()
        assert bool((page.view(torch.half) == 1).all())
