"""The time to a 64-token answer about an image, against transformers.

Both start from a 1,024 by 768 image, which is 13 tiles. Each round has a new one.
"""

from argparse import Namespace
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.harness.cache import model_folder
from benchmarks.harness.checks import Check, run_checks
from benchmarks.harness.rival import fair_dtype, rival, speedup, timed
from engine import LLM, SamplingParams
from engine.plugin import EngineError

_TOKENS = 64
_THEIR_DTYPE = fair_dtype("bfloat16")


def _chat(image: object) -> list[dict[str, Any]]:
    parts = [{"type": "image", "image": image}, {"type": "text", "text": "Describe the image."}]
    return [{"role": "user", "content": parts}]


@cache
def _their_model(folder: str) -> Any:
    from tests.support.images import Reference

    return Reference(folder, _THEIR_DTYPE)  # type: ignore[no-untyped-call]


def _theirs(folder: str, image: Image.Image, tokens: int, split: bool) -> list[int]:
    model = _their_model(folder)
    return list(model.answer(_chat(image), tokens, least=tokens, do_image_splitting=split)[0])


def _ours(llm: LLM, image: Image.Image, tokens: int, split: bool) -> list[int]:
    params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
    chat = _chat({"url": image, "detail": "high" if split else "low"})
    return llm.chat(chat, params)[0].prompt_token_ids


def measure(args: Namespace, settings: dict[str, Any]) -> Iterator[Check]:
    folder, ours, theirs = str(model_folder(args.model)), [], []
    with rival() as ask_them, LLM(**settings) as llm:
        for seed in range(1 + args.rounds):  # The first warms both up, on one tile.
            colours = np.random.default_rng(seed).integers(0, 256, (9, 12, 3), np.uint8)
            task = Image.fromarray(colours).resize((1024, 768)), _TOKENS if seed else 2, seed > 0
            seconds, expected = ask_them(_theirs, folder, *task)
            theirs.append(seconds)
            seconds, prompt = timed(_ours, llm, *task)
            ours.append(seconds)
            if prompt != expected:
                raise EngineError("The two prompts differ, so their times cannot be compared.")
    what = f"A {_TOKENS}-token answer about one image ({len(prompt):,} prompt tokens)"
    yield speedup(what, f"transformers in {_THEIR_DTYPE}", ours[1:], theirs[1:])


if __name__ == "__main__":
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    run_checks("images", __doc__, measure, rounds=1, widths="bf16", model=name)
