"""A chat with as many of Qwen3-30B-A3B's layers as fit in a share of the machine's memory.

Each file is Q4_K_M with random weights, and is deleted once it has been measured.
"""

import argparse
import shutil
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import psutil

from benchmarks.harness import checks, options, shapes
from benchmarks.harness.cache import peers_folder
from benchmarks.harness.checks import Check
from benchmarks.harness.driver import NAME, decode_seconds, serve_ours
from benchmarks.harness.real_size_tables import allowed_memory
from benchmarks.harness.tables import show
from engine.plugin import EngineError
from engine_bench.client import RUNNING_COUNTS, Client
from engine_bench.metrics import completed
from engine_bench.timing import run_load
from engine_bench.workloads import BenchRequest

_SHAPE, _FORMAT = shapes.SHAPES["moe"], "Q4_K_M"
_QUESTION = [{"role": "user", "content": "How does a bicycle stay upright while it moves?"}]
_REPLY = 32
_MOST_GROWTH = 1.25  # Of a time for each byte, over that of the smallest file.


@dataclass(frozen=True)
class Chat:
    layers: int
    file_bytes: int
    step_bytes: int
    kv_bytes: int
    peak_bytes: int
    start_seconds: float
    """From the launch to the first token."""
    token_seconds: float


def layers_within(size: float) -> int:
    fitting = (
        layers
        for layers in range(_SHAPE.all_layers, 1, -1)
        if shapes.file_bytes(_SHAPE, _FORMAT, layers) <= size
    )
    return next(fitting, 1)


def chat(layers: int, settings: dict[str, Any]) -> Chat:
    size, costs = shapes.file_bytes(_SHAPE, _FORMAT, layers), shapes.costs(_SHAPE, _FORMAT, layers)
    if size > shutil.disk_usage(peers_folder()).free:
        raise EngineError(f"{peers_folder()} needs {size / 2**30:.1f} GiB free. Lower --percents.")
    with tempfile.TemporaryDirectory(dir=peers_folder()) as folder:
        shapes.write_file(file := Path(folder, "model.gguf"), _SHAPE, _FORMAT, layers)
        with serve_ours({"model": str(file), **options.PLAIN, **settings}) as server:
            client = Client(server.address, NAME, extra=RUNNING_COUNTS)
            request = BenchRequest(None, _REPLY, messages=_QUESTION)
            [timing] = completed(run_load(client.send, [request]))
            peak = server.peak_memory() or 0
    kv_bytes = (timing.prompt_tokens + _REPLY) * costs.kv_bytes
    start, token = timing.chunks[0][0] - server.launched, decode_seconds(timing) / (_REPLY - 1)
    return Chat(layers, size, costs.step_bytes, kv_bytes, peak, start, token)


def judge(found: Chat, smallest: Chat) -> Check:
    growth = max(
        found.start_seconds / smallest.start_seconds / (found.file_bytes / smallest.file_bytes),
        found.token_seconds / smallest.token_seconds / (found.step_bytes / smallest.step_bytes),
    )
    most = allowed_memory(found.file_bytes, found.kv_bytes)
    return Check(
        f"A chat with {found.layers} of its layers, {found.file_bytes / 2**30:.1f} GiB",
        f"first token {found.start_seconds:.1f} s after launch, {1 / found.token_seconds:.1f} "
        f"tokens/s, {found.peak_bytes / 2**30:.1f} GiB of memory",
        f"at most {most / 2**30:.1f} GiB; times in line with the size",
        found.peak_bytes <= most and growth <= _MOST_GROWTH,
        asdict(found),
    )


def _percents(text: str) -> list[int]:
    percents = sorted(map(options.positive, text.split(",")))
    if percents[-1] > 100:
        raise argparse.ArgumentTypeError("must be at most 100")
    return percents


def main() -> None:
    parser = options.common_parser(__doc__)
    parser.add_argument("--percents", type=_percents, default="10,30,70", help="of the memory")
    args, memory = parser.parse_args(), psutil.virtual_memory().total
    chats = [chat(layers_within(memory * each / 100), dict(args.set)) for each in args.percents]
    judged = [{"width": _FORMAT, **asdict(judge(each, chats[0]))} for each in chats]
    show(checks.table(_SHAPE.title, judged))
    options.save(args, "large_model", {"checks": judged}, model=_SHAPE.title)


if __name__ == "__main__":
    options.run_main(main)
