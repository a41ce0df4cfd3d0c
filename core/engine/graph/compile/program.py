"""A compiled model as it is stored, and as it runs."""

import copy
import io
import json
import math
import zipfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from engine.graph.compile.contents import Operand
from engine.plugin import Compiler, Ops, Weight

Function = Callable[..., Sequence[Tensor]]


def define(source: str) -> dict[str, Any]:
    """Run source that was generated from a graph, and return the names that it defines."""
    names = {"torch": torch, "math": math, "inf": math.inf, "nan": math.nan}
    names |= {"device": torch.device, "Weight": Weight}
    exec(compile(source, "<compiled model>", "exec"), names)
    return names


@dataclass(frozen=True)
class Stage:
    """Either calls of attention and collectives, or all that lies between two such stages."""

    name: str
    """Of its function in the source, which takes `(ops, operands, pieces, *reads)`."""
    stateful: bool
    reads: list[str]
    results: list[str]
    last_reads: list[str]
    """The values that no later stage needs."""


@dataclass(frozen=True)
class Program:
    source: str
    stages: list[Stage]
    inputs: dict[str, str]
    """The value that each of the model's inputs is."""
    output: str
    operands: list[str]
    """Each is a path in the model's `Contents`, or a key of `literals`."""
    literals: dict[str, Tensor]
    """The tensors that the model's code made of Python numbers."""
    ranges: list[tuple[int, int, list[int]]] = field(default_factory=list)
    """The least and most tokens, and each distinct piece's place in `code`. Later ones win."""
    code: list[bytes] = field(default_factory=list)
    summary: str = ""

    def to_bytes(self) -> bytes:
        facts = vars(self) | {"stages": [asdict(stage) for stage in self.stages]}
        del facts["literals"]
        literals = {name: t.cpu().contiguous().clone() for name, t in self.literals.items()}
        with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
            archive.writestr("program.json", json.dumps(facts | {"code": len(self.code)}))
            archive.writestr("literals.safetensors", safetensors.torch.save(literals))
            for index, code in enumerate(self.code):
                archive.writestr(f"code/{index}", code)
        return buffer.getvalue()

    @classmethod
    def from_bytes(cls, data: bytes) -> "Program":
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            facts = json.loads(archive.read("program.json"))
            facts["stages"] = [Stage(**stage) for stage in facts["stages"]]
            facts["code"] = [archive.read(f"code/{index}") for index in range(facts["code"])]
            literals = safetensors.torch.load(archive.read("literals.safetensors"))
        return cls(**facts, literals=literals)


class CompiledModel:
    """Stands in for the model. It cannot compile, so nothing compiles once it is made."""

    def __init__(self, program: Program, compiler: Compiler) -> None:
        self.program = program
        self._functions = define(program.source)
        self._operands: list[Operand] = []
        self._counted = next(name for name in program.inputs if name != "logit_rows")
        loaded = [compiler.load(code) for code in program.code]
        self._pieces: dict[int, list[Function]] = {}
        for least, most, places in program.ranges:
            pieces = [loaded[place] for place in places]
            self._pieces |= dict.fromkeys(range(least, most + 1), pieces)

    def bind(self, operands: Mapping[str, Operand], device: torch.device) -> "CompiledModel":
        """A copy that has the model's weights and attentions."""
        known = {**operands, **{name: t.to(device) for name, t in self.program.literals.items()}}
        bound = copy.copy(self)
        bound._operands = [known[path] for path in self.program.operands]
        return bound

    def begin(self, inputs: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], list[Function]]:
        """The first values of a step, and the code for its number of tokens."""
        values = {value: inputs[name] for name, value in self.program.inputs.items()}
        return values, self._pieces[inputs[self._counted].shape[0]]

    def run(
        self, stage: Stage, ops: Ops, pieces: list[Function], reads: Sequence[Tensor]
    ) -> Sequence[Tensor]:
        function: Function = self._functions[stage.name]
        return function(ops, self._operands, pieces, *reads)

    def __call__(self, ops: Ops, **inputs: Tensor) -> Tensor:
        values, pieces = self.begin(inputs)
        for stage in self.program.stages:
            results = self.run(stage, ops, pieces, [values[name] for name in stage.reads])
            values.update(zip(stage.results, results, strict=True))
            for name in stage.last_reads:
                del values[name]
        return values[self.program.output]
