"""What ``host_memory: auto`` reads of a machine, what it plans, and what it then takes."""

import multiprocessing
import re
import resource
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from kvresume.connectors.host import claim, share
from kvresume.connectors.host.agreement import Agreement
from kvresume.connectors.host.buffer import HostBuffer
from kvresume.connectors.host.limits import HOST, MemoryLimit, memory_limits
from kvresume.connectors.host.share import Needs, Share, plan_share
from kvresume.settings import Settings
from tests.rig.machine import GIB, MIB

pytestmark = pytest.mark.any_release
CPU = torch.device("cpu")
H100 = Needs(pool_bytes=50 * GIB, minimum_bytes=12 * MIB, local_ranks=1, has_gpu=True)
V1, V2 = "sys/fs/cgroup/memory", "sys/fs/cgroup"
NODES = {"sys/devices/system/node/has_memory": "0-1"} | {
    f"sys/devices/system/node/node{node}/meminfo": "\n".join(
        f"Node {node} {name}:  {gib * 2**20} kB"
        for name, gib in {"MemTotal": 50, "MemFree": 4 + node, "Inactive(file)": 2}.items()
    )
    for node in (0, 1)
}
MACHINES = {
    "no cgroups": ({}, []),
    "v2, with /dev/shm, page cache and a driver's memory": (
        {
            "proc/self/cgroup": "0::/",
            f"{V2}/memory.max": 16 * GIB,
            f"{V2}/memory.high": "max",
            f"{V2}/memory.current": 15 * GIB,
            f"{V2}/memory.stat": f"anon {3 * GIB}\nfile {11 * GIB}\nshmem {2 * GIB}\n"
            f"active_file {4 * GIB}\ninactive_file {5 * GIB}",
        },
        [(16, 10)],
    ),
    "v2, throttled by an ancestor": (
        {"proc/self/cgroup": "0::/a:b/c", f"{V2}/a:b/memory.high": 8 * GIB},
        [(8, 8)],
    ),
    "v1, in a container that is told the host's path": (
        {
            "proc/self/cgroup": "5:cpu:/docker/1\n4:blkio,memory:/docker/1\n0::/",
            f"{V1}/memory.limit_in_bytes": 2**63 - 4096,
            f"{V1}/memory.usage_in_bytes": 7 * GIB,
            f"{V1}/memory.stat": f"hierarchical_memory_limit {8 * GIB}\ntotal_rss {GIB}\n"
            f"total_shmem {2 * GIB}\ntotal_inactive_file {4 * GIB}",
        },
        [(8, 5)],
    ),
    "v1, without a limit": (
        {"proc/self/cgroup": "4:memory:/", f"{V1}/memory.limit_in_bytes": 2**63 - 4096},
        [],
    ),
    "all nodes": (NODES | {"proc/self/status": "Mems_allowed_list:\t0-1"}, []),
    "a cpuset": (NODES | {"proc/self/status": "Mems_allowed_list:\t1"}, [(50, 7)]),
    "membind": (NODES | {"proc/self/numa_maps": "55d0c0 bind:0 file=/bin/python"}, [(50, 6)]),
}


@pytest.mark.parametrize("name", MACHINES)
def test_limits(machine, name):
    files, expected = MACHINES[name]
    machine.write(files)
    found = [(one.total_bytes / GIB, one.free_bytes / GIB) for one in memory_limits()]
    assert found == [(100, 90), *expected]


@pytest.mark.parametrize(
    ("settings", "needs", "gib"),
    [
        ({}, {"pool_bytes": 10 * GIB}, 40),
        ({}, {}, 128),
        ({}, {"num_peers": 7}, 16),
        ({"host_mode": "buffer"}, {}, 12.5),
        ({}, {"has_gpu": False}, 50),
        ({}, {"pool_bytes": MIB}, 96 / 1024),
    ],
)
def test_with_ample_memory_the_pool_decides(machine, settings, needs, gib):
    machine.host(4000 * GIB, 3900 * GIB)
    assert plan_share(Settings(**settings), replace(H100, **needs)) == Share(gib * GIB)


