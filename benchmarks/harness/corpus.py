"""English and code to measure on, from the installed Python's own manual and modules."""

import random
import sysconfig
from itertools import count
from pathlib import Path
from pydoc_data.topics import topics

from tokenizers import Tokenizer

from benchmarks.harness.cache import model_folder
from engine_bench.workloads import BenchRequest

_MODULES = ("argparse", "difflib", "fractions", "ipaddress", "shutil", "statistics", "tarfile")


def corpus_texts() -> dict[str, list[str]]:
    library = Path(sysconfig.get_path("stdlib"))
    return {
        "english": [topics[name] for name in sorted(topics)],
        "code": [(library / f"{name}.py").read_text(encoding="utf-8") for name in _MODULES],
    }


def corpus_tokens(model: str) -> dict[str, list[int]]:
    """The token ids of each kind of text."""
    tokenizer = Tokenizer.from_file(str(model_folder(model) / "tokenizer.json"))
    return {
        kind: [
            token
            for encoding in tokenizer.encode_batch_fast(parts, add_special_tokens=False)
            for token in encoding.ids
        ]
        for kind, parts in corpus_texts().items()
    }


class Prompts:
    """Passages of that text. No two begin with the same token, so no prefix cache can help."""

    def __init__(self, model: str) -> None:
        self._tokens = [token for tokens in corpus_tokens(model).values() for token in tokens]
        self._firsts = count(256)  # Past the special tokens.
        self._random = random.Random(0)

    def tokens(self, length: int) -> list[int]:
        start = self._random.randrange(len(self._tokens) - length)
        return [next(self._firsts), *self._tokens[start : start + length - 1]]

    def requests(self, number: int, length: int, reply: int) -> list[BenchRequest]:
        return [BenchRequest(self.tokens(length), reply) for _ in range(number)]
