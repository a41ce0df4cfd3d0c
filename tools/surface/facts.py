"""The list of flags, routes and JSON keys, and the rules by which it may change.

A line is a subject and its traits: `command engine chat --system: value`. Without its last word, a
subject names what it is part of.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from tools.checkout import ROOT

Fact = tuple[str, Sequence[str]]
Facts = Mapping[str, Sequence[str]]

CURRENT = ROOT / "tests/compatibility/surface.txt"
RELEASED = ROOT / "tests/compatibility/released"


class Break(NamedTuple):
    subject: str
    change: str

    def __str__(self) -> str:
        return f"{self.subject}: {self.change}"

    def is_named(self, changelog: str) -> bool:
        """Whether one line has its last word, and its class or route, in code spans."""
        kind, first, *rest = self.subject.split()
        needed = {first} if kind == "python" or not rest else set()
        needed.update(rest[-1:], (word for word in (first, *rest) if word.startswith("/")))
        spans = (" ".join(re.findall("`(.+?)`", line)) for line in changelog.splitlines())
        return any(needed <= set(re.findall(r"[\w/{}-]+", line)) for line in spans)


def gather(found: Iterable[Fact]) -> Facts:
    """In order, with the traits of each subject merged."""
    facts: dict[str, list[str]] = {}
    for subject, traits in found:
        facts[subject] = list(dict.fromkeys([*facts.get(subject, ()), *traits]))
    return dict(sorted(facts.items()))


def marks(**conditions: object) -> list[str]:
    """The traits whose condition holds."""
    return [name for name, holds in conditions.items() if holds]


def write(facts: Facts) -> str:
    lines = (f"{subject}: {'; '.join(traits)}" for subject, traits in facts.items())
    return "".join(line.removesuffix(": ") + "\n" for line in lines)


def read(text: str) -> Facts:
    lines = (line.partition(": ") for line in text.splitlines())
    return {subject: traits.split("; ") if traits else [] for subject, _, traits in lines}


def breaks(old: Facts, new: Facts) -> Iterator[Break]:
    """Each way in which a program that works with `old` could fail with `new`."""
    for subject, traits in old.items():
        if subject in new:
            lost = (trait for trait in traits if not _is_kept(trait, new[subject]))
            yield from (Break(subject, f"has lost {trait}") for trait in lost)
            if "required" in new[subject] and "required" not in traits:
                yield Break(subject, "is now required")
        elif _whole(subject) in new or _whole(subject) not in old:
            yield Break(subject, "is gone")
    for subject, traits in new.items():
        if "required" in traits and subject not in old and _whole(subject) in old:
            yield Break(subject, "is new and required")


def _whole(subject: str) -> str:
    return subject.rpartition(" ")[0]


def _is_kept(trait: str, traits: Sequence[str]) -> bool:
    """A format's version may rise. The frozen samples show that the older ones still open."""
    if trait.startswith("version="):
        versions = (int(each[8:]) for each in traits if each.startswith("version="))
        return max(versions, default=0) >= int(trait[8:])
    return trait in traits or trait == "required"
