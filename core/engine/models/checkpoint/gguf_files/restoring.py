"""Undoing what llama.cpp's converter does to a tensor. Imports no torch.

Each function takes the model's config and the file's tensors, and gives the one that transformers
has. Rows are only renumbered, so packed matrices keep their bits.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from engine.models.formats.pieces import PACKED, Piece, Reordered
from engine.models.formats.source import Source, Storage

if TYPE_CHECKING:
    from torch import Tensor

Settings = Mapping[str, Any]


def unpaired(config: Settings, source: Source) -> Source:
    """Queries or keys, in which the elements that RoPE turns together were made neighbours."""
    rows = np.arange(_shape(source)[0]).reshape(-1, config["head_dim"] // 2, 2)
    return replace(source, read=lambda: Reordered([_rows(source)], rows.swapaxes(1, 2).ravel()))


def transposed(_: Settings, source: Source) -> Source:
    *stack, outputs, inputs = _shape(source)
    storage = source.storage._replace(transposed=True)
    return replace(source, shape=(*stack, inputs, outputs), storage=storage)


def halves(_: Settings, gate: Source, up: Source) -> Source:
    """Each matrix has the gate's rows, and then the up projection's."""
    return _joined(gate, up, _shape(gate)[-2])


def transposed_halves(config: Settings, gate: Source, up: Source) -> Source:
    return transposed(config, halves(config, gate, up))


def transposed_alternating(config: Settings, gate: Source, up: Source) -> Source:
    return transposed(config, _joined(gate, up, 1))


def alternating_biases(_: Settings, gate: Source, up: Source) -> Source:
    def join(*both: Tensor) -> Tensor:
        import torch

        return torch.stack(both, dim=-1)

    experts, outputs = _shape(gate)
    return _computed(join, (experts, 2 * outputs), gate, up)


def keys_and_values(_: Settings, keys: Source, values: Source) -> Source:
    """Latent attention's one matrix, from its heads' transposed keys and their values."""

    def join(keys: Tensor, values: Tensor) -> Tensor:
        import torch

        return torch.cat([keys.mT, values], dim=1)

    (heads, latent, key_size), value_size = _shape(keys), _shape(values)[1]
    return _computed(join, (heads * (key_size + value_size), latent), keys, values)


def less_one(_: Settings, source: Source) -> Source:
    """The weight of a norm that multiplies by 1 + weight."""
    return _computed(lambda weight: weight.float() - 1, _shape(source), source)


def first_less_second(_: Settings, source: Source) -> Source:
    """A reranker's one row, from the head's rows for "yes" and for "no"."""
    inputs = _shape(source)[1]
    return _computed(lambda rows: rows[0].float() - rows[1].float(), (1, inputs), source)


def log_of_rates(_: Settings, source: Source) -> Source:
    """A state-space layer's A_log, from -exp(A_log)."""
    return _computed(lambda rates: rates.float().neg().log(), _shape(source)[:1], source)


def flattened(_: Settings, source: Source) -> Source:
    return _computed(lambda values: values, (math.prod(_shape(source)),), source)


def as_table(config: Settings, source: Source) -> Source:
    """A file drops the first axis of a table that has one row."""
    width = config["hidden_size"]
    return _computed(lambda values: values, (math.prod(_shape(source)) // width, width), source)


def depthwise(_: Settings, source: Source) -> Source:
    """A convolution's taps as [channels, 1, width]. Its bias is as it was."""
    channels, *width = _shape(source)
    return _computed(lambda taps: taps, (channels, 1, *width), source) if width else source


def reshaped(shape: tuple[int, ...], source: Source) -> Source:
    return _computed(lambda values: values, shape, source)


def picked(rows: np.ndarray, *sources: Source) -> Source:
    """These of the tensors' rows, which are counted through."""
    if len(shapes := {_shape(source)[1:] for source in sources}) > 1:
        raise ValueError(f"rows of {sorted(shapes)} belong to one matrix")
    return _reordered(lambda: rows, (len(rows), *shapes.pop()), *sources)


def scalar(_: Settings, source: Source) -> Source:
    return _computed(lambda value: value, (), source)


def frames(_: Settings, *each: Source) -> Source:
    """A convolution over time too, from its kernel for each frame."""

    def join(*kernels: Tensor) -> Tensor:
        import torch

        return torch.stack(kernels, dim=2)

    outputs, channels, *size = _shape(each[0])
    return _computed(join, (outputs, channels, len(each), *size), *each)


def by_pixel(_: Settings, source: Source) -> Source:
    """A matrix whose inputs are a patch's pixels, from the convolution that was made of it."""
    outputs, *inputs = _shape(source)
    return _computed(lambda each: each.permute(0, 2, 3, 1), (outputs, math.prod(inputs)), source)


def _joined(first: Source, second: Source, run: int) -> Source:
    """`run` rows of each in turn."""
    *stack, outputs, inputs = shape = _shape(first)
    if _shape(second) != shape:
        raise ValueError(f"matrices of {list(shape)} and {list(_shape(second))} are a pair")

    def order() -> np.ndarray:
        return np.arange(2 * math.prod(shape[:-1])).reshape(2, -1, run).swapaxes(0, 1).ravel()

    return _reordered(order, (*stack, 2 * outputs, inputs), first, second)


def _reordered(order: Callable[[], np.ndarray], shape: tuple[int, ...], *parts: Source) -> Source:
    formats = tuple(format for part in parts for format in part.storage.formats)
    return Source(
        lambda: Reordered(list(map(_rows, parts)), order()),
        shape,
        Storage(formats if len(formats) == len(parts) else ()),
        tuple(label for part in parts for label in part.labels),
        extents=tuple(extent for part in parts for extent in part.extents),
    )


def _computed(compute: Callable[..., Tensor], shape: tuple[int, ...], *sources: Source) -> Source:
    return Source(
        lambda: compute(*(source.tensor() for source in sources)).reshape(shape),
        shape,
        labels=tuple(label for source in sources for label in source.labels),
        extents=tuple(extent for source in sources for extent in source.extents),
    )


def _rows(source: Source) -> Piece:
    """A stack's matrices come one below the other."""
    stored = source.read()
    assert not isinstance(stored, Reordered)
    return stored if isinstance(stored, PACKED) or stored.dim() < 3 else stored.flatten(0, -2)


def _shape(source: Source) -> tuple[int, ...]:
    assert source.shape is not None  # A header has every shape.
    return source.shape
