"""Time a request to an OpenAI-compatible server. Tokens are counted from `usage`, never from
chunks: a server may put several tokens in one."""

import asyncio
import json
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import uvloop

from engine.plugin import EngineError
from engine_bench.connection import Address, Reply
from engine_bench.timing import Timing, failure
from engine_bench.workloads import BenchRequest

RUNNING_COUNTS = {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}
"""Asks for `usage` in every chunk. Not every server allows it."""

_UNEXPECTED = (ValueError, LookupError, TypeError, AttributeError, RecursionError)


@dataclass(frozen=True)
class Client:
    address: Address
    model: str
    chat: bool = False
    """Send prompts as a user's message."""
    stream: bool = True
    timeout: float = 600.0
    extra: Mapping[str, object] = field(default_factory=dict)
    """More fields for every request."""

    async def send(self, request: BenchRequest) -> Timing:
        path, body = self._encode(request)
        start = time.perf_counter()
        try:
            async with asyncio.timeout(self.timeout):
                reply = await self.address.exchange(path, body)
        except TimeoutError:
            return failure(start, f"not finished within {self.timeout:g} s (--request-timeout)")
        except OSError as error:
            return failure(start, f"{self.address.url}: {error.strerror or error}")
        if reply.status != 200:
            return failure(start, _refusal(reply))
        try:
            return _read_stream(reply) if self.stream else _read_whole(reply)
        except _UNEXPECTED:
            return failure(start, "the reply is not in the OpenAI API's form")

    def _encode(self, request: BenchRequest) -> tuple[str, bytes]:
        messages = request.messages
        if messages is None and self.chat:
            messages = [{"role": "user", "content": request.prompt}]
        body = {
            "model": self.model,
            **({"messages": messages} if messages else {"prompt": request.prompt}),
            "max_tokens": request.max_tokens,
            "temperature": request.temperature,
            "top_p": request.top_p,
            **({"ignore_eos": True} if request.ignore_eos else {}),
            **({"stream": True, "stream_options": {"include_usage": True}} if self.stream else {}),
            **self.extra,
        }
        return "/v1/chat/completions" if messages else "/v1/completions", json.dumps(body).encode()


def first_model(address: Address, timeout: float) -> str:
    """The first model that a server lists."""
    try:
        reply = uvloop.run(asyncio.wait_for(address.exchange("/v1/models"), timeout))
        if reply.status == 200:
            return str(json.loads(reply.body)["data"][0]["id"])
        reason = _refusal(reply)
    except OSError as error:
        reason = error.strerror or str(error) or "no reply in time"
    except _UNEXPECTED:
        reason = "it lists none"
    raise EngineError(
        f"Cannot list the models at {address.url}: {reason}. Check that the server is running, "
        "and --base-url and --api-key."
    )


def _refusal(reply: Reply) -> str:
    try:
        message = json.loads(reply.body)["error"]["message"]
    except _UNEXPECTED:
        message = reply.body[:300].decode(errors="replace")
    return f"HTTP {reply.status}: {str(message)[:300].strip()}"


def _read_whole(reply: Reply) -> Timing:
    return _timing(reply, json.loads(reply.body)["usage"], [])


def _read_stream(reply: Reply) -> Timing:
    usage, finished = None, False
    chunks: list[tuple[float, int, int | None]] = []  # time, characters, tokens so far
    for when, event in _events(reply):
        if error := event.get("error"):
            message = error.get("message") if isinstance(error, dict) else error
            return failure(reply.start, f"the stream ended in an error: {str(message)[:300]}")
        usage = event.get("usage") or usage
        for choice in event.get("choices") or ():
            delta = choice.get("delta") or {}
            text = choice.get("text") or delta.get("content") or delta.get("reasoning_content")
            count = (event.get("usage") or {}).get("completion_tokens")
            finished = finished or bool(choice.get("finish_reason"))
            # A token may have no text, but a chunk that only opens or closes a reply has no token.
            if text or not ("role" in delta or (finished and chunks)):
                chunks.append((when, len(text or ""), count))
    if not finished:
        return failure(reply.start, "the stream ended before the reply was finished")
    if usage is None:
        return failure(reply.start, "the server ignores stream_options.include_usage")
    return _timing(reply, usage, _share_tokens(chunks, int(usage["completion_tokens"])))


def _events(reply: Reply) -> Iterator[tuple[float, Any]]:
    """Each event of the stream, with the time at which its last byte came."""
    rest = b""
    for when, part in reply.parts:
        *lines, rest = (rest + part).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
                yield when, json.loads(data)


def _share_tokens(
    chunks: list[tuple[float, int, int | None]], total: int
) -> list[tuple[float, float]]:
    """How many tokens each chunk held: by its own running count, or else by its share of text."""
    times = [when for when, _, _ in chunks]
    counts = [count for _, _, count in chunks if count is not None]
    tokens: list[float]
    if len(counts) == len(chunks):
        tokens = [now - before for before, now in zip([0, *counts], counts, strict=False)]
    elif len(chunks) >= total or len(chunks) == 1:
        tokens = [total / len(chunks)] * len(chunks)
    else:  # The first is taken to hold one, and each of the others at least one.
        sizes = [max(size, 1) for _, size, _ in chunks[1:]]
        per_character = (total - len(chunks)) / sum(sizes)
        tokens = [1, *(1 + size * per_character for size in sizes)]
    return [(when, count) for when, count in zip(times, tokens, strict=True) if count > 0]


def _timing(reply: Reply, usage: Any, chunks: list[tuple[float, float]]) -> Timing:
    return Timing(
        start=reply.start,
        end=reply.parts[-1][0],
        prompt_tokens=int(usage["prompt_tokens"]),
        cached_tokens=int((usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0),
        output_tokens=int(usage["completion_tokens"]),
        chunks=chunks,
    )
