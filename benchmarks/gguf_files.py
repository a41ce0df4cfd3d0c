"""llama.cpp's Q8_0 and Q4_0 files, against the same model under --quantization, over HTTP."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import product
from statistics import median
from typing import Any

from benchmarks.harness.checks import Check, run_checks
from benchmarks.harness.corpus import Prompts
from benchmarks.harness.driver import ask, serve_ours
from benchmarks.peers.llama_cpp import FORMATS, gguf
from engine_bench.launch import Server
from engine_bench.metrics import duration

_LOADS = {"decode": (8, 96), "prefill": (512, 1)}  # tokens in the prompt, and in the reply


def measure(args: Namespace, settings: dict[str, Any]) -> Iterator[Check]:
    width, prompts = settings.get("quantization", "bf16"), Prompts(args.model)
    settings = settings | {"kv_cache_memory_bytes": 256 << 20}
    flagged = settings | {"model": str(gguf(args.model, width))}
    ways = {f"A {FORMATS[width]} file": {k: v for k, v in flagged.items() if k != "quantization"}}
    if width == "int4":  # The file's head is at int8, unless the flag rounds it.
        ways["The same with --quantization int4"] = flagged

    def speed(server: Server, load: str) -> float:
        prompt, reply = _LOADS[load]
        return max(prompt, reply) / duration(ask(server, prompts.requests(1, prompt, reply)))

    with ExitStack() as stack:
        ours, *files = (stack.enter_context(serve_ours(s)) for s in (settings, *ways.values()))
        for (way, file), load in product(zip(ways, files, strict=True), _LOADS):
            _, *rounds = ((speed(file, load), speed(ours, load)) for _ in range(1 + args.rounds))
            share, (found, usual) = median(a / b for a, b in rounds), zip(*rounds, strict=True)
            text = f"{median(found):,.0f} tokens/s, {share:.1%} of {width}'s"
            figures = {"share": share, "file": found, width: usual}
            yield Check(f"{way}, {load}", text, "over 90%", share > 0.9, figures)


if __name__ == "__main__":
    run_checks("gguf_files", __doc__, measure, rounds=5, widths="int8,int4")
