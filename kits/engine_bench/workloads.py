"""The requests that a benchmark sends."""

import json
import random
from dataclasses import asdict, dataclass, replace
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from engine.plugin import Config, EngineError
from engine_bench.options import MAX_LENGTH, Workload

MAX_FILE_BYTES = 256 * 2**20
MAX_TOKENS = 50_000_000

# Each is one token, after a space, in the usual vocabularies.
_WORDS = (
    "the of and to in is that it for on with as was at by from this have not are but or they one "
    "all there when up out so if will more time can some than into its two may first then new "
    "water long day work part place year back name good line right old great small large hand "
    "high home light house world school tree city earth book river food face night room side"
)


@dataclass(frozen=True)
class BenchRequest:
    """Has a prompt or messages."""

    prompt: str | list[int] | None
    max_tokens: int
    messages: list[dict[str, Any]] | None = None
    temperature: float = 0.0
    top_p: float = 1.0
    ignore_eos: bool = True


class Requests:
    """A source of requests. Each draw has new random prompts, so no earlier one is in a cache."""

    def __init__(self, workload: Workload, seed: int | None) -> None:
        self.workload = workload
        self.seed = random.randrange(2**31) if seed is None else seed
        self.kind = _kind(workload)
        self._random = random.Random(self.seed)
        self._prefix_len = (workload.prefix_len or 1024) if self.kind == "shared_prefix" else 0
        self._file = self._read(workload.dataset_path) if workload.dataset_path else []

    def to_json(self) -> dict[str, object]:
        """The flags that would draw the same requests again."""
        return asdict(self.workload) | {"dataset_name": self.kind, "seed": self.seed}

    def engine_config(self, config: Config) -> Config:
        """Replies to random prompts repeat themselves, so those get speculation only if asked.
        So it is with the disk cache, which would find an earlier run's prompts."""
        config = replace(config, disk_cache=bool(config.disk_cache))
        if self._file or config.speculative_config is not None:
            return config
        return replace(config, speculative_config={"method": "none"})

    def default_count(self, concurrency: int | None) -> int:
        return len(self._file) or (4 * concurrency if concurrency else 64)

    def draw(self, count: int, vocab_size: int | None) -> list[BenchRequest]:
        """Random prompts are token ids, or words where the vocabulary is not known."""
        if self._file:
            return list(islice(cycle(self._file), count))
        length = self.workload.input_len
        if count * (self._prefix_len + length) > MAX_TOKENS:
            raise EngineError(
                f"The prompts would hold over {MAX_TOKENS:,} tokens. Ask for fewer or shorter ones."
            )
        prefix = self._tokens(self._prefix_len, vocab_size)
        return [
            self._request(prefix + self._tokens(length, vocab_size), self.workload.output_len)
            for _ in range(count)
        ]

    def warm_up(self, vocab_size: int | None) -> BenchRequest:
        """A short request that has nothing in common with those that are measured."""
        return self._request(self._tokens(min(self.workload.input_len, 16), vocab_size), 4)

    def check_fits(self, context: int) -> None:
        length = self._prefix_len + self.workload.input_len + self.workload.output_len
        if not self._file and length > context:
            raise EngineError(
                f"A prompt and its reply have {length:,} tokens but the model's context is "
                f"{context:,}. Lower --input-len or --output-len."
            )

    def _tokens(self, count: int, vocab_size: int | None) -> Any:
        if vocab_size is None:
            return "".join(" " + word for word in self._random.choices(_WORDS.split(), k=count))
        margin = vocab_size // 50  # Special tokens lie at either end.
        return self._random.choices(range(margin, vocab_size - margin), k=count)

    def _request(self, prompt: Any, max_tokens: int, messages: Any = None) -> BenchRequest:
        asked = self.workload
        return BenchRequest(
            prompt, max_tokens, messages, asked.temperature, asked.top_p, asked.ignore_eos
        )

    def _read(self, file: Path) -> list[BenchRequest]:
        try:
            with file.open("rb") as stream:
                content = stream.read(MAX_FILE_BYTES + 1)
            if len(content) > MAX_FILE_BYTES:
                raise EngineError(f"{file} is over {MAX_FILE_BYTES >> 20} MiB. Use a part of it.")
            content.decode("utf-8")
        except OSError as error:
            raise EngineError(f"Cannot read {file}: {error.strerror}.") from None
        except UnicodeDecodeError:
            raise EngineError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
        requests = []
        # As bytes: text would also be split at the line separators that JSON allows in a string.
        for number, line in enumerate(content.splitlines(), start=1):
            if text := line.decode("utf-8-sig").strip():
                try:
                    requests.append(self._parse(text))
                except EngineError as error:
                    raise EngineError(f"{file}, line {number}: {error}") from None
        if not requests:
            raise EngineError(f'{file} is empty. Give it lines such as {{"prompt": "Hello"}}.')
        return requests

    def _parse(self, line: str) -> BenchRequest:
        try:
            entry = json.loads(line)
        except (ValueError, RecursionError):
            entry = None
        if isinstance(entry, dict):
            entry = entry.get("body", entry)  # A line of an OpenAI batch file.
        if not isinstance(entry, dict):
            raise EngineError('Each line must be one JSON object, such as {"prompt": "Hello"}.')
        entry = {key.strip().lower(): value for key, value in entry.items() if value is not None}
        prompt, messages = entry.get("prompt"), entry.get("messages")
        if (prompt is None) == (messages is None):
            raise EngineError('A line must have either "prompt" or "messages".')
        if messages is not None and not _is_list_of(dict, messages):
            raise EngineError('"messages" must be a list of objects with "role" and "content".')
        if messages is None and not (prompt and (type(prompt) is str or _is_list_of(int, prompt))):
            raise EngineError('"prompt" must be text or a list of token ids, and not empty.')
        names = ("max_tokens", "max_completion_tokens", "output_tokens")
        length = next((entry[name] for name in names if name in entry), self.workload.output_len)
        if type(length) not in (int, float) or not 1 <= length <= MAX_LENGTH or length % 1:
            raise EngineError(
                f'"max_tokens" must be a whole number from 1 to {MAX_LENGTH:,}, without quotes.'
            )
        return self._request(prompt, int(length), messages)


def _is_list_of(kind: type, value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(type(item) is kind for item in value)


def _kind(workload: Workload) -> str:
    path, prefix = workload.dataset_path, workload.prefix_len
    kind = workload.dataset_name or ("jsonl" if path else "shared_prefix" if prefix else "random")
    if (kind == "jsonl") != (path is not None):
        raise EngineError("--dataset-name jsonl and --dataset-path FILE go together.")
    if prefix and kind != "shared_prefix":
        raise EngineError(f"--prefix-len is for --dataset-name shared_prefix, not {kind}.")
    return kind
