"""A streamed reply, and what keeps its connection from looking dead while it has nothing to say."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass

from engine.server.protocol.base import Json, write_json

KEEP_ALIVE_SECONDS = 10.0  # Well under the minute after which proxies give up.
EVENTS = "text/event-stream"
JSON_LINES = "application/x-ndjson"


def _comment() -> bytes:
    return b": keep-alive\n\n"


def named_event(event: Json) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (event["type"].encode(), write_json(event))


@dataclass(frozen=True)
class Stream:
    """`keep_alive` makes something that the dialect's clients accept at any point, and skip."""

    events: AsyncIterator[bytes]
    keep_alive: Callable[[], bytes] = _comment
    media_type: str = EVENTS

    def __aiter__(self) -> "Stream":
        return self

    def __anext__(self) -> Awaitable[bytes]:
        return anext(self.events)

    async def write_to(self, write: Callable[[bytes], Awaitable[None]]) -> None:
        """Write the events, with a keep-alive in each long silence."""
        clock, turn = asyncio.get_running_loop().time, asyncio.Lock()
        last = clock()

        async def fill_silences() -> None:
            nonlocal last
            while True:
                await asyncio.sleep(last + KEEP_ALIVE_SECONDS - clock())
                async with turn:
                    if clock() - last >= KEEP_ALIVE_SECONDS:
                        await write(self.keep_alive())
                        last = clock()

        filler = asyncio.create_task(fill_silences())
        try:
            async for data in self.events:
                if data:
                    async with turn:
                        await write(data)
                        last = clock()
        finally:
            filler.cancel()
