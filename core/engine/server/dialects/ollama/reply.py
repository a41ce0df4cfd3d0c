"""Ollama's /api/chat and /api/generate: a turn, or a completion, in another shape."""

import time
from collections.abc import AsyncIterator, Callable, Iterable
from datetime import UTC, datetime
from functools import partial

from engine.api import CompletionOutput
from engine.grammar.reply_format import new_call_id
from engine.outputs.message_reader import MessageReader, Piece
from engine.server.dialects.ollama.body import OllamaChatRequest, OllamaGenerateRequest, OllamaTurn
from engine.server.dialects.ollama.request import as_chat, as_completion
from engine.server.dialects.openai.completions import start_completion
from engine.server.endpoints.chat import start_turn
from engine.server.endpoints.choices import Usage
from engine.server.errors import ApiError
from engine.server.job import Job, Reply
from engine.server.logprobs import chat_logprobs
from engine.server.protocol.base import Json, read_json, write_json
from engine.server.routes import error_body
from engine.server.streams import JSON_LINES, Stream

Read = Callable[[CompletionOutput], Piece]

_RENAMES = {"response_format": "format", "reasoning_effort": "think", "stop": "options.stop"}


async def ollama_chat(job: Job, request: OllamaChatRequest) -> Reply:
    """Answer a chat, in Ollama's shape."""
    job.renames |= _RENAMES | {"prompt": "messages"}
    lines = _Lines(job, request)
    if not request.messages:
        return lines.loaded()
    turn = await start_turn(job, await job.run(as_chat, request))
    return await lines.reply(MessageReader(job.service, turn).read)


async def ollama_generate(job: Job, request: OllamaGenerateRequest) -> Reply:
    """Answer or continue a prompt, in Ollama's shape."""
    job.renames |= _RENAMES | {"messages": "prompt"}
    lines = _Lines(job, request)
    if not (request.prompt or request.suffix or request.images):
        return lines.loaded()
    if request.is_chat:
        turn = await start_turn(job, await job.run(as_chat, request))
        return await lines.reply(MessageReader(job.service, turn).read)
    await start_completion(job, await job.run(as_completion, request))
    return await lines.reply(partial(_as_written, request))


def _as_written(request: OllamaTurn, choice: CompletionOutput) -> Piece:
    scores = chat_logprobs(choice.logprobs or [], request.top_logprobs)
    return Piece(content=choice.text, logprobs=scores, finish_reason=choice.finish_reason)


class _Lines:
    """A stream is lines of JSON, each of which has the shape of the whole reply."""

    def __init__(self, job: Job, request: OllamaTurn) -> None:
        self._job = job
        self._request = request
        self._began = time.monotonic_ns()
        self._calls: list[Json] = []  # Ollama's API has no part of a call, so they wait.
        self._ending: Json = {}

    def loaded(self) -> Json:
        """A request with no prompt asks for the model to be loaded, as it always is."""
        return self._line([], {"done": True, "done_reason": "load"})

    async def reply(self, read: Read) -> Reply:
        if self._request.stream:
            return Stream(self._stream(read), lambda: _encoded(self._line([])), JSON_LINES)
        pieces = [piece async for piece in self._pieces(read)]
        return self._line(pieces, self._ending, self._calls)

    async def _stream(self, read: Read) -> AsyncIterator[bytes]:
        try:
            async for piece in self._pieces(read):
                if piece.content or piece.reasoning or piece.logprobs:
                    yield _encoded(self._line([piece]))
            if self._calls:
                yield _encoded(self._line([], calls=self._calls))
        except Exception as error:
            cause = self._job.explain(error)
            yield _encoded(error_body("ollama", cause, self._job.id))
            raise cause from None
        yield _encoded(self._line([], self._ending))

    async def _pieces(self, read: Read) -> AsyncIterator[Piece]:
        usage, piece, submitted, first = Usage(), Piece(), time.monotonic_ns(), 0
        calls: list[tuple[str, list[str]]] = []
        async for number, output in self._job.outputs():
            first = first or time.monotonic_ns()
            usage.add(number, output)
            for choice in output.outputs:
                piece = read(choice)
                for delta in piece.calls:
                    if delta.name is not None:
                        calls.append((delta.name, []))
                    calls[-1][1].append(delta.arguments)
                yield piece
        for name, parts in calls:
            if unfinished := self._keep_call(name, "".join(parts)):
                yield Piece(content=unfinished)
        now = time.monotonic_ns()
        self._ending = {
            "done": True,
            "done_reason": "length" if piece.finish_reason == "length" else "stop",
            "total_duration": now - self._began,
            "load_duration": 0,
            "prompt_eval_count": usage.prompt,
            "prompt_eval_duration": first - submitted,
            "eval_count": usage.completion,
            "eval_duration": now - first,
        }

    def _keep_call(self, name: str, text: str) -> str:
        """A call that was cut off must not be run, so it is returned, to be sent as text."""
        try:
            arguments = read_json(text.encode())
        except ApiError:
            arguments = None
        if not isinstance(arguments, dict):
            return f'{{"name": "{name}", "arguments": {text}'
        function = {"index": len(self._calls), "name": name, "arguments": arguments}
        self._calls.append({"id": new_call_id(self._job.service.tool_format), "function": function})
        return ""

    def _line(
        self, pieces: list[Piece], ending: Json | None = None, calls: Iterable[Json] = ()
    ) -> Json:
        content = "".join(piece.content for piece in pieces)
        said = _given(thinking="".join(piece.reasoning for piece in pieces), tool_calls=list(calls))
        if isinstance(self._request, OllamaChatRequest):
            said = {"message": {"role": "assistant", "content": content, **said}}
        else:
            said = {"response": content, **said}
        return {
            "model": self._request.model or self._job.model,
            "created_at": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
            **said,
            **_given(logprobs=[score for piece in pieces for score in piece.logprobs or ()]),
            **(ending or {"done": False}),
        }


def _given(**fields: object) -> Json:
    return {name: value for name, value in fields.items() if value}


def _encoded(line: Json) -> bytes:
    # Python's client splits lines as `str.splitlines` does, so at these characters too.
    text = write_json(line)
    for end in "\x85\u2028\u2029":
        text = text.replace(end.encode(), b"\\u%04x" % ord(end))
    return text + b"\n"
