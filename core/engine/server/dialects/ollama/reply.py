"""/api/chat and /api/generate, and Ollama's errors."""

import time
from collections.abc import AsyncIterator, Sequence
from datetime import UTC, datetime

from engine.outputs.message_reader import ReplyEvent
from engine.server.dialects.ollama.body import OllamaChatRequest, OllamaGenerateRequest, OllamaTurn
from engine.server.dialects.ollama.models import load
from engine.server.dialects.ollama.request import from_chat, from_generate
from engine.server.endpoint import Reply, Stream
from engine.server.errors import ApiError
from engine.server.job import Job
from engine.server.protocol.json_text import Json, write_json
from engine.server.protocol.logprobs import chat_logprobs
from engine.server.protocol.tools import read_arguments

_RENAMES = {"structured_outputs": "format", "reasoning_effort": "think", "stop": "options.stop"}


async def chat(job: Job, request: OllamaChatRequest) -> Reply:
    """Answer a chat, in Ollama's shape."""
    job.renames |= _RENAMES | {"prompt": "messages"}
    lines = _Lines(job, request)
    done = await load(job, request, has_input := bool(request.messages))
    if not has_input:
        return lines.line() | {"done": True, "done_reason": done}
    await job.submit(await job.run(from_chat, request))
    return await lines.reply()


async def generate(job: Job, request: OllamaGenerateRequest) -> Reply:
    """Answer or continue a prompt, in Ollama's shape."""
    job.renames |= _RENAMES | {"messages": "prompt"}
    lines = _Lines(job, request)
    has_input = bool(request.prompt or request.suffix or request.images)
    done = await load(job, request, has_input)
    if not has_input:
        return lines.line() | {"done": True, "done_reason": done}
    await job.submit(await job.run(from_generate, request))
    return await lines.reply()


def error_body(error: ApiError, request_id: str = "") -> Json:
    return {"error": error.message}


class _Lines:
    """A stream is lines of JSON, each of which has the shape of the whole reply."""

    def __init__(self, job: Job, request: OllamaTurn) -> None:
        self._job = job
        self._request = request
        self._began = time.monotonic_ns()
        self._ending: Json = {}

    async def reply(self) -> Reply:
        if self._request.stream:
            return Stream(
                self._chunks(),
                lambda error: _encoded(error_body(error)),
                lambda: _encoded(self.line()),
            )
        events, scores = [], []
        async for event in self._events():
            events.append(event)
            scores += self._scores(event)  # All at once, a long reply's would stall every stream.
        cut_off, calls = _whole_calls(events)
        content = "".join(event.content for event in events) + cut_off
        thinking = "".join(event.reasoning for event in events)
        return self.line(content, thinking, scores, calls) | self._ending

    def line(
        self,
        content: str = "",
        thinking: str = "",
        scores: Sequence[Json] = (),
        calls: Sequence[Json] = (),
    ) -> Json:
        said = _given(thinking=thinking, tool_calls=calls)
        if isinstance(self._request, OllamaChatRequest):
            said = {"message": {"role": "assistant", "content": content, **said}}
        else:
            said = {"response": content, **said}
        return {
            "model": self._request.model or self._job.model,
            "created_at": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
            **said,
            **_given(logprobs=scores),
            "done": False,
        }

    def _scores(self, event: ReplyEvent) -> list[Json]:
        return chat_logprobs(event.logprobs, self._request.top_logprobs)

    async def _chunks(self) -> AsyncIterator[bytes]:
        calling = []  # Ollama's API has no part of a call, so they wait.
        async for event in self._events():
            if event.calls:
                calling.append(event)
            if event.content or event.reasoning or event.logprobs:
                yield _encoded(self.line(event.content, event.reasoning, self._scores(event)))
        if calling:
            cut_off, calls = _whole_calls(calling)
            yield _encoded(self.line(cut_off, calls=calls))
        yield _encoded(self.line() | self._ending)

    async def _events(self) -> AsyncIterator[ReplyEvent]:
        submitted, first, reason = time.monotonic_ns(), 0, None
        async for event in self._job.events():
            first, reason = first or time.monotonic_ns(), event.finish_reason
            yield event
        now = time.monotonic_ns()
        self._ending = {
            "done": True,
            "done_reason": "length" if reason == "length" else "stop",
            "total_duration": now - self._began,
            "load_duration": self._job.load_nanoseconds,
            "prompt_eval_count": self._job.usage.prompt,
            "prompt_eval_duration": first - submitted,
            "eval_count": self._job.usage.completion,
            "eval_duration": now - first,
        }


def _whole_calls(events: list[ReplyEvent]) -> tuple[str, list[Json]]:
    """A call that was cut off must not be run, so it is returned as text. Then the others."""
    begun: list[tuple[str, str, list[str]]] = []
    for delta in (delta for event in events for delta in event.calls):
        if delta.name is not None:
            begun.append((delta.id, delta.name, []))
        begun[-1][2].append(delta.arguments)
    cut_off, calls = "", list[Json]()
    for id, name, parts in begun:
        if (text := "".join(parts)).strip() and isinstance(arguments := read_arguments(text), dict):
            function = {"index": len(calls), "name": name, "arguments": arguments}
            calls.append({"id": id, "function": function})
        else:
            cut_off += f'{{"name": "{name}", "arguments": {text}'
    return cut_off, calls


def _given(**fields: object) -> Json:
    return {name: value for name, value in fields.items() if value}


def _encoded(line: Json) -> bytes:
    # Python's client splits lines as `str.splitlines` does, so at these characters too.
    text = write_json(line)
    for end in "\x85\u2028\u2029":
        text = text.replace(end.encode(), b"\\u%04x" % ord(end))
    return text + b"\n"
