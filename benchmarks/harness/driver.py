"""Send requests to a server, and insist that it did exactly the work that was asked."""

import os
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager

from engine.plugin import EngineError
from engine_bench.client import RUNNING_COUNTS, Client
from engine_bench.launch import Server, launch_engine
from engine_bench.options import Load
from engine_bench.timing import Timing, run_load
from engine_bench.workloads import BenchRequest

NAME = "model"


def keep_to_two_cores() -> list[int]:
    """Pin this process, and so the servers that it starts. Returns the cores."""
    cores = sorted(os.sched_getaffinity(0))[:2]
    if len(cores) < 2:
        raise EngineError("This benchmark needs two cores.")
    os.sched_setaffinity(0, cores)
    return cores


def serve_ours(settings: Mapping[str, object]) -> AbstractContextManager[Server]:
    return launch_engine({**settings, "served_model_name": NAME})


def ask(
    server: Server,
    requests: Sequence[BenchRequest],
    *,
    stream: bool = False,
    concurrency: int | None = None,
    may_share: bool = False,
    model: str = NAME,
) -> list[Timing]:
    client = Client(server.address, model, stream=stream, extra=RUNNING_COUNTS if stream else {})
    timings = run_load(client.send, requests, Load(max_concurrency=concurrency))
    for request, timing in zip(requests, timings, strict=True):
        if timing.error:
            raise EngineError(f"A request failed: {timing.error}")
        asked = len(request.prompt or ()), request.max_tokens, 0
        done = timing.prompt_tokens, timing.output_tokens, 0 if may_share else timing.cached_tokens
        if done != asked:
            raise EngineError(f"Prompt, output and cached tokens were {done}, not {asked}.")
    return timings


def decode_seconds(timing: Timing) -> float:
    """The time of a streamed reply's tokens after the first."""
    if timing.per_token is None:
        raise EngineError("The whole reply came in one chunk, so its decoding cannot be timed.")
    return timing.per_token * (timing.output_tokens - 1)
