"""A rank's whole restore, checksums included, over a plain read or copy of as many bytes."""

import argparse
import os
import random
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import torch

from kvresume.bridge.messages import Load, Segment, Store, UseStore
from kvresume.connectors.transfers.budget import HostBudget
from kvresume.connectors.transfers.rank import RankTransfers
from kvresume.settings import Settings
from perf.copies import PAGE_BYTES, cache_of_8b_model
from perf.figures import alternate, ratio, require, seconds


def leave_page_cache(files):
    for path in files:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure(scratch, num_pages, rounds, *, tier, is_cold=False):
    layers, cache = cache_of_8b_model(2 * num_pages, "cpu")
    layers.view(torch.int64).random_()
    block_ids = random.Random(0).sample(range(2 * num_pages), 2 * num_pages)
    sources, targets = block_ids[:num_pages], block_ids[num_pages:]
    budget = HostBudget(2 * num_pages * PAGE_BYTES, [PAGE_BYTES])
    settings = Settings(store=str(scratch), host_mode="cache" if tier == "host" else "buffer")
    rank = RankTransfers(0, 1, {0: cache}, budget, time.monotonic, settings)

    def carry_out(*jobs):
        rank.start(jobs)
        for thread in rank.threads:
            thread.wait_until_idle(600)
        return rank.take_reports()[-1]

    (scratch / "pages").mkdir()
    stored = carry_out(UseStore("perf"), Store(0, bytes(16), [sources], None, 0))
    load = Load("", [Segment(bytes(16), 0, targets, [tuple(stored.pages[0])])])
    flat = layers[:, sources].view(torch.uint8).flatten().numpy()
    buffer = flat.copy()
    flat.tofile(scratch / "plain")

    def plain():
        if tier == "host":
            buffer[:] = flat
            return
        with (scratch / "plain").open("rb", buffering=0) as file:
            require(file.readinto(buffer) == len(buffer), "the plain read was short")

    def ours():
        require(getattr(carry_out(load), f"{tier}_bytes") == len(flat), f"not from the {tier}")

    def file_by_file():
        for path, page in zip(files, buffer.reshape(num_pages, -1), strict=True):
            with path.open("rb", buffering=0) as file:
                file.readinto(page)

    def timed(action):
        if is_cold:
            leave_page_cache([scratch / "plain", *files])
        started = time.process_time()
        return seconds(action), time.process_time() - started

    os.sync()
    files = sorted(scratch.glob("pages/*.data"))
    arms = [plain, ours] if tier == "host" else [plain, ours, file_by_file]
    (limit, limit_cpu), (own, own_cpu), *others = (
        zip(*results, strict=True)
        for results in alternate([partial(timed, arm) for arm in arms], rounds)
    )
    require(
        torch.equal(*(layers.view(torch.uint8)[:, i] for i in (sources, targets))), "wrong bytes"
    )
    rank.close()
    print(f"    {ratio(limit, own)} of its {len(flat) / statistics.median(limit) / 1e9:.1f} GB/s")
    print(f"    {ratio(own_cpu, limit_cpu)} times its CPU time")
    for other, _ in others:
        print(f"    {ratio(other, own)} of a plain read of the store's own files")


def main():
    parser = argparse.ArgumentParser(prog="python -m perf.restores", description=__doc__)
    parser.add_argument("--folder", help="on the disk to measure. Default: the temporary one")
    parser.add_argument("--pages", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    torch.set_num_threads(1)
    print("Restores with checksums, on a CPU")
    for name, case in {
        "from host memory, over one large copy": {"tier": "host"},
        "from the folder in the page cache, over a plain read": {"tier": "store"},
        "from the folder on the disk, over a plain read": {"tier": "store", "is_cold": True},
    }.items():
        with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
            print(f"  {name}")
            measure(Path(scratch), options.pages, options.rounds, **case)


if __name__ == "__main__":
    main()
