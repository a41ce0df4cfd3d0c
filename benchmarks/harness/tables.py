"""One table, printed as Markdown: it reads well in a terminal and goes into the docs as it is."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Table:
    title: str
    head: Sequence[str]
    rows: Sequence[Sequence[str]]

    def markdown(self) -> str:
        widths = [max(3, *map(len, column)) for column in zip(self.head, *self.rows, strict=True)]
        lines = [
            "| " + " | ".join(map(str.ljust, row, widths)) + " |"
            for row in (self.head, ["-" * width for width in widths], *self.rows)
        ]
        return "\n".join([f"{self.title}:", "", *lines])


def show(*tables: Table) -> None:
    for table in tables:
        print(f"\n{table.markdown()}\n")


def verdict(met: bool) -> str:
    return "met" if met else "MISSED"
