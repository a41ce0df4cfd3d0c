"""Who reads each value of a recording: in which encodings, and until when."""

from collections import defaultdict

from engine.plugin import Call, Recording, Value
from engine_cpu._native import PANEL, Encoding
from engine_cpu.coverage import MATMULS, has_kernel, is_view
from engine_cpu.kernels import width_of
from engine_cpu.weights import PanelWeight


class Dataflow:
    def __init__(self, recording: Recording) -> None:
        self._outputs = set(recording.outputs)
        self._readers = recording.readers
        self._owners: dict[Value, Value] = {}
        self._sources: dict[Value, Value] = {}
        last_use: dict[Value, Call] = {}
        for call in recording.calls:
            if is_view(call) and isinstance(x := call.args["x"], Value):
                self._owners[call.outputs[0]] = self.owner(x)
                if _keeps_groups(x, call):
                    self._sources[call.outputs[0]] = self.source(x)
            for value in (*call.inputs(), *call.outputs):
                last_use[self.owner(value)] = call
        kept = {self.owner(value) for value in recording.outputs}
        self.ending: dict[Call, list[Value]] = defaultdict(list)
        """The values whose memory no later call reads."""
        for value, call in last_use.items():
            if value not in kept:
                self.ending[call].append(value)

    def owner(self, value: Value) -> Value:
        """The value whose memory it is a view of, or itself."""
        return self._owners.get(value, value)

    def source(self, value: Value) -> Value:
        """The earliest value that has the same bytes as this one in any encoding."""
        return self._sources.get(value, value)

    def encodings(self, value: Value) -> set[Encoding]:
        """How its readers want it."""
        wanted = {Encoding.float32} if value in self._outputs else set()
        for reader in self._readers(value):
            if is_view(reader) and _keeps_groups(value, reader):
                wanted |= self.encodings(reader.outputs[0])
            else:
                wanted.add(_encoding_for(reader, value))
        return wanted


def _keeps_groups(x: Value, view: Call) -> bool:
    (result,) = view.outputs
    if view.op == "narrow" or min(len(x.shape), len(result.shape)) < 2:
        return False
    before, after = width_of(x.shape), width_of(result.shape)
    return before == after or before % PANEL == after % PANEL == 0


def _encoding_for(reader: Call, value: Value) -> Encoding:
    names = [name for name, arg in reader.args.items() if arg is value]
    if reader.op not in MATMULS or names not in (["x"], ["inner"]) or not has_kernel(reader):
        return Encoding.float32
    weight: PanelWeight = reader.args["weight" if names == ["x"] else "up"]
    return weight.operand
