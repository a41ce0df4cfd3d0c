"""Embedding 1,000 texts of mixed lengths, against sentence-transformers.

Both start from strings and end with vectors. It sorts texts by length, so it pads little.
"""

import random
from argparse import Namespace
from collections.abc import Iterator
from functools import cache
from pydoc_data.topics import topics
from typing import Any

import numpy as np

from benchmarks.harness.cache import model_folder
from benchmarks.harness.checks import Check, run_checks
from benchmarks.harness.rival import fair_dtype, rival, speedup, timed
from engine import LLM
from engine.plugin import EngineError

_COUNT = 1000


def _texts() -> list[str]:
    """Passages of Python's manual, from a few words to a long paragraph."""
    words, draw = " ".join(topics[name] for name in sorted(topics)).split(), random.Random(0)
    lengths = (int(3 * 32 ** draw.random()) for _ in range(_COUNT))
    spans = ((draw.randrange(len(words) - length), length) for length in lengths)
    return [" ".join(words[start : start + length]) for start, length in spans]


@cache
def _their_model(folder: str, dtype: str) -> Any:
    from sentence_transformers import SentenceTransformer

    options = {"dtype": dtype}
    return SentenceTransformer(folder, device="cpu", local_files_only=True, model_kwargs=options)


def _theirs(folder: str, dtype: str, texts: list[str]) -> Any:
    return _their_model(folder, dtype).encode(texts)


def _ours(llm: LLM, texts: list[str]) -> Any:
    return llm.embed(texts, truncate_prompt_tokens=-1)


def measure(args: Namespace, settings: dict[str, Any]) -> Iterator[Check]:
    if "dtype" not in settings:
        raise EngineError("sentence-transformers has no such weights. Use --widths fp32,bf16.")
    texts, folder, dtype = _texts(), str(model_folder(args.model)), fair_dtype(settings["dtype"])
    ours, theirs = [], []
    with rival() as ask_them, LLM(**settings) as llm:
        for batch in [texts[:32]] + [texts] * args.rounds:  # The first warms both up.
            seconds, expected = ask_them(_theirs, folder, dtype, batch)
            theirs.append(seconds)
            seconds, outputs = timed(_ours, llm, batch)
            ours.append(seconds)
    tokens = sum(len(output.prompt_token_ids) for output in outputs)
    difference = np.abs([output.outputs.embedding for output in outputs] - expected).max()
    if difference > 0.02:
        raise EngineError(f"The two sets of embeddings differ by up to {difference:.3f}.")
    what = f"Embedding {_COUNT:,} texts of mixed lengths ({tokens:,} tokens)"
    name = f"sentence-transformers in {dtype}"
    yield speedup(what, name, ours[1:], theirs[1:], difference=float(difference))


if __name__ == "__main__":
    name = "sentence-transformers/all-MiniLM-L6-v2"
    run_checks("pooling", __doc__, measure, rounds=1, widths="fp32,bf16", model=name)
