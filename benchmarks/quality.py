"""What narrow weights cost: KL divergence from float32, ours beside llama.cpp's.

Every model scores the same tokens, and is compared with transformers' float32 over the whole
vocabulary. The reference and llama.cpp's figures are cached, so a second run measures only ours.
"""

import hashlib
import json
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol
from unittest.mock import patch

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from benchmarks.harness import options
from benchmarks.harness.cache import making, model_folder, model_label, peers_folder
from benchmarks.harness.corpus import corpus_tokens
from benchmarks.harness.tables import Table, show, verdict
from benchmarks.peers import llama_cpp
from engine.discovery import build_config, load_plugins
from engine.executor import start_executor
from engine.plugin import StepPlan
from engine.worker.sampler import Sampler

WINDOW = 512
MOST_KL = {"int8": 1.15, "int4": 1.0}  # as a multiple of llama.cpp's
_TILE = 16  # rows of logits compared at once, to stay in the CPU's cache


class Logits(Protocol):
    def __call__(self, tokens: list[int], /) -> Tensor:
        """Float32 [tokens, vocabulary]."""


def choose_windows(model: str, count: int) -> list[tuple[str, list[int]]]:
    """Windows spread evenly through each kind of text, with the token that follows."""
    windows = []
    for kind, tokens in corpus_tokens(model).items():
        starts = np.linspace(0, len(tokens) - WINDOW - 1, max(count // 2, 1)).astype(int)
        windows += [(kind, tokens[start : start + WINDOW + 1]) for start in starts]
    return windows


@torch.no_grad()
def load_reference(
    model: str, windows: list[tuple[str, list[int]]], file: Path
) -> Mapping[str, Tensor]:
    """Float32's last hidden states and LM head: a hundredth of the size of its logits."""
    if not file.exists():
        from transformers import AutoModelForCausalLM

        with making(file, "running the float32 reference") as partial:
            net = AutoModelForCausalLM.from_pretrained(model_folder(model), dtype=torch.float32)
            hidden = [net.model(torch.tensor([ids[:-1]])).last_hidden_state for _, ids in windows]
            save_file({"hidden": torch.cat(hidden), "head": net.lm_head.weight.data}, partial)
    return load_file(file)


def score(
    logits_of: Logits, windows: list[tuple[str, list[int]]], reference: Mapping[str, Tensor]
) -> dict[str, float]:
    parts = []
    for (_, ids), hidden in zip(windows, reference["hidden"], strict=True):
        tensors = hidden @ reference["head"].T, logits_of(ids[:-1]), torch.tensor(ids[1:])[:, None]
        for exact, logits, following in zip(*(t.split(_TILE) for t in tensors), strict=True):
            log_p = exact.log_softmax(1)
            log_ratio = log_p - logits.log_softmax(1)
            divergence = (log_p.exp_() * log_ratio).sum(1)
            parts.append(torch.stack([divergence, log_ratio.gather(1, following)[:, 0]]))
    divergence, extra_loss = torch.cat(parts, dim=1).double()
    kinds = np.repeat([kind for kind, _ in windows], WINDOW)
    return {
        "kl": divergence.mean().item(),
        **{f"kl_{kind}": divergence[kinds == kind].mean().item() for kind in np.unique(kinds)},
        "perplexity_ratio": extra_loss.mean().exp().item(),
    }


@contextmanager
def open_ours(settings: Mapping[str, object]) -> Iterator[tuple[Logits, int]]:
    """Our logits, as the runner hands them to the sampler, and our bytes of weights."""
    seen: list[Tensor] = []
    sample = Sampler.sample

    def watch(sampler: Sampler, plan: StepPlan, logits: Tensor) -> Any:
        seen.append(logits[: len(plan.logit_rows)].cpu().to(torch.float32, copy=True))
        return sample(sampler, plan, logits)

    executor = start_executor(build_config(load_plugins(), settings))
    capacity = executor.capacity
    chunk = min(capacity.limits.max_tokens, capacity.limits.max_logit_rows)
    blocks = np.arange(-(-WINDOW // capacity.block_size), dtype=np.int32)[None]

    def logits_of(tokens: list[int]) -> Tensor:
        seen.clear()
        for start in range(0, len(tokens), chunk):
            ids = np.array(tokens[start : start + chunk], np.int32)
            plan = StepPlan(
                token_ids=ids,
                query_starts=np.array([0, len(ids)], np.int32),
                seq_lens=np.array([start + len(ids)], np.int32),
                block_tables=(blocks,),
                logit_rows=np.arange(len(ids), dtype=np.int32),
            )
            executor.submit(plan).result()
        return torch.cat(seen)

    try:
        with patch.object(Sampler, "sample", watch):
            yield logits_of, capacity.weight_bytes
    finally:
        executor.close()


@contextmanager
def open_llama_cpp(model: str, width: str) -> Iterator[tuple[Logits, int]]:
    """llama.cpp's logits, through its own bindings, and its bytes of weights."""
    sys.path += [str(llama_cpp.build()), str(llama_cpp.python_tools())]
    from llama_cpp import Llama, llama_model_size  # type: ignore[import-not-found]

    net = Llama(
        str(llama_cpp.gguf(model, width)),
        n_ctx=WINDOW,
        n_threads_batch=torch.get_num_threads(),
        logits_all=True,
        flash_attn=True,  # as llama-server chooses
        verbose=False,
    )

    def logits_of(tokens: list[int]) -> Tensor:
        net.reset()
        net.eval(tokens)
        return torch.from_numpy(net.scores[: len(tokens)])

    try:
        yield logits_of, llama_model_size(net.model)
    finally:
        net.close()


def table(results: Mapping[str, Any], *, targets: bool = True) -> Table:
    rows = []
    for width, both in results["widths"].items():
        ours, theirs = both["engine"], both["llama"]
        met = ""
        if targets and width in MOST_KL:
            close = ours["kl"] <= MOST_KL[width] * theirs["kl"]
            met = verdict(close and ours["weight_bytes"] <= theirs["weight_bytes"])
        for name, row, last in (
            (f"llama.cpp {llama_cpp.FORMATS[width]}", theirs, ""),
            (f"engine {width}", ours, f"{ours['kl'] / theirs['kl']:.2f}x {met}".strip()),
        ):
            divergences = [f"{row[key]:.5f}" for key in ("kl", "kl_english", "kl_code")]
            size = f"{row['weight_bytes'] / 1e6:.2f}"
            rows.append([name, *divergences, f"{row['perplexity_ratio']:.4f}x", size, last])
    head = ["", "Mean KL", "English", "Code", "Perplexity", "Weights, MB", "KL over llama.cpp's"]
    return Table(
        f"{model_label(results['model'])} against float32, on {results['tokens']:,} tokens",
        head,
        rows,
    )


@torch.inference_mode()
def main() -> None:
    parser = options.parser(__doc__, "int8,int4")
    parser.add_argument("--windows", type=options.positive, default=20, help=f"of {WINDOW} tokens")
    args = parser.parse_args()

    windows = choose_windows(args.model, args.windows)
    digest = hashlib.sha256(repr((1, model_folder(args.model), windows)).encode()).hexdigest()
    stem = f"{model_label(args.model)}-quality-{digest[:12]}"
    reference = load_reference(args.model, windows, peers_folder() / f"{stem}.safetensors")

    widths = {}
    for width in args.widths:
        kept = peers_folder() / f"{stem}-llama-{llama_cpp.VERSION}-{width}.json"
        if not kept.exists():
            with (
                open_llama_cpp(args.model, width) as (logits_of, size),
                making(kept, f"scoring llama.cpp's {llama_cpp.FORMATS[width]}") as partial,
            ):
                theirs = {**score(logits_of, windows, reference), "weight_bytes": size}
                partial.write_text(json.dumps(theirs))
        with open_ours(options.settings(args, width)) as (logits_of, size):
            ours = {**score(logits_of, windows, reference), "weight_bytes": size}
        widths[width] = {"engine": ours, "llama": json.loads(kept.read_text())}

    results = {"model": args.model, "tokens": len(windows) * WINDOW, "widths": widths}
    show(table(results))
    options.save(args, "quality", results)


if __name__ == "__main__":
    options.run_main(main)
