"""Start a server on 127.0.0.1, load it with good, bad and abandoned requests, and judge it."""

import argparse
import asyncio
import json
import random
import statistics
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress

import httpx
import psutil

from tests.support.chat import WEATHER, user
from tests.support.models import SMALL
from tests.support.server import Server, serve, wait_for

CHAT, COMPLETIONS, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
PATIENCE = 300  # Seconds after which a request counts as hung.
GROWTH_ALLOWED = 16 << 20

SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "maxLength": 20}}}
GOOD = [
    (COMPLETIONS, {"prompt": "The capital of France is", "max_tokens": 12}),
    (COMPLETIONS, {"prompt": ["One, two,", "Red, green,"], "n": 2, "max_tokens": 4}),
    (COMPLETIONS, {"prompt": "A B C D", "echo": True, "logprobs": 5, "max_tokens": 0}),
    (COMPLETIONS, {"prompt": "1, 2, 3,", "stop": ["7"], "max_tokens": 24}),
    (CHAT, {"messages": user("Tell a story."), "temperature": 1, "seed": 3, "max_tokens": 24}),
    (CHAT, {"messages": user("A city?"), "structured_outputs": {"json": SCHEMA}, "max_tokens": 16}),
    (
        CHAT,
        {
            "messages": user("Rome?"),
            "tools": [WEATHER],
            "tool_choice": "required",
            "max_tokens": 32,
        },
    ),
    (RESPONSES, {"input": "Say hello.", "max_output_tokens": 8}),
]
BAD = [
    (COMPLETIONS, b'{"prompt": "a", "temperature": NaN}'),
    (COMPLETIONS, b'{"prompt": "\\ud800"}'),
    (COMPLETIONS, b'{"prompt": [[1, 2], [999999999]]}'),
    (COMPLETIONS, b'{"prompt": "%b"}' % (b"word " * 5000)),
    (CHAT, b'{"mesages": []}'),
    (CHAT, b"[" * 5000),
    (RESPONSES, b'{"input": "a", "structured_outputs": {"regex": "("}}'),
    (RESPONSES, b'{"input": "a", "structured_outputs": {"json": {"$ref": "#"}}}'),
]


def gist(reply: dict) -> list:
    """What a good request must get, whatever else is running."""
    if "output" in reply:
        return [item["content"] for item in reply["output"]]
    for choice in reply["choices"]:
        for call in choice.get("message", {}).get("tool_calls", ()):
            del call["id"]
    return reply["choices"]


