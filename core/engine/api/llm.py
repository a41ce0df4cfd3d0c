"""The blocking API."""

import sys
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import closing
from queue import SimpleQueue
from threading import current_thread, main_thread
from typing import Any, TypeVar, cast

from engine.api.base_llm import BaseLLM
from engine.api.pooling import PoolingCall, PoolingProcessor
from engine.inputs.arguments import explains_arguments
from engine.inputs.errors import RequestError
from engine.inputs.messages import Message
from engine.inputs.params import PoolingParams, RequestOutputKind, SamplingParams
from engine.inputs.prompts import Prompt, as_batch
from engine.outputs.request import OutputReader, Request
from engine.outputs.results import (
    ClassificationOutput,
    EmbeddingOutput,
    PoolingRequestOutput,
    RequestOutput,
    ScoringOutput,
)

T = TypeVar("T")


class LLM(BaseLLM):
    """Calls from several threads are batched together. Ctrl-C aborts the call it interrupts."""

    @explains_arguments
    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool | None = None,
        lora_request: str | Sequence[str | None] | None = None,
    ) -> list[RequestOutput]:
        """One output for each prompt, in order. All are checked before any is run."""
        batch = as_batch(prompts)
        params = SamplingParams() if sampling_params is None else sampling_params
        each = _for_each(batch, params, "sampling_params", "SamplingParams")
        adapters = _for_each(batch, lora_request, "lora_request", "adapters")
        prepare, requests = self._model.processor.prepare, []
        for index, prompt in enumerate(batch):
            try:
                requests.append(prepare(prompt, each[index], None, adapters[index]))
            except RequestError as error:
                if len(batch) == 1:
                    raise
                raise RequestError(f"Prompt {index}: {error}", error.param) from None
        with closing(self._run(requests, RequestOutputKind.FINAL_ONLY)) as results:
            outputs = _with_progress(results, len(requests), use_tqdm)
            by_id = {output.request_id: output for output in outputs}
        return [by_id[request.request_id] for request in requests]

    @explains_arguments
    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool | None = None,
        lora_request: str | Sequence[str | None] | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Reply to a conversation, or to each of a list. Without `sampling_params`, a reply runs
        to its end."""
        first = messages[0] if isinstance(messages, list | tuple) and messages else None
        several = isinstance(first, list | tuple)
        chats = cast(Sequence[Sequence[Message]], messages if several else [messages])
        prompts = [
            self.chat_prompt(
                chat,
                tools=tools,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                chat_template_kwargs=chat_template_kwargs,
            )
            for chat in chats
        ]
        params = SamplingParams(max_tokens=None) if sampling_params is None else sampling_params
        return self.generate(prompts, params, use_tqdm=use_tqdm, lora_request=lora_request)

    @explains_arguments
    def stream(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        *,
        lora_request: str | None = None,
    ) -> Generator[RequestOutput, None, None]:
        """Deltas as they come. Closing or dropping the iterator aborts the request."""
        request = self._model.processor.prepare(
            prompt, sampling_params or SamplingParams(), None, lora_request
        )
        return self._run([request], RequestOutputKind.DELTA)

    @explains_arguments
    def embed(
        self,
        prompts: Prompt | Iterable[Prompt],
        *,
        pooling_params: PoolingParams | None = None,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool | None = None,
    ) -> list[PoolingRequestOutput[EmbeddingOutput]]:
        """A vector for each text, in order."""
        pooling = PoolingProcessor(
            self._model.processor, "embed", pooling_params, truncate_prompt_tokens
        )
        return self._pool(pooling.embed(prompts), use_tqdm)

    @explains_arguments
    def classify(
        self,
        prompts: Prompt | Iterable[Prompt],
        *,
        pooling_params: PoolingParams | None = None,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool | None = None,
    ) -> list[PoolingRequestOutput[ClassificationOutput]]:
        """The probability of each of `labels`, for each text."""
        pooling = PoolingProcessor(
            self._model.processor, "classify", pooling_params, truncate_prompt_tokens
        )
        return self._pool(pooling.classify(prompts), use_tqdm)

    @explains_arguments
    def score(
        self,
        queries: str | Iterable[str],
        documents: str | Iterable[str],
        /,
        *,
        pooling_params: PoolingParams | None = None,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool | None = None,
    ) -> list[PoolingRequestOutput[ScoringOutput]]:
        """How well each document suits its query, or the one query."""
        pooling = PoolingProcessor(
            self._model.processor, "score", pooling_params, truncate_prompt_tokens
        )
        return self._pool(pooling.score(queries, documents), use_tqdm)

    def sleep(self, level: int = 1) -> None:
        """Give back the KV cache's memory. Level 1 also moves the weights to the host, and level 2
        drops them. Unfinished requests pause until `wake_up`; new ones raise `EngineStoppedError`.
        """
        self._model.client.sleep(level)

    def wake_up(self) -> None:
        """Undo `sleep`. If the memory has been taken meanwhile, it raises, and sleeps on."""
        self._model.client.wake_up()

    def is_sleeping(self) -> bool:
        return self._model.client.asleep

    def start_profile(self) -> None:
        """Begin to note the time of every step and op, on every worker."""
        self._model.client.start_profile()

    def stop_profile(self) -> str:
        """Write a trace for each worker under `profile_dir`, and return the table of op times."""
        return self._model.client.stop_profile()

    def _pool(self, call: PoolingCall[T], use_tqdm: bool | None) -> list[PoolingRequestOutput[T]]:
        news: SimpleQueue[list[Request]] = SimpleQueue()
        try:
            self._model.client.submit(call.requests, news.put)
            for request in _with_progress(call.requests, len(call.requests), use_tqdm):
                while not request.is_finished():
                    news.get()
        finally:
            self._model.client.abort(call.requests)
        return call.outputs()

    def _run(
        self, requests: list[Request], kind: RequestOutputKind
    ) -> Generator[RequestOutput, None, None]:
        readers = {request: OutputReader(request, kind) for request in requests}
        for request in requests:
            request.streamed = kind != RequestOutputKind.FINAL_ONLY
        news: SimpleQueue[list[Request]] = SimpleQueue()
        try:
            self._model.client.submit(requests, news.put)
            while readers:
                for request in news.get():
                    if request in readers and (output := readers[request].read()):
                        if output.finished:
                            del readers[request]
                        yield output
        finally:
            self._model.client.abort(requests)


def _for_each(prompts: list[Prompt], given: Any, param: str, noun: str) -> Sequence[Any]:
    if isinstance(given, str) or not isinstance(given, Sequence):
        return [given] * len(prompts)
    if len(given) != len(prompts):
        raise RequestError(
            f"There are {len(prompts)} prompts but {len(given)} {noun}. Give one for all, or one "
            "for each.",
            param,
        )
    return given


def _with_progress(outputs: Iterable[T], total: int, wanted: bool | None) -> Iterable[T]:
    """Unless the caller decides, a batch gets a bar on a terminal. Those of several threads would
    overwrite each other."""
    if wanted is None:
        on_terminal = sys.stderr is not None and sys.stderr.isatty()
        wanted = on_terminal and total > 1 and current_thread() is main_thread()
    if not wanted:
        return outputs
    from rich.console import Console
    from rich.progress import track

    return track(outputs, "Processing", total, auto_refresh=False, console=Console(stderr=True))
