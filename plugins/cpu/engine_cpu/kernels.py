"""The native kernels and their threads, and how tensors are handed to them."""

import math
from array import array
from collections.abc import Callable, Sequence
from itertools import pairwise

from torch import Tensor

from engine.plugin import EngineError, Span
from engine_cpu import _native
from engine_cpu._native import Encoding, Program, Rows

ABSENT = Rows()


class Kernels:
    """One instruction set's kernels, on one pool of threads."""

    def __init__(self, isa: str, threads: int) -> None:
        sets = {kernels.name: kernels for kernels in _native.kernel_sets()}
        if isa != "auto" and isa not in sets:
            raise EngineError(
                f"This CPU cannot run the {isa} kernels. "
                f"Give --cpu-isa one of: auto, {', '.join(sets)}."
            )
        self.set = next(iter(sets.values())) if isa == "auto" else sets[isa]
        self.threads = threads
        self._traces: list[tuple[Sequence[str], Sequence[int]]] | None = None
        try:
            self.pool = _native.Pool(threads)
        except RuntimeError as error:
            raise EngineError(
                f"The system refused to start {threads} threads ({error}). Lower --cpu-threads."
            ) from error

    def program(self) -> Program:
        """An empty list of kernel calls. It holds addresses: the caller keeps the tensors alive."""
        return Program(self.set, self.pool)

    def run(self, program: Program, names: Sequence[str]) -> None:
        """Run a program, whose stages have these names in a profile."""
        if self._traces is None:
            program.run()
        else:
            self._traces.append((names, array("q", program.trace())))

    def profile(self) -> Callable[[], list[Span]]:
        self._traces = []
        return self._stop_profile

    def _stop_profile(self) -> list[Span]:
        traces, self._traces = self._traces or [], None
        return [
            Span(name, "ops", start, end - start)
            for names, stamps in traces
            for name, (start, end) in zip(names, pairwise(stamps), strict=True)
        ]


def viewed(tensor: Tensor, *shape: int) -> Tensor | None:
    """The same memory in another shape, if its strides allow that."""
    try:
        return tensor.view(shape)
    except RuntimeError:
        return None


def in_parts(tensor: Tensor) -> Tensor | None:
    """It as [rows, parts, width], or None if its parts are not evenly spaced."""
    return viewed(tensor, len(tensor), math.prod(tensor.shape[1:-1]), width_of(tensor.shape))


def width_of(shape: Sequence[int]) -> int:
    return shape[-1] if len(shape) > 1 else 1


def regular(tensor: Tensor) -> Tensor:
    """The tensor, or else a copy, laid out as `rows_of` needs."""
    if tensor.is_contiguous() or (tensor.stride(-1) == 1 and in_parts(tensor) is not None):
        return tensor
    return tensor.contiguous()


def rows_of(tensor: Tensor, live: int = 0, encoding: Encoding = Encoding.float32) -> Rows:
    """Describe a regular tensor. `live` is the address of its live row count, if any."""
    shape, size, parts, apart = tensor.shape, tensor.itemsize, 1, 0
    if len(shape) > 2:
        parts = math.prod(shape[1:-1])
        apart = tensor.view(shape[0], parts, shape[-1]).stride(1) * size
    stride, width = tensor.stride(0) * size, width_of(shape)
    return Rows(tensor.data_ptr(), stride, shape[0], width, encoding, live, parts, apart)


def groups_in(width: int) -> int:
    return -(-width // _native.PANEL)
