"""Holding one op's calls to the reference, and deciding which op is to blame."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from engine.plugin import COMPOSITES, PRIMITIVES, Ops, Weight
from engine_conformance.case import Failed, NotRun, expect, explain
from engine_conformance.checked_platform import Variant
from engine_conformance.comparison import expect_close, tolerance
from engine_conformance.guards import Guarded, Layout
from engine_conformance.op_arguments import Arguments, MatrixArgument, Table
from engine_conformance.reference import ReferenceOps

STATEFUL = (
    *("write_kv", "attend", "rope_write_kv", "select_keys", "convolve", "scan", "delta_rule"),
    *("attend_with_bias", "compress"),
    *("hash_ngrams", "all_reduce", "all_gather", "all_reduce_add_rms_norm"),
)
VIEWS = ("narrow", "reshape")
MATMULS = ("linear", "segment_linear", "moe", "lora", "add_rms_norm_linear", "gated_act_linear")


def stateless_ops(variant: Variant) -> list[str]:
    """Those that the variant bears on. Each comes after those that it may be made of."""
    names = ("embed", *MATMULS) if variant.quantization else (*VIEWS, *PRIMITIVES, *COMPOSITES)
    return [op for op in dict.fromkeys(names) if op not in STATEFUL]


class OpCalls:
    """`failed` gathers the ops that have, so that composites of them are not blamed too."""

    def __init__(self, ops: Ops, op: str, variant: Variant, failed: list[str]) -> None:
        self.ops, self.op, self.failed = ops, op, failed
        self._variant = variant
        self._reference = _NotingOps()
        self._earlier: list[tuple[Tensor, Tensor]] = []
        self.weight = cache(self._pack)
        self._reference_weight = cache(self._unpack)

    def layouts(self, arguments: Arguments) -> list[Layout]:
        """The most telling first."""
        heads = any(tensor.dim() > 2 for tensor in _tensors(arguments))
        narrowed = heads and self.op in PRIMITIVES and self.op not in ("reshape", "segment_linear")
        return ["strided", "contiguous", "narrowed"] if narrowed else ["strided", "contiguous"]

    def check(
        self, calls: Iterable[tuple[Arguments, Layout]], run: Callable[[Arguments, Layout], None]
    ) -> None:
        for arguments, layout in calls:
            try:
                run(arguments, layout)
            except Exception as error:
                if causes := [op for op in self.failed if op in self._reference.used]:
                    raise NotRun(f"mend {', '.join(causes)} first") from error
                self.failed.append(self.op)
                call = f"{self.op}({', '.join(map(show_argument, arguments))}) on {layout} inputs"
                raise Failed(f"{call}: {explain(error)}") from error

    def run_eagerly(self, arguments: Arguments, layout: Layout) -> None:
        guarded: list[Guarded] = []

        def place(argument: Any) -> Any:
            if isinstance(argument, Table):
                guarded.append(Guarded(argument.values, self.ops.device, "contiguous"))
            elif isinstance(argument, Tensor):
                guarded.append(Guarded(argument, self.ops.device, layout))
            else:
                return self.weight(argument) if isinstance(argument, MatrixArgument) else argument
            return guarded[-1].tensor

        wanted = self.expected(arguments)
        results = as_tuple(getattr(self.ops, self.op)(*each_argument(place, arguments)))
        expect(len(results) == len(wanted), f"it gives {len(results)} results, not {len(wanted)}")
        for index, (got, want) in enumerate(zip(results, wanted, strict=True)):
            name = f"result {index}" if len(results) > 1 else "the result"
            expect(got.device.type == self.ops.device.type, f"{name} is on {got.device}")
            self.judge(name, got, want, arguments)
        expect(all(g.intact() for g in guarded), "it writes to an input, or to the guard beside it")
        for result, copy in self._earlier:
            expect(torch.equal(result.cpu(), copy), "it overwrites the result of the call before")
        self._earlier = [(result, result.cpu().clone()) for result in results]

    def expected(self, arguments: Arguments) -> tuple[Tensor, ...]:
        def widen(argument: Any) -> Any:
            if isinstance(argument, MatrixArgument):
                return self._reference_weight(argument)
            value = argument.values if isinstance(argument, Table) else argument
            return (
                value.float() if isinstance(value, Tensor) and value.is_floating_point() else value
            )

        return as_tuple(getattr(self._reference, self.op)(*each_argument(widen, arguments)))

    def judge(self, name: str, got: Tensor, want: Tensor, arguments: Arguments) -> None:
        floats = (tensor.dtype for tensor in _tensors(arguments) if tensor.is_floating_point())
        dtype = arguments[1] if self.op == "cast" else next(floats, self.ops.dtype)
        right = dtype if want.is_floating_point() else want.dtype
        expect(got.dtype == right, f"{name} is {got.dtype}, not {right}")
        # Only a matmul may round its activations to int8.
        variant = self._variant if self.op in MATMULS else Variant(self._variant.dtype)
        wide = any(isinstance(each, MatrixArgument) and each.wide for each in arguments)
        expect_close(name, got, want, tolerance(Variant("float32") if wide else variant))

    def _pack(self, matrix: MatrixArgument) -> Weight:
        format = "float32" if matrix.wide else self._variant.format
        return matrix.packed or self.ops.pack(matrix.values.clone(), format)

    def _unpack(self, matrix: MatrixArgument) -> Weight:
        # A quantised op answers to what was packed. Another case holds that to the original.
        rounded = self._variant.quantization and not matrix.packed
        values = self.weight(matrix).unpack() if rounded else matrix.values
        return self._reference.pack(values, "float32")


class _NotingOps(ReferenceOps):
    """Notes the ops that are called, and so what a composite is made of."""

    def __init__(self) -> None:
        super().__init__()
        self.used: set[str] = set()

    def __getattribute__(self, name: str) -> Any:
        if name in PRIMITIVES or name in COMPOSITES:
            self.used.add(name)
        return super().__getattribute__(name)


def each_argument(change: Callable[[Any], Any], arguments: Sequence[Any]) -> Arguments:
    """The arguments with `change` applied to each, and to each part of a list."""
    return tuple(
        [*map(change, each)] if isinstance(each, list) else change(each) for each in arguments
    )


def as_tuple(result: Any) -> tuple[Tensor, ...]:
    return result if isinstance(result, tuple) else (result,)


def _tensors(arguments: Sequence[Any]) -> Iterator[Tensor]:
    for argument in arguments:
        if isinstance(argument, list):
            yield from _tensors(argument)
        elif isinstance(argument, Tensor):
            yield argument


def show_argument(argument: Any) -> str:
    match argument:
        case list():
            return f"[{', '.join(map(show_argument, argument))}]"
        case MatrixArgument():
            return f"weight{list(argument.values.shape)}"
        case Table():
            return show_argument(argument.values)
        case Tensor():
            return f"{str(argument.dtype).removeprefix('torch.')}{list(argument.shape)}"
    return repr(argument)
