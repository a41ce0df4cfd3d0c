"""One request's work in the engine, and what to tell the client if it fails."""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, replace
from traceback import format_tb
from typing import Any, Self, TypeVar

from engine.api import (
    ClassificationOutput,
    EmbeddingOutput,
    EngineStoppedError,
    OutputStream,
    PoolingParams,
    PoolingRequestOutput,
    RequestError,
    RequestOutput,
    SamplingParams,
    ScoringOutput,
)
from engine.api.conversation_prompt import render
from engine.api.generation import GenerationRequest, as_prompts, prepare
from engine.api.processor import wrong_task
from engine.inputs.conversation import Conversation
from engine.inputs.errors import PromptTooLongError
from engine.outputs.message_reader import MessageReader, ReplyEvent
from engine.plugin import EngineError
from engine.server.errors import ApiError
from engine.server.models.served import Models, ServedModel
from engine.server.protocol.limits import MAX_SCORES, MAX_TOKENIZE
from engine.server.service import Service, logger

T = TypeVar("T")

_INLINE_BYTES = 16_384  # For a request up to this size, a thread costs more than the work.


@dataclass
class Usage:
    """Tokens, as of the last event."""

    prompt: int = 0
    cached: int = 0
    completion: int = 0
    reasoning: int = 0


class Job:
    """A dialect's way to the engine. Leaving its `with` block frees what is left of its work."""

    def __init__(
        self, models: Models, id: str, size: int = 0, tenant: str | None = "", state: Any = None
    ) -> None:
        self.models = models
        self.id = id
        self.size = size  # Of the request, in bytes.
        self.tenant = tenant or ""  # Stands for the API key. Tenants share nothing that is kept.
        self.state = state  # What the dialect's handlers share. A batch has none.
        self.renames: dict[str, str] = {}  # In errors: from the engine's arguments to the body's.
        self.usage = Usage()
        self.asked_name = ""  # Of the model, which may have several.
        self.load_nanoseconds = 0  # How long it waited for the model.
        self._served: ServedModel | None = None
        self._service: Service | None = None
        self._suited: Sequence[str] = ()  # The tasks that its route is for.
        self._holds_model = False
        self._adapter: str | None = None
        self._streams: list[OutputStream] = []
        self._tasks: list[asyncio.Task[None]] = []
        self._n = 1
        self._readers: dict[int, MessageReader] | None = None  # For a chat, by choice.
        if models.sole and models.sole.service:
            self._served = models.sole
            self._join(models.sole.service)

    async def find_model(self, name: str | None, tasks: Sequence[str]) -> None:
        """Every request finds its model here, before its handler runs."""
        self._served, name = await self.models.find(name, tasks)
        self.asked_name, self._suited = name, tasks
        self._adapter = name if name in self._served.adapters else None

    async def load(self, any_task: bool = False) -> None:
        """Wait until the model is loaded. It stays so until the job closes."""
        if self._service:
            return
        if not (any_task or self.served.task in self._suited):  # Before it costs another its room.
            raise wrong_task(self.served.task, self._suited[0])
        began = time.monotonic_ns()
        self._join(await self.models.acquire(self.served))
        self._holds_model, self.load_nanoseconds = True, time.monotonic_ns() - began

    def _join(self, service: Service) -> None:
        self._service = service
        service.open_jobs.add(self)

    @property
    def served(self) -> ServedModel:
        """The model that was found, whether or not it is loaded."""
        assert self._served
        return self._served

    @property
    def service(self) -> Service:
        """The model, once it is loaded."""
        assert self._service
        return self._service

    @property
    def model(self) -> str:
        """The name that replies give."""
        return self._adapter or self.served.name

    @property
    def prompt_token_ids(self) -> list[int]:
        """Of the first prompt that was submitted."""
        return self._streams[0].prompt_token_ids

    async def run(self, work: Callable[..., T], *arguments: Any) -> T:
        """Do work that grows with the request, off the loop if the request is large."""
        if self.size > _INLINE_BYTES:
            return await asyncio.to_thread(work, *arguments)
        return work(*arguments)

    async def submit(self, request: GenerationRequest) -> None:
        """Start generating. A fault in the request is raised here, before any event."""
        service, request = self.service, replace(request, cache_salt=self._salt(request.cache_salt))
        if request.params.structured_outputs is None:  # Only tools can have made a grammar.
            self.renames["structured_outputs"] = "tools"
        ready = await self.run(prepare, service.loaded, service.format, request)
        params = ready.params
        choices, scores, group = len(ready.prompts) * params.n, 0, object()
        self._n, self._readers = params.n, ready.new_reader and defaultdict(ready.new_reader)
        with service.room_for(choices):
            for prompt in ready.prompts:
                if self._streams:
                    await asyncio.sleep(0)
                stream = await service.llm._submit(prompt, params, None, self._adapter, group)
                self._streams.append(stream)
                self.usage.prompt += len(stream.prompt_token_ids)
                scores += self._most_scores(len(stream.prompt_token_ids), params)
                if scores > MAX_SCORES and choices > 1:
                    raise ApiError(
                        f"The reply could hold more than {MAX_SCORES:,} logprobs. Ask for fewer "
                        "choices, tokens or alternatives.",
                        "logprobs",
                    )

    async def events(self) -> AsyncIterator[ReplyEvent]:
        """The reply to what was submitted."""
        usage, begun = self.usage, set[int]()
        async for number, output in self._merged() if len(self._streams) > 1 else self._single():
            if number not in begun:
                begun.add(number)
                usage.cached += output.num_cached_tokens
            for choice in output.outputs:
                event = ReplyEvent.of(number * self._n + choice.index, output, choice)
                if self._readers is not None:
                    self._readers[event.index].read(event)
                usage.completion += len(event.token_ids)
                usage.reasoning += event.reasoning_tokens
                yield event

    async def tokenize(self, given: Conversation | str, special: bool = True) -> list[int]:
        """A prompt's tokens. `special` adds the model's own to a plain text."""
        service = self.service
        if isinstance(given, Conversation):
            prompt = await self.run(render, service.loaded, service.format, given)
        else:
            [prompt] = as_prompts([given], special, None)
        if (size := len(prompt["prompt"])) > MAX_TOKENIZE:
            message = f"The text has {size:,} characters and the limit is {MAX_TOKENIZE:,}."
            raise ApiError(f"{message} Split it.", "prompt")
        if "multi_modal_data" in prompt:
            with service.room_for(1):
                return await service.llm._tokenize(prompt)
        # It may be longer than the context, which the engine would refuse.
        return await self.run(
            service.tokenizer.encode, prompt["prompt"], prompt["add_special_tokens"]
        )

    async def embed(
        self, inputs: Sequence[str | list[int]], params: PoolingParams, special: bool = True
    ) -> list[PoolingRequestOutput[EmbeddingOutput]]:
        with self.service.room_for(len(inputs)):
            prompts = as_prompts(inputs, special, self._salt(params.cache_salt))
            return await self.service.llm.embed(prompts, pooling_params=params)

    async def classify(
        self, inputs: Sequence[str | list[int]], params: PoolingParams, special: bool = True
    ) -> list[PoolingRequestOutput[ClassificationOutput]]:
        with self.service.room_for(len(inputs)):
            prompts = as_prompts(inputs, special, self._salt(params.cache_salt))
            return await self.service.llm.classify(prompts, pooling_params=params)

    async def score(
        self, queries: list[str], documents: list[str], params: PoolingParams, most: tuple[int, int]
    ) -> list[PoolingRequestOutput[ScoringOutput]]:
        """`most` is how many tokens to keep of a query, and of a document. 0: all."""
        with self.service.room_for(len(documents)):
            params = replace(params, cache_salt=self._salt(params.cache_salt))
            queries = await self.run(self._starts, queries, most[0])
            documents = await self.run(self._starts, documents, most[1])
            return await self.service.llm.score(queries, documents, pooling_params=params)

    def _starts(self, texts: list[str], tokens: int) -> list[str]:
        # What is longer than the context is still refused, or cut, as such.
        tokens = min(tokens, 2 * self.service.llm.max_model_len)
        return (
            [self.service.tokenizer.start_of(text, tokens) for text in texts] if tokens else texts
        )

    def _salt(self, given: str | None) -> str:
        return self.tenant + (given or "")

    def _most_scores(self, prompt_tokens: int, params: SamplingParams) -> int:
        if params.logprobs is None:
            return 0
        tokens = self.service.llm.max_model_len - prompt_tokens
        if params.max_tokens is not None:
            tokens = min(tokens, params.max_tokens)
        if params.prompt_logprobs is not None:
            tokens += prompt_tokens
        return params.n * tokens * (params.logprobs + 1)

    async def _single(self) -> AsyncIterator[tuple[int, RequestOutput]]:
        async for output in self._streams[0]:
            yield 0, output

    async def _merged(self) -> AsyncIterator[tuple[int, RequestOutput]]:
        """Each output as it comes, with the number of its prompt."""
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

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        if self._service:
            self._service.open_jobs.discard(self)
        for task in self._tasks:
            task.cancel()
        for stream in self._streams:
            stream.abort()
        if self._holds_model:
            self._holds_model = False
            self.models.release(self.served)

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
            asleep = self.service.loaded.client.asleep and not self.service.llm.stats().stopped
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
