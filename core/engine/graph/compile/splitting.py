"""Cutting a model's calls into pieces to compile, and writing the Python that joins them.

A piece is written as Python too. Its text names no weight, so like layers give the same text.
"""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from engine.graph.compile.calls import Size, arguments, torch_op
from engine.graph.compile.contents import Operand
from engine.graph.compile.program import Program, Stage
from engine.graph.fuse import is_stateful, readers_of
from engine.plugin import PRIMITIVES, Call, Recording, Value, Weight
from engine.plugin.buckets import AXES

_AXIS = re.compile("|".join(AXES))


@dataclass(frozen=True)
class Piece:
    source: str
    """Defines `piece(ops, *inputs)`."""
    inputs: tuple[tuple[tuple[int | str, ...], torch.dtype], ...]

    @property
    def axes(self) -> set[str]:
        return {axis for shape, _ in self.inputs for axis in _AXIS.findall(str(shape))}


@dataclass(frozen=True)
class _Run:
    """One call that is made as it is, or several that are compiled together."""

    calls: list[Call]
    compiled: bool = False


def split(
    recording: Recording, kept: Collection[str], operands: Mapping[str, Operand]
) -> tuple[Program, list[Piece], int]:
    """The program without its code, the distinct pieces, and the number of all pieces.

    `kept` are the ops that the device runs itself.
    """
    writer = _Writer(recording)
    groups = groupby(_runs(recording.calls, kept), key=lambda run: is_stateful(run.calls[0]))
    stages = [writer.stage(f"stage_{i}", kind, list(runs)) for i, (kind, runs) in enumerate(groups)]
    needed = {output := writer.name(recording.outputs[0])}
    for stage in reversed(stages):
        stage.last_reads.extend(name for name in stage.reads if name not in needed)
        needed.update(stage.reads)

    paths = {operand: path for path, operand in operands.items()}
    literals: dict[str, Tensor] = {}
    for operand in writer.operands:
        if operand not in paths:
            if not isinstance(operand, Tensor):
                raise ValueError(f"it uses a {type(operand).__name__} that it does not hold")
            paths[operand] = f"literal {len(literals)}"
            literals[paths[operand]] = operand
    inputs = {name: writer.name(value) for name, value in recording.inputs.items()}
    used = [paths[operand] for operand in writer.operands]
    program = Program("\n\n".join(writer.functions), stages, inputs, output, used, literals)
    return program, list(writer.pieces), writer.piece_count


def _runs(calls: Sequence[Call], kept: Collection[str]) -> list[_Run]:
    """A direct call waits until its result is needed, so that it splits no piece in vain."""
    runs: list[_Run] = []
    piece: list[Call] = []
    waiting: list[Call] = []

    def flush() -> None:
        direct = all(map(_is_view, piece))
        runs.extend([_Run([call]) for call in piece] if direct else [_Run(piece.copy(), True)])
        runs.extend(_Run([call]) for call in waiting)
        piece.clear()
        waiting.clear()

    for call in calls:
        if not _is_traceable(call, kept):
            waiting.append(call)
            continue
        if any(value in other.outputs for value in call.inputs() for other in waiting):
            flush()
        piece.append(call)
    flush()
    return runs


def _is_traceable(call: Call, kept: Collection[str]) -> bool:
    packed = any(isinstance(a, Weight) and type(a) is not Weight for a in arguments(call))
    known = call.op in PRIMITIVES or torch_op(call) is not None
    return known and not (call.op in kept or packed or is_stateful(call))


def _is_view(call: Call) -> bool:
    op = torch_op(call)
    return op.is_view if op else call.op in ("narrow", "reshape")


