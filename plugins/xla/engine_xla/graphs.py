"""Compiling core's recording of a step, for each bucket, and replaying it."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
from jax import Array

from engine.plugin import Bucket, Call, Limits, LoweredGraphs, LoweredOps, Section, Weight
from engine_xla.attention import Cache, Layout, XlaAttention, attend, write
from engine_xla.lowering import LOWERINGS

_GROWTH = 4  # From one bucket to the next: a step is padded at most this many times over.
_SMALLEST_PREFILL = 32


class XlaGraphs(LoweredGraphs):
    static_shapes = True
    # Compiling takes time in proportion to a program's length, so like layers share one.
    cut_after = ("attend",)

    def __init__(self, ops: LoweredOps) -> None:
        super().__init__(ops)
        self._programs: dict[tuple[Bucket, Hashable], Callable[..., Any]] = {}

    def constrain(self, limits: Limits) -> Limits:
        logit_rows = min(limits.max_logit_rows, limits.max_seqs)
        return replace(limits, max_logit_rows=logit_rows, mixed_batches=False)

    def buckets(self, limits: Limits) -> list[Bucket]:
        context, rows = limits.max_model_len, limits.max_logit_rows
        decodes = _sizes(min(limits.max_seqs, limits.max_tokens), 1)
        prefills = _sizes(min(limits.max_tokens, context), _SMALLEST_PREFILL)
        return [Bucket(n, n, min(n, rows), 1, context) for n in decodes] + [
            Bucket(n, 1, min(n, rows), n, context) for n in prefills if n > 1
        ]

    def compile(self, section: Section, bucket: Bucket) -> Callable[..., Sequence[Array]]:
        layers = _layers(section)
        traced = jax.jit(partial(_trace, section, bucket.query_len), donate_argnames="caches")
        program = self._programs.setdefault((bucket, _signature(section)), traced)

        def run(*operands: Array) -> Any:
            layouts = [attention.layout for attention, _ in layers]
            caches = [attention.caches[layer] for attention, layer in layers]
            results, caches = program(operands, layouts, caches)
            for (attention, layer), cache in zip(layers, caches, strict=True):
                attention.caches[layer] = cache
            return results

        return run

    def describe(self) -> str:
        buckets = {bucket for bucket, _ in self._programs}
        return f"{len(buckets)} buckets, compiled ahead and {super().describe()}"


def _layers(section: Section) -> list[tuple[XlaAttention, int]]:
    """Whose KV cache it uses."""
    used = (call.args for call in section.calls if "layer" in call.args)
    return list(dict.fromkeys((args["attention"], args["layer"]) for args in used))


def _signature(section: Section) -> Hashable:
    """Equal for two sections that differ only in their operands' contents."""
    made = [value for call in section.calls for value in call.outputs]
    numbers = {id(operand): number for number, operand in enumerate([*section.reads, *made])}
    layers = _layers(section)

    def describe(arg: Any) -> Hashable:
        if id(arg) not in numbers:
            return repr(arg)
        kind = arg.format if isinstance(arg, Weight) else arg.dtype
        return numbers[id(arg)], tuple(arg.shape), kind

    def line(call: Call) -> Hashable:
        if "layer" in call.args:
            place = layers.index((call.args["attention"], call.args["layer"]))
            call = replace(call, args={**call.args, "layer": place})
        return call.op, *map(describe, call.arguments())

    return tuple(map(line, section.calls)), tuple(map(describe, section.outputs))


def _trace(
    section: Section,
    query_len: int,
    operands: Sequence[Array],
    layouts: list[Layout],
    caches: list[Cache],
) -> tuple[list[Array], list[Cache]]:
    """The section as a pure function: its KV caches go in, and come out with the results."""
    arrays, layers = dict(zip(section.reads, operands, strict=True)), _layers(section)

    def execute(call: Call, args: dict[str, Any]) -> Any:
        if call.op in LOWERINGS:
            return LOWERINGS[call.op](**args)
        i = layers.index((args["attention"], args["layer"]))
        if call.op == "attend":
            return attend(caches[i], layouts[i], args["queries"], args["attention"].spec, query_len)
        caches[i] = write(caches[i], layouts[i].slots, args["keys"], args["values"])
        return None

    section.run(arrays, execute)
    return [arrays[value] for value in section.outputs], caches


def _sizes(largest: int, smallest: int) -> list[int]:
    sizes = [largest]
    while sizes[-1] >= 2 * smallest:
        sizes.append(max(smallest, -(-sizes[-1] // _GROWTH)))
    return sizes
