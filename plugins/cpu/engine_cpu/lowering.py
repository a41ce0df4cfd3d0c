"""From one call to the native stages that compute it."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from engine.plugin import Call, Recording, Value
from engine_cpu._native import (
    EXCHANGE_BUFFER_BYTES,
    Adapters,
    Binary,
    Encoding,
    Epilogue,
    Norm,
    Program,
    Reduction,
    Rows,
    Unary,
)
from engine_cpu.arena import Arena, Buffer
from engine_cpu.attention import CpuAttention
from engine_cpu.dataflow import Dataflow
from engine_cpu.kernels import ABSENT, in_parts, rows_of, viewed

Argument = Value | Tensor


class Lowering:
    def __init__(self, recording: Recording, arena: Arena) -> None:
        self._flow = Dataflow(recording)
        self._arena = arena
        self._twins: dict[Value, dict[tuple[Value, Encoding], Value]] = defaultdict(dict)
        """Encoded copies of values, under the value whose memory they are freed with."""

    def emit(self, program: Program, call: Call) -> None:
        """Add the stages of a call that has a kernel."""
        args, outputs, plain, encoded = call.args, call.outputs, self._plain, self._encoded
        attention = cast(CpuAttention, args.get("attention"))

        def read(name: str) -> Rows:
            return self._read(args.get(name))

        match call.op:
            case "embed":
                program.embed(read("ids"), args["weight"].matrix, encoded(*outputs))
            case "take_rows":
                program.copy(read("x"), read("rows"), encoded(*outputs))
            case "concat" if len(args["parts"]) == 1:
                program.copy(self._read(args["parts"][0]), ABSENT, encoded(*outputs))
            case "concat":
                program.concat([self._read(part) for part in args["parts"]], plain(*outputs))
            case "gather":
                program.gather(read("x"), read("indices"), plain(*outputs))
            case "unary":
                self._elementwise(partial(program.unary, Unary[args["kind"]]), *outputs, args["x"])
            case "binary":
                b = args["b"]
                b = b if isinstance(b, Argument) else torch.tensor(b, dtype=torch.float32)
                kernel = partial(program.binary, Binary[args["kind"]])
                self._elementwise(kernel, outputs[0], args["a"], b)
            case "gated_act":
                program.gated_act(Unary[args["kind"]], read("x"), encoded(*outputs))
            case "reduce":
                program.reduce(Reduction[args["kind"]], read("x"), plain(*outputs))
            case "top_k":
                program.top_k(read("x"), plain(outputs[0]), plain(outputs[1]))
            case "weighted_sum":
                program.weighted_sum(read("x"), read("weights"), encoded(*outputs))
            case "sinkhorn":
                program.sinkhorn(read("x"), args["iterations"], args["eps"], plain(*outputs))
            case "linear" | "segment_linear":
                self._matmul(program, args, *outputs)
            case "rms_norm" | "add_rms_norm" | "layer_norm":
                self._norm(program, call)
            case "all_reduce" | "all_gather":
                x, peers, shape = read("x"), args["peers"].exchange, args["x"].shape
                out = encoded(*outputs) if call.op == "all_reduce" else plain(*outputs)
                most = EXCHANGE_BUFFER_BYTES // max(4 * math.prod(shape[1:]), 1)
                for first in range(0, shape[0], most):
                    program.publish(peers, x, first, most)
                    getattr(program, call.op)(peers, out, first, most)
            case "rope" | "write_kv" | "rope_write_kv":
                program.rope_write_kv(
                    read("x" if call.op == "rope" else "queries"),
                    plain(*outputs) if outputs else ABSENT,
                    read("positions"),
                    read("table"),
                    read("keys"),
                    read("values"),
                    rows_of(attention.batch.device.slots) if attention else ABSENT,
                    attention.cache(args["layer"]) if attention else None,
                )
            case "attend" | "attend_with_bias":
                out = plain(*outputs) if attention.spec.partial else encoded(*outputs)
                context = attention.context(args["layer"])
                extras = read("sinks"), read("selected"), read("bias")
                program.attend(read("queries"), *context, *extras, out)
            case "select_keys":
                context = attention.context(args["layer"])
                program.select_keys(read("queries"), read("weights"), *context, plain(*outputs))
            case "compress":
                context = attention.context(args["layer"])
                slots = rows_of(attention.batch.device.slots)
                program.store_runs(read("scores"), read("values"), slots, context[0])
                program.compress(*context, plain(*outputs))
            case "convolve":
                states = attention.states(args["layer"])
                program.convolve(read("x"), read("taps"), *states, plain(*outputs))
            case "scan":
                x, decay, b, c = map(read, ("x", "decay", "b", "c"))
                states = attention.states(args["layer"])
                program.scan(x, decay, b, c, *states, plain(*outputs))
            case "delta_rule":
                names = "queries", "keys", "values", "log_decay", "strengths"
                q, k, v, logs, strengths = map(read, names)
                states = attention.states(args["layer"])
                program.delta_rule(q, k, v, logs, strengths, *states, plain(*outputs))
            case "hash_ngrams":
                ids, multipliers, moduli = map(read, ("ids", "multipliers", "moduli"))
                states, out = attention.states(args["layer"]), plain(*outputs)
                program.hash_ngrams(ids, multipliers, moduli, args["separator"], *states, out)
            case _:
                raise NotImplementedError(f"{call.op} has no lowering")

    def finish(self, call: Call) -> None:
        """Free what no later call reads."""
        for value in self._flow.ending[call]:
            for each in (value, *self._twins.pop(value, {}).values()):
                self._arena.release(each)

    def _matmul(self, program: Program, args: Mapping[str, Any], result: Value) -> None:
        weight, count = args["weight"], result.shape[0]
        dense = "segments" not in args and len(result.shape) == 2
        x = self._operand(program, args["x"], weight.operand, needed=dense)
        bias, adapters = ABSENT, None
        if args["bias"] is not None:
            bias = rows_of(torch.atleast_2d(self._arena.find(args["bias"]).tensor))
        if "up" in args:
            inner = self._operand(program, args["inner"], args["up"].operand, needed=True)
            adapters = Adapters(inner, self._read(args["adapters"]), args["up"].matrix)
        kind = args.get("activation") or args.get("gate")
        activation = Unary[kind] if kind else None
        base, (out, also) = self._read(args.get("base")), self._encoded_twice(result)
        epilogue = Epilogue(bias, base, adapters, activation, "gate" in args, also)
        if dense:
            program.linear(x, weight.matrix, epilogue, out)
            return
        # A linear on several parts is a stack of one matrix, which every part chooses.
        given = args.get("segments")
        segments = torch.zeros(1, result.shape[1], dtype=torch.int32) if given is None else given
        chosen = self._arena.find(segments).tensor
        rows = rows_of(chosen.expand(count, *chosen.shape[1:]))
        outputs = args.get("outputs", weight.shape[0])
        program.segment_linear(x, weight.matrix, rows, outputs, epilogue, out)

    def _norm(self, program: Program, call: Call) -> None:
        args, (result, *total) = call.args, call.outputs
        weight, bias = (
            ABSENT if arg is None else rows_of(self._arena.find(arg).tensor.expand(result.shape))
            for arg in (args["weight"], args.get("bias"))
        )
        program.norm(
            self._read(args["x"]),
            self._read(args.get("residual")),
            Norm(weight, bias, args["eps"], call.op == "layer_norm"),
            self._plain(*total) if total else ABSENT,
            *self._encoded_twice(result),
        )

    def _elementwise(self, kernel: Callable[..., None], result: Value, *args: Argument) -> None:
        inputs = [self._arena.find(arg).tensor.expand(result.shape) for arg in args]
        even = all(in_parts(tensor) is not None for tensor in inputs)
        out = self._arena.place(result, self._encoding(result) if even else Encoding.float32)
        self._stages(kernel, out, inputs)

    def _stages(self, kernel: Callable[..., None], out: Buffer, inputs: list[Tensor]) -> None:
        """One, unless a broadcast leaves the parts of an input unevenly spaced."""
        if out.encoding == Encoding.float32 and out.tensor.dim() > 2:
            # Long rows are quicker than many short parts.
            shape = len(out.tensor), math.prod(out.tensor.shape[1:])
            views = (viewed(tensor, *shape) for tensor in (out.tensor, *inputs))
            flat = [view for view in views if view is not None and view.stride(1) <= 1]
            if len(flat) > len(inputs):
                out, inputs = replace(out, tensor=flat[0]), flat[1:]
            elif any(in_parts(tensor) is None for tensor in inputs):
                for index in range(out.tensor.shape[1]):
                    pieces = [tensor[:, index] for tensor in inputs]
                    self._stages(kernel, replace(out, tensor=out.tensor[:, index]), pieces)
                return
        # A width of 1 is how the kernel is told of a broadcast along the last axis.
        inputs[1:] = [b[..., :1] if b.dim() > 1 and not b.stride(-1) else b for b in inputs[1:]]
        kernel(*map(rows_of, inputs), self._arena.rows(out))

    def _operand(self, program: Program, x: Argument, encoding: Encoding, needed: bool) -> Rows:
        """x in a matmul's encoding, if an earlier stage has made that or it is `needed`."""
        if isinstance(x, Tensor):
            constant, x = x, Value(tuple(x.shape), x.dtype, None)
            self._arena.buffers[x] = self._arena.find(constant)
        buffer, source = self._arena.buffers[x], self._flow.source(x)
        if buffer.encoding != encoding:
            if twin := self._twins[self._flow.owner(x)].get((source, encoding)):
                buffer = self._arena.buffers[twin]
            elif needed:
                buffer = self._twin(source, encoding)
                program.copy(self._read(source), ABSENT, self._arena.rows(buffer))
        return self._arena.rows(replace(buffer, shape=x.shape))

    def _twin(self, value: Value, encoding: Encoding) -> Buffer:
        twin = self._twins[self._flow.owner(value)][value, encoding] = replace(value)
        return self._arena.place(twin, encoding)

    def _read(self, arg: Argument | None) -> Rows:
        return ABSENT if arg is None else self._arena.rows(self._arena.find(arg))

    def _plain(self, value: Value) -> Rows:
        return self._arena.rows(self._arena.place(value))

    def _encoded(self, value: Value) -> Rows:
        return self._arena.rows(self._arena.place(value, self._encoding(value)))

    def _encoded_twice(self, value: Value) -> tuple[Rows, Rows]:
        """For a kernel that can serve readers who want two encodings."""
        wanted = sorted(self._flow.encodings(value), key=lambda encoding: encoding.value)
        if len(wanted) < 2:
            return self._encoded(value), ABSENT
        first = self._arena.place(value, wanted[0] if len(wanted) == 2 else Encoding.float32)
        return self._arena.rows(first), self._arena.rows(self._twin(value, wanted[-1]))

    def _encoding(self, value: Value) -> Encoding:
        """A value that only matmuls read is written in their encoding at once."""
        wanted = self._flow.encodings(value)
        return wanted.pop() if len(wanted) == 1 else Encoding.float32
