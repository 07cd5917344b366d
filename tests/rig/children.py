"""Engines in processes of their own, to be killed or given disks of their own."""

import ctypes
import itertools
import logging
import multiprocessing
import os
import subprocess
import sys
import time
import uuid
import warnings
from contextlib import closing
from pathlib import Path

from kvresume.connectors.directory.redis import tree
from kvresume.connectors.vllm import scheduler_side, worker_side  # noqa: F401  for the fork server
from tests.rig.engine import Engine, tokens
from tests.rig.faults import eventually, set_aside
from tests.rig.upkeep import run_store

forks = multiprocessing.get_context("forkserver")
forks.set_forkserver_preload([__name__])
_NEW_USER_AND_MOUNTS = 0x10000000 | 0x00020000
NO_MOUNTS = 77
DEFAULTS = {"host_memory": "16MiB", "status_port": "off", "host_mode": "buffer"}


def save_for_ever(model, settings, seed, is_saving):
    """Conversations of three turns."""
    tree.LIFE_SECONDS = 0.001
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    engine = Engine(model, DEFAULTS | settings, blocks=64, ranks=2)
    for number in itertools.count(seed):
        for length in (40, 110, 200):
            request = engine.add(tokens(length, number), reply=2)
            while not request.is_finished():
                engine.step(settle=False)
                time.sleep(0.001)
        if engine.status["saves"]["published"]:
            is_saving.set()


def on_small_disk(scenario, model, disk):
    """The disk is mounted in a namespace of this process's own."""
    user, group = os.getuid(), os.getgid()
    if ctypes.CDLL(None).unshare(_NEW_USER_AND_MOUNTS):
        sys.exit(NO_MOUNTS)
    for name, text in (
        ("setgroups", "deny"),
        ("uid_map", f"0 {user} 1"),
        ("gid_map", f"0 {group} 1"),
    ):
        Path("/proc/self", name).write_text(text)
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "disk", disk], check=True)
    scenario(model, disk)


def resumes(engine, seed):
    return engine.cached(engine.turn(engine.stored_turn(tokens(200, seed)))) == 203


def engine_on(disk, model):
    return Engine(model, DEFAULTS | {"store": str(disk / "store"), "store_size": "1G"}, blocks=64)


def fill(disk, spare_bytes=0):
    """Returns the file that fills it."""
    space, filler = os.statvfs(disk), disk / f"filler-{uuid.uuid4()}"
    filler.write_bytes(bytes(space.f_bavail * space.f_frsize - spare_bytes))
    return filler


def resumes_soon(engine, seeds):
    return eventually(lambda: not set_aside(engine) and resumes(engine, next(seeds)))


def fill_the_disk(model, disk, spare_bytes):
    engine, seeds = engine_on(disk, model), itertools.count()
    assert all(resumes(engine, next(seeds)) for _ in range(30))  # more than the disk holds
    assert os.statvfs(disk).f_bavail * 4096 > 2**18
    for _ in range(2):
        filler = fill(disk, spare_bytes)
        resumes_soon(engine, seeds)
    capacity_bytes = engine.status["store"]["capacity_bytes"]
    filler.unlink()
    assert resumes(engine, next(seeds))
    assert capacity_bytes <= engine.status["store"]["capacity_bytes"] < 2**23
    engine.drain()
    assert len(list(disk.glob("store/pages/*.data"))) == len(engine.directory.tree.wanted_ids())
    engine.close()


def stop_on_a_full_disk(model, disk):
    settings, seeds = {"store": str(disk / "store")}, itertools.count()
    with closing(engine_on(disk, model)) as engine:
        for _ in range(20):
            engine.turn(tokens(200, next(seeds)))
    fill(disk)
    assert "conversations: 20," in run_store(settings, "list").stdout
    with closing(engine_on(disk, model)) as engine:
        assert resumes(engine, next(seeds))
    fill(disk)
    assert run_store(settings, "delete", "--all").exit_code == 0
    assert "conversations: 0," in run_store(settings, "list").stdout
    assert list(disk.glob("store/pages/*.data")) == []


def start_on_a_read_only_disk(model, disk):
    (disk / "store").mkdir()
    subprocess.run(["mount", "-o", "remount,bind,ro", disk], check=True)
    engine = engine_on(disk, model)
    assert not resumes(engine, 1)
    assert "Read-only" in set_aside(engine)["directory"]
    subprocess.run(["mount", "-o", "remount,bind,rw", disk], check=True)
    eventually(lambda: not set_aside(engine))
    assert resumes(engine, 2)
    engine.close()
