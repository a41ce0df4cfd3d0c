"""Writing a model as Python: the pieces to compile, and the stages that join them.

A piece's text names no weight, so like layers give the same text.
"""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from engine.graph.compile.contents import Operand
from engine.graph.compile.program import Program, Stage
from engine.graph.compile.symbols import Size
from engine.plugin import PRIMITIVES, Call, Recording, Section, Value, Weight, split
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


def write_program(
    recording: Recording, kept: Collection[str], operands: Mapping[str, Operand]
) -> tuple[Program, list[Piece], int]:
    """The program without its code, the distinct pieces, and the number of all pieces.

    `kept` are the ops that the device runs itself.
    """
    recording = replace(recording, calls=tuple(_in_few_pieces(recording.calls, kept)))
    writer = _Writer(recording, kept)
    stages = list(map(writer.stage, split(recording, lambda a, b: a.stateful != b.stateful)))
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


def _in_few_pieces(calls: Iterable[Call], kept: Collection[str]) -> list[Call]:
    """A direct call waits until its result is needed, so that it splits no piece in vain."""
    ordered: list[Call] = []
    waiting: list[Call] = []
    for call in calls:
        if not _is_traceable(call, kept):
            waiting.append(call)
            continue
        if any(value in other.outputs for value in call.inputs() for other in waiting):
            ordered += waiting
            waiting = []
        ordered.append(call)
    return ordered + waiting


def _is_traceable(call: Call, kept: Collection[str]) -> bool:
    packed = any(isinstance(a, Weight) and type(a) is not Weight for a in call.arguments())
    known = call.op in PRIMITIVES or _torch_op(call) is not None
    return known and not (call.op in kept or packed or call.stateful)


def _is_view(call: Call) -> bool:
    op = _torch_op(call)
    return op.is_view if op else call.op in ("narrow", "reshape")


def _torch_op(call: Call) -> Any:
    """The torch op that it calls, or None if it calls a method of `Ops`."""
    return attrgetter(call.op)(torch.ops) if "." in call.op else None


class _Writer:
    def __init__(self, recording: Recording, kept: Collection[str]) -> None:
        self._inputs = recording.inputs
        self._traceable = {call for call in recording.calls if _is_traceable(call, kept)}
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

    def stage(self, section: Section) -> Stage:
        name, (reads, sizes) = f"stage_{len(self.functions)}", self._reads(section)
        lines = sizes(self.name)
        for run in split(section, lambda a, b: (a in self._traceable) != (b in self._traceable)):
            compiled = run.calls[0] in self._traceable and not all(map(_is_view, run.calls))
            lines += [self._piece(run)] if compiled else map(self._direct, run.calls)
        values = [self.name(each) for each in reads if isinstance(each, Value)]
        outputs = [self.name(each) for each in section.outputs]
        parameters = ["ops", "operands", "pieces", *values]
        self.functions.append(_function(name, parameters, lines, outputs))
        return Stage(name, section.calls[0].stateful, values, outputs, [])

    def _direct(self, call: Call) -> str:
        def name(item: Any) -> str:
            strided = item in self._from_torch and not _torch_op(call)
            return self.name(item) + ".contiguous()" * strided

        if _torch_op(call):
            self._from_torch.update(call.outputs)
        return _statement(call, name, self.name)

    def _piece(self, section: Section) -> str:
        calls, results, (reads, sizes) = section.calls, section.outputs, self._reads(section)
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

    def _reads(
        self, section: Section
    ) -> tuple[list[Any], Callable[[Callable[[Any], str]], list[str]]]:
        """What it takes from outside, and lines that find the sizes that it mentions."""
        reads = list(section.reads)
        given = [each for call in section.calls for each in call.arguments()]
        given += [item for each in given if isinstance(each, tuple) for item in each]
        # Each axis that is mentioned needs a tensor with exactly that many rows.
        values = [each for each in reads if isinstance(each, Value)]
        mentions = [a for a in (*given, *(n for v in values for n in v.shape)) if type(a) is Size]
        sources = {}
        for axis in sorted(set(_AXIS.findall(" ".join(mentions)))):
            sources[axis] = next(v for v in (*values, *self._inputs.values()) if axis in v.shape)
        reads += [each for each in dict.fromkeys(sources.values()) if each not in values]

        def sizes(name: Callable[[Any], str]) -> list[str]:
            return [f"{a} = {name(v)}.shape[{v.shape.index(a)}]" for a, v in sources.items()]

        return reads, sizes


def _statement(call: Call, read: Callable[[Any], str], write: Callable[[Any], str]) -> str:
    def show(item: Any) -> str:
        if isinstance(item, list):
            return f"[{', '.join(map(show, item))}]"
        if isinstance(item, torch.device):
            return "ops.device"
        return read(item) if isinstance(item, Value | Operand) else repr(item)

    op, several = _torch_op(call), len(call.outputs) > 1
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
