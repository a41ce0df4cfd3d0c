"""The prefix cache on disk, at real layer widths: a first token after `kill -9`, and its cost to
decoding. It uses a cache folder of its own, beside the user's."""

import os
import signal
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import asdict
from pathlib import Path
from statistics import median
from typing import Any

import httpx

from benchmarks.harness import checks, options, shapes
from benchmarks.harness.cache import peers_folder
from benchmarks.harness.checks import Check
from benchmarks.harness.corpus import Prompts
from benchmarks.harness.driver import NAME, ask, decode_seconds
from benchmarks.harness.tables import show
from engine.plugin import EngineError
from engine_bench.launch import Server, launch_engine

_PARTS = "restart", "decode"
_FORMAT = "Q4_K_M"
_PROMPT = 4096
_SETTLE_SECONDS = 3  # From the reply to the kill.
_TURNS, _TURN_PROMPT, _TURN_REPLY = 3, 320, 96

Serve = Callable[..., AbstractContextManager[Server]]


def first_token(server: Server, prompt: list[int]) -> tuple[float, int, object]:
    """Its seconds, the cached tokens, and the token with the 20 highest logprobs."""
    body = {"model": NAME, "prompt": prompt, "max_tokens": 1, "temperature": 0, "logprobs": 20}
    with httpx.Client(base_url=server.address.url, timeout=None, trust_env=False) as client:
        began = time.perf_counter()
        reply = client.post("/v1/completions", json=body).raise_for_status().json()
        seconds = time.perf_counter() - began
    return seconds, reply["usage"]["prompt_tokens_details"]["cached_tokens"], reply["choices"]


def drop_from_memory(folder: Path) -> None:
    for file in filter(Path.is_file, folder.rglob("*")):
        with file.open("rb") as opened:
            os.fsync(opened.fileno())
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def restart(serve: Serve, cache: Path, prompts: Prompts, rounds: int) -> Check:
    computed, restored = [], []
    texts = [prompts.tokens(_PROMPT) for _ in range(rounds)]
    for turn in range(rounds + 1):
        with serve() as server:
            ask(server, prompts.requests(1, 16, 4))
            if turn:
                drop_from_memory(cache)
                restored.append(first_token(server, texts[turn - 1]))
            if turn < rounds:
                computed.append(first_token(server, texts[turn]))
                time.sleep(_SETTLE_SECONDS)
                os.kill(server.pid, signal.SIGKILL)
    cold, warm = ([each[0] for each in side] for side in (computed, restored))
    cached, gain = min(each[1] for each in restored), median(cold) / median(warm)
    same = [each[2] for each in computed] == [each[2] for each in restored]
    return Check(
        f"First token of {_PROMPT:,} after `kill -9`, from a disk cache that is not in memory",
        f"{median(warm):.2f} s in place of {median(cold):.1f} s ({gain:.0f}x), {cached:,} tokens "
        f"cached, {'the same' if same else 'other'} bits",
        "10x, the same bits",
        gain >= 10 and same,
        {"computed_seconds": cold, "restored_seconds": warm, "cached_tokens": cached},
    )


def decoding(serve: Serve, cache: Path, prompts: Prompts, rounds: int) -> Check:
    """Each request follows the last at once, so it decodes while that one's pages are saved."""
    ratios, files = [], len(list(cache.rglob("*")))
    with serve() as on, serve(disk_cache=False) as off:
        for turn in range(rounds):
            requests, seconds = prompts.requests(_TURNS, _TURN_PROMPT, _TURN_REPLY), {}
            for server in (on, off) if turn % 2 else (off, on):
                timings = ask(server, requests, stream=True, concurrency=1)
                seconds[server] = sum(map(decode_seconds, timings[1:]))
                time.sleep(1)  # What is left to save must not slow the other server.
            ratios.append(seconds[off] / seconds[on])
    if len(list(cache.rglob("*"))) == files:
        raise EngineError("Nothing was saved to disk, so its cost has not been measured.")
    return Check(
        "Decoding with the disk cache on, while it saves",
        f"{median(ratios):.3f}x the speed with it off",
        "0.98x",
        median(ratios) >= 0.98,
        {"speed_ratios": ratios},
    )


def measure(args: Namespace, settings: dict[str, Any]) -> Iterator[Check]:
    prompts = Prompts(shapes.TOKENIZER)
    with tempfile.TemporaryDirectory(dir=peers_folder()) as cache:

        def serve(**more: object) -> AbstractContextManager[Server]:
            variables = {"ENGINE_CACHE_DIR": cache, "ENGINE_DISK_CACHE": ""}  # The default.
            return launch_engine(settings | more | {"served_model_name": NAME}, variables)

        if "restart" in args.parts:
            yield restart(serve, Path(cache), prompts, args.rounds)
        if "decode" in args.parts:
            yield decoding(serve, Path(cache), prompts, 4 * args.rounds)


def main() -> None:
    parser = options.common_parser(__doc__, rounds=3)
    parser.add_argument(
        "--shapes",
        type=options.some_of(list(shapes.SHAPES)),
        default="dense,qwen3.5",
        help="to run",
    )
    parser.add_argument(
        "--parts", type=options.some_of(_PARTS), default=",".join(_PARTS), help="to run"
    )
    args = parser.parse_args()
    for shape in args.shapes:
        file, title = shapes.cached_file(shape, _FORMAT), shapes.SHAPES[shape].title
        settings = {"model": str(file), "max_model_len": 8192, **options.PLAIN, **dict(args.set)}
        found = [{"width": _FORMAT, **asdict(check)} for check in measure(args, settings)]
        show(checks.table(title, found))
        options.save(args, "disk_cache", {"rounds": args.rounds, "checks": found}, model=title)


if __name__ == "__main__":
    options.run_main(main)
