"""Launching each of a recording's kernels once, so that it is compiled and tuned."""

from collections.abc import Hashable, Mapping
from typing import Any

from torch import Tensor

from engine.plugin import Call, Ops, Recording, Weight, split


def warm_up(recording: Recording, ops: Ops, inputs: Mapping[str, Tensor]) -> list[Tensor]:
    """Layers are alike, so a call like an earlier one is skipped. The results have only the right
    shapes."""
    seen: dict[Hashable, Any] = {}

    def once(call: Call, args: dict[str, Any]) -> Any:
        key = call.op, *(_kind_of(arg) for name, arg in args.items() if name != "layer")
        if key not in seen:
            seen[key] = getattr(ops, call.op)(**args)
        return seen[key]

    values = {value: inputs[name] for name, value in recording.inputs.items()}
    (everything,) = split(recording)
    everything.run(values, once)
    return [values[output] for output in recording.outputs]


def _kind_of(argument: Any) -> Hashable:
    """All about it that a kernel may be compiled for."""
    if isinstance(argument, Tensor):
        return argument.shape, argument.stride(), argument.storage_offset() % 16, argument.dtype
    if isinstance(argument, Weight):
        return argument.shape, getattr(argument, "layout", None), _kind_of(argument.tensors)
    if isinstance(argument, list | tuple):
        return tuple(map(_kind_of, argument))
    return argument if isinstance(argument, Hashable) else id(argument)
