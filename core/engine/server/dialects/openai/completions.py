"""/v1/chat/completions and /v1/completions: from their bodies, and back to lists of choices."""

import asyncio
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator

from engine.api import RequestOutput
from engine.api.generation import Gap
from engine.inputs.conversation import ChatMessage, Conversation, ImagePart, ToolCall, ToolChoice
from engine.outputs.message_reader import ReplyEvent
from engine.outputs.parser import CallDelta
from engine.server.dialects.openai.chat_body import (
    ChatFields,
    ChatRequest,
    ContentPart,
    OpenAIMessage,
)
from engine.server.dialects.openai.completion_body import CompletionRequest
from engine.server.dialects.openai.text_logprobs import CompletionLogprobs
from engine.server.endpoint import Reply, Stream
from engine.server.job import Job
from engine.server.protocol.json_text import Json, data_event
from engine.server.protocol.logprobs import chat_logprobs
from engine.server.protocol.prompts import each_prompt
from engine.server.protocol.sampling import ChoicesRequest
from engine.server.protocol.tools import read_arguments

_DONE = b"data: [DONE]\n\n"
_INLINE_SCORES = 256  # For up to this many logprobs, a thread costs more than the work.


async def answer_chat(job: Job, request: ChatRequest) -> Reply:
    """Answer a chat."""
    job.renames |= {"prompt": "messages"} | request.form_renames()
    chat = await job.run(as_conversation, request, request.parallel_tool_calls)
    limit = request.max_completion_tokens
    generation = request.generation(
        chat,
        request.form(),
        n=request.n,
        max_tokens=request.max_tokens if limit is None else limit,
        logprobs=request.top_logprobs if request.logprobs else None,
    )
    await job.submit(generation)
    return await _Messages(job, request, may_call=bool(chat.callable_tools)).reply()


async def complete(job: Job, request: CompletionRequest) -> Reply:
    """Continue prompts."""
    job.renames |= {"prompt_logprobs": "logprobs"} | request.form_renames()
    prompts = each_prompt(request.prompt)
    generation = request.generation(
        Gap(str(prompts[0]), request.suffix) if request.suffix else prompts,
        request.form(),
        add_special_tokens=request.add_special_tokens,
        n=request.n,
        max_tokens=request.max_tokens,
        logprobs=request.logprobs,
        prompt_logprobs=request.logprobs if request.echo else None,
    )
    await job.submit(generation)
    return await _Texts(job, request).reply()


def as_conversation(request: ChatFields, parallel_calls: bool = True) -> Conversation:
    given = request.tool_choice
    if isinstance(given, str):
        choice = ToolChoice(given, parallel=parallel_calls)
    elif allowed := given.allowed_tools:
        names = [tool.function.name for tool in allowed.tools]
        choice = ToolChoice(allowed.mode, names, parallel_calls)
    else:
        assert given.function
        choice = ToolChoice("required", [given.function.name], parallel=False)
    return Conversation(
        list(map(_message, request.messages)),
        [tool.function.spec() for tool in request.tools],
        choice,
        request.reasoning_effort,
        request.add_generation_prompt,
        request.continue_final_message,
        request.chat_template_kwargs,
    )


def _message(message: OpenAIMessage) -> ChatMessage:
    given = message.content or []
    content = [given] if isinstance(given, str) else list(map(_part, given))
    calls = [
        ToolCall(call.id, call.function.name, read_arguments(call.function.arguments))
        for call in message.tool_calls
    ]
    return ChatMessage(
        message.role,
        [*content, message.refusal] if message.refusal else content,
        message.name,
        message.reasoning_content or message.reasoning,
        calls,
        message.tool_call_id,
    )


def _part(part: ContentPart) -> str | ImagePart:
    if part.type != "image_url":
        return part.text or part.refusal or ""
    image = part.image_url or ""
    return ImagePart(image) if isinstance(image, str) else ImagePart(image.url, image.detail)


