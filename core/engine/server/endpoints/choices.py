"""A reply that is a list of choices, whole or streamed."""

import asyncio
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator

from engine.api import CompletionOutput, RequestOutput
from engine.server.job import Job, Reply
from engine.server.protocol.base import Json, write_json
from engine.server.protocol.sampling import ChoicesRequest, StreamOptions

_DONE = b"data: [DONE]\n\n"


class Usage:
    def __init__(self) -> None:
        self.prompt = self.cached = self.completion = self.reasoning = 0
        self._counted: set[int] = set()

    def add(self, number: int, output: RequestOutput) -> None:
        if number not in self._counted:
            self._counted.add(number)
            self.prompt += len(output.prompt_token_ids)
            self.cached += output.num_cached_tokens
        for choice in output.outputs:
            self.completion += len(choice.token_ids)

    def body(self) -> Json:
        return {
            "prompt_tokens": self.prompt,
            "completion_tokens": self.completion,
            "total_tokens": self.prompt + self.completion,
            "prompt_tokens_details": {"cached_tokens": self.cached},
            "completion_tokens_details": {"reasoning_tokens": self.reasoning},
        }


class Choices(ABC):
    """The reply to a job whose prompts have been submitted."""

    def __init__(self, job: Job, request: ChoicesRequest, id_prefix: str, kind: str) -> None:
        self._job = job
        self._n = request.n
        self._stream_options = request.stream_options if request.stream else None
        self._head = {
            "id": f"{id_prefix}-{secrets.token_hex(16)}",
            "object": kind,
            "created": int(time.time()),
            "model": job.model,
        }
        self.usage = Usage()
        self.once: Json = {}  # More fields of the whole reply, or of a stream's first chunk.
        # Parts that go out with the first token, so that a client's first chunk times that token.
        self.opening: list[Json] = []

    @abstractmethod
    def shape(self, index: int, output: RequestOutput, choice: CompletionOutput) -> Json:
        """The choice of this index in the reply, or its next part."""

    async def reply(self) -> Reply:
        if self._stream_options:
            return self._stream(self._stream_options)
        choices = []
        async for number, output in self._job.outputs():
            choices += await self._parts(number, output)
        choices.sort(key=lambda choice: choice["index"])
        return self._head | self.once | {"choices": choices, "usage": self.usage.body()}

    async def _stream(self, options: StreamOptions) -> AsyncIterator[bytes]:
        # What is around a chunk's choice is written once, not for each token.
        start, later_start = _chunk_start(self._head | self.once), _chunk_start(self._head)
        end = _chunk_end(None) if options.include_usage else b"]}\n\n"
        try:
            async for number, output in self._job.outputs():
                parts, self.opening = self.opening + await self._parts(number, output), []
                if options.continuous_usage_stats:
                    end = _chunk_end(self.usage.body())
                chunks = []
                for part in parts:
                    chunks.append(start + write_json(part) + end)
                    start = later_start
                yield b"".join(chunks)
            if options.include_usage:
                yield start + _chunk_end(self.usage.body())
        except Exception as error:
            cause = self._job.explain(error)
            yield b"data: %b\n\n%b" % (write_json(cause.body()), _DONE)
            raise cause from None
        yield _DONE

    async def _parts(self, number: int, output: RequestOutput) -> list[Json]:
        """Count and shape an output of prompt `number`."""

        def shape_each() -> list[Json]:
            first = number * self._n
            return [self.shape(first + choice.index, output, choice) for choice in output.outputs]

        self.usage.add(number, output)
        scored = sum(len(choice.logprobs or ()) for choice in output.outputs)
        if output.prompt_logprobs or scored > 256:
            return await asyncio.to_thread(shape_each)
        return shape_each()


def _chunk_start(fields: Json) -> bytes:
    return b"data: " + write_json(fields)[:-1] + b',"choices":['


def _chunk_end(usage: Json | None) -> bytes:
    return b'],"usage":%b}\n\n' % write_json(usage)