class _Writer:
    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._readers = readers_of(recording.calls)
        self._names: dict[Value, str] = {}
        self._dense: set[Value] = set()  # Known to be contiguous.
        self._from_torch: set[Value] = set()  # May have any strides, which no op of ours takes.
        self.operands: dict[Operand, str] = {}
        self.functions: list[str] = []
        self.pieces: dict[Piece, int] = {}
        self.piece_count = 0

    def name(self, item: Value | Operand) -> str:
        if isinstance(item, Value):
            return self._names.setdefault(item, f"v{len(self._names)}")
        return self.operands.setdefault(item, f"operands[{len(self.operands)}]")

    def stage(self, name: str, stateful: bool, runs: list[_Run]) -> Stage:
        calls = [call for run in runs for call in run.calls]
        reads, results, sizes = self._borders(calls)
        lines = [self._piece(r.calls) if r.compiled else self._direct(r.calls[0]) for r in runs]
        values = [self.name(each) for each in reads if isinstance(each, Value)]
        outputs = [self.name(each) for each in results]
        parameters = ["ops", "operands", "pieces", *values]
        self.functions.append(_function(name, parameters, sizes(self.name) + lines, outputs))
        return Stage(name, stateful, values, outputs, [])

    def _direct(self, call: Call) -> str:
        def name(item: Any) -> str:
            strided = item in self._from_torch and not torch_op(call)
            return self.name(item) + ".contiguous()" * strided

        if torch_op(call):
            self._from_torch.update(call.outputs)
        return _statement(call, name, self.name)

    def _piece(self, calls: list[Call]) -> str:
        reads, results, sizes = self._borders(calls)
        made = [value for call in calls for value in call.outputs]
        local = {item: f"x{number}" for number, item in enumerate(reads + made)}

        def name(item: Any) -> str:
            if isinstance(item, Weight):
                return f"Weight({item.shape}, {item.format!r}, ({local[item]},))"
            return local[item]

        tensors = [each.tensors[0] if isinstance(each, Weight) else each for each in reads]
        inputs = tuple((tuple(each.shape), each.dtype) for each in tensors)
        parameters = [f'x{i}: "{dtype}{list(shape)}"' for i, (shape, dtype) in enumerate(inputs)]
        lines = sizes(name) + [_statement(call, name, name) for call in calls]
        outputs = [f"{local[value]}.contiguous()" for value in results]
        piece = Piece(_function("piece", ["ops", *parameters], lines, outputs), inputs)
        number = self.pieces.setdefault(piece, len(self.pieces))
        self.piece_count += 1

        given = []
        for item, tensor in zip(reads, tensors, strict=True):
            dense = item in self._dense if isinstance(item, Value) else tensor.is_contiguous()
            inner = ".tensors[0]" * isinstance(item, Weight)
            given.append(self.name(item) + inner + ".contiguous()" * (not dense))
        self._dense.update(results)
        return f"{_tuple(map(self.name, results))} = pieces[{number}]({', '.join(given)})"

    def _borders(
        self, calls: list[Call]
    ) -> tuple[list[Any], list[Value], Callable[[Callable[[Any], str]], list[str]]]:
        """What the calls read from outside, what is read of them, and lines that find the sizes."""
        inside, made = set(calls), dict.fromkeys(v for call in calls for v in call.outputs)
        given = [each for call in calls for each in arguments(call)]
        reads = list(dict.fromkeys(a for a in given if isinstance(a, Value | Operand)))
        reads = [each for each in reads if each not in made]
        results = [
            value
            for value in made
            if value in self._recording.outputs or not inside >= set(self._readers.get(value, ()))
        ]
        # Each axis that is mentioned needs a tensor with exactly that many rows.
        values = [each for each in reads if isinstance(each, Value)]
        mentions = [a for a in (*given, *(n for v in values for n in v.shape)) if type(a) is Size]
        sources = {}
        for axis in sorted(set(_AXIS.findall(" ".join(mentions)))):
            sources[axis] = next(
                v for v in (*values, *self._recording.inputs.values()) if axis in v.shape
            )
        reads += [each for each in dict.fromkeys(sources.values()) if each not in values]

        def sizes(name: Callable[[Any], str]) -> list[str]:
            return [f"{a} = {name(v)}.shape[{v.shape.index(a)}]" for a, v in sources.items()]

        return reads, results, sizes


def _statement(call: Call, read: Callable[[Any], str], write: Callable[[Any], str]) -> str:
    def show(item: Any) -> str:
        if isinstance(item, list):
            return f"[{', '.join(map(show, item))}]"
        if isinstance(item, torch.device):
            return "ops.device"
        return read(item) if isinstance(item, Value | Operand) else repr(item)

    op, several = torch_op(call), len(call.outputs) > 1
    if op:
        several = several or "List" in str(op._schema.returns[0].type)
    args = ", ".join(f"{name}={show(item)}" for name, item in call.args.items())
    text = f"{'torch.' * bool(op)}ops.{call.op}({args})"
    if not call.outputs:
        return text
    return f"{_tuple(map(write, call.outputs)) if several else write(call.outputs[0])} = {text}"


def _function(name: str, parameters: list[str], lines: list[str], results: list[str]) -> str:
    body = "".join(f"    {line}\n" for line in [*lines, f"return {_tuple(results)}"])
    return f"def {name}({', '.join(parameters)}):\n{body}"


def _tuple(names: Iterable[str]) -> str:
    return f"({''.join(f'{name}, ' for name in names).rstrip()})"
