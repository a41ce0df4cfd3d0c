"""The HTTP protocol of one connection."""

import asyncio
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from engine.server.protocol.limits import MAX_HEADER_BYTES


class BoundedHeaders(HttpToolsProtocol):
    """Uvicorn bounds neither the size of a request's headers nor the time that they take."""

    seconds: float
    _timer: asyncio.TimerHandle | None = None
    _header_bytes = 0

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._await_headers()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._timer:
            self._header_bytes += len(data)
            if self._header_bytes > MAX_HEADER_BYTES and not self.transport.is_closing():
                self.send_400_response(f"The headers are over {MAX_HEADER_BYTES:,} bytes.")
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
            raise ValueError  # The parser stops, and uvicorn answers 400.
        super().on_headers_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_waiting()
        super().connection_lost(exc)

    def _await_headers(self) -> None:
        self._stop_waiting()
        self._timer = self.loop.call_later(self.seconds, self.transport.close)

    def _stop_waiting(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer, self._header_bytes = None, 0
