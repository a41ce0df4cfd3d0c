"""From a model to a program with its code. A warm start imports none of this."""

import logging
import time
from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

from engine.graph.compile.codegen import Piece, write_program
from engine.graph.compile.model_part import ModelPart
from engine.graph.compile.passes import optimise
from engine.graph.compile.program import Program, define
from engine.graph.compile.symbols import Symbols
from engine.graph.compile.tracing import trace
from engine.plugin import Compiler, Config, Ops

logger = logging.getLogger("engine")


def build(config: Config, part: ModelPart, compiler: Compiler) -> tuple[Program, str]:
    """Also returns all of it as text."""
    ops = part.ops
    recording, fired = optimise(trace(part), ops, compiler)
    kept = ops.native() - compiler.inlined
    program, pieces, count = write_program(recording, kept, part.contents.operands)

    jobs: dict[tuple[Piece, range], int] = {}
    for tokens in token_ranges(config, part.limits.max_tokens):
        # A piece that sees only the logit rows is the same for any number of tokens.
        own = [(piece, tokens if "tokens" in piece.axes else range(1, 2)) for piece in pieces]
        places = [jobs.setdefault(job, len(jobs)) for job in own]
        program.ranges.append((tokens[0], tokens[-1], places))
    logger.info("compile: traced the %s; compiling %d pieces", part.name, len(jobs))
    for number, (piece, tokens) in enumerate(jobs, start=1):
        start = time.monotonic()
        program.code.append(_compile(piece, part.ranges | {"tokens": tokens}, ops, compiler))
        logger.info(
            "compile: piece %d of %d took %.1f s", number, len(jobs), time.monotonic() - start
        )

    passes = ", ".join(f"{name} {times}" for name, times in fired.items()) or "none fired"
    summary = f"{count} pieces, {len(pieces)} distinct; passes: {passes}"
    texts = [p.source.replace("piece(", f"piece_{i}(", 1) for i, p in enumerate(pieces)]
    operands = "".join(f"# operands[{i}]: {path}\n" for i, path in enumerate(program.operands))
    dump = "\n\n".join(
        [f"# {summary}\n# inputs: {program.inputs}\n", *texts, program.source, operands]
    )
    return replace(program, summary=summary), dump


def token_ranges(config: Config, most: int) -> list[range]:
    """The counts of tokens that share code. The single sizes come last."""
    ends = sorted({0, *(end for end in config.compile_ranges_endpoints if end < most), most})
    ranges = [range(low + 1, high + 1) for low, high in pairwise(ends)]
    return ranges + [range(n, n + 1) for n in sorted(set(config.compile_sizes)) if n <= most]


def _compile(piece: Piece, ranges: Mapping[str, range], ops: Ops, compiler: Compiler) -> bytes:
    symbols, reference = Symbols(ranges, ops.device), Ops(ops.dtype, ops.device)
    function = define(piece.source)["piece"]

    def run(*tensors: Tensor) -> object:
        return function(reference, *tensors)

    inputs = [symbols.tensor(shape, dtype) for shape, dtype in piece.inputs]
    with torch.no_grad():
        code = compiler.compile(make_fx(run, tracing_mode="symbolic")(*inputs), inputs)
    symbols.check()
    return code
