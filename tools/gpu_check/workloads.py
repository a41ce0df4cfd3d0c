"""The requests that are timed, and the loop that gives them to any engine."""

import random
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from tools.gpu_check.shapes import Shape

BATCH = 64
_SERVED = 96  # Requests in the serving run, of which `BATCH` at most are open at once.
_SETTLING_STEPS = 4


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    output_tokens: int
    sampling: dict[str, float] = field(default_factory=dict)
    """Greedy if empty."""


class Engine(Protocol):
    def add(self, request: Request) -> None: ...

    def step(self) -> list[int]:
        """Wait for a step. Returns how many tokens each request has, in the order of adding."""

    def clear(self) -> None:
        """Forget the requests, all of which have ended."""


class Moment(NamedTuple):
    """The end of a step."""

    seconds: float
    tokens: int
    decoding: bool
    """Every request has begun its output, and none has ended."""


class Workloads:
    def __init__(self, shape: Shape) -> None:
        self._shape = shape
        self.prompt = 128 // shape.shrink
        self.output = 128 // shape.shrink
        self.long = 8192 // shape.shrink

    def uniform(self, count: int, prompt: int, output: int) -> list[Request]:
        draw = random.Random(0)
        return [Request(self._tokens(draw, prompt), output) for _ in range(count)]

    def decodes(self) -> dict[str, list[Request]]:
        return {
            "decode": self.uniform(1, self.prompt, self.output),
            "long_decode": self.uniform(1, self.long, self.output),
            "batch_decode": self.uniform(BATCH, self.prompt, self.output),
        }

    def prefill(self) -> list[Request]:
        return self.uniform(4, self.long // 4, 1)

    def serving(self) -> list[Request]:
        """Prompts of 32 to 1,024 tokens and outputs of 16 to 128. One in four has penalties."""
        draw, shrink, requests = random.Random(1), self._shape.shrink, []
        for index in range(_SERVED):
            sampling = {"temperature": 0.8, "top_p": 0.95}
            if index % 4 == 0:
                sampling |= {"repetition_penalty": 1.1, "frequency_penalty": 0.2}
            prompt = self._tokens(draw, int(2 ** draw.uniform(5, 10)) // shrink)
            requests.append(Request(prompt, draw.randint(16, 128) // shrink, sampling))
        return requests

    def _tokens(self, draw: random.Random, count: int) -> list[int]:
        return draw.choices(range(1, self._shape.vocabulary), k=count)


def steps(engine: Engine, requests: list[Request], staggered: bool = False) -> Iterator[Moment]:
    """Run the requests to their ends. Staggered, two arrive in each step that has room for them."""
    waiting, wanted = deque(requests), [request.output_tokens for request in requests]
    start, running = time.perf_counter(), 0
    while waiting or running:
        for _ in range(min(len(waiting), 2 if staggered else BATCH, BATCH - running)):
            engine.add(waiting.popleft())
        counts = engine.step()
        running = sum(count < most for count, most in zip(counts, wanted, strict=False))
        decoding = running == len(requests) and all(counts)
        yield Moment(time.perf_counter() - start, sum(counts), decoding)
    engine.clear()


def decode_rate(moments: list[Moment]) -> float:
    """Tokens a second while every request was decoding."""
    first, *_, last = [moment for moment in moments if moment.decoding][_SETTLING_STEPS:]
    return (last.tokens - first.tokens) / (last.seconds - first.seconds)


def measure(engine: Engine, loads: Workloads, emit: Callable[[dict[str, float]], None]) -> None:
    """Emit each workload's tokens a second. Each has a run before it, for kernels to compile in."""
    for name, requests in loads.decodes().items():
        list(steps(engine, [Request(request.prompt, 4) for request in requests]))
        moments = list(steps(engine, requests))
        emit({f"{name}_tokens_per_second": decode_rate(moments)})
    emit({"batch_tokens_per_second": moments[-1].tokens / moments[-1].seconds})
    prompts = loads.prefill()
    seconds = sorted(list(steps(engine, prompts))[-1].seconds for _ in range(3))[1]
    emit({"prefill_tokens_per_second": sum(len(each.prompt) for each in prompts) / seconds})
    for name in ("first_serving", "serving"):
        *_, end = steps(engine, loads.serving(), staggered=True)
        emit({f"{name}_tokens_per_second": end.tokens / end.seconds})
