"""The check at first load: a tiny model like this one, run as engine would and by transformers.

It runs on the reference ops, so the verdict holds for every device. That a device's own ops equal
the reference is for `engine plugin check` to show.
"""

from __future__ import annotations

import hashlib
import inspect
import tempfile
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from functools import cache
from itertools import zip_longest
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from engine.models.builder.parts import Parts
from engine.models.builder.spec import Model
from engine.models.checkpoint.checkpoint import Checkpoint
from engine.models.checkpoint.reader import stored_tensors
from engine.models.layers.rope import ROPE_ROWS
from engine.models.transformers_tier import tiny
from engine.models.transformers_tier.model import TransformersSpec, read_spec
from engine.models.transformers_tier.refusal import RefusalError, summary
from engine.models.transformers_tier.survey import attend_densely
from engine.models.weights.formats import Formats
from engine.models.weights.loading import load_weights
from engine.plugin import AttentionSpec, Ops
from engine.plugin.cache import TuningFile

_VERSION = 1
_TOLERANCE = 1e-3  # Of a logprob. Less where a model scales its logits down, and its faults too.
_MOST_PARAMETERS = 100_000_000
# Each sequence's tokens in each step. One passes every shrunken window, and longrope's switch.
_STEPS = ((19, 23, 14, 1, 1, 1), (7, 1, 1, 1, 1))
_ASKED = "--model-impl transformers asks for that"


@dataclass(frozen=True)
class Verdict:
    """Each is a reason."""

    untraced: str | None = None
    """It is to run from Python."""
    differs: str | None = None
    """Even so its results are wrong."""
    unchecked: str | None = None
    """There was nothing to compare."""


def check(name: str, values: Mapping[str, Any], may_trace: bool) -> Verdict:
    try:
        small = tiny.tiny_values(values)
        code = _digest(Path(inspect.getfile(tiny.generating_class(small))).parent)
        own = _digest(Path(__file__).parent.parent), _digest(Path(inspect.getfile(Ops)).parent)
        key = name, small, may_trace, transformers.__version__, torch.__version__, code, own
        file = TuningFile("model-check", _VERSION, key)
        if (known := file.read()).keys() == asdict(Verdict()).keys():
            return Verdict(**known)
        verdict = _compare(name, small, may_trace)
    except Exception as error:  # It may be no more than a full disk, so this is not kept.
        why = error.why if isinstance(error, RefusalError) else summary(error)
        return Verdict("it was not checked", unchecked=f"a tiny model like it failed ({why})")
    file.write(asdict(verdict))
    return verdict


@cache
def _digest(folder: Path) -> str:
    sources = (path.read_bytes() for path in sorted(folder.rglob("*.py")))
    return hashlib.sha256(b"\0".join(sources)).hexdigest()


def _compare(name: str, values: Mapping[str, Any], may_trace: bool) -> Verdict:
    with torch.device("meta"):
        size = tiny.build_module(tiny.generating_class(values), values).num_parameters()
    if size > _MOST_PARAMETERS:
        raise RefusalError(name, f"it still has {size:,} parameters")
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        reference, spec = tiny.save_tiny(values, Path(folder)), read_spec(name, values)
        noise = torch.Generator().manual_seed(0)
        texts = [torch.randint(3, spec.vocab_size, (sum(own),), generator=noise) for own in _STEPS]
        theirs = torch.cat([reference(text[None], use_cache=False).logits[0] for text in texts])
        tolerance = _TOLERANCE * float(theirs.std().clamp(0.01, 1))

        def attempt(untraced: str | None) -> tuple[str | None, str | None]:
            """Why it ran from Python, and how its results differ."""
            model, parts = _load(replace(spec, untraced=untraced), Path(folder))
            try:
                ours = _run(model, parts, texts)
            except Exception as error:
                if parts.tier == "python":
                    raise
                return None, f"fails ({summary(error)})"
            gap = float((ours.log_softmax(-1) - theirs.log_softmax(-1)).abs().max())
            wrong = f"gives logprobs that differ from transformers' by {gap:.2g}"
            return parts.untraced, None if gap <= tolerance else wrong

        # Python's way is checked in any case: the trace of the real model may yet fail.
        if fault := attempt(_ASKED)[1]:
            return Verdict(differs=f"in chunked prefill and decode, a tiny model like it {fault}")
        untraced, fault = attempt(None) if may_trace else (_ASKED, None)
        return Verdict(f"the trace of a tiny model like it {fault}" if fault else untraced)


def _load(spec: TransformersSpec, folder: Path) -> tuple[Model, Parts]:
    model = spec.build(parts := Parts("float32", min(spec.context, 128), wide_activations=True))
    with stored_tensors(spec.tensors(Checkpoint(folder)), parts.names) as read:
        load_weights(parts, read, _ops(), Formats(spec.num_layers, "float32", None))
    return model, parts


def _run(model: Model, parts: Parts, texts: list[Tensor]) -> Tensor:
    """The logits of every token, with the sequences side by side in each step."""
    histories: list[Any] = [_History(each.spec) for each in parts.caches]
    for each, history in zip(parts.caches, histories, strict=True):
        each.place = history, 0
    lengths = list(map(len, texts))
    ids, logits = torch.cat(texts).int(), dict[int, Tensor]()
    positions = torch.cat(list(map(torch.arange, lengths))).int()
    sequences = torch.arange(len(texts)).repeat_interleave(torch.tensor(lengths))
    short = torch.tensor(lengths)[sequences] <= (parts.rope_switch or 0)
    places = torch.arange(len(ids)).split(lengths)
    for chunks in zip_longest(*map(Tensor.split, places, _STEPS)):
        rows = torch.cat([chunk for chunk in chunks if chunk is not None])
        for history in histories:
            history.sequences = sequences[rows]
        inputs = {"token_ids": ids[rows], "positions": positions[rows]}
        if parts.rope_switch:
            inputs[ROPE_ROWS] = (positions + parts.context * short)[rows].int()
        found = model(_ops(), logit_rows=torch.arange(len(rows)).int(), **inputs)
        logits.update(zip(rows.tolist(), found, strict=True))
    return torch.stack([logits[row] for row in range(len(ids))])


def _ops() -> Ops:
    return Ops(torch.float32, torch.device("cpu"))


class _History:
    """Stands for one layer's `Attention`, and keeps every key and value."""

    sequences: Tensor
    """Whose each of the step's tokens is."""

    def __init__(self, spec: AttentionSpec) -> None:
        self._spec = spec
        self._written: list[tuple[Tensor, Tensor, Tensor]] = []

    def write(self, layer: int, keys: Tensor, values: Tensor) -> None:
        self._written.append((self.sequences, keys, values))

    def forward(self, layer: int, queries: Tensor, sinks: Tensor | None = None) -> Tensor:
        spec, results = self._spec, []
        owners, keys, values = map(torch.cat, zip(*self._written, strict=True))
        reach = {name: size for name in ("window", "chunk") if (size := getattr(spec, name))}
        for own in self.sequences.unique():
            q, k, v = queries[self.sequences == own], keys[owners == own], values[owners == own]
            results.append(attend_densely(q * spec.scale, k, v, reach, spec.soft_cap, sinks))
        return torch.cat(results)
