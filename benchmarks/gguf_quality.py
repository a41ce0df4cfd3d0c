"""KL divergence from bf16 on the same llama-quantize files: ours beside llama-perplexity's.

The model is padded with zeros until its rows divide by 256. llama-perplexity stores the bf16
model's logprobs and scores itself against them, and we are scored against the same file.
"""

import re
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.harness import checks, options
from benchmarks.harness.cache import making, model_label, peers_folder
from benchmarks.harness.checks import Check
from benchmarks.harness.corpus import corpus_texts
from benchmarks.harness.padding import padded_copy
from benchmarks.harness.tables import show
from benchmarks.peers import llama_cpp
from benchmarks.quality import WINDOW, Logits, open_ours
from engine.plugin import EngineError

_FORMATS = ("Q4_K_M", "IQ4_XS")
_MOST_KL = 1.05  # as a multiple of llama.cpp's
_LEAST_LOGPROB = -16  # llama-perplexity leaves rarer tokens out of its sum.
_FLAGS = ("--ctx-size", str(WINDOW), "--batch-size", str(WINDOW), "--no-warmup")


def _perplexity(file: Path, base: Path, *flags: str | Path) -> str:
    common = (*_FLAGS, "--threads", str(llama_cpp.threads()), "--kl-divergence-base", str(base))
    return llama_cpp.tool("perplexity", "--model", file, *common, *flags)


def base_logprobs(model: str, windows: int) -> Path:
    file = peers_folder() / f"{model_label(model)}-{windows}-windows.kld"
    if not file.exists():
        parts = [part for texts in corpus_texts().values() for part in texts]
        # English and code by turns, each piece about a window long.
        pairs = zip(parts, parts[::-1], strict=True)
        pieces = (part[len(part) // 2 :][:2000] for pair in pairs for part in pair)
        bf16 = llama_cpp.gguf(model, "bf16")
        with (
            making(file, "running the bf16 reference") as partial,
            tempfile.NamedTemporaryFile("w", encoding="utf-8") as text,
        ):
            print(*pieces, file=text, flush=True)
            _perplexity(bf16, partial, "--file", text.name, "--chunks", str(windows))
    return file


def their_divergence(file: Path, base: Path) -> float:
    log = base.with_suffix(f".{llama_cpp.VERSION}.{file.stem.rpartition('-')[2]}.log")
    if not log.exists():
        with making(log, f"scoring llama.cpp on {file.name}") as partial:
            partial.write_text(_perplexity(file, base, "--kl-divergence"), encoding="utf-8")
    if not (found := re.search(r"Mean\s+KLD:\s+(\S+)", log.read_text(encoding="utf-8"))):
        raise EngineError(f"llama-perplexity gave no divergence. Read {log}, and delete it.")
    return float(found[1])


def our_divergence(logits_of: Logits, base: Path) -> float:
    """The file has a header, the windows' tokens, and a row for each position in the second half of
    a window: a float32 scale and offset, then each token's logprob in 16 bits."""
    window, vocabulary, count = np.fromfile(base, np.int32, 3, offset=8).tolist()
    tokens = np.fromfile(base, np.int32, count * window, offset=20).reshape(count, window)
    stored = np.fromfile(base, np.uint16, offset=20 + tokens.nbytes)
    first, means = window // 2, []
    for ids, rows in zip(tokens, stored.reshape(count, window - 1 - first, -1), strict=True):
        scale, offset = np.hsplit(rows[:, :4].copy().view(np.float32), 2)
        log_p = torch.from_numpy(rows[:, 4 : 4 + vocabulary] * scale + offset)
        log_q = logits_of(ids[:-1].tolist())[first:].log_softmax(1)
        terms = log_p.exp() * (log_p - log_q) * (log_p > _LEAST_LOGPROB)
        means.append(terms.sum(1).mean().item())
    return float(np.mean(means))


def measure(model: str, width: str, base: Path, settings: dict[str, Any]) -> Check:
    file = llama_cpp.gguf(model, "Q4_K_M" if width == "int4" else width)
    theirs, most_bytes = their_divergence(file, base), file.stat().st_size
    loaded = {"model": model, "quantization": "int4"} if width == "int4" else {"model": str(file)}
    with open_ours({**loaded, **options.PLAIN, **settings}) as (logits_of, size):
        ours = our_divergence(logits_of, base)
    what, target, met = "the same file", f"at most {_MOST_KL}x", ours <= _MOST_KL * theirs
    if width == "int4":
        what, target = "Q4_K_M", "at most 1x, and no larger"
        met = ours <= theirs and size <= most_bytes
    return Check(
        f"KL divergence from bf16, against llama.cpp's with {what}",
        f"{ours / theirs:.3f}x: {ours:.5f} against {theirs:.5f}; "
        f"{size / 1e6:,.0f} MB against the file's {most_bytes / 1e6:,.0f}",
        target,
        met,
        {"ours": ours, "llama": theirs, "weight_bytes": size, "file_bytes": most_bytes},
    )


@torch.inference_mode()
def main() -> None:
    parser, known = options.common_parser(__doc__), [*_FORMATS, "int4"]
    parser.add_argument("--model", default=options.LARGER_MODEL, help="a Llama")
    choice = options.some_of(known)
    parser.add_argument("--formats", type=choice, default=",".join(known), help="some of these")
    parser.add_argument("--windows", type=options.positive, default=4, help=f"of {WINDOW} tokens")
    args = parser.parse_args()
    model = str(padded_copy(args.model))
    base = base_logprobs(model, args.windows)
    judged = [
        {"width": width, **asdict(measure(model, width, base, dict(args.set)))}
        for width in args.formats
    ]
    show(checks.table(model, judged))
    options.save(
        args, "gguf_quality", {"windows": args.windows, "checks": judged}, model_label(model)
    )


if __name__ == "__main__":
    options.run_main(main)