@pytest.mark.parametrize("at_once", [True, False])
def test_eight_containers_share_a_host_without_knowing_of_each_other(machine, at_once):
    machine.gpus(on_host=8, in_container=1)
    sizes = []
    for _ in range(8):
        machine.host(1000 * GIB, 850 * GIB - (0 if at_once else sum(sizes)))
        sizes.append(plan_share(Settings(), H100).size_bytes)
    assert 300 * GIB < sum(sizes) <= 400 * GIB
    assert min(sizes) > 0.6 * max(sizes)


@pytest.mark.parametrize(
    ("gpus", "needs", "gib"),
    [(1, {}, 32), (4, {}, 8), (1, {"local_ranks": 2}, 16), (1, {"later_bytes": 16 * GIB}, 24)],
)
def test_containers_limit_is_shared_by_its_own_gpus(machine, gpus, needs, gib):
    machine.host(2000 * GIB, 1900 * GIB)
    machine.cgroup(80 * GIB, 12 * GIB)
    machine.gpus(on_host=8, in_container=gpus)
    assert plan_share(Settings(), replace(H100, **needs)) == Share(gib * GIB, "this cgroup")


def test_ranks_that_start_together_get_one_figure_and_a_later_engine_its_own():
    name = uuid.uuid4().hex
    with ThreadPoolExecutor(8) as threads:
        ranks = list(threads.map(lambda number: Agreement(name, Share(number, HOST)), range(8)))
    assert len({rank.share for rank in ranks}) == 1
    for rank in ranks:
        rank.close()
    later = Agreement(name, Share(9))
    later.close()
    assert later.share == Share(9)


def status_bytes(name, process="self"):
    return (
        int(re.search(rf"{name}:\s*(\d+)", Path(f"/proc/{process}/status").read_text())[1]) * 1024
    )


def start_engine(new_buffer, all_ready, baselines, results):
    """On a host with 192 MiB to spare, less what the kernel has really given to these processes."""

    def resident_bytes(process):
        return status_bytes("RssAnon", process) + status_bytes("RssShmem", process)

    def limits():
        used_bytes = sum(resident_bytes(process) - before for process, before in processes)
        return [MemoryLimit(HOST, GIB, share.MIN_RESERVE_BYTES + 192 * MIB - used_bytes)]

    own = multiprocessing.current_process().pid
    baselines.append((own, resident_bytes(own)))
    all_ready.wait()
    processes = list(baselines)
    share.memory_limits, claim.STEP_BYTES = limits, 4 * MIB
    planned = plan_share(Settings(), replace(H100, minimum_bytes=MIB, has_gpu=False))
    all_ready.wait()
    buffer, taken = claim.claim(planned, MIB, new_buffer, CPU)
    all_ready.wait()
    results.append((planned.size_bytes, taken, len(buffer.bytes), limits()[0].free_bytes))
    all_ready.wait()


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("new_buffer", [HostBuffer, HostBuffer.shareable], ids=["own", "shared"])
def test_engines_that_plan_for_the_same_memory_stop_when_it_is_gone(new_buffer):
    forks = multiprocessing.get_context("fork")
    with forks.Manager() as manager:
        results = manager.list()
        arguments = new_buffer, forks.Barrier(4, timeout=60), manager.list(), results
        engines = [forks.Process(target=start_engine, args=arguments) for _ in range(4)]
        for engine in engines:
            engine.start()
        for engine in engines:
            engine.join()
        planned, taken, mapped, free = zip(*results, strict=True)
    assert sum(planned) > 350 * MIB
    assert 150 * MIB < sum(mapped) <= (192 + 4 * 4) * MIB
    assert [one.size_bytes for one in taken] == list(mapped)
    assert min(free) > share.MIN_RESERVE_BYTES - 32 * MIB


def test_mapping_that_the_kernel_refuses_is_made_smaller(machine):
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (status_bytes("VmSize") + 100 * MIB, before[1]))
    try:
        buffer, taken = claim.claim(Share(GIB), MIB, HostBuffer, CPU)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)
    assert (len(buffer.bytes), taken) == (64 * MIB, Share(64 * MIB, "this process"))
