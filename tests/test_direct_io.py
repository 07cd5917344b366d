"""With ``direct_io``, a folder's pages bypass the page cache."""

import errno
import os
from types import SimpleNamespace

import pytest

from kvresume.connectors.lmcache.direct import require_direct_io
from kvresume.doctor.store import _file_system
from kvresume.settings import SettingsError, parse_settings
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
    if _file_system(tmp_path) not in ("ext4", "xfs"):
        pytest.skip("this file system may not tell what is cached")
    engine = start({"direct_io": direct_io, "host_mode": "buffer"})
    assert engine.cached(engine.turn(engine.stored_turn(tokens(70)))) == 73
    assert engine.status["tokens"]["store"] == 73
    assert {is_cached(file) for file in store.glob("pages/*.data")} == {not direct_io}


def test_file_system_with_large_blocks_stops_start_up(start, monkeypatch):
    monkeypatch.setattr(os, "statvfs", lambda _: SimpleNamespace(f_bsize=2**17))
    with pytest.raises(SettingsError, match=r"direct_io=True.*blocks of 131072 bytes"):
        start({"direct_io": True})


def test_file_system_without_it_is_refused_but_a_full_one_is_not(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "statvfs", lambda _: SimpleNamespace(f_bsize=4096))
    with monkeypatch.context() as patch:
        patch.setattr(os, "open", raises(OSError(errno.ENOSPC, "full")))
        require_direct_io(tmp_path)
        patch.setattr(os, "open", raises(OSError(errno.EINVAL, "invalid")))
        with pytest.raises(SettingsError, match="has no O_DIRECT"):
            require_direct_io(tmp_path)


@pytest.mark.parametrize("store", ["memory", "redis://127.0.0.1"])
def test_it_needs_a_folder(store):
    with pytest.raises(SettingsError, match=r"direct_io=True.*not a folder"):
        parse_settings({"direct_io": True, "store": store})
