"""``GET /status``."""

from collections.abc import Callable
from typing import Any

from aiohttp import web

from kvresume.connectors.log import logger


class StatusServer:
    def __init__(self, report: Callable[[], dict[str, Any]]) -> None:
        async def status(_: web.Request) -> web.Response:
            return web.json_response(report())

        app = web.Application()
        app.router.add_get("/status", status)
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
        self.url: str | None = None

    async def start(self, host: str, port: int) -> None:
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
        address, port = self._runner.addresses[0][:2]
        self.url = f"http://{f'[{address}]' if ':' in address else address}:{port}/status"
        logger.info("status at %s", self.url)

    async def close(self) -> None:
        await self._runner.cleanup()
