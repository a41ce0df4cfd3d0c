"""llama-server's /infill."""

from collections.abc import AsyncIterator

from engine.api import RequestOutput
from engine.server.dialects.openai.completions import submit_infill
from engine.server.job import Job, Reply
from engine.server.protocol.base import Json, write_json
from engine.server.protocol.infill import InfillRequest
from engine.server.sampling import answer_form, form_field, sampling_params


async def infill(job: Job, request: InfillRequest) -> Reply:
    """Write the text between a prefix and a suffix."""
    job.renames |= {
        "structured_outputs": form_field(request),
        "prompt": "input_prefix",
        "suffix": "input_suffix",
    }
    params = sampling_params(
        request, max_tokens=request.max_tokens, structured_outputs=answer_form(request)
    )
    prefix, shared = request.input_prefix + request.prompt, {"cache_salt": request.cache_salt}
    files = [(file.filename, file.text) for file in request.input_extra]
    await submit_infill(job, params, shared, prefix, request.input_suffix, files)
    if request.stream:
        return _events(job)
    [output] = [output async for _, output in job.outputs()]
    [choice] = output.outputs
    tokens = choice.token_ids if request.return_tokens or request.return_token_ids else []
    return _part(output, choice.text, tokens, len(choice.token_ids)) | _ending(job, output)


async def _events(job: Job) -> AsyncIterator[bytes]:
    count = 0
    try:
        async for _, output in job.outputs():
            [choice] = output.outputs
            count += len(choice.token_ids)
            if choice.token_ids:
                yield _event(_part(output, choice.text, choice.token_ids, count))
            if output.finished:  # Clients read no text from the event that says so.
                yield _event(_part(output, "", [], count) | _ending(job, output))
    except Exception as error:
        cause = job.explain(error)
        yield _event(cause.body())
        raise cause from None


def _event(data: Json) -> bytes:
    return b"data: %b\n\n" % write_json(data)


def _part(output: RequestOutput, text: str, tokens: list[int], count: int) -> Json:
    return {
        "index": 0,
        "content": text,
        "tokens": tokens,
        "stop": False,
        "tokens_predicted": count,
        "tokens_evaluated": len(output.prompt_token_ids),
    }


def _ending(job: Job, output: RequestOutput) -> Json:
    [choice] = output.outputs
    word = choice.stop_reason if isinstance(choice.stop_reason, str) else ""
    return {
        "stop": True,
        "model": job.model,
        "stop_type": "word" if word else "eos" if choice.finish_reason == "stop" else "limit",
        "stopping_word": word,
        "truncated": False,
        "tokens_cached": output.num_cached_tokens,
        "timings": _timings(output),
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
