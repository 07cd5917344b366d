"""A store in a folder fits its size and its disk. tests/test_crashes.py fills real disks."""

import errno
import os
import resource
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest

from kvresume.bridge.accounting import SaveOutcome
from kvresume.connectors.directory.sqlite import capacity
from kvresume.connectors.disk import quota_left_bytes
from kvresume.connectors.vllm.startup import prepare_folder
from kvresume.settings import parse_settings
from tests.rig.engine import tokens
from tests.rig.faults import raises, set_aside
from tests.rig.folders import MIB, PAGE_BYTES, Disk, FileUser, page_files, talk
from tests.rig.upkeep import run_store

pytestmark = pytest.mark.any_release


def stored_mib(store):
    return len(page_files(store)) * PAGE_BYTES / MIB


def test_it_evicts_to_fit_a_small_disk_and_leaves_it_room(store, monkeypatch, log):
    disk = Disk(monkeypatch, store, 8 * MIB)
    with closing(FileUser(store, store_size="1GiB")) as user:
        for seed in range(40):
            user.fill([seed])
            assert disk.free_bytes > 0.4 * MIB
        assert (user.has(0), user.has(39)) == (False, True)
        assert 6 < stored_mib(store) < user.directory.capacity_bytes / MIB < 7.5
        assert 6 * 16 < user.directory.capacity_blocks < 7 * 16
    assert len(log.warnings()) == len(log.warnings("disk is short of space")) == 1


def test_auto_takes_half_of_a_small_disk_and_follows_it_without_shrinking(store, monkeypatch, log):
    disk = Disk(monkeypatch, store, 16 * MIB)
    with closing(FileUser(store)) as user:
        user.fill(range(40))
        assert 7 < stored_mib(store) < user.directory.capacity_bytes / MIB <= 8
        before_mib, disk.others_bytes = stored_mib(store), 6 * MIB
        user.keep_up()
        user.fill(range(40, 60))
        assert (stored_mib(store), user.has(59)) == (before_mib, True)
        disk.others_bytes = -8 * MIB
        user.fill(range(60, 80))
        assert 10.5 < stored_mib(store) < 12
    assert log.warnings() == []


@pytest.mark.parametrize("size", ["auto", "1GiB"])
def test_idle_engine_gives_way_to_others_and_takes_the_room_back(store, monkeypatch, size):
    disk = Disk(monkeypatch, store, (16 if size == "auto" else 8) * MIB)
    with closing(FileUser(store, store_size=size)) as user:
        user.fill(range(20))
        disk.fill()
        user.keep_up()
        assert disk.free_bytes > 0.4 * MIB
        assert (4 < stored_mib(store) < 5, user.has(0), user.has(19)) == (True, False, True)
        while page_files(store):
            disk.fill()
            user.keep_up()
        assert user.save(talk(20, pages=16)) is SaveOutcome.STORE_FULL
        disk.others_bytes = 0
        assert user.save(talk(20, pages=80)) is True


def test_it_evicts_to_fit_the_disks_inodes(store, monkeypatch, log):
    disk = Disk(monkeypatch, store, 1024 * MIB, num_inodes=100)
    with closing(FileUser(store, store_size="1GiB")) as user:
        for seed in range(40):
            user.fill([seed])
            assert disk.free_inodes > 4
    assert disk.free_inodes < 40
    assert log.warnings("disk is short of inodes")


def test_it_evicts_to_fit_a_quota_that_the_disk_does_not_report(store, monkeypatch, log):
    disk = Disk(monkeypatch, store, 4096 * MIB)
    with closing(FileUser(store)) as user:
        user.fill(range(20))
        fail_write = partial(user.pages._failed, f"{user.directory.tree._owner}.0")
        fail_write(os.strerror(errno.ENOSPC))  # a shortage that has passed
        user.keep_up()
        assert (stored_mib(store), log.warnings()) == (5, [])
        user.directory.tree._files.empty_journal()  # or its room would do for the rest
        disk.quota_bytes = disk.store_bytes
        fail_write(os.strerror(errno.EDQUOT))
        user.keep_up()
        user.fill(range(20, 30))
        assert 4 * MIB < disk.store_bytes < disk.quota_bytes
        assert log.warnings("disk is short of quota")


def test_disk_that_others_fill_during_a_trial_is_not_taken_for_a_quota(store, monkeypatch):
    disk = Disk(monkeypatch, store, 64 * MIB)
    store.mkdir()
    allocate = os.posix_fallocate
    monkeypatch.setattr(os, "posix_fallocate", lambda *given: (disk.fill(), allocate(*given)))
    assert quota_left_bytes(store) is None
    assert disk.free_bytes == 0


def test_engine_names_the_cause_of_a_failed_write_and_its_true_capacity(start, store, monkeypatch):
    Disk(monkeypatch, store, 100 * MIB)
    engine = start({"store_size": "1GiB"}, blocks=200, max_model_len=2048)
    assert 85 * MIB < engine.status["store"]["capacity_bytes"] < 95 * MIB
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    engine.step()
    engine.gate(engine.transfers().store._prober, "_probe_writes")
    write = engine.transfers().saver.store.write

    def write_too_much(items):
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**19, limits[1]))
        try:
            write(items)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    engine.transfers().saver.store.write = write_too_much
    engine.turn(tokens(1100), reply=1)
    assert os.strerror(errno.EFBIG) in set_aside(engine)["writes"]


