"""The HTTP protocol of one connection."""

import asyncio
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from engine.server.protocol.limits import MAX_HEADER_BYTES
from engine.server.service import logger

_TOO_LONG = f"The headers are over {MAX_HEADER_BYTES:,} bytes."


class BoundedHeaders(HttpToolsProtocol):
    """Uvicorn bounds neither the size of a request's headers nor the time that they take."""

    seconds: float
    logs_failures: bool
    _timer: asyncio.TimerHandle | None = None
    _header_bytes = 0
    _too_long = False

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._await_headers()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._timer:
            self._header_bytes += len(data)
            if self._header_bytes > MAX_HEADER_BYTES and not self.transport.is_closing():
                self.send_400_response(_TOO_LONG)
        elif self.cycle and self.cycle.response_complete:
            # More of a request that was refused unread. Uvicorn has just stopped its idle timer.
            self.timeout_keep_alive_task = self.loop.call_later(self.seconds, self.transport.close)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._await_headers()

    def on_headers_complete(self) -> None:
        self._stop_waiting()
        size = len(self.url) + sum(len(name + value) for name, value in self.headers)
        if size > MAX_HEADER_BYTES:
            self._too_long = True
            raise ValueError  # The parser stops, and uvicorn answers 400.
        super().on_headers_complete()

    def send_400_response(self, msg: str) -> None:
        reason = _TOO_LONG if self._too_long else msg
        self._log(reason)
        super().send_400_response(reason)

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_waiting()
        super().connection_lost(exc)

    def _await_headers(self) -> None:
        self._stop_waiting()
        self._timer = self.loop.call_later(self.seconds, self._time_out)

    def _time_out(self) -> None:
        if self._header_bytes:  # A browser opens connections that it never uses.
            self._log(f"The headers took more than {self.seconds:g} seconds (--client-timeout).")
        self.transport.close()

    def _log(self, reason: str) -> None:
        """Of a request that never reaches the application."""
        if self.logs_failures:
            logger.info("A request could not be read. %s", reason)

    def _stop_waiting(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer, self._header_bytes = None, 0
