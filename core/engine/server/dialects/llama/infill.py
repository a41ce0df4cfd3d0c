"""/infill."""

from collections.abc import AsyncIterator
from typing import Annotated, Literal

from engine.api import RequestOutput
from engine.api.generation import Gap
from engine.outputs.message_reader import ReplyEvent
from engine.server.endpoint import Reply, Stream
from engine.server.job import Job
from engine.server.protocol.base import Items, Object, Refused, at_most
from engine.server.protocol.json_text import Json, data_event
from engine.server.protocol.limits import MAX_INPUTS
from engine.server.protocol.sampling import ChoicesRequest


class ExtraFile(Object):
    text: str
    filename: str = "untitled"


class InfillRequest(ChoicesRequest):
    refused = {
        "n_cmpl": Refused("use `n` and `suffix` on /v1/completions", 1),
        "n_probs": Refused("use `logprobs` and `suffix` on /v1/completions", 0),
    }
    input_prefix: str
    input_suffix: str
    input_extra: Annotated[Items[ExtraFile], at_most(MAX_INPUTS)] = []
    prompt: str = ""  # The rest of the prefix.
    n: Literal[1] = 1
    return_tokens: bool = False


async def fill_in(job: Job, request: InfillRequest) -> Reply:
    """Write the text between a prefix and a suffix."""
    job.renames |= {"prompt": "input_prefix", "suffix": "input_suffix"} | request.form_renames()
    files = [(file.filename, file.text) for file in request.input_extra]
    gap = Gap(request.input_prefix + request.prompt, request.input_suffix, files)
    await job.submit(request.generation(gap, request.form(), max_tokens=request.max_tokens))
    if request.stream:
        return Stream(_chunks(job))
    [event] = [event async for event in job.events()]
    tokens = event.token_ids if request.return_tokens or request.return_token_ids else []
    return _part(job, event.content, tokens) | _ending(job, event)


async def _chunks(job: Job) -> AsyncIterator[bytes]:
    async for event in job.events():
        if event.token_ids:
            yield data_event(_part(job, event.content, event.token_ids))
        if event.finish_reason:  # Clients read no text from the chunk that says so.
            yield data_event(_part(job, "", []) | _ending(job, event))


def _part(job: Job, text: str, tokens: list[int]) -> Json:
    return {
        "index": 0,
        "content": text,
        "tokens": tokens,
        "stop": False,
        "tokens_predicted": job.usage.completion,
        "tokens_evaluated": job.usage.prompt,
    }


def _ending(job: Job, event: ReplyEvent) -> Json:
    word = event.stop_string or ""
    return {
        "stop": True,
        "model": job.model,
        "stop_type": "word" if word else "eos" if event.finish_reason == "stop" else "limit",
        "stopping_word": word,
        "truncated": False,
        "tokens_cached": job.usage.cached,
        "timings": _timings(event.output),
    }


def _timings(output: RequestOutput) -> Json:
    times, cached = output.metrics, output.num_cached_tokens
    assert times is not None
    first = times.first_token_ts
    phases = {
        "prompt": (len(output.prompt_token_ids) - cached, times.scheduled_ts, first),
        "predicted": (times.num_generation_tokens, first, times.last_token_ts),
    }
    timings: Json = {"cache_n": cached}
    for name, (count, start, end) in phases.items():
        seconds = end - start if start and end else 0.0
        timings[f"{name}_n"] = count
        timings[f"{name}_ms"] = 1000 * seconds
        timings[f"{name}_per_token_ms"] = 1000 * seconds / count if count else 0.0
        timings[f"{name}_per_second"] = count / seconds if seconds else 0.0
    return timings
