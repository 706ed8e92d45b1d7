"""An aiohttp server on a loopback port, in a thread of its own."""

import asyncio
import socket
import ssl
import threading
from collections.abc import Awaitable, Callable

from aiohttp import web


class Server:
    def __init__(
        self,
        handler: Callable[[web.BaseRequest], Awaitable[web.StreamResponse]],
        tls: ssl.SSLContext | None = None,
    ) -> None:
        listener = socket.create_server(("127.0.0.1", 0))
        self.port: int = listener.getsockname()[1]
        self._stopped = threading.Event()

        async def serve() -> None:
            runner = web.ServerRunner(web.Server(handler, access_log=None), shutdown_timeout=0.1)
            await runner.setup()
            await web.SockSite(runner, listener, ssl_context=tls).start()
            while not self._stopped.is_set():
                await asyncio.sleep(0.2)
            await runner.cleanup()

        threading.Thread(target=lambda: asyncio.run(serve()), daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()
