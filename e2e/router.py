"""The real vllm-router on loopback, set up as in docs/routers.md."""

import json
import sys
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import zmq

from e2e.models import FULL
from kvresume.tools import launch

POLICY = ("--policy", "kv_aware", "--kv-aware-session-affinity-ttl-secs", "3600")


def _endpoint():
    return f"tcp://127.0.0.1:{launch.free_port()}"


@dataclass
class EventStream:
    from_engine: str = field(default_factory=_endpoint)
    to_router: str = field(default_factory=_endpoint)
    replay: str = field(default_factory=_endpoint)

    @property
    def engine_flags(self):
        endpoints = {"endpoint": self.from_engine, "replay_endpoint": self.replay}
        return ["--kv-events-config", json.dumps({"enable_kv_cache_events": True} | endpoints)]


@contextmanager
def event_stream():
    """vLLM can publish on a fixed TCP port only on all interfaces, so it connects to a relay."""
    stream, context = EventStream(), zmq.Context()
    inlet, outlet = context.socket(zmq.SUB), context.socket(zmq.PUB)
    inlet.subscribe("")
    inlet.bind(stream.from_engine)
    outlet.bind(stream.to_router)

    def relay():
        with inlet, outlet, suppress(zmq.ContextTerminated):
            zmq.proxy(inlet, outlet)

    outlet.linger = 0
    threading.Thread(target=relay).start()
    try:
        yield stream
    finally:
        context.term()


@contextmanager
def vllm_router(streams, log):
    """``streams`` is by engine's URL. Yields the router's URL."""
    port, block_tokens = launch.free_port(), FULL.flags[FULL.flags.index("--block-size") + 1]
    command = [sys.executable, "-m", "vllm_router.launch_router", *POLICY]
    command += ["--host", "127.0.0.1", "--port", str(port), "--worker-urls", *streams]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(launch.free_port())]
    command += ["--health-check-interval-secs", "5"]
    command += ["--kv-event-model", "tiny", "--kv-event-block-size", block_tokens]
    for url, stream in streams.items():
        command += ["--kv-event-source", f"{url}={stream.to_router}"]
        command += ["--kv-event-replay-source", f"{url}={stream.replay}"]
    url = f"http://127.0.0.1:{port}"
    with launch.server_process(command, f"{url}/readiness", log, {}):
        yield url