class _Choices(ABC):
    """The reply to a job that has been submitted, whole or streamed."""

    def __init__(self, job: Job, request: ChoicesRequest, id_prefix: str, kind: str) -> None:
        self._job = job
        self._options = request
        self._head = {
            "id": f"{id_prefix}-{secrets.token_hex(16)}",
            "object": kind,
            "created": int(time.time()),
            "model": job.model,
        }
        self._once: Json = {}  # More fields of the whole reply, or of a stream's first chunk.
        # Parts that go out with the first token, so that a client's first chunk times that token.
        self._opening: list[Json] = []

    @abstractmethod
    def _shape(self, event: ReplyEvent) -> Json:
        """What a choice, or its next part, has of its own."""

    async def reply(self) -> Reply:
        if self._options.stream:
            return Stream(self._chunks(), lambda error: data_event(error.body()) + _DONE)
        choices = [await self._choice(event) async for event in self._job.events()]
        choices.sort(key=lambda choice: choice["index"])
        return self._head | self._once | {"choices": choices, "usage": self._usage()}

    async def _chunks(self) -> AsyncIterator[bytes]:
        options = self._options.stream_options
        end: Json = {"usage": None} if options.include_usage else {}
        async for event in self._job.events():
            if options.continuous_usage_stats:
                end = {"usage": self._usage()}
            for choice in (*self._opening, await self._choice(event)):
                yield data_event({**self._head, **self._once, "choices": [choice], **end})
                self._once, self._opening = {}, []
        if options.include_usage:
            yield data_event(self._head | {"choices": [], "usage": self._usage()})
        yield _DONE

    async def _choice(self, event: ReplyEvent) -> Json:
        is_long = event.output.prompt_logprobs or len(event.logprobs) > _INLINE_SCORES
        own = await asyncio.to_thread(self._shape, event) if is_long else self._shape(event)
        if event.logprobs and self._options.n > 1:  # Many short choices add up.
            await asyncio.sleep(0)
        if self._options.return_token_ids:
            own["token_ids"] = event.token_ids
        return {"index": event.index, "logprobs": None, **own, "finish_reason": event.finish_reason}

    def _usage(self) -> Json:
        usage = self._job.usage
        return {
            "prompt_tokens": usage.prompt,
            "completion_tokens": usage.completion,
            "total_tokens": usage.prompt + usage.completion,
            "prompt_tokens_details": {"cached_tokens": usage.cached},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
        }


class _Messages(_Choices):
    def __init__(self, job: Job, request: ChatRequest, *, may_call: bool) -> None:
        kind = "chat.completion.chunk" if request.stream else "chat.completion"
        super().__init__(job, request, "chatcmpl", kind)
        self._request = request
        self._role = {"role": "assistant", "content": None if may_call else "", "refusal": None}
        self._opened: set[int] = set()
        self._said: set[int] = set()  # `content` is null only beside calls.
        if request.metadata is not None and not request.stream:
            self._once["metadata"] = request.metadata
        if request.return_token_ids:
            self._once["prompt_token_ids"] = job.prompt_token_ids
        # The `openai` client needs several choices opened in order, by chunks without logprobs.
        if request.stream and request.n > 1:
            self._opened = set(range(request.n))
            self._opening = [
                {"index": index, "delta": self._role, "logprobs": None, "finish_reason": None}
                for index in range(request.n)
            ]

    def _shape(self, event: ReplyEvent) -> Json:
        message: Json = {} if event.index in self._opened else dict(self._role)
        self._opened.add(event.index)
        if event.content or event.calls:
            self._said.add(event.index)
        if event.reasoning:  # Clients know it by either name.
            message["reasoning"] = message["reasoning_content"] = event.reasoning
        if event.content or (event.finish_reason and event.index not in self._said):
            message["content"] = event.content
        if event.calls:
            message["tool_calls"] = list(map(self._call, event.calls))
        own = {"delta" if self._request.stream else "message": message}
        if self._request.logprobs:
            scores = chat_logprobs(event.logprobs, self._request.top_logprobs)
            own["logprobs"] = {"content": scores, "refusal": None}
        return own

    def _call(self, delta: CallDelta) -> Json:
        call: Json = {"index": delta.index} if self._request.stream else {}
        if delta.name is None:
            return call | {"function": {"arguments": delta.arguments}}
        function = {"name": delta.name, "arguments": delta.arguments}
        return call | {"id": delta.id, "type": "function", "function": function}


class _Texts(_Choices):
    def __init__(self, job: Job, request: CompletionRequest) -> None:
        super().__init__(job, request, "cmpl", "text_completion")
        self._request = request
        self._tokenizer = job.service.loaded.tokenizer
        self._started: dict[int, CompletionLogprobs | None] = {}
        self._firsts: dict[int, RequestOutput] = {}  # By prompt: only they have its logprobs.

    def _shape(self, event: ReplyEvent) -> Json:
        index = event.index
        part: Json = {"text": event.content}
        if index not in self._started:
            self._start(
                index, self._firsts.setdefault(index // self._request.n, event.output), part
            )
        if logprobs := self._started[index]:
            logprobs.add(event.token_ids, event.logprobs)
            part["logprobs"] = logprobs.take()
        return part

    def _start(self, index: int, output: RequestOutput, part: Json) -> None:
        request, tokenizer, ids = self._request, self._tokenizer, output.prompt_token_ids
        logprobs = None
        if request.logprobs is not None:
            skip = tokenizer.special_ids if tokenizer and request.skip_special_tokens else ()
            logprobs = CompletionLogprobs(frozenset(skip))
        self._started[index] = logprobs
        if request.return_token_ids:
            part["prompt_token_ids"] = ids
        if request.echo:
            prompt = output.prompt or (tokenizer.decode(ids) if tokenizer else "")
            part["text"] = prompt + part["text"]
            if logprobs:
                first = tokenizer.token_bytes(ids[0]) if tokenizer else None
                logprobs.add_prompt(prompt, ids, first, output.prompt_logprobs or [])
