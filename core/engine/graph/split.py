"""Cutting a recording into sections, and running one call by call."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from engine.plugin.recording import Call, Recording, Value
from engine.plugin.weights import Weight

Operand = Value | Tensor | Weight


@dataclass(frozen=True, eq=False)
class Section:
    """Neighbouring calls of a recording."""

    calls: tuple[Call, ...]
    reads: tuple[Value | Tensor | Weight, ...]
    """Its constants, and the values that it takes from outside, in order of first use."""
    outputs: tuple[Value, ...]
    """The values that outlive it."""
    last_reads: Mapping[Call, Sequence[Value]]
    """For a call, the values that nothing in the recording needs after it."""

    def run(self, values: dict[Any, Any], execute: Callable[[Call, dict[str, Any]], Any]) -> None:
        """Make each call by `execute(call, arguments)`. `values` has what stands for each value
        that is read, and may have it for a constant. It gains the results, and loses what is no
        longer needed."""

        def resolve(arg: Any) -> Any:
            if isinstance(arg, list):
                return [resolve(item) for item in arg]
            if isinstance(arg, Value):
                return values[arg]
            return values.get(arg, arg) if isinstance(arg, Operand) else arg

        for call in self.calls:
            results = execute(call, {name: resolve(arg) for name, arg in call.args.items()})
            if call.outputs:
                several = len(call.outputs) > 1
                values.update(zip(call.outputs, results if several else [results], strict=True))
            del results  # Its memory may be for the next call.
            for value in self.last_reads.get(call, ()):
                del values[value]


def split(
    recording: Recording | Section, cuts: Callable[[Call, Call], bool] | None = None
) -> list[Section]:
    """Cut between each two neighbouring calls for which `cuts(first, second)` holds."""
    runs: list[list[Call]] = []
    for call in recording.calls:
        if not runs or (cuts and cuts(runs[-1][-1], call)):
            runs.append([])
        runs[-1].append(call)

    last_readers = {value: call for call in recording.calls for value in call.inputs()}
    last_reads = defaultdict(list)
    for value, call in last_readers.items():
        if value not in recording.outputs:
            last_reads[call].append(value)

    sections: list[Section] = []
    needed: set[Operand] = set(recording.outputs)
    for calls in reversed(runs):
        made = dict.fromkeys(value for call in calls for value in call.outputs)
        given = (arg for call in calls for arg in call.arguments() if isinstance(arg, Operand))
        reads = tuple(dict.fromkeys(arg for arg in given if arg not in made))
        outputs = tuple(value for value in made if value in needed)
        sections.append(Section(tuple(calls), reads, outputs, last_reads))
        needed.update(reads)
    return sections[::-1]