class Soak:
    def __init__(self, server: Server, seconds: float) -> None:
        self.server = server
        self.expected = [
            gist(server.http.post(path, json={"temperature": 0} | body).raise_for_status().json())
            for path, body in GOOD
        ]
        self.deadline = time.monotonic() + seconds
        self.outcomes: Counter[str] = Counter()
        self.faults: Counter[str] = Counter()
        self.memory: list[int] = []

    async def client(self, seed: int) -> None:
        rng = random.Random(seed)
        options = {"timeout": PATIENCE, "trust_env": False, "verify": False}  # Plain HTTP.
        async with httpx.AsyncClient(base_url=self.server.url, **options) as http:
            while time.monotonic() < self.deadline:
                [act] = rng.choices([self.good, self.bad, self.abandoned], [6, 2, 2])
                try:
                    self.outcomes[f"{act.__name__}: {await act(http, rng)}"] += 1
                except (AssertionError, httpx.HTTPError, OSError) as error:
                    self.faults[f"{act.__name__}: {error!r}"[:200]] += 1

    async def good(self, http: httpx.AsyncClient, rng: random.Random) -> str:
        number, stream = rng.randrange(len(GOOD)), rng.random() < 0.5
        path, body = GOOD[number]
        body = {"temperature": 0, "stream": stream} | body
        if rng.random() < 0.2:  # New prefixes keep the cache turning over.
            body["cache_salt"] = str(rng.random())
        reply = await http.post(path, json=body)
        if reply.status_code == 429:
            await asyncio.sleep(float(reply.headers["retry-after"]))
            return "refused with 429"
        assert reply.status_code == 200, reply.text
        if not stream:
            assert gist(reply.json()) == self.expected[number], f"request {number} changed"
        elif path == RESPONSES:
            last = json.loads(reply.text.rpartition("data: ")[2])
            assert gist(last["response"]) == self.expected[number], f"request {number} changed"
        else:
            assert reply.text.endswith("data: [DONE]\n\n"), "a stream was cut off"
            ends = reply.text.count('"finish_reason":"')
            assert ends == len(self.expected[number]), reply.text[-200:]
        return "answered"

    async def bad(self, http: httpx.AsyncClient, rng: random.Random) -> str:
        path, body = rng.choice(BAD)
        reply = await http.post(path, content=body)
        assert reply.status_code in (400, 429), reply.text
        assert reply.json()["error"]["message"]
        return "refused"

    async def abandoned(self, http: httpx.AsyncClient, rng: random.Random) -> str:
        request = {"prompt": "Once", "max_tokens": 1000, "ignore_eos": True}
        body = json.dumps(request | {"stream": rng.random() < 0.5}).encode()
        head = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\n"
        head += b"Content-Length: %d\r\n\r\n" % len(body)
        how = rng.choice(["in the upload", "after a while", "at the first token"])
        reader, writer = await asyncio.open_connection("127.0.0.1", self.server.port)
        writer.write(head + (body[:9] if how == "in the upload" else body))
        if how == "at the first token" and b"true}" in body:
            with suppress(TimeoutError, asyncio.IncompleteReadError):
                await asyncio.wait_for(reader.readuntil(b"}"), PATIENCE)
        else:
            await asyncio.sleep(2 * rng.random())
        writer.transport.abort()
        return how

    async def watch(self) -> None:
        process = psutil.Process(self.server.process.pid)
        while time.monotonic() < self.deadline:
            self.memory.append(process.memory_info().rss)
            if (await asyncio.to_thread(self.server.http.get, "/health")).status_code != 200:
                self.faults["/health failed"] += 1
            if len(self.memory) % 30 == 0:
                print(
                    f"{self.outcomes.total():,} requests, {self.memory[-1] >> 20} MiB", flush=True
                )
            await asyncio.sleep(1)

    async def run(self, clients: int) -> None:
        await asyncio.gather(self.watch(), *map(self.client, range(clients)))

    def verdicts(self) -> dict[str, bool]:
        with suppress(AssertionError):
            wait_for(self.server.is_idle, seconds=10)
        blocks = self.server.metrics()["engine_kv_cache_blocks_used"]
        # The first quarter warms up: the KV cache's pages are touched only when first used.
        quarter = max(1, len(self.memory) // 4)
        early = statistics.median(self.memory[quarter : 2 * quarter])
        late = statistics.median(self.memory[-quarter:])
        answered = self.outcomes["good: answered"]
        return {
            f"{answered:,} good requests answered, {self.faults.total()} faults": (
                answered > 0 and not self.faults
            ),
            f"{blocks:.0f} KV blocks held at the end": self.server.is_idle(),
            f"{early / 2**20:.0f} MiB in the second quarter, {late / 2**20:.0f} in the last": (
                late - early < GROWTH_ALLOWED
            ),
            "the log has no traceback": 'File "' not in self.server.log,
        }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument(
        "--batch", type=int, default=16, help="There are ten times as many clients."
    )
    options, flags = parser.parse_known_args()  # The rest go to `engine serve`.
    limits = ["--max-num-seqs", options.batch, "--max-queued-requests", 8 * options.batch]
    limits += ["--max-model-len", 1024, "--kv-cache-memory-bytes", "48M"]
    with (
        tempfile.TemporaryDirectory() as cache,
        serve(options.model, *limits, *flags, env={"ENGINE_CACHE_DIR": cache}) as server,
    ):
        soak = Soak(server, max(options.seconds, 4))
        asyncio.run(soak.run(10 * options.batch))
        verdicts = soak.verdicts()
    for outcome, count in [*sorted(soak.outcomes.items()), *soak.faults.most_common(10)]:
        print(f"{count:8,}  {outcome}")
    for claim, holds in verdicts.items():
        print(f"{'ok' if holds else 'FAILED':>8}  {claim}")
    print("The soak passed." if all(verdicts.values()) else "The soak failed.")
    return 0 if all(verdicts.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
