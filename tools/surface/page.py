"""The summary of the list that ends docs/compatibility.md."""

from collections.abc import Iterable, Iterator

from tools.checkout import ROOT
from tools.surface.facts import Facts

PAGE = ROOT / "docs/compatibility.md"
_BEGIN = "<!-- The rest of this page comes from the code: run `make surface`. -->\n"
_TITLES = {
    "entry-points": "Entry-point group",
    "hook": "Hooks",
    "platform": "Platforms",
    "backend": "Attention backends",
    "feature": "Attention features",
    "setting": "Settings",
    "vllm-flag": "Other spellings of flags",
    "vllm-setting": "Settings that are accepted and change nothing",
    "variable": "Environment variables",
    "error": "Error codes",
    "metric": "Metrics",
    "package": "Distributions",
    "extra": "Extras",
}


def with_summary(page: str, facts: Facts) -> str:
    rows = (f"| {title} | {_names(names)} |\n" for title, names in _rows(facts))
    return f"{page.partition(_BEGIN)[0]}{_BEGIN}\n| What | Names |\n|---|---|\n{''.join(rows)}"


def _rows(facts: Facts) -> Iterator[tuple[str, list[str]]]:
    subjects = [subject.split() for subject in facts]

    def parts(*whole: str) -> list[str]:
        size = len(whole)
        return sorted({each[size] for each in subjects if tuple(each[:-1][:size]) == whole})

    exports = {module: parts("export", module) for module in parts("export")}
    yield from ((f"`{module}`", names) for module, names in exports.items())
    if reached := sorted(set(parts("python")).difference(*exports.values())):
        yield "Classes that those give, and only the engine makes", reached
    for ops in ("PRIMITIVES", "COMPOSITES"):
        yield f"Ops: {ops.lower()}", [name.strip("'") for name in facts[f"python {ops}"][1:]]
    commands = (each[2:] for each in subjects if each[0] == "command")
    words = [" ".join(each) for each in commands if each and each[-1][0].isalpha()]
    yield "Commands", [w for w in words if not any(other.startswith(f"{w} ") for other in words)]
    yield "Routes", [f"{m} {path}" for m in parts("route") for path in parts("route", m)]
    yield from ((title, parts(kind)) for kind, title in _TITLES.items())
    versions = (
        f"{subject.split()[1]} {trait.removeprefix('version=')}"
        for subject, traits in facts.items()
        for trait in traits
        if trait.startswith("version=")
    )
    yield "Versions of the JSON formats", sorted(versions)


def _names(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)
