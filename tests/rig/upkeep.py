"""``kvresume store``, in the test's process."""

import json
import os

from typer.testing import CliRunner

from kvresume.cli import app

RESTORED = {name: os.environ.get(name) for name in ("CUDA_VISIBLE_DEVICES", "LMCACHE_LOG_LEVEL")}
"""Commands set these, and the CUDA tests may run later in this process."""


def run_store(settings, *words):
    flags = ["--store", settings["store"]]
    if "pages" in settings:
        flags += ["--pages", json.dumps(settings["pages"])]
    return CliRunner(env=RESTORED).invoke(app, ["store", *words, *flags], catch_exceptions=False)


def write_object(upkeep, identifier, data):
    item = upkeep._host.allocate(identifier, len(data), 0)
    item.data[:] = list(data)
    upkeep._objects.delete([identifier])
    upkeep._objects.write([item])
