"""Running the server until a signal or a new server tells it to stop, and stopping without losing a request."""

import asyncio
import signal
import socket
import warnings

import uvicorn
from starlette.types import ASGIApp

from haltwise.inference.errors import HaltwiseWarning
from haltwise.inference.progress import log
from haltwise.server.connection import Connection
from haltwise.server.port import Port


def run(app: ASGIApp, name: str, host: str, port: int, takes_over: bool) -> None:
    """Serve `app` until SIGTERM, Ctrl-C or a server that takes over, and then finish the requests that were let in."""
    opened = Port.open(host, port, takes_over)
    # This comes with every batch, and with other numbers each time.
    warnings.filterwarnings("ignore", ".*are not finite", HaltwiseWarning)
    config = uvicorn.Config(
        app,
        log_level="warning",
        access_log=False,
        server_header=False,
        proxy_headers=False,
        http=Connection,
        ws="none",
    )
    server = Server(config, opened)
    for stop in (signal.SIGTERM, signal.SIGINT):  # uvicorn raises the signal again once it is done.
        signal.signal(stop, server.handle_exit)
    log.info("Serving %s on http://%s:%d", name, f"[{host}]" if ":" in host else host, opened.listener.getsockname()[1])
    server.run([opened.listener])


class Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, port: Port) -> None:
        super().__init__(config)
        self.port = port

    async def main_loop(self) -> None:
        self.port.announce()
        if self.port.control is None:
            return await super().main_loop()
        with self.port.control:
            handing_over = asyncio.create_task(self._hand_over())
            await super().main_loop()
            handing_over.cancel()
            await asyncio.wait([handing_over])
        return None

    async def _hand_over(self) -> None:
        await self.port.handed_over()
        log.info("A new server has taken over the port. This one finishes its requests, and stops.")
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        for server in self.servers:
            server.close()
        # A connection that has just been accepted is not yet known to uvicorn, and would never be told to end.
        await asyncio.sleep(0.01)
        await super().shutdown(sockets)
