"""The four cases that `compare` measures, and the targets for each."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from benchmarks.harness.driver import ask, decode_seconds
from engine.plugin import EngineError
from engine_bench.launch import Server
from engine_bench.limit import Limit
from engine_bench.metrics import duration
from engine_bench.timing import Timing
from engine_bench.workloads import BenchRequest

OVER_OPENVINO = 1.25
OTHER_MODELS = 0.8
"""The targets over llama.cpp are for the default model. Others must reach this part of them."""


@dataclass(frozen=True)
class Row:
    title: str
    kind: Literal["decode", "prefill", "batch"]
    requests: int
    prompt: int
    reply: int
    over_llama: Mapping[str, float]
    share: float
    """This share of the limit also meets the target, for where the ratio would be past it."""

    def speed(
        self, server: Server, requests: Sequence[BenchRequest], *, may_share: bool = False
    ) -> float:
        """Tokens a second."""
        match self.kind:
            case "decode":
                [timing] = ask(server, requests, stream=True, may_share=may_share)
                return self._tokens / decode_seconds(timing)
            case "prefill":
                timings = ask(server, requests, concurrency=1)
                return self._tokens / sum(timing.latency for timing in timings)
            case "batch":
                return self._tokens / duration(ask(server, requests))

    def top_speed(self, limit: Limit) -> float:
        work = [Timing(0, 0, prompt_tokens=self.prompt, output_tokens=self.reply)] * self.requests
        at_once = self.requests if self.kind == "batch" else 1
        return self._tokens / limit.least_seconds(work, at_once, prefill=self.kind != "decode")

    @property
    def _tokens(self) -> int:
        counted = {"decode": self.reply - 1, "prefill": self.prompt, "batch": self.reply}
        return self.requests * counted[self.kind]


def _by_width(bf16: float, int8: float, int4: float) -> dict[str, float]:
    return {"bf16": bf16, "int8": int8, "int4": int4}


ROWS = {
    "decode": Row("One stream, decode", "decode", 1, 16, 128, _by_width(1.3, 1.8, 2), 0.85),
    "long": Row("Decode at 2,048 tokens", "decode", 1, 2048, 128, _by_width(1.8, 2.5, 3), 0.75),
    "prefill": Row("Prefill, 512 tokens", "prefill", 2, 512, 1, _by_width(2, 4, 3), 0.70),
    "batch": Row("16 requests, 128 in, 128 out", "batch", 16, 128, 128, _by_width(3, 4, 3), 0.65),
}


def rows_that_fit(keys: Sequence[str], context: int) -> list[str]:
    """Those that a model with this context can run. It says which it leaves out."""
    fitting = []
    for key in keys:
        if (tokens := ROWS[key].prompt + ROWS[key].reply) <= context:
            fitting.append(key)
        else:
            why = f"it takes {tokens:,} tokens, and the model's context is {context:,}"
            print(f"Leaving out the row {key}: {why}.", file=sys.stderr)
    if not fitting:
        raise EngineError("No row fits the model's context. Give other --rows, or another model.")
    return fitting
