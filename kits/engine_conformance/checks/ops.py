"""Every stateless op against the reference in float32. The attention check has the others."""

from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from engine.plugin import COMPOSITES, PRIMITIVES, Blocks, Device, Ops, Weight
from engine_conformance.case import Case, Failed, NotRun, expect, explain
from engine_conformance.checked_platform import CheckedPlatform, Variant
from engine_conformance.comparison import expect_close, tolerance
from engine_conformance.guards import Guarded, Layout
from engine_conformance.op_arguments import Arguments, Matrix, OpArguments, Table
from engine_conformance.reference import ReferenceOps

STATEFUL = (
    *("write_kv", "attend", "rope_write_kv", "select_keys", "convolve", "scan"),
    *("all_reduce", "all_gather", "all_reduce_add_rms_norm"),
)
# The error of a packed row, over the row's RMS: the largest, and the RMS of all of them.
_PACKING_ERROR = {"int8": (0.06, 0.015), "int4": (0.9, 0.15)}

_MATMULS = ("linear", "segment_linear", "moe", "lora", "add_rms_norm_linear", "gated_act_linear")


def cases(checked: CheckedPlatform) -> Iterator[Case]:
    return checked.for_each_variant(_cases)


def _cases(checked: CheckedPlatform, device: Device, variant: Variant) -> Iterator[Case]:
    ops, quick, failed = device.ops(variant.dtype), checked.settings.quick, list[str]()
    yield Case("pack", str(variant), partial(_pack, ops, variant))
    if ops.block_kinds and not variant.quantization:
        yield Case("pack_blocks", str(variant), partial(_pack_blocks, ops, variant))
    for op in ("embed", *_MATMULS) if variant.quantization else PRIMITIVES + COMPOSITES:
        if op not in STATEFUL:
            yield Case(op, str(variant), partial(_op, device, ops, op, variant, quick, failed))


def _pack(ops: Ops, variant: Variant) -> None:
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


def _pack_blocks(ops: Ops, variant: Variant) -> None:
    random = torch.Generator().manual_seed(0)
    for kind in ops.block_kinds:
        matrix = _random_blocks(kind, (75, 512), random)
        values, title = matrix.unpack().clone(), f"pack_blocks({kind})"
        weight = ops.pack_blocks(matrix)
        matrix.data.zero_()  # The loader frees it, so the weight must be a copy.
        expect_close(f"{title}.unpack()", weight.unpack(), values, 1e-6)
        ids = torch.tensor([74, 0, 33], dtype=torch.int32)
        found = ops.embed(ids.to(ops.device), weight)
        expect_close(f"embed from {title}", found, values[ids], tolerance(variant))
        for rows in (1, 19):
            x = torch.randn(rows, 512, generator=random).to(ops.dtype)
            found, limit = ops.linear(x.to(ops.device), weight), Variant(variant.dtype, "int8")
            expect_close(f"linear with {title}", found, x.float() @ values.T, tolerance(limit))


