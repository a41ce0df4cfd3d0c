"""gpt-oss's experts, which a GGUF file holds apart and transformers interleaves and transposes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from engine.models.checkpoint.gguf_files.header import Entry
from engine.models.formats.source import Coding, damaged


@dataclass(frozen=True)
class Stack(Entry):
    """[experts, outputs, inputs], or a bias of [experts, outputs]. The outputs of its parts
    alternate."""

    parts: tuple[Entry, ...]

    @property
    def coding(self) -> Coding | None:
        one = Entry(self.path, self.offset, self.type, self.shape[1:]).coding
        return one and replace(one, transposed=True)

    def read(self) -> np.ndarray:
        experts, outputs = self.parts[0].shape[:2]
        rows = [part.read().reshape(experts, outputs, -1) for part in self.parts]
        data = np.stack(rows, axis=2) if len(rows) > 1 else rows[0]
        return data.reshape(*self.shape[:-1], -1)


def with_stacks(entries: Mapping[str, Entry]) -> dict[str, Entry]:
    """The experts' tensors get transformers' names. The others keep GGUF's."""
    result = dict(entries)
    for layer in {name.split(".")[1] for name in entries if name.startswith("blk.")}:
        for ours, theirs in (("gate_up_proj", ("gate", "up")), ("down_proj", ("down",))):
            for our_end, end, rank in (("", "weight", 3), ("_bias", "bias", 2)):
                names = [f"blk.{layer}.ffn_{part}_exps.{end}" for part in theirs]
                if not all(name in result for name in names):
                    continue  # Loading will say what it lacks.
                parts = tuple(map(result.pop, names))
                first = parts[0]
                if len(first.shape) != rank or len({(p.type, p.shape) for p in parts}) > 1:
                    raise damaged(first.path, f"the type or shape of {names[0]} does not fit")
                shape = first.shape[0], len(parts) * first.shape[1], *first.shape[2:]
                stack = Stack(first.path, first.offset, first.type, shape, parts)
                result[f"model.layers.{layer}.mlp.experts.{ours}{our_end}"] = stack
    return result
