"""Where a recording's values live."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import get_args

import torch
from torch import Tensor

from engine.plugin import Axis, Value
from engine_cpu._native import Encoding, Rows, group_bytes
from engine_cpu.kernels import groups_in, regular, rows_of


@dataclass(frozen=True)
class Buffer:
    tensor: Tensor
    """The value; or, unless the encoding is float32, its rows as bytes."""
    shape: tuple[int, ...]
    encoding: Encoding
    axis: Axis | None


class Arena:
    """Hands out buffers, and reuses freed ones."""

    def __init__(self, allocate: Callable[[int], Tensor], counts: Tensor) -> None:
        self._allocate = allocate
        self._counts = counts
        self._free: list[Tensor] = []  # The latest first, since it may still be in the cache.
        self._held: dict[Value, Tensor] = {}
        self.buffers: dict[Value, Buffer] = {}
        """Every value so far. Holding them keeps the addresses in the programs valid."""

    def adopt(self, value: Value, tensor: Tensor) -> Buffer:
        self.buffers[value] = Buffer(tensor, value.shape, Encoding.float32, value.axis)
        return self.buffers[value]

    def find(self, arg: Value | Tensor) -> Buffer:
        """Where an argument is. A constant is kept from now on."""
        if isinstance(arg, Value):
            return self.buffers[arg]
        return self.adopt(Value(tuple(arg.shape), arg.dtype, None), regular(arg))

    def place(self, value: Value, encoding: Encoding = Encoding.float32) -> Buffer:
        count, plain = value.shape[0], encoding == Encoding.float32
        if plain:
            stride = math.prod(value.shape[1:]) * value.dtype.itemsize
        else:
            stride = math.prod(value.shape[1:-1]) * _part_bytes(value.shape, encoding)
            if stride % 1024 == 0:
                stride += 64  # Or all of a tile's rows would compete for one set of the cache.
        self._held[value] = self._take(count * stride)
        memory = self._held[value][: count * stride]
        tensor = memory.view(value.dtype).view(value.shape) if plain else memory.view(count, stride)
        self.buffers[value] = Buffer(tensor, value.shape, encoding, value.axis)
        return self.buffers[value]

    def release(self, value: Value) -> None:
        if (memory := self._held.pop(value, None)) is not None:
            self._free.insert(0, memory)

    def rows(self, buffer: Buffer) -> Rows:
        tensor, shape, encoding = buffer.tensor, buffer.shape, buffer.encoding
        live = self._counts.data_ptr() + 4 * get_args(Axis).index(buffer.axis) if buffer.axis else 0
        if encoding == Encoding.float32:
            return rows_of(tensor, live)
        parts = math.prod(shape[1:-1]), _part_bytes(shape, encoding)
        return Rows(
            tensor.data_ptr(), tensor.stride(0), shape[0], shape[-1], encoding, live, *parts
        )

    def live(self, value: Value) -> Tensor:
        """The rows of a value that are live now."""
        tensor = self.buffers[value].tensor
        return (
            tensor[: int(self._counts[get_args(Axis).index(value.axis)])] if value.axis else tensor
        )

    def _take(self, size: int) -> Tensor:
        fitting = [(len(free), index) for index, free in enumerate(self._free) if len(free) >= size]
        if fitting:
            return self._free.pop(min(fitting)[1])
        # Four sizes to an octave, so that even sizes that only ever grow share a few buffers.
        step = 1 << max(size.bit_length() - 3, 0)
        return self._allocate(-(-size // step) * step)


def _part_bytes(shape: tuple[int, ...], encoding: Encoding) -> int:
    return groups_in(shape[-1]) * group_bytes(encoding)


def heap_bytes(size: int) -> Tensor:
    return torch.empty(size, dtype=torch.uint8)
