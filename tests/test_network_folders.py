"""A folder store on a network file system. Only the list of mounts and the boot id are made up."""

import os
import shutil

import pytest

from kvresume.connectors import disk
from kvresume.connectors.directory.sqlite import hosts
from kvresume.connectors.directory.sqlite.hosts import HostLease, OtherHostError
from tests.rig.engine import tokens
from tests.rig.faults import eventually, set_aside
from tests.rig.upkeep import run_store
from tests.test_doctor import problems, quick, run  # noqa: F401

pytestmark = pytest.mark.any_release


@pytest.fixture
def on_host(tmp_path, store, monkeypatch):
    """Mounts the store over NFS. It gives the call that moves this process to a host."""
    mounts, boot_id = tmp_path / "mounts", tmp_path / "boot_id"
    mounts.write_text(f"/dev/vda / ext4 rw 0 0\nfiler:/kv {store} nfs4 rw,vers=4.1 0 0\n")
    monkeypatch.setattr(disk, "MOUNTS", mounts)
    monkeypatch.setattr(hosts, "BOOT_ID", boot_id)
    store.mkdir()
    boot_id.write_text("first")
    return boot_id.write_text


def restored(engine, prompt):
    return engine.restored[engine.turn(prompt).request_id]


@pytest.mark.parametrize(
    ("path", "system"),
    [
        ("/mnt/my share/kv", "lustre"),
        ("/mnt/my share/local/kv", None),
        ("/mnt/my share2", None),
        ("/auto/kv", "nfs"),
        ("/bucket", "fuse.s3fs"),
        ("/container/kv", None),
    ],
)
def test_file_system_is_that_of_the_nearest_mount(tmp_path, monkeypatch, path, system):
    mounts = {"/": "ext4", r"/mnt/my\040share": "lustre", r"/mnt/my\040share/local": "xfs"}
    mounts |= {"/auto": "autofs", "/bucket": "fuse.s3fs", "/container": "fuse.fuse-overlayfs"}
    lines = [f"source {mount} {kind} rw 0 0" for mount, kind in [*mounts.items(), ("/auto", "nfs")]]
    (tmp_path / "mounts").write_text("\n".join(lines))
    monkeypatch.setattr(disk, "MOUNTS", tmp_path / "mounts")
    (tmp_path / "link").symlink_to(path)
    assert disk.network_system(tmp_path / "link") == system


def test_engines_of_one_host_share_it(on_host, start, store, log):
    prompt = start().stored_turn(tokens(70))
    assert restored(start(), prompt) == 73
    assert log.lines(f"{store} is on nfs4")
    assert log.warnings() == []
    start.close_all()
    assert list((store / "hosts").iterdir()) == []


def test_second_host_waits_until_the_first_has_left(on_host, start, log):
    first = start()
    prompt = first.stored_turn(tokens(70))
    on_host("second")
    second = start()
    assert restored(second, prompt) == 0
    assert "another host is using" in set_aside(second)["directory"]
    assert log.warnings("another host is using")
    assert restored(first, prompt) == 73
    first.close()
    eventually(lambda: second.step(seconds=1) or not set_aside(second))
    second.clear_gpu()
    assert restored(second, prompt) >= 73


@pytest.mark.usefixtures("quick")
def test_commands_name_the_file_system_and_the_other_host(on_host, start, store):
    start().turn(tokens(70))
    settings = {"store": str(store), "store_size": "1M"}
    (problem,) = problems(run(settings), "store")
    assert problem.startswith(f"warning: {store} is on nfs4")
    on_host("second")
    assert "another host is using" in problems(run(settings), "store")[1]
    assert "another host is using" in run_store(settings, "list").output


def test_lease_of_a_dead_host_ends_with_time_alone(on_host, store):
    """It is also all that a live host shows on a mount that keeps its locks to itself."""
    lease = HostLease(store)
    lease.close()
    lease.path.touch()
    (users_file := store / "hosts" / "notes").touch()
    on_host("second")
    with pytest.raises(OtherHostError):
        HostLease(store)
    for path in (lease.path, users_file):
        os.utime(path, (0, path.stat().st_mtime - hosts.STALE_SECONDS - 1))
    HostLease(store).close()
    assert list(users_file.parent.iterdir()) == [users_file]


def test_stalled_host_keeps_its_lease_by_its_lock(on_host, store, monkeypatch):
    monkeypatch.setattr(hosts, "RENEW_SECONDS", 3600)
    lease = HostLease(store)
    os.utime(lease.path, (0, 0))
    on_host("second")
    with pytest.raises(OtherHostError):
        HostLease(store)
    lease.close()


def test_lease_is_renewed(on_host, store, monkeypatch):
    monkeypatch.setattr(hosts, "RENEW_SECONDS", 0.01)
    lease = HostLease(store)
    os.utime(lease.path, (0, 0))
    eventually(lambda: lease.path.stat().st_mtime > 0)
    lease.close()


def test_hosts_that_start_together_never_both_get_it(on_host, store, monkeypatch):
    leases, create = [], os.open

    def after_the_other_host(*arguments):
        monkeypatch.setattr(os, "open", create)
        on_host("second")
        leases.append(HostLease(store))
        return create(*arguments)

    monkeypatch.setattr(os, "open", after_the_other_host)
    with pytest.raises(OtherHostError):
        HostLease(store)
    assert list((store / "hosts").iterdir()) == [leases[0].path]
    leases[0].close()


def test_deleted_lease_is_taken_again(on_host, start, store):
    engine = start()
    prompt = engine.stored_turn(tokens(70))
    shutil.rmtree(store / "hosts")
    assert restored(engine, prompt) == 73
    on_host("second")
    with pytest.raises(OtherHostError):
        HostLease(store)


def test_local_folder_has_no_leases(start, store):
    start().turn(tokens(70))
    assert not (store / "hosts").exists()
