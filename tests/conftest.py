"""vLLM is imported inside fixtures only: test_pages.py must run where there is just torch."""

import logging
import os
import threading
import uuid
from contextlib import ExitStack

import pytest


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def model(tmp_path):
    from tests.rig.config import write_model

    return write_model(tmp_path / "model")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    from tests.rig.machine import Machine

    monkeypatch.setattr("kvresume.connectors.host.limits.ROOT", tmp_path / "root")
    return Machine(tmp_path / "root")


@pytest.fixture
def redis(tmp_path, start):
    from tests.rig.servers import Redis

    with Redis(tmp_path / "redis") as server:
        yield server
        start.close_all()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """A Redis for all of a file's tests. ``url`` gives each a store of its own there."""
    from tests.rig.servers import Redis

    with Redis(tmp_path_factory.mktemp("server")) as server:
        yield server


@pytest.fixture
def url(server):
    return f"{server.url}?name={uuid.uuid4().hex}"


@pytest.fixture(params=["folder", "redis"])
def shared(request, store):
    """The settings of a store that engines can share."""
    is_folder = request.param == "folder"
    return {"store": str(store) if is_folder else request.getfixturevalue("redis").url}


@pytest.fixture
def start(model, store, tmp_path, monkeypatch):
    """Starts engines, and checks at the end that each has released everything."""
    from tests.rig.engine import Engine

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    with ExitStack() as engines:

        def start(settings=None, model=model, kind=Engine, **options):
            defaults = {"store": str(store), "host_memory": "16MiB", "status_port": "off"}
            engine = kind(model, defaults | (settings or {}), **options)
            engines.callback(engine.close)
            return engine

        start.close_all = engines.close
        environment = dict(os.environ)  # making a config sets variables for the workers
        yield start
        os.environ.clear()
        os.environ.update(environment)


class Log(logging.Handler):
    def __init__(self):
        super().__init__()
        self.records = []

    def emit(self, record):
        self.records.append(record)

    def lines(self, text="", level=logging.INFO):
        messages = [record.getMessage() for record in self.records if record.levelno >= level]
        return [message for message in messages if text in message]

    def warnings(self, text=""):
        return self.lines(text, logging.WARNING)


@pytest.fixture(autouse=True)
def earlier_threads():
    """Earlier tests' engines may still be shutting down. Autouse, to come before this test's."""
    web_workers = {one for one in threading.enumerate() if one.name.startswith("AnyIO")}  # reused
    return set(threading.enumerate()) - web_workers - {threading.current_thread()}


@pytest.fixture
def log(monkeypatch, earlier_threads):
    """Our log lines. vLLM's logging set-up removes handlers, so this replaces ``handle``."""
    from kvresume.connectors.log import logger

    handler, handle = Log(), logger.handle

    def record_too(record):
        handle(record)
        if threading.current_thread() not in earlier_threads:
            handler.emit(record)

    monkeypatch.setattr(logger, "handle", record_too)
    return handler


@pytest.fixture
def tight(start, monkeypatch):
    """Starts engines with 1 MiB of host memory, in which each page is an object."""
    monkeypatch.setattr("kvresume.connectors.transfers.budget.OBJECT_BYTES", 1)

    def tight(settings=None, **options):
        options = {"blocks": 64, "max_model_len": 1024} | options
        return start({"host_memory": "1MiB"} | (settings or {}), **options)

    return tight
