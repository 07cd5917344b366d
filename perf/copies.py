"""Pages to and from scattered KV blocks, over one large copy. It needs only torch."""

import argparse
import random
import statistics
from functools import partial

import torch

from kvresume.connectors.pages import Batch, GroupCache, mark_compute_stream, open_lane
from perf.figures import alternate, ratio, require, seconds

PAGE_BYTES, BATCH_PAGES = 2 * 2**20, 16


def cache_of_8b_model(num_blocks, device):
    """32 layers of 8 heads, with 16-token blocks."""
    layers = torch.zeros(32, num_blocks, 2, 16, 8, 128, dtype=torch.bfloat16, device=device)
    return layers, GroupCache(list(layers), num_blocks)


def main():
    parser = argparse.ArgumentParser(prog="python -m perf.copies", description=__doc__)
    parser.add_argument("--device", default="cuda:0" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--pages", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    device, num_pages = torch.device(options.device), options.pages
    on_gpu = device.type == "cuda"
    torch.set_num_threads(1)
    print(f"Copies on {torch.cuda.get_device_name(device) if on_gpu else 'one CPU thread'}")

    layers, cache = cache_of_8b_model(2 * num_pages, device)
    print("  all layers in one allocation")
    measure(cache, num_pages, options.rounds)
    print("  an allocation for each layer")
    measure(GroupCache([x.clone() for x in layers], 2 * num_pages), num_pages, options.rounds)


def measure(cache, num_pages, rounds):
    device, on_gpu = cache.device, cache.device.type == "cuda"
    host = torch.empty(num_pages, PAGE_BYTES, dtype=torch.uint8, pin_memory=on_gpu)
    host.view(torch.int64).random_()
    flat, original = torch.zeros_like(host, device=device), host.clone()
    block_ids, pages = random.Random(0).sample(range(2 * num_pages), num_pages), host.unbind()
    batches = [
        Batch(cache, block_ids[at : at + BATCH_PAGES], pages[at : at + BATCH_PAGES])
        for at in range(0, num_pages, BATCH_PAGES)
    ]
    lane = open_lane(device, BATCH_PAGES * PAGE_BYTES)

    def ours(copy):
        after = mark_compute_stream(device)
        for batch in batches:
            copy(batch, after)

    def large(target, source):
        if on_gpu:
            target.copy_(source, non_blocking=True)
            torch.cuda.synchronize(device)
        else:
            target.numpy()[:] = source.numpy()  # the C library's memcpy

    for direction, arms in {
        "host to blocks": (partial(large, flat, host), partial(ours, lane.load)),
        "blocks to host": (partial(large, host, flat), partial(ours, lane.save)),
    }.items():
        limit, own = alternate([partial(seconds, arm) for arm in arms], rounds)
        rate = host.nbytes / statistics.median(limit) / 1e9
        print(f"    {direction}: {ratio(limit, own)} of one large copy's {rate:.1f} GB/s")
    host.zero_()
    ours(lane.save)
    require(torch.equal(host, original), "the pages did not come back as they were")


if __name__ == "__main__":
    main()
