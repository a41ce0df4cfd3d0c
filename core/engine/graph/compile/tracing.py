"""Running a model once, on no data, to get its calls. Both tiers end in the same form."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from engine.graph.compile.model_part import ModelPart
from engine.graph.compile.symbols import Size, Symbols
from engine.graph.record import record_call, record_function
from engine.plugin import COMPOSITES, PRIMITIVES, Call, Ops, Recording, Value
from engine.plugin.buckets import AXES

_aten = torch.ops.aten
_READS = {"item", "tolist", "numpy", "__array__", "__bool__", "__float__", "__int__", "__index__"}


def trace(part: ModelPart) -> Recording:
    inputs = {
        name: _value((Size(part.axes[name]), *example.shape[1:]), example.dtype)
        for name, example in part.inputs.items()
    }
    held = set(part.contents.operands.values())
    if not part.recordable:
        with _Unread(held.__contains__):  # What is computed from these is fake.
            return _trace_torch(part, inputs)
    with _Unread(lambda tensor: True):
        recording = record_function(part.model, inputs, part.ops, COMPOSITES)
    for call in recording.calls:
        # It may have been computed from weights, whose values must not get into the cache.
        if any(isinstance(each, Tensor) and each not in held for each in call.arguments()):
            raise ValueError(f"it gives {call.op} a tensor that it makes while it runs")
    return recording


class _Unread(TorchFunctionMode):
    """Keeps weights' values from becoming numbers in the code, where the key cannot see them."""

    def __init__(self, guarded: Callable[[Tensor], bool]) -> None:
        super().__init__()
        self._guarded = guarded

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in _READS and self._guarded(args[0]):
            raise ValueError(f"it reads the values in a tensor, with {func.__name__}")
        return func(*args, **kwargs or {})


def _value(shape: tuple[Any, ...], dtype: torch.dtype) -> Value:
    return Value(shape, dtype, shape[0] if shape and shape[0] in AXES else None)


@torch.library.custom_op("engine::result", mutates_args=())
def _result(inputs: list[Tensor], call: int, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Stands in torch's graph for one result of a call of ours."""
    raise NotImplementedError


@_result.register_fake
def _(inputs: list[Tensor], call: int, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return inputs[0].new_empty(shape, dtype=dtype)


class _TracedOps(Ops):
    def __init__(self, ops: Ops) -> None:
        super().__init__(ops.dtype, ops.device)
        self.calls: list[tuple[Call, list[Value]]] = []
        """Each with the values that stand in it for its tensors."""
        for op in PRIMITIVES + COMPOSITES:
            setattr(self, op, partial(self._call, op))

    def _call(self, op: str, *args: Any, **kwargs: Any) -> Any:
        tensors: dict[Value, Tensor] = {}

        def stand_in(tensor: Tensor) -> Value:
            tensors[value := Value(tuple(tensor.shape), tensor.dtype, None)] = tensor
            return value

        args, kwargs = tree_map_only(Tensor, stand_in, (args, kwargs))
        (call,) = record_call(self, COMPOSITES, op, *args, **kwargs).calls
        self.calls.append((call, list(tensors)))
        result = partial(_result, list(tensors.values()), len(self.calls) - 1)
        if not call.outputs:
            result((), self.dtype)
            return None
        results = tuple(result(value.shape, value.dtype) for value in call.outputs)
        return results if len(results) > 1 else results[0]


def _trace_torch(part: ModelPart, inputs: dict[str, Value]) -> Recording:
    symbols, ops = Symbols(part.ranges, part.ops.device), _TracedOps(part.ops)

    def run(*tensors: Tensor) -> Tensor:
        return part.model(ops, **dict(zip(inputs, tensors, strict=True)))

    examples = [symbols.tensor(value.shape, value.dtype) for value in inputs.values()]
    with torch.no_grad():
        module = make_fx(torch.func.functionalize(run), tracing_mode="symbolic")(*examples)
    symbols.check()

    def value_of(fake: Tensor) -> Value:
        return _value(tuple(map(symbols.size, fake.shape)), fake.dtype)

    calls: list[Call] = []
    found: dict[fx.Node, Any] = {}
    placeholders, pending = iter(inputs.values()), list[Value]()
    for node in module.graph.nodes:
        args: Any
        args, kwargs = fx.map_arg((node.args, node.kwargs), found.__getitem__)
        fake = node.meta.get("val")
        if node.op == "output":
            return Recording(inputs, tuple(calls), (args[0],))
        if node.op == "placeholder":
            found[node] = next(placeholders)
        elif node.op == "get_attr":
            found[node] = getattr(module, node.target)
        elif isinstance(fake, int | torch.SymInt | torch.SymFloat | torch.SymBool):
            found[node] = symbols.size(fake)
        elif node.target is operator.getitem:
            found[node] = args[0][args[1]]
        elif node.target is torch.ops.engine.result.default:
            if not pending:
                call, stand_ins = ops.calls[args[1]]
                pending = [value_of(each) for each in call.outputs]
                given = dict(zip(stand_ins, args[0], strict=True))
                calls.append(Call(call.op, call.bind(given.__getitem__), tuple(pending)))
            found[node] = pending.pop(0) if pending else None
        elif fake is not None:  # The rest are assertions.
            found[node] = tree_map_only(Tensor, value_of, fake)
            outputs = found[node] if isinstance(fake, list | tuple) else [found[node]]
            calls.append(_torch_call(node.target, args, kwargs, tuple(outputs)))
    raise AssertionError("An FX graph ends in its output.")


def _torch_call(op: Any, args: Any, kwargs: Any, outputs: tuple[Value, ...]) -> Call:
    # Strides change where the graph is cut, so no call may rely on them.
    if op in (_aten.view.default, _aten._unsafe_view.default):
        op = _aten.reshape.default
    if "as_strided" in str(op) or op._schema.is_mutable:
        raise ValueError(f"it uses {op}")
    named = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | kwargs
    plain = {k: list(v) if isinstance(v, list | tuple) else v for k, v in named.items()}
    return Call(str(op), plain, outputs)
