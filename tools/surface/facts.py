"""The list's format, and the rules by which it may change.

A line is a subject and its traits: `python LLM generate use_tqdm: keyword; default=False`.
Without its last word, a subject names what it is part of.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from tools.checkout import ROOT

Fact = tuple[str, Sequence[str]]
Facts = Mapping[str, Sequence[str]]

CURRENT = ROOT / "tests/compatibility/surface.txt"
RELEASED = ROOT / "tests/compatibility/released"

# What these ask of a user may be dropped, and never added. Any other trait is the other way round.
_DEMANDS = frozenset({"required", "abstract", "frozen"})
# Traits that were given up on purpose, by subject. The changelog has the upgrade step of each.
_GIVEN_UP = {
    f"python LLM {method} use_tqdm": "default=False"
    for method in ("generate", "chat", "embed", "classify", "score")
}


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


def releases() -> dict[str, Facts]:
    files = sorted(RELEASED.glob("*/surface.txt"))
    return {file.parent.name: read(file.read_text("utf-8")) for file in files}


def breaks(old: Facts, new: Facts) -> Iterator[str]:
    """Each way in which a program that works with `old` could fail with `new`."""
    for subject, traits in old.items():
        if subject not in new:
            if _whole(subject) in new or _whole(subject) not in old:
                yield f"{subject} is gone"
            continue
        for trait in traits:
            excused = trait in _DEMANDS or trait == _GIVEN_UP.get(subject)
            if not excused and not _is_kept(trait, new[subject]):
                yield f"{subject} has lost {trait}"
        for demand in sorted(_DEMANDS.intersection(new[subject]).difference(traits)):
            yield f"{subject} is now {demand}"
    for subject, traits in new.items():
        if subject in old or _whole(subject) not in old:
            continue
        if demands := sorted(_DEMANDS.intersection(traits)):
            yield f"{subject} is new and {demands[0]}"
        elif "overridable" in old[_whole(subject)]:
            yield f"{subject} is new, and a plugin's override would not take it"


def _whole(subject: str) -> str:
    return subject.rpartition(" ")[0]


def _is_kept(trait: str, traits: Sequence[str]) -> bool:
    """A format's version may rise. The frozen samples show that the older ones still open."""
    if trait.startswith("version="):
        versions = (int(each[8:]) for each in traits if each.startswith("version="))
        return max(versions, default=0) >= int(trait[8:])
    return trait in traits
