"""A benchmark whose result is a few figures, each with a target."""

import argparse
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from benchmarks.harness import options
from benchmarks.harness.cache import model_label
from benchmarks.harness.tables import Table, show, verdict


@dataclass(frozen=True)
class Check:
    what: str
    measured: str
    target: str
    met: bool
    figures: Mapping[str, object]
    """The numbers behind `measured`."""


Measure = Callable[[argparse.Namespace, dict[str, Any]], Iterator[Check]]
"""Takes the flags, and our engine's settings for one width."""


def run_checks(
    name: str,
    description: str | None,
    measure: Measure,
    *,
    rounds: int,
    widths: str = "int8",
    model: str = options.MODEL,
) -> None:
    def main() -> None:
        parser = options.parser(description, widths, rounds)
        parser.set_defaults(model=model)
        args = parser.parse_args()
        checks = [
            {"width": width, **asdict(check)}
            for width in args.widths
            for check in measure(args, options.settings(args, width))
        ]
        show(table(args.model, checks))
        options.save(args, name, {"rounds": args.rounds, "checks": checks})

    options.run_main(main)


def table(model: str, checks: Iterable[Mapping[str, Any]], *, targets: bool = True) -> Table:
    rows = [
        [each["what"], each["width"], each["measured"], f"{each['target']}: {verdict(each['met'])}"]
        for each in checks
    ]
    head = ["", "Weights", "Measured"] + ["Target"] * targets
    return Table(model_label(model), head, [row[: len(head)] for row in rows])
