"""Putting LoRA adapters beside a model's matrices. All adapters of one matrix form two stacks."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import partial

import torch
from torch import Tensor

from engine.models.builder.parts import Linear, Matrix, Parts
from engine.models.builder.rows import Rows
from engine.models.checkpoint.reader import ReadTensor
from engine.models.checkpoint.safetensors_files import read_sources
from engine.models.checkpoint.stored import Stored
from engine.models.checkpoint.tensors import NamedTensors
from engine.models.formats.source import Source
from engine.models.layers.projection import padded
from engine.models.lora.peft_files import MERGE, WEIGHTS, Adapter

_TENSOR = re.compile(r"base_model\.model\.(.+)\.lora_[AB]\.weight")
_File = dict[str, Source]


@dataclass(frozen=True)
class _Pair:
    """One adapter's two matrices for one module."""

    adapter: int
    module: str
    rank: int
    scale: float

    def name(self, side: str) -> str:
        return f"base_model.model.{self.module}.lora_{side}.weight"


class Lora:
    """Changes the model's `Linear`s. Its own weights are in `parts`, loaded like a model's."""

    def __init__(
        self, adapters: Sequence[Adapter], stored: NamedTensors, model: Parts, whole: Parts
    ) -> None:
        """`whole` is the same model, undivided."""
        self._stored = stored
        self._names = whole.names
        self._adapters = adapters
        self.parts = Parts(model.dtype, model.context)
        self._makers: dict[str, Callable[[Sequence[_File]], Tensor]] = {}
        targets = {p.name: p for linear in whole.linears for p in linear.matrix.pieces}
        pairs = [self._match(number, file, targets) for number, file in enumerate(self._files())]
        segments = torch.arange(-1, len(adapters), dtype=torch.int32)
        self._segments = self.parts.constant("adapters", lambda _: segments, wide=True)
        for linear in model.linears:
            names = dict.fromkeys(piece.name for piece in linear.matrix.pieces)
            own = [{name: each[name] for name in names if name in each} for each in pairs]
            if any(own):
                self._attach(linear, own)
        model.inputs.add("adapters")

    def tensors(self) -> ReadTensor:
        files = self._files()
        return lambda name, _: self._makers[name](files)

    def _files(self) -> list[_File]:
        return [read_sources([adapter.folder / WEIGHTS]) for adapter in self._adapters]

    def _match(self, number: int, file: _File, targets: dict[str, Stored]) -> dict[str, _Pair]:
        """An adapter's pairs, by the name of the stored matrix that each one changes."""
        adapter, pairs = self._adapters[number], {}
        shapes = {name: source.shape for name, source in file.items()}
        for tensor in shapes:
            module = found[1] if (found := _TENSOR.fullmatch(tensor)) else ""
            name, pair = self._stored.rename(f"{module}.weight"), _Pair(number, module, 0, 0)
            target = targets.get(name)
            if target is None or target.viewed_shape not in (None, target.shape[::-1]):
                # Training on text leaves the B of an image encoder's matrices as it began: zero.
                known, up = name in self._names, pair.name("B")
                idle = known and up in shapes and not file[up].tensor().any()
                if idle or (not known and any(fnmatchcase(name, p) for p in self._stored.ignored)):
                    continue
                raise adapter.refuse(
                    f"changes {module}, which engine cannot adapt. {MERGE}"
                    if known
                    else f"holds {tensor}, which is for none of the model's attention and dense "
                    "MLP matrices. Check that it was trained on this model, or merge it into that."
                )
            found_shapes = [shapes.get(pair.name(side)) for side in "AB"]
            outputs, inputs = target.viewed_shape or target.shape
            rank = found_shapes[0][0] if found_shapes[0] else 0
            if not rank or found_shapes != [(rank, inputs), (outputs, rank)]:
                raise adapter.refuse(
                    f"does not fit the model: {module} is [{outputs}, {inputs}], but its lora_A "
                    f"and lora_B are {found_shapes[0]} and {found_shapes[1]}. It was trained on "
                    f"{adapter.settings.get('base_model_name_or_path') or 'another model'}."
                )
            pairs[target.name] = replace(pair, rank=rank, scale=adapter.scale(module, rank))
        if not pairs:
            raise adapter.refuse("holds no weights for the text model. Save it again.")
        return pairs

    def _attach(self, linear: Linear, pairs: list[dict[str, _Pair]]) -> None:
        """The modules stacked in a matrix lie side by side along the rank."""
        pieces, (outputs, inputs), count = linear.matrix.pieces, linear.matrix.shape, len(pairs)
        rank = padded(max(sum(pair.rank for pair in each.values()) for each in pairs))

        def stack(side: str, shape: tuple[int, int], files: Sequence[_File]) -> Tensor:
            result = torch.zeros(count, *shape)
            for matrix, file, own in zip(result, files, pairs, strict=True):
                top, starts = 0, dict[_Pair, int]()
                for piece in pieces:
                    rows = slice(top, top := top + piece.result_shape[0])
                    if pair := own.get(piece.name):
                        start = starts.setdefault(pair, sum(each.rank for each in starts))
                        ranks = slice(start, start + pair.rank)
                        values = file[pair.name(side)].tensor()
                        if side == "A":
                            matrix[ranks] = values[:, list(piece.columns or range(inputs))]
                        else:
                            order = torch.tensor(piece.rows or range(len(values)))
                            scales = (order >= 0)[:, None] * pair.scale
                            matrix[rows, ranks] = values[order].float() * scales
            return result.flatten(0, 1)

        def matrix(side: str, height: int, width: int) -> Matrix:
            name = f"{len(self._makers)}"
            self._makers[name] = partial(stack, side, (height, width))
            return self.parts.matrix("lora", Stored(name, (count * height, width)), quantize=False)

        down, up = matrix("A", rank, inputs), matrix("B", padded(outputs), rank)
        segments = self._segments

        def adapt(rows: Rows, x: Tensor, result: Tensor) -> Tensor:
            own = rows.once("lora", lambda: rows.ops.take_rows(segments.value, rows["adapters"]))
            return rows.ops.lora(result, x, own, down.value, up.value)

        linear.adapt = adapt
