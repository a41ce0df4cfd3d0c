"""What a JSON schema and tools cost in decode speed, by the server's own clock.

Each takes turns with a plain request for the same prompt and the same number of tokens.
"""

import re
import time
from argparse import Namespace
from collections.abc import Iterator
from statistics import median
from typing import Any

import httpx

from benchmarks.harness.checks import Check, run_checks
from benchmarks.harness.driver import serve_ours
from engine import EngineError

_TOKENS = 96
_CITY = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "population": {"type": "integer"},
        "coastal": {"type": "boolean"},
        "description": {"type": "string"},
    },
    "required": ["name", "population", "coastal", "description"],
    "additionalProperties": False,
}
_CITIES = {"type": "array", "items": _CITY, "minItems": 100}  # It outlasts the token limit.
_QUESTION = "List the cities of Europe, with the population and a description of each."
_CHAT: dict[str, Any] = {"messages": [{"role": "user", "content": _QUESTION}]}
_FORMAT = {"type": "json_schema", "json_schema": {"name": "cities", "schema": _CITIES}}
_TOOL = {"type": "function", "function": {"name": "add_city", "parameters": _CITY}}


def _gaps(client: httpx.Client) -> tuple[float, float]:
    """How many gaps between tokens there have been, and their seconds."""
    pattern = r"^engine_inter_token_latency_seconds_(count|sum) (\S+)"
    found = dict(re.findall(pattern, client.get("/metrics").text, re.MULTILINE))
    return float(found["count"]), float(found["sum"])


def _decode_speed(client: httpx.Client, request: dict[str, Any]) -> float:
    before = _gaps(client)
    body = {"temperature": 0, "max_tokens": _TOKENS, "min_tokens": _TOKENS} | request
    path = "/v1/completions" if "prompt" in request else "/v1/chat/completions"
    client.post(path, json=body).raise_for_status()
    time.sleep(0.02)  # The reply may overtake the counters.
    count, seconds = (now - then for now, then in zip(_gaps(client), before, strict=True))
    if count != _TOKENS - 1:
        raise EngineError(f"The reply had {count + 1:.0f} tokens, not {_TOKENS}.")
    return count / seconds


def measure(args: Namespace, settings: dict[str, Any]) -> Iterator[Check]:
    with (
        serve_ours(settings) as server,
        httpx.Client(base_url=server.address.url, timeout=600, trust_env=False) as client,
    ):
        tools = _CHAT | {"tools": [_TOOL]}
        tools_prompt = client.post("/tokenize", json=tools).json()["tokens"]
        cases = {
            "A JSON schema": (_CHAT | {"response_format": _FORMAT}, _CHAT),
            "Tools, chosen by the model": (tools, {"prompt": tools_prompt}),
        }
        for what, pair in cases.items():
            _, *rounds = ([_decode_speed(client, r) for r in pair] for _ in range(1 + args.rounds))
            cost, (speeds, plain) = median(1 - a / b for a, b in rounds), zip(*rounds, strict=True)
            text = f"costs {cost:.1%} of {median(plain):,.0f} tokens/s"
            figures = {"cost": cost, "speeds": speeds, "plain": plain}
            yield Check(f"{what}, one stream", text, "under 10%", cost < 0.1, figures)


if __name__ == "__main__":
    run_checks("serving_costs", __doc__, measure, rounds=7)
