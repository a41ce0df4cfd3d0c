"""The ways to make a `Weight`: from floats, from a checkpoint's integers, and from its bits."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from engine.plugin import Ops, Weight
from engine_conformance.case import Case, Declined, Failed, NotRun, expect
from engine_conformance.checked_platform import Variant
from engine_conformance.checkpoint_matrices import quantized_matrices, stored_matrices
from engine_conformance.comparison import expect_close
from engine_conformance.op_arguments import Arguments, MatrixArgument
from engine_conformance.op_calls import OpCalls

# The error of a packed row, over the row's RMS: the largest, and the RMS of all of them.
_PACKING_ERROR = {"int8": (0.06, 0.015), "int4": (0.9, 0.15)}
_EXPERT = 32  # outputs
# The shapes of a linear layer or an embedding, and of a stack of experts.
_USES = {75: ("embed", "linear"), 3 * _EXPERT: ("segment_linear",)}


def check_pack(ops: Ops, variant: Variant) -> None:
    random = torch.Generator().manual_seed(0)
    sources = (torch.float32, torch.bfloat16, torch.float16)
    for shape, dtype in zip(((75, 104), (33, 577), (130, 64)), sources, strict=True):
        scales = torch.logspace(-2, 1, shape[0])[:, None]
        scales[2] = 0
        original = (torch.randn(shape, generator=random) * scales).to(dtype)
        source = original.clone()
        weight = ops.pack(source, variant.format)
        title = f"pack({list(shape)} {dtype}, {variant.format!r})"
        expect(torch.equal(source, original), f"{title} changes the matrix")
        source.fill_(torch.nan)  # The loader frees it, so the weight must be a copy.
        described = tuple(weight.shape), weight.format
        expect(described == (shape, variant.format), f"{title} is described as {described}")
        expect(weight.nbytes > 0, f"{title} says that it takes no memory")
        values, name = weight.unpack().cpu().float(), f"{title}.unpack()"
        if variant.quantization:
            largest, typical = _PACKING_ERROR[variant.quantization]
            expect_close(name, values, original, largest)
            error = ((values - original) / scales).nan_to_num(0).square().mean().sqrt()
            complaint = f"{name} is out by {error:.1%} (RMS), where {typical:.1%} is allowed"
            expect(error <= typical, complaint)
        else:
            expect_close(name, values, original.to(getattr(torch, variant.dtype)), 0)
        _check_offload(ops, weight, title)


def _check_offload(ops: Ops, weight: Weight, title: str) -> None:
    values = weight.unpack().cpu().clone()
    if restore := ops.offload(weight):
        expect_close(f"after offload, {title}.unpack()", restore().unpack(), values, 0)


def checkpoint_cases(ops: Ops, variant: Variant, quick: bool, failed: list[str]) -> Iterator[Case]:
    """`failed` are the ops that have, which would fail with any weight."""
    trial, kinds = _Trial(ops, variant, quick, failed), ops.stored_kinds
    yield Case("pack_quantized", str(variant), trial.quantized)
    for kind in kinds[:1] if quick else kinds:
        yield Case(f"pack_stored {kind}", str(variant), partial(trial.stored, kind))
    if len(kinds) > 1:
        yield Case("pack_stored mixed", str(variant), partial(trial.mixed, kinds))


class _Trial:
    def __init__(self, ops: Ops, variant: Variant, quick: bool, failed: list[str]) -> None:
        self._ops, self._quick, self._failed = ops, quick, failed
        self._variant = Variant(variant.dtype, "int8")  # Matmuls may round their inputs to that.
        self._unproven: list[str] = []

    def quantized(self) -> str:
        taken: dict[str, None] = {}
        for outputs, uses in _USES.items():
            for name, matrix in quantized_matrices(outputs, self._quick).items():
                values = matrix.unpack()
                if weight := self._ops.pack_quantized(matrix):
                    taken[name] = None
                    self._use(f"pack_quantized({name})", weight, values, uses)
        if not taken:
            raise Declined("it returns None, so core dequantises")
        return ", ".join(taken)

    def stored(self, kind: str) -> None:
        self._unproven.append(kind)
        for outputs, uses in _USES.items():
            for name, piece in stored_matrices(kind, outputs).items():
                values = piece.unpack()
                self._use(f"pack_stored({name})", self._ops.pack_stored([piece]), values, uses)
        self._unproven.remove(kind)

    def mixed(self, kinds: Sequence[str]) -> None:
        """As a fused QKV is, in three pieces. Every kind stands beside another."""
        if self._unproven:
            raise NotRun(f"pack_stored {self._unproven[0]} must pass first")
        for first in range(0, 1 if self._quick else len(kinds), 3):
            chosen = [kinds[(first + index) % len(kinds)] for index in range(3)]
            pieces = [
                next(iter(stored_matrices(kind, outputs, inputs=512).values()))
                for kind, outputs in zip(chosen, (64, 40, 11), strict=True)
            ]
            values = torch.cat([piece.unpack() for piece in pieces])
            title = f"pack_stored({', '.join(chosen)})"
            self._use(title, self._ops.pack_stored(pieces), values, ("linear",))

    def _use(self, title: str, weight: Weight, values: Tensor, uses: Sequence[str]) -> None:
        """`values` are what it must stand for, both when unpacked and in the kernels."""
        unpacked = weight.unpack()
        rounding = max(1e-5, torch.finfo(unpacked.dtype).eps)
        expect(tuple(weight.shape) == values.shape, f"{title} has the shape {weight.shape}")
        expect_close(f"{title}.unpack()", unpacked, values, rounding)
        for op in uses:
            calls = OpCalls(self._ops, op, self._variant, [*self._failed])
            listed = self._arguments(op, MatrixArgument(values, packed=weight))
            try:
                calls.check(((each, "strided") for each in listed), calls.run_eagerly)
            except Failed as failure:
                raise Failed(f"{title}, in {failure}") from failure
        _check_offload(self._ops, weight, title)

    def _arguments(self, op: str, matrix: MatrixArgument) -> Iterator[Arguments]:
        random = torch.Generator().manual_seed(0)
        outputs, inputs = matrix.values.shape

        def activations(rows: int) -> Tensor:
            """Values that rounding to int8 or FP8 barely moves, so that what is judged is the
            weights. They are off centre, or the errors of a wrong zero point would cancel."""
            signs = torch.randint(-1, 3, (rows, inputs // 32, 32), generator=random).sign()
            scales = 2.0 ** torch.randint(2, (rows, inputs // 32, 1), generator=random)
            return (signs * scales).flatten(1).to(self._ops.dtype)

        for rows in (3,) if self._quick else (1, 3, 70):
            if op == "embed":
                yield torch.linspace(outputs - 1, 0, rows).int(), matrix
            elif op == "linear":
                bias = torch.randn(outputs, generator=random).to(self._ops.dtype)
                yield activations(rows), matrix, bias if rows == 3 else None
            else:
                experts = (torch.arange(2 * rows, dtype=torch.int32).view(rows, 2) + 2) % 4 - 1
                yield activations(rows)[:, None], matrix, experts, _EXPERT, None