@pytest.fixture
def full_disk(store, monkeypatch):
    """With a store of 5 MiB, whose engine has stopped."""
    with closing(FileUser(store)) as user:
        user.fill(range(20))
    disk = Disk(monkeypatch, store, 8 * MIB)
    disk.fill()
    return disk


def test_engine_starts_on_a_disk_with_no_byte_free(store, full_disk):
    with closing(FileUser(store)) as user:
        user.fill([20])
        assert [user.has(seed) for seed in (0, 19, 20)] == [False, True, True]
        assert set(user.pages.object_ids()) == user.directory.tree.wanted_ids()


def test_engine_clears_a_full_disk_of_pages_that_have_no_directory(store, full_disk):
    (store / "directory.sqlite").unlink()
    full_disk.fill()
    with closing(FileUser(store)) as user:
        user.fill([20])
        assert len(page_files(store)) == 4


def test_store_on_a_full_disk_can_be_listed_and_emptied(store, full_disk):
    settings = {"store": str(store)}
    assert "conversations: 20," in run_store(settings, "list").stdout
    assert stored_mib(store) == 5
    assert "deleted: 20 " in run_store(settings, "delete", "--all").stdout
    assert page_files(store) == set()


def test_store_can_be_emptied_though_that_frees_too_little_for_sqlite(store, monkeypatch):
    with closing(FileUser(store)) as user:
        user.fill(range(2))
    Disk(monkeypatch, store, 8 * MIB).others_bytes = 8 * MIB
    run_store({"store": str(store)}, "delete", "--all")
    assert "conversations: 0," in run_store({"store": str(store)}, "list").stdout
    assert page_files(store) == set()


def test_making_room_for_sqlite_spares_what_a_request_uses(store, monkeypatch):
    with closing(FileUser(store)) as reader:
        reader.save(talk(0)[:8])
        reader.fill([0])
        reader.look_up([*talk(0), 0])
        used = page_files(store)
        reader.fill(range(1, 4))
        assert reader.directory.tree._rescue.free_some(reader.directory.tree._db, None)
        assert len(page_files(store) - used) == 4
        assert used <= page_files(store)


def test_disk_too_full_for_the_folder_does_not_stop_start_up(store, monkeypatch):
    monkeypatch.setattr(Path, "mkdir", raises(OSError(errno.ENOSPC, "full")))
    prepare_folder(parse_settings({"store": str(store), "direct_io": True}))


@pytest.fixture
def small_default(monkeypatch):
    """2 MiB."""
    monkeypatch.setattr(capacity, "DEFAULT_STORE_BYTES", 2 * MIB)


def test_default_follows_the_size_that_another_engine_was_given(store, small_default, log):
    with closing(FileUser(store)) as default:
        default.fill(range(12))
        assert stored_mib(store) < 2
        with closing(FileUser(store, store_size="8MiB")) as given:
            given.fill(range(12, 20))
            run_store({"store": str(store)}, "collect")
            default.fill(range(20, 50))
            assert default.directory.capacity_bytes == 8 * MIB
    with closing(FileUser(store)) as later:
        assert later.directory.capacity_bytes == 8 * MIB
    assert 7 < stored_mib(store) < 8
    assert log.warnings() == []


@pytest.mark.parametrize("has_record", [False, True])
def test_default_never_shrinks_a_store(store, small_default, log, has_record):
    with closing(FileUser(store, store_size="8MiB")) as given:
        db = given.directory.tree._db
        given.fill(range(16))
        if has_record:  # of another engine, which has left
            db.execute(f"UPDATE given_size SET bytes = {MIB}")
        else:
            db.executescript("DROP TABLE IF EXISTS given_size; DROP INDEX IF EXISTS unpublished")
        with closing(FileUser(store)) as default:
            assert stored_mib(store) == 4
            given.fill(range(16, 24))
            for seed in range(24, 60):
                default.save(talk(seed, pages=1 + seed % 5))
                default.keep_up()
            assert 5.75 < stored_mib(store) <= 6
            assert default.directory.used_bytes < default.directory.capacity_bytes < 7 * MIB
    assert log.warnings() == []


def test_smaller_size_says_what_it_is_about_to_evict(store, log):
    with closing(FileUser(store)) as first:
        first.fill(range(16))
        with closing(FileUser(store, store_size="2MiB")):
            (warning,) = log.warnings()
            assert "store_size is 2.0 MiB" in warning
            assert "holds 4.1 MiB: evicting 2.4 MiB" in warning
            assert stored_mib(store) < 2
    with closing(FileUser(store, store_size="2MiB")) as small:
        small.fill(range(16, 24))
        assert len(log.warnings()) == 1
        with closing(FileUser(store, store_size="8MiB")) as large:
            large.fill(range(24, 40))
        small.fill([40])
        assert len(log.warnings("evicting")) == 2
        assert small.directory.used_bytes < capacity.room_bytes(2 * MIB) + 2**13
