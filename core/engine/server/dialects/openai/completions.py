"""/v1/completions."""

from collections.abc import Sequence
from dataclasses import replace

from engine.api import CompletionOutput, RequestOutput, SamplingParams
from engine.server.dialects.openai.completion_body import CompletionRequest
from engine.server.endpoints.choices import Choices
from engine.server.job import Job, Reply
from engine.server.logprobs import CompletionLogprobs
from engine.server.protocol.base import Json
from engine.server.protocol.prompts import engine_prompts
from engine.server.sampling import answer_form, form_field, sampling_params


async def complete(job: Job, request: CompletionRequest) -> Reply:
    """Continue prompts."""
    await start_completion(job, request)
    return await _Texts(job, request).reply()


async def start_completion(job: Job, request: CompletionRequest) -> None:
    job.renames |= {"structured_outputs": form_field(request), "prompt_logprobs": "logprobs"}
    params = sampling_params(
        request,
        max_tokens=request.max_tokens,
        logprobs=request.logprobs,
        prompt_logprobs=request.logprobs if request.echo else None,
        structured_outputs=answer_form(request),
    )
    prompts = engine_prompts(request.prompt, request.add_special_tokens, request.cache_salt)
    if request.suffix:
        await submit_infill(job, params, prompts[0], prompts[0]["prompt"], request.suffix)
    else:
        await job.submit(prompts, params)


async def submit_infill(
    job: Job,
    params: SamplingParams,
    options: Json,
    prefix: str,
    suffix: str,
    files: Sequence[tuple[str, str]] = (),
) -> None:
    """Ask for the text between `prefix` and `suffix`. `options` are the prompt's other keys."""
    infill = job.service.loaded.infill()
    text = await job.run(infill.prompt, prefix, suffix, files)
    if not params.ignore_eos:
        stops = [*(params.stop_token_ids or ()), *infill.stop_token_ids]
        params = replace(params, stop_token_ids=stops)
    await job.submit([options | {"prompt": text}], params)


class _Texts(Choices):
    def __init__(self, job: Job, request: CompletionRequest) -> None:
        super().__init__(job, request, "cmpl", "text_completion")
        self._request = request
        self._tokenizer = job.service.loaded.tokenizer
        self._started: dict[int, CompletionLogprobs | None] = {}
        self._firsts: dict[int, RequestOutput] = {}  # By prompt: only they have its logprobs.

    def shape(self, index: int, output: RequestOutput, choice: CompletionOutput) -> Json:
        part: Json = {
            "index": index,
            "text": choice.text,
            "logprobs": None,
            "finish_reason": choice.finish_reason,
        }
        if index not in self._started:
            self._start(index, self._firsts.setdefault(index // self._request.n, output), part)
        if logprobs := self._started[index]:
            logprobs.add(choice.token_ids, choice.logprobs or [])
            part["logprobs"] = logprobs.take()
        if self._request.return_token_ids:
            part["token_ids"] = choice.token_ids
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
