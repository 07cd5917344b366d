"""With ``direct_io``, a folder's pages bypass the page cache."""

import errno
import os
import subprocess
from types import SimpleNamespace

import pytest

from kvresume.connectors.disk import require_direct_io
from kvresume.settings import SettingsError, parse_settings
from tests.rig import layouts
from tests.rig.engine import tokens
from tests.rig.faults import raises


def is_cached(path):
    with path.open("rb", buffering=0) as file:
        try:
            return os.preadv(file.fileno(), [bytearray(1)], 0, os.RWF_NOWAIT) == 1
        except BlockingIOError:
            return False


@pytest.mark.parametrize("direct_io", [False, True])
def test_pages_come_back_and_are_cached_only_without_it(start, store, tmp_path, direct_io):
    system = subprocess.check_output(["stat", "-f", "-c", "%T", tmp_path], text=True).strip()
    if system not in ("ext2/ext3", "xfs"):  # the first is also its name for ext4
        pytest.skip("this file system may not tell what is cached")
    engine = start({"direct_io": direct_io, "host_mode": "buffer"})
    assert engine.cached(engine.turn(engine.stored_turn(tokens(70)))) == 73
    assert engine.status["tokens"]["store"] == 73
    assert {is_cached(file) for file in store.glob("pages/*.data")} == {not direct_io}


@pytest.mark.parametrize("direct_io", [False, True])
def test_engines_with_and_without_it_share_objects_of_odd_sizes(start, store, direct_io):
    writer = start({"direct_io": direct_io}, layers=layouts.ring, blocks=64)
    prompt = writer.stored_turn(tokens(70))
    assert any(file.stat().st_size % 4096 for file in store.glob("pages/*.data"))
    reader = start({"direct_io": not direct_io}, layers=layouts.ring, blocks=64)
    assert reader.cached(reader.turn(prompt)) == 73


def test_file_system_with_large_blocks_stops_start_up(start, monkeypatch):
    monkeypatch.setattr(os, "statvfs", lambda _: SimpleNamespace(f_bsize=2**17))
    with pytest.raises(SettingsError, match=r"direct_io=True.*blocks of 131072 bytes"):
        start({"direct_io": True})


def test_file_system_without_it_is_refused_but_a_full_one_is_not(tmp_path, monkeypatch):
    usual = os.open

    def refuse(path, flags, *arguments, **options):
        if flags & os.O_DIRECT:
            raise OSError(errno.EINVAL, "invalid")
        return usual(path, flags, *arguments, **options)

    monkeypatch.setattr(os, "statvfs", lambda _: SimpleNamespace(f_bsize=4096))
    with monkeypatch.context() as patch:
        patch.setattr(os, "open", raises(OSError(errno.ENOSPC, "full")))
        require_direct_io(tmp_path)
        patch.setattr(os, "open", refuse)
        with pytest.raises(SettingsError, match="has no O_DIRECT"):
            require_direct_io(tmp_path)


@pytest.mark.parametrize("store", ["memory", "redis://127.0.0.1"])
def test_it_needs_a_folder(store):
    with pytest.raises(SettingsError, match=r"direct_io=True.*not a folder"):
        parse_settings({"direct_io": True, "store": store})
