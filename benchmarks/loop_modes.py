"""The loop on a thread of the server, against the loop in a process of its own, over HTTP.

The two servers take turns. The platform's own choice should be the faster, or close to it.
"""

import threading
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from statistics import median
from typing import Any

import httpx

from benchmarks.harness.checks import Check, run_checks
from benchmarks.harness.corpus import Prompts
from benchmarks.harness.driver import ask, serve_ours
from engine.discovery import load_plugins
from engine_bench.launch import Server
from engine_bench.metrics import duration

_PROMPT, _REPLY = 16, 32
_CASES = {
    "One stream": (1, False),
    "16 streams": (16, False),
    "One stream while /metrics is polled without pause": (1, True),
}


@contextmanager
def _polling(server: Server) -> Iterator[None]:
    """Keep the server's event loop busy with work that needs no step."""
    done = threading.Event()

    def poll() -> None:
        while not done.is_set():
            client.get("/metrics").raise_for_status()

    with httpx.Client(base_url=server.address.url, trust_env=False) as client:
        (thread := threading.Thread(target=poll)).start()
        try:
            yield
        finally:
            done.set()
            thread.join()


def _speed(server: Server, prompts: Prompts, streams: int, polled: bool) -> float:
    requests = prompts.requests(streams, _PROMPT, _REPLY)
    with _polling(server) if polled else nullcontext():
        return streams * _REPLY / duration(ask(server, requests, stream=True))


def measure(args: Namespace, settings: dict[str, Any]) -> Iterator[Check]:
    prompts, default = Prompts(args.model), load_plugins().platforms[settings["platform"]].loop_mode
    with (
        serve_ours(settings | {"loop_mode": "thread"}) as thread,
        serve_ours(settings | {"loop_mode": "process"}) as process,
    ):
        for server in (thread, process):
            _speed(server, prompts, 1, polled=False)
        for what, case in _CASES.items():
            rounds = [
                [_speed(server, prompts, *case) for server in (thread, process)]
                for _ in range(args.rounds)
            ]
            speeds = dict(zip(("thread", "process"), zip(*rounds, strict=True), strict=True))
            typical = {mode: median(each) for mode, each in speeds.items()}
            text = ", ".join(
                f"{speed:,.0f} tokens/s in a {mode}" for mode, speed in typical.items()
            )
            met = typical[default] >= 0.95 * max(typical.values())
            yield Check(what, text, f"the default, a {default}, within 5%", met, speeds)


if __name__ == "__main__":
    run_checks("loop_modes", __doc__, measure, rounds=3)
