"""The routes of the status port, and who may use them."""

import asyncio
import base64
import hashlib
import hmac
import ipaddress
import os
import re
import socket
import threading
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import asdict
from importlib import resources
from typing import Any

from aiohttp import web

from kvresume.bridge.accounting import Counters
from kvresume.bridge.explain.comparison import LATE_TEXT_ADVICE
from kvresume.bridge.explain.history import MAX_LISTED, MAX_RECORDS, History
from kvresume.bridge.reasons import ADVICE
from kvresume.connectors.log import logger
from kvresume.settings import TOKEN_VARIABLE, bad_setting

START_SECONDS = 60.0
SAMPLE_SECONDS = 2.0
MAX_SAMPLES = 900
_PAGE_FILES = {
    "style": ["page.css"],
    "script": ["text.js", "dom.js", "overview.js", "details.js", "main.js"],
}
Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


def status_token(host: str) -> str | None:
    """The bearer token. It comes only from the environment, since vLLM logs its settings."""
    token = os.environ.get(TOKEN_VARIABLE)
    with suppress(OSError, UnicodeError):  # a name that can't be resolved can't be listened on
        if not (token or all(_is_loopback(str(x[4][0])) for x in socket.getaddrinfo(host, None))):
            accepted = f"a loopback address, unless {TOKEN_VARIABLE} is set in the environment"
            raise bad_setting("status_host", host, accepted)
    return token or None


class Trend:
    """Tokens by source in each interval of the last half hour."""

    def __init__(self, counters: Counters) -> None:
        self._counters = counters
        self._totals = self._read()
        self._samples: deque[dict[str, int]] = deque(maxlen=MAX_SAMPLES)

    def sample(self) -> None:
        before, self._totals = self._totals, self._read()
        self._samples.append({name: total - before[name] for name, total in self._totals.items()})

    def report(self) -> dict[str, object]:
        series = {name: [sample[name] for sample in self._samples] for name in self._totals}
        return {"sample_seconds": SAMPLE_SECONDS, "tokens": series}

    def _read(self) -> dict[str, int]:
        counters = self._counters
        return asdict(counters.tokens) | {
            "recomputed": sum(counters.recomputed.values()),
            "generated": counters.generated_tokens,
        }


class StatusServer:
    """It has a thread of its own, from ``start`` to ``close``."""

    def __init__(
        self,
        report: Callable[[], dict[str, Any]],
        catch_up: Callable[[], None],
        counters: Counters,
        history: History,
        clock: Callable[[], float],
    ) -> None:
        """``catch_up`` returns once the history and the counters have all that has happened."""
        self._report, self._catch_up = report, catch_up
        self._history = history
        self._clock = clock
        self._trend = Trend(counters)
        self._token: str | None = None
        self._names = {"localhost"}
        self._sampler: asyncio.Task[None] | None = None
        self._thread: threading.Thread | None = None
        app = web.Application(middlewares=[self._guard])
        app.router.add_get("/", _page)
        app.router.add_get("/status", self._status)
        app.router.add_get("/live", self._live)
        app.router.add_get("/explain", self._explain)
        app.router.add_get("/requests", self._requests)
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
        self.url: str | None = None

    def start(self, host: str, port: int, token: str | None) -> None:
        self._token = token
        self._names.add(host.lower())
        self._loop = loop = asyncio.new_event_loop()
        self._thread = threading.Thread(
            target=loop.run_forever, name="kvresume-status", daemon=True
        )
        self._thread.start()
        asyncio.run_coroutine_threadsafe(self._listen(host, port), loop).result(START_SECONDS)

    def close(self) -> None:
        thread, self._thread = self._thread, None
        if thread:
            asyncio.run_coroutine_threadsafe(self._stop(), self._loop).result(START_SECONDS)
            self._loop.call_soon_threadsafe(self._loop.stop)
            thread.join()
            self._loop.close()

    async def _listen(self, host: str, port: int) -> None:
        await self._runner.setup()
        try:
            await web.TCPSite(self._runner, host, port).start()
        except (OSError, OverflowError, ValueError) as error:
            logger.warning(
                "no status server: can't listen on %s port %d (%s). Change status_port or "
                "status_host to get one",
                host,
                port,
                error,
            )
            return
        self._sampler = asyncio.create_task(self._sample())
        address, port = self._runner.addresses[0][:2]
        self.url = f"http://{f'[{address}]' if ':' in address else address}:{port}"
        logger.info("live page at %s", self.url)

    async def _stop(self) -> None:
        if self._sampler:
            self._sampler.cancel()
        await self._runner.cleanup()

    async def _sample(self) -> None:
        while True:
            await asyncio.sleep(SAMPLE_SECONDS)
            self._trend.sample()

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if self._token is None:
            # Any web site could otherwise point its own name at this port and read it.
            name = re.sub(r":\d+$", "", request.host).strip("[]").lower()
            if not (name in self._names or _is_loopback(name)):
                raise web.HTTPForbidden(text=f"set {TOKEN_VARIABLE} to serve other host names")
        elif request.path != "/":  # the page has no data, and asks for the token
            given = request.headers.get("Authorization", "")
            if not hmac.compare_digest(os.fsencode(given), os.fsencode(f"Bearer {self._token}")):
                text = f"this needs the engine's {TOKEN_VARIABLE} as a bearer token"
                raise web.HTTPUnauthorized(text=text, headers={"WWW-Authenticate": "Bearer"})
        self._catch_up()
        response = await handler(request)
        response.headers.update({"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"})
        return response

    async def _status(self, _: web.Request) -> web.Response:
        return web.json_response(self._report())

    async def _live(self, _: web.Request) -> web.Response:
        extras = {
            "trend": self._trend.report(),
            "advice": ADVICE,
            "late_text_advice": LATE_TEXT_ADVICE,
        }
        return web.json_response(self._report() | self._history.latest(self._clock()) | extras)

    async def _explain(self, request: web.Request) -> web.Response:
        if found := self._history.explain(request.query.get("id", ""), self._clock()):
            return web.json_response(found)
        raise web.HTTPNotFound(
            text=f"none of this engine's last {MAX_RECORDS} requests has that id or name"
        )

    async def _requests(self, request: web.Request) -> web.Response:
        query, now = request.query, self._clock()
        limit = query.get("limit", str(MAX_LISTED))
        if not re.fullmatch(r"[0-9]{1,9}", limit):
            raise web.HTTPBadRequest(text="limit must be a whole number")
        if "reason" in query and query["reason"] not in ADVICE:
            raise web.HTTPBadRequest(text=f"reason must be one of {', '.join(ADVICE)}")
        found = self._history.find(
            conversation=query.get("conversation", ""),
            reason=query.get("reason", ""),
            text=query.get("text", ""),
        )
        briefs = [record.brief(now) for record in found[::-1][: int(limit)]]
        num_kept = len(self._history.records)
        return web.json_response({"total": len(found), "of_last": num_kept, "requests": briefs})


async def _page(_: web.Request) -> web.Response:
    files = resources.files(__package__) / "page"
    html = (files / "page.html").read_text("utf-8")
    policy = "default-src 'none'; connect-src 'self'"
    for tag, names in _PAGE_FILES.items():
        text = "\n".join((files / name).read_text("utf-8") for name in names)
        html = html.replace(f"<{tag}></{tag}>", f"<{tag}>{text}</{tag}>")
        digest = base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
        policy += f"; {tag}-src 'sha256-{digest}'"
    headers = {"Content-Security-Policy": f"{policy}; img-src data:; form-action 'none'"}
    return web.Response(text=html, content_type="text/html", headers=headers)


def _is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return False