def _random_blocks(kind: str, shape: tuple[int, int], random: torch.Generator) -> Blocks:
    """Any bytes make a block, but most make weights that are huge, tiny or NaN."""
    try:
        from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
    except ImportError as error:  # The kit also runs in a vendor's bare environment.
        raise NotRun(f"it needs the gguf package ({error})") from error

    weights, size = GGML_QUANT_SIZES[GGMLQuantizationType[kind]]
    drawn = torch.randint(256, (4096, size), dtype=torch.uint8, generator=random)
    with np.errstate(all="ignore"):
        largest = Blocks(kind, (len(drawn), weights), drawn).unpack().abs().amax(dim=1)
    usable = drawn[(largest > 0.1) & (largest < 1)]
    chosen = torch.randint(len(usable), (shape[0], shape[1] // weights), generator=random)
    return Blocks(kind, shape, usable[chosen].flatten(1))


def _op(device: Device, ops: Ops, op: str, variant: Variant, quick: bool, failed: list[str]) -> str:
    """`failed` gathers the ops that have, so that core's composites of them are not blamed too."""
    native = op in ops.native()
    tried = OpArguments(ops.dtype, getattr(torch, variant.dtype), thorough=native and not quick)
    layouts: list[Layout] = ["strided", "contiguous"]
    if op in PRIMITIVES and op not in ("reshape", "segment_linear"):
        layouts.append("narrowed")  # As composites narrow each head.
    made_of = "" if native else "core's, in primitives" if op in COMPOSITES else "core's reference"
    run = _Calls(ops, op, variant)
    routes = op == "linear" and "float32" in device.dtypes and not variant.quantization
    for arguments in chain(tried.of(op), tried.routers() if routes else ()):
        heads = any(tensor.dim() > 2 for tensor in _tensors(arguments))
        for layout in layouts[: 1 if quick else 3 if heads else 2]:
            try:
                run.compare(arguments, layout)
            except Exception as error:
                if failed and op in COMPOSITES and not native:
                    raise NotRun(f"it is core's, so mend {', '.join(failed)} first") from error
                failed.append(op)
                call = f"{op}({', '.join(map(_show, arguments))}) on {layout} inputs"
                whose = f" [{op} is {made_of}]" if made_of else ""
                raise Failed(f"{call}: {explain(error)}{whose}") from error
    return made_of


class _Calls:
    def __init__(self, ops: Ops, op: str, variant: Variant) -> None:
        self._ops = ops
        self._op = op
        self._variant = variant
        self._reference = ReferenceOps()
        self._packed: dict[Matrix, Weight] = {}
        self._earlier: list[tuple[Tensor, Tensor]] = []

    def compare(self, arguments: Arguments, layout: Layout) -> None:
        guarded: list[Guarded] = []

        def place(argument: Any) -> Any:
            match argument:
                case list():
                    return [place(part) for part in argument]
                case Matrix():
                    return self._weight(argument)
                case Table():
                    guarded.append(Guarded(argument.values, self._ops.device, "contiguous"))
                case Tensor():
                    guarded.append(Guarded(argument, self._ops.device, layout))
                case _:
                    return argument
            return guarded[-1].tensor

        results = _as_tuple(getattr(self._ops, self._op)(*map(place, arguments)))
        wanted = _as_tuple(getattr(self._reference, self._op)(*map(self._widen, arguments)))
        expect(len(results) == len(wanted), f"it gives {len(results)} results, not {len(wanted)}")
        dtype = self._result_dtype(arguments)
        # Only a matmul may round its activations to int8.
        limit = tolerance(self._variant if self._op in _MATMULS else Variant(self._variant.dtype))
        if any(isinstance(each, Matrix) and each.wide for each in arguments):
            limit = tolerance(Variant("float32"))
        for index, (got, want) in enumerate(zip(results, wanted, strict=True)):
            name = f"result {index}" if len(results) > 1 else "the result"
            right = dtype if want.is_floating_point() else want.dtype
            expect(got.dtype == right, f"{name} is {got.dtype}, not {right}")
            expect(got.device.type == self._ops.device.type, f"{name} is on {got.device}")
            expect_close(name, got, want, limit)
        expect(all(g.intact() for g in guarded), "it writes to an input, or to the guard beside it")
        for result, copy in self._earlier:
            expect(torch.equal(result.cpu(), copy), "it overwrites the result of the call before")
        self._earlier = [(result, result.cpu().clone()) for result in results]

    def _weight(self, matrix: Matrix) -> Weight:
        if matrix not in self._packed:
            format = "float32" if matrix.wide else self._variant.format
            self._packed[matrix] = self._ops.pack(matrix.values.clone(), format)
        return self._packed[matrix]

    def _widen(self, argument: Any) -> Any:
        match argument:
            case list():
                return [self._widen(part) for part in argument]
            case Matrix():
                # A quantised op answers to what was packed; `_pack` holds that to the original.
                quantised = self._variant.quantization
                values = self._weight(argument).unpack() if quantised else argument.values
                return self._reference.pack(values, "float32")
            case Table():
                return self._widen(argument.values)
            case Tensor() if argument.is_floating_point():
                return argument.float()
        return argument

    def _result_dtype(self, arguments: Arguments) -> Any:
        if self._op == "cast":
            return arguments[1]
        floats = (tensor.dtype for tensor in _tensors(arguments) if tensor.is_floating_point())
        return next(floats, self._ops.dtype)


def _tensors(arguments: Arguments | list[Any]) -> Iterator[Tensor]:
    for argument in arguments:
        if isinstance(argument, list):
            yield from _tensors(argument)
        elif isinstance(argument, Tensor):
            yield argument


def _as_tuple(result: Any) -> tuple[Tensor, ...]:
    return result if isinstance(result, tuple) else (result,)


def _show(argument: Any) -> str:
    match argument:
        case list():
            return f"[{', '.join(map(_show, argument))}]"
        case Matrix():
            return f"weight{list(argument.values.shape)}"
        case Table():
            return _show(argument.values)
        case Tensor():
            return f"{str(argument.dtype).removeprefix('torch.')}{list(argument.shape)}"
    return repr(argument)
