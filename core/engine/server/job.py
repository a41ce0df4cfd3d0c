"""One request's work in the engine, and what to tell the client if it fails."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, field
from traceback import format_tb
from typing import Any, TypeVar

from engine.api import (
    EngineStoppedError,
    OutputStream,
    Prompt,
    PromptTooLongError,
    RequestError,
    RequestOutput,
    SamplingParams,
)
from engine.plugin import EngineError
from engine.server.dialects.responses.store import StoreAccess
from engine.server.errors import ApiError
from engine.server.protocol.base import Json
from engine.server.protocol.limits import MAX_SCORES
from engine.server.service import Service, logger

T = TypeVar("T")
Reply = Json | AsyncIterator[bytes]  # A body, or the events of a stream.

_INLINE_BYTES = 16_384  # For a request up to this size, a thread costs more than the work.


@dataclass
class Job:
    """Whoever makes one must `close` it, which frees what is left of its work."""

    service: Service
    id: str
    size: int = 0  # Of the request, in bytes.
    renames: dict[str, str] = field(default_factory=dict)  # The engine's arguments to our fields.
    adapter: str | None = None
    responses: StoreAccess | None = None  # A batch has no store.
    _streams: list[OutputStream] = field(default_factory=list)
    _tasks: list[asyncio.Task[None]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.service.open_jobs.add(id(self))

    @property
    def model(self) -> str:
        return self.adapter or self.service.name

    @property
    def prompt_token_ids(self) -> list[int]:
        """Of the first prompt that was submitted."""
        return self._streams[0].prompt_token_ids

    def choose_model(self, name: str | None) -> None:
        name = name and self.service.find_model(name)
        self.adapter = name if name in self.service.loaded.adapters else None

    async def run(self, work: Callable[..., T], *arguments: Any) -> T:
        """Do work that grows with the request, off the loop if the request is large."""
        if self.size > _INLINE_BYTES:
            return await asyncio.to_thread(work, *arguments)
        return work(*arguments)

    async def submit(self, prompts: Sequence[Prompt], params: SamplingParams) -> None:
        choices, scores, group = len(prompts) * params.n, 0, object()
        with self.service.room_for(choices):
            for prompt in prompts:
                if self._streams:
                    await asyncio.sleep(0)
                stream = await self.service.llm._submit(prompt, params, None, self.adapter, group)
                self._streams.append(stream)
                scores += self._most_scores(len(stream.prompt_token_ids), params)
                if scores > MAX_SCORES and choices > 1:
                    raise ApiError(
                        f"The reply could hold more than {MAX_SCORES:,} logprobs. Ask for fewer "
                        "choices, tokens or alternatives.",
                        "logprobs",
                    )

    def _most_scores(self, prompt_tokens: int, params: SamplingParams) -> int:
        if params.logprobs is None:
            return 0
        tokens = self.service.llm.max_model_len - prompt_tokens
        if params.max_tokens is not None:
            tokens = min(tokens, params.max_tokens)
        if params.prompt_logprobs is not None:
            tokens += prompt_tokens
        return params.n * tokens * (params.logprobs + 1)

    def outputs(self) -> AsyncIterator[tuple[int, RequestOutput]]:
        """Each output as it comes, with the number of its prompt."""
        return self._merged() if len(self._streams) > 1 else self._single()

    async def _single(self) -> AsyncIterator[tuple[int, RequestOutput]]:
        async for output in self._streams[0]:
            yield 0, output

    async def _merged(self) -> AsyncIterator[tuple[int, RequestOutput]]:
        queue: asyncio.Queue[tuple[int, RequestOutput] | Exception | None] = asyncio.Queue(1)

        async def forward(number: int, stream: OutputStream) -> None:
            try:
                async for output in stream:
                    await queue.put((number, output))
                await queue.put(None)
            except Exception as error:
                await queue.put(error)

        self._tasks = [asyncio.create_task(forward(*each)) for each in enumerate(self._streams)]
        for _ in self._streams:
            while (item := await queue.get()) is not None:
                if isinstance(item, Exception):
                    raise item
                yield item

    def close(self) -> None:
        self.service.open_jobs.discard(id(self))
        for task in self._tasks:
            task.cancel()
        for stream in self._streams:
            stream.abort()

    def explain(self, error: Exception) -> ApiError:
        """What to tell the client about `error`."""
        if isinstance(error, RequestError):
            too_long = isinstance(error, PromptTooLongError)
            code = "context_length_exceeded" if too_long else "invalid_value"
            error = ApiError(str(error), error.param, code=code)
        if isinstance(error, ApiError):
            error.param = error.param and self.renames.get(error.param, error.param)
            return error
        if isinstance(error, EngineStoppedError):
            asleep = self.service.loaded.is_sleeping() and not self.service.llm.stats().stopped
            return ApiError(str(error), code="engine_asleep" if asleep else "engine_stopped")
        if isinstance(error, EngineError):
            logger.error("Request %s failed: %s", self.id, error)
            return ApiError(str(error), code="internal_error")
        # Without the exception's own message, which may quote the prompt.
        trace = "".join(format_tb(error.__traceback__))
        logger.error("Request %s failed with %s:\n%s", self.id, type(error).__name__, trace)
        return ApiError(
            f"The server failed. Its log has more, under {self.id}.", code="internal_error"
        )
