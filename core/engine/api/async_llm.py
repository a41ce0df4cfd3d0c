"""The asyncio API."""

import asyncio
import threading
import time
from collections.abc import AsyncGenerator, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Self, TypeVar, cast
from weakref import WeakKeyDictionary, WeakValueDictionary

from engine.api.base_llm import BaseLLM
from engine.api.loaded_model import LoadedModel
from engine.api.pooling import PoolingCall, PoolingProcessor
from engine.inputs.image_prompts import DECODERS, needs_download
from engine.inputs.params import PoolingParams, RequestOutputKind, SamplingParams
from engine.inputs.prompts import Prompt, prompt_parts
from engine.outputs.request import OutputReader, Request
from engine.outputs.results import (
    ClassificationOutput,
    EmbeddingOutput,
    PoolingRequestOutput,
    RequestOutput,
    ScoringOutput,
)

T = TypeVar("T")

# Up to this many characters or tokens, the work costs less than a trip to another thread.
_INLINE_SIZE = 2048
_MAX_TILE_BYTES = 1 << 30


class AsyncLLM(BaseLLM):
    """Making one blocks while the model loads. It needs no running loop, and may serve several."""

    def _attach(self, model: LoadedModel) -> None:
        super()._attach(model)
        self._streams: WeakValueDictionary[str, OutputStream] = WeakValueDictionary()
        self._preparing: dict[str, threading.Event] = {}  # `abort` sets the event.
        # Grammars, images and downloads have threads of their own: no other request waits for them.
        self._compilers = ThreadPoolExecutor(2, "grammar")
        self._image_readers = ThreadPoolExecutor(DECODERS, "image")
        self._downloaders = ThreadPoolExecutor(16, "download")
        self._tiles = _TileBudget()

    async def generate(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        lora_request: str | None = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Outputs as `output_kind` says. Leaving the loop, or cancellation, aborts the request."""
        with await self.submit(
            prompt, sampling_params, request_id, lora_request=lora_request
        ) as stream:
            async for output in stream:
                yield output

    async def submit(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        lora_request: str | None = None,
    ) -> "OutputStream":
        """Check a request and start it. A fault in it raises `RequestError` here."""
        return await self._submit(prompt, sampling_params, request_id, lora_request, group=None)

    async def _submit(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None,
        request_id: str | None,
        lora_request: str | None,
        group: object,
    ) -> "OutputStream":
        """For the server: prompts with the same `group` get one request's share between them."""
        loop, parts = asyncio.get_running_loop(), prompt_parts(prompt)
        params = SamplingParams() if sampling_params is None else sampling_params
        prepare = partial(self._model.processor.prepare, parts, params, request_id, lora_request)
        if "multi_modal_data" in parts:
            prepare = partial(self._tiles.admit, prepare)
        aborted = threading.Event()
        if request_id is not None:
            self._preparing[request_id] = aborted
        try:
            request = await self._in_thread(prepare, parts, params)
        finally:
            if request_id is not None and self._preparing.get(request_id) is aborted:
                del self._preparing[request_id]
        stream = OutputStream(self._model, request)
        self._model.client.submit([request], _Waker(loop), group)
        self._streams[request.request_id] = stream
        if aborted.is_set():
            stream.abort()
        return stream

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """End the latest request of each id, if it is still going, with the reason "abort"."""
        several = isinstance(request_id, Iterable) and not isinstance(request_id, str)
        for name in request_id if several else [cast(str, request_id)]:
            if aborted := self._preparing.get(name):
                aborted.set()
            elif stream := self._streams.get(name):
                stream.abort()

    async def embed(
        self,
        prompts: Prompt | Iterable[Prompt],
        *,
        pooling_params: PoolingParams | None = None,
        truncate_prompt_tokens: int | None = None,
    ) -> list[PoolingRequestOutput[EmbeddingOutput]]:
        """A vector for each text, in order."""
        pooling = PoolingProcessor(
            self._model.processor, "embed", pooling_params, truncate_prompt_tokens
        )
        return await self._pool(pooling.embed, prompts)

    async def classify(
        self,
        prompts: Prompt | Iterable[Prompt],
        *,
        pooling_params: PoolingParams | None = None,
        truncate_prompt_tokens: int | None = None,
    ) -> list[PoolingRequestOutput[ClassificationOutput]]:
        """The probability of each of `labels`, for each text."""
        pooling = PoolingProcessor(
            self._model.processor, "classify", pooling_params, truncate_prompt_tokens
        )
        return await self._pool(pooling.classify, prompts)

    async def score(
        self,
        queries: str | Iterable[str],
        documents: str | Iterable[str],
        /,
        *,
        pooling_params: PoolingParams | None = None,
        truncate_prompt_tokens: int | None = None,
    ) -> list[PoolingRequestOutput[ScoringOutput]]:
        """How well each document suits its query, or the one query."""
        pooling = PoolingProcessor(
            self._model.processor, "score", pooling_params, truncate_prompt_tokens
        )
        return await self._pool(pooling.score, queries, documents)

    async def sleep(self, level: int = 1) -> None:
        """As `LLM.sleep`."""
        await asyncio.to_thread(self._model.client.sleep, level)

    async def wake_up(self) -> None:
        """As `LLM.wake_up`."""
        await asyncio.to_thread(self._model.client.wake_up)

    async def is_sleeping(self) -> bool:
        return self._model.client.asleep

    async def start_profile(self) -> None:
        """As `LLM.start_profile`."""
        await asyncio.to_thread(self._model.client.start_profile)

    async def stop_profile(self) -> str:
        """As `LLM.stop_profile`."""
        return await asyncio.to_thread(self._model.client.stop_profile)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await asyncio.to_thread(self.close)

    async def _tokenize(self, prompt: Prompt) -> list[int]:
        """For the server: the tokens that `submit` would give the model."""
        parts = prompt_parts(prompt)
        return await self._in_thread(partial(self._model.processor.tokenize, parts), parts)

    async def _in_thread(
        self, work: Callable[[], T], parts: dict[str, Any], params: object = None
    ) -> T:
        """Do the work for a prompt on the thread that suits its cost, which may be this one."""
        pool = None
        if "multi_modal_data" in parts:
            pool = self._downloaders if needs_download(parts) else self._image_readers
        elif getattr(params, "structured_outputs", None) is not None:
            pool = self._compilers
        elif _is_light(parts, params):
            return work()
        return await asyncio.get_running_loop().run_in_executor(pool, work)

    async def _pool(
        self, prepare: Callable[..., PoolingCall[T]], *inputs: object
    ) -> list[PoolingRequestOutput[T]]:
        """Cancellation aborts what is left."""
        call, news = await asyncio.to_thread(prepare, *inputs), asyncio.Event()
        for request in call.requests:
            request.on_news = news.set
        try:
            self._model.client.submit(call.requests, _Waker(asyncio.get_running_loop()))
            for request in call.requests:
                while not request.is_finished():
                    news.clear()
                    await news.wait()
        finally:
            self._model.client.abort(call.requests)
        return call.outputs() if len(call.requests) <= 16 else await asyncio.to_thread(call.outputs)


class OutputStream:
    """A running request, for one consumer. Leaving its `with` block, or dropping it, aborts it."""

    def __init__(self, model: LoadedModel, request: Request) -> None:
        self._model = model  # It stays open while the stream lives.
        self._request = request
        self._reader = OutputReader(request, request.params.output_kind)
        self._news = asyncio.Event()
        request.on_news = self._news.set

    @property
    def request_id(self) -> str:
        return self._request.request_id

    @property
    def prompt_token_ids(self) -> list[int]:
        return self._request.prompt_token_ids

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> RequestOutput:
        if self._reader.finished:
            raise StopAsyncIteration
        return await self._next(self._reader)

    async def result(self) -> RequestOutput:
        """The whole output, once it is finished, whatever has been read already."""
        self._request.streamed = False
        return await self._next(OutputReader(self._request, RequestOutputKind.FINAL_ONLY))

    async def _next(self, reader: OutputReader) -> RequestOutput:
        while (output := reader.read()) is None:
            self._news.clear()
            await self._news.wait()
        return output

    def abort(self) -> None:
        """Free the request's work before the next step. It is harmless after the end."""
        self._model.client.abort([self._request])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.abort()

    def __del__(self) -> None:
        self.abort()


class _TileBudget:
    """A small file can make 13 MB of tiles, so images wait, undecoded, while requests hold many."""

    def __init__(self) -> None:
        self._bytes: WeakKeyDictionary[Request, int] = WeakKeyDictionary()
        self._lock = threading.Lock()

    def admit(self, prepare: Callable[[], Request]) -> Request:
        while self._held() >= _MAX_TILE_BYTES:
            time.sleep(0.02)
        request = prepare()
        with self._lock:
            self._bytes[request] = sum(tile.pixels.nbytes for tile in request.choices[0].seq.images)
        return request

    def _held(self) -> int:
        with self._lock:
            sizes = self._bytes.items()
            return sum(size for request, size in sizes if request.unfinished and not request.error)


@dataclass(frozen=True)
class _Waker:
    """Those of one loop are equal, so the engine wakes the loop once for all of its requests."""

    loop: asyncio.AbstractEventLoop

    def __call__(self, requests: list[Request]) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            self.loop.call_soon_threadsafe(_announce, requests)


def _announce(requests: list[Request]) -> None:
    for request in requests:
        request.on_news()


def _is_light(parts: dict[str, Any], params: object) -> bool:
    prompt = parts["prompt_token_ids"] if "prompt_token_ids" in parts else parts["prompt"]
    filtered = getattr(params, "bad_words", None) or getattr(params, "allowed_token_ids", None)
    return len(prompt) <= _INLINE_SIZE and getattr(params, "n", 1) == 1 and not filtered
