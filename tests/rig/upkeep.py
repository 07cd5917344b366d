"""``kvresume store``, in the test's process."""

import json

from typer.testing import CliRunner

from kvresume.cli import app


def run_store(settings, *words):
    flags = ["--store", settings["store"]]
    if "pages" in settings:
        flags += ["--pages", json.dumps(settings["pages"])]
    untouched = dict.fromkeys(["CUDA_VISIBLE_DEVICES", "LMCACHE_LOG_LEVEL"])  # it sets these
    return CliRunner(env=untouched).invoke(app, ["store", *words, *flags], catch_exceptions=False)


def write_object(upkeep, identifier, data):
    item = upkeep._host.allocate(identifier, len(data), 0)
    item.data.numpy()[:] = list(data)
    upkeep._objects.delete([identifier])
    upkeep._objects.write([item])
