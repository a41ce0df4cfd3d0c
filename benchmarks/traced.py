"""Architectures with no native family, traced, against a native family of the same shape.

The weights are random, and the vocabulary is small, so that the head does not hide the layers.
Rounds alternate between the two models, and each one's best counts. `--model` is not used.
"""

import json
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from benchmarks.harness.checks import Check, run_checks
from engine import LLM, EngineError, SamplingParams

_PROMPT, _REPLY = 256, 32
_SHAPE = {
    "vocab_size": 4096,
    "hidden_size": 1024,
    "num_hidden_layers": 4,
    "num_attention_heads": 16,
    "head_dim": 64,
    "max_position_embeddings": 1024,
    "tie_word_embeddings": True,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_EXPERTS = {"num_experts": 16, "num_local_experts": 16, "num_experts_per_tok": 4}
_INNER = ("intermediate_size", "n_inner", "ffn_dim")
# By the native model type: the rest of the shape, and the model types that can take it.
_GROUPS: dict[str, tuple[dict[str, int], str]] = {
    "llama": (
        {"num_key_value_heads": 4, "intermediate_size": 3072},
        "bitnet cohere cohere2 cwm ernie4_5 exaone4 gemma glm glm4 granite helium hunyuan_v1_dense "
        "hyperclovax ministral olmo olmo2 olmo3 seed_oss stablelm vaultgemma",
    ),
    "gpt2": (
        {"num_key_value_heads": 16} | dict.fromkeys(_INNER, 4096),
        "apertus arcee gpt_neox jais2 nanochat nemotron persimmon phi starcoder2",
    ),
    "mixtral": (
        {"num_key_value_heads": 4, "intermediate_size": 512} | _EXPERTS,
        "flex_olmo granitemoe olmoe",
    ),
}


def _start(kind: str, shape: dict[str, int], folder: Path, settings: dict[str, Any]) -> LLM:
    from transformers import AutoConfig
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    values = json.loads(AutoConfig.for_model(kind, **_SHAPE, **shape).to_json_string())
    values["architectures"] = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[kind]]
    (own := folder / kind).mkdir()
    (own / "config.json").write_text(json.dumps(values))
    more = {"model": str(own), "load_format": "dummy", "skip_tokenizer_init": True}
    return LLM(**{"kv_cache_memory_bytes": 64 << 20, **settings, **more})


def _seconds(llm: LLM, random: np.random.Generator) -> list[float]:
    """Of a reply, and of a prompt."""
    times = []
    for prompt, reply in ((1, _REPLY), (_PROMPT, 1)):
        tokens = random.integers(3, _SHAPE["vocab_size"], prompt).tolist()
        params = SamplingParams(temperature=0, max_tokens=reply, ignore_eos=True)
        start = time.perf_counter()
        llm.generate([{"prompt_token_ids": tokens}], params)
        times.append(time.perf_counter() - start)
    return times


def measure(args: Namespace, settings: dict[str, Any]) -> Iterator[Check]:
    random, speeds = np.random.default_rng(0), {}
    for family, (shape, kinds) in _GROUPS.items():
        with TemporaryDirectory() as scratch, _start(family, shape, Path(scratch), settings) as own:
            for kind in kinds.split():
                with _start(kind, shape, Path(scratch), settings) as llm:
                    if "traced" not in llm.notes.get("model code", ""):
                        raise EngineError(f"{kind} is not traced. See `engine doctor` on it.")
                    rounds = [
                        [_seconds(each, random) for each in (own, llm)] for _ in range(args.rounds)
                    ]
                    weights = llm.notes["weights"], own.notes["weights"]
                native, traced = np.min(rounds, axis=0)
                speeds[kind] = decode, prefill = (native / traced).tolist()
                line = f"{kind}: decode {decode:.2f}x, prefill {prefill:.2f}x of {family}'s"
                print(line, *weights, sep="; ", file=sys.stderr)
    close = sum(min(each) >= 0.9 for each in speeds.values())
    decode, prefill = (median(each) for each in zip(*speeds.values(), strict=True))
    yield Check(
        "Traced architectures that decode and prefill within 10% of a native family",
        f"{close} of {len(speeds)}; the medians are {decode:.2f}x and {prefill:.2f}x",
        "at least 20",
        close >= 20,
        {"decode_and_prefill": speeds},
    )


if __name__ == "__main__":
    run_checks("traced", __doc__, measure, rounds=15, model="random-1024-wide")
