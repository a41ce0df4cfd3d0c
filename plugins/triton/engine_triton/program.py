"""Running a recording's calls, on tensors of any number of rows."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

from torch import Tensor

from engine.plugin import Call, Ops, Recording, Value, Weight

Values = dict[Value, Tensor]
Execute = Callable[[Call, dict[str, Any]], Any]
"""Makes a call, given its arguments with tensors in place of values."""


class Program:
    def __init__(self, recording: Recording, ops: Ops) -> None:
        self.calls, (self.output,) = recording.calls, recording.outputs
        self._inputs, self._ops = recording.inputs, ops
        self._last_readers = {value: call for call in self.calls for value in call.inputs()}

    def begin(self, inputs: Mapping[str, Tensor]) -> Values:
        return {value: inputs[name] for name, value in self._inputs.items()}

    def execute(self, call: Call, args: dict[str, Any]) -> Any:
        return getattr(self._ops, call.op)(**args)

    def run(self, calls: Iterable[Call], values: Values, execute: Execute | None = None) -> None:
        """Add the calls' results to `values`, and drop what nothing later reads."""
        for call in calls:
            results = (execute or self.execute)(call, call.bind(values.__getitem__))
            self.release(call, values)
            if call.outputs:
                several = isinstance(results, tuple)
                values.update(zip(call.outputs, results if several else [results], strict=True))
            del results  # Its memory is for the next call.

    def release(self, call: Call, values: Values) -> None:
        """Drop the values that this call is the last to read."""
        for value in call.inputs():
            if self._last_readers[value] is call and value is not self.output:
                values.pop(value, None)

    def warm_up(self, inputs: Mapping[str, Tensor]) -> Tensor:
        """Launch every kernel that a run would, so that each is compiled and tuned. Layers are
        alike, so a call like an earlier one is skipped. The result has only the right shape."""
        seen: dict[Hashable, Any] = {}

        def once(call: Call, args: dict[str, Any]) -> Any:
            key = call.op, *(_kind_of(arg) for name, arg in args.items() if name != "layer")
            if key not in seen:
                seen[key] = self.execute(call, args)
            return seen[key]

        values = self.begin(inputs)
        self.run(self.calls, values, once)
        return values[self.output]


def _kind_of(argument: Any) -> Hashable:
    """All about it that a kernel may be compiled for."""
    if isinstance(argument, Tensor):
        return argument.shape, argument.stride(), argument.storage_offset() % 16, argument.dtype
    if isinstance(argument, Weight):
        return argument.shape, getattr(argument, "layout", None), _kind_of(argument.tensors)
    if isinstance(argument, list | tuple):
        return tuple(map(_kind_of, argument))
    return argument if isinstance(argument, Hashable) else id(argument)
