"""Running the server until a signal, then draining it."""

import asyncio
import contextlib
import gc
import resource
import signal
import socket
from collections.abc import Iterator

import uvicorn
import uvloop

from engine.server.app import Application
from engine.server.guards.connection import BoundedHeaders
from engine.server.listener import is_loopback, url_of
from engine.server.models.served import Models
from engine.server.service import logger
from engine.server.settings import ServerSettings


def run_server(models: Models, settings: ServerSettings, listener: socket.socket) -> None:
    with contextlib.suppress(ValueError, OSError):  # Each client takes a file descriptor.
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    gc.freeze()  # Or each full collection walks all of torch, and stalls every stream.
    uvloop.run(_Server(models, settings, listener).serve([listener]))


class _Server(uvicorn.Server):
    def __init__(self, models: Models, settings: ServerSettings, listener: socket.socket) -> None:
        class Protocol(BoundedHeaders):
            seconds = settings.client_timeout
            logs_failures = settings.enable_log_requests

        config = uvicorn.Config(
            Application(models, settings, is_loopback(listener)),
            http=Protocol,
            ws="none",
            lifespan="off",
            interface="asgi3",
            log_config=None,
            log_level="error",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            date_header=False,
            # Longer than clients and load balancers keep theirs, so that they close first.
            timeout_keep_alive=75,
            timeout_graceful_shutdown=int(settings.shutdown_timeout) + 3,
        )
        super().__init__(config)
        self._models = models
        self._settings = settings
        self._url = url_of(listener)
        self._signalled = asyncio.Event()

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, self._signalled.set)
        yield

    async def main_loop(self) -> None:
        """Uvicorn's own wakes ten times a second."""
        logger.info(
            "Ready. Chat at %s in a browser, or point an OpenAI client at %s/v1",
            self._url,
            self._url,
        )
        await self._signalled.wait()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        seconds = self._settings.shutdown_timeout
        logger.info("Stopping. Requests have %g s to finish; Ctrl-C ends them now.", seconds)
        self._signalled.clear()
        deadline = asyncio.create_task(self._end_requests_after(seconds))
        await super().shutdown(sockets)
        deadline.cancel()
        await self._models.stop()

    async def _end_requests_after(self, seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._signalled.wait(), seconds)
        await self._models.stop()  # Each of them gets a proper error.
        await asyncio.sleep(0.5)
        for connection in list(self.server_state.connections):
            connection.transport.abort()
