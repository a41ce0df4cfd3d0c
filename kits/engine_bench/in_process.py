"""`latency` and `throughput`: the engine in this process, with no HTTP."""

import time
import uuid
from collections.abc import Sequence
from functools import partial
from itertools import islice
from typing import Any

from engine.api import AsyncLLM, RequestError, RequestOutputKind, SamplingParams
from engine.discovery import Plugins
from engine.plugin import Config
from engine_bench.limit import measure_limit
from engine_bench.metrics import completed, duration, summarise
from engine_bench.options import Batches
from engine_bench.runs import Run
from engine_bench.timing import Timing, failure, run_load
from engine_bench.workloads import BenchRequest, Requests


def measure_latency(config: Config, plugins: Plugins, requests: Requests, batches: Batches) -> Run:
    """Batches, one after another, streamed."""
    size, skipped = batches.batch_size, batches.num_iters_warmup
    with AsyncLLM._from_config(requests.engine_config(config), plugins) as llm:
        requests.check_fits(llm.max_model_len)
        drawn = iter(requests.draw(size * (skipped + batches.num_iters), llm._model.vocab_size))
        rounds = [
            run_batch(llm, list(islice(drawn, size)), RequestOutputKind.DELTA)
            for _ in range(skipped + batches.num_iters)
        ][skipped:]
    timings = [timing for batch in rounds for timing in batch]
    limit = measure_limit(config, llm._model.capacity)
    succeeded = ([timing for timing in batch if not timing.error] for batch in rounds)
    least = sum(limit.least_seconds(batch) for batch in succeeded if batch)
    summary = summarise(timings, seconds=sum(map(duration, rounds)), least_seconds=least)
    return Run(summary, timings, limit)


def measure_throughput(config: Config, plugins: Plugins, requests: Requests, count: int) -> Run:
    """Every request at once, unstreamed."""
    with AsyncLLM._from_config(requests.engine_config(config), plugins) as llm:
        requests.check_fits(llm.max_model_len)
        run_batch(llm, [requests.warm_up(llm._model.vocab_size)])
        timings = run_batch(llm, requests.draw(count, llm._model.vocab_size))
    limit = measure_limit(config, llm._model.capacity)
    least = limit.least_seconds(completed(timings), llm._model.capacity.limits.max_seqs)
    return Run(summarise(timings, least_seconds=least), timings, limit)


def run_batch(
    llm: AsyncLLM,
    requests: Sequence[BenchRequest],
    kind: RequestOutputKind = RequestOutputKind.FINAL_ONLY,
) -> list[Timing]:
    """Its own cache salt keeps a batch from using the KV that an earlier one left."""
    return run_load(partial(_send, llm, kind, uuid.uuid4().hex), requests)


async def _send(llm: AsyncLLM, kind: RequestOutputKind, salt: str, request: BenchRequest) -> Timing:
    start = time.perf_counter()
    chunks = []
    try:
        prompt: Any = {"prompt_token_ids": request.prompt}
        if request.messages:
            prompt = llm.chat_prompt(request.messages)
        elif isinstance(request.prompt, str):
            prompt = {"prompt": request.prompt}
        params = SamplingParams(
            max_tokens=request.max_tokens,
            temperature=request.temperature,
            top_p=request.top_p,
            ignore_eos=request.ignore_eos,
            output_kind=kind,
        )
        async for output in llm.generate(prompt | {"cache_salt": salt}, params):
            if tokens := sum(len(choice.token_ids) for choice in output.outputs):
                chunks.append((time.perf_counter(), tokens))
    except RequestError as error:
        return failure(start, str(error))
    return Timing(
        start=start,
        end=time.perf_counter(),
        prompt_tokens=len(output.prompt_token_ids),
        cached_tokens=output.num_cached_tokens,
        output_tokens=sum(tokens for _, tokens in chunks),
        chunks=chunks if kind is RequestOutputKind.DELTA else (),
    )
