"""What the kit found."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any, Literal, get_args

Status = Literal["passed", "failed", "declined", "not run"]


@dataclass(frozen=True)
class Result:
    """`declined`: the plugin says that it lacks this. `not run`: the kit did not try it."""

    check: str
    name: str
    """What was tried: an op, a backend, a scenario."""
    variant: str
    """The dtype and weight format, where they matter."""
    status: Status
    detail: str = ""
    seconds: float = 0.0


@dataclass(frozen=True)
class Report:
    platform: str
    results: tuple[Result, ...]

    @property
    def failures(self) -> list[Result]:
        return [result for result in self.results if result.status == "failed"]

    @property
    def ok(self) -> bool:
        """Nothing failed, and something passed."""
        return not self.failures and any(result.status == "passed" for result in self.results)

    @property
    def counts(self) -> dict[Status, int]:
        statuses = [result.status for result in self.results]
        return {status: statuses.count(status) for status in get_args(Status)}

    def to_json(self) -> dict[str, Any]:
        results = [asdict(result) for result in self.results]
        summary = {"version": 1, "platform": self.platform, "ok": self.ok, "counts": self.counts}
        return summary | {"results": results}

    def to_text(self) -> str:
        """A line for each thing tried, over the variants that fared alike; then the failures."""
        groups: dict[tuple[str, str, str], list[Result]] = {}
        for result in self.results:
            groups.setdefault((result.status, result.check, result.name), []).append(result)
        width = max((len(result.name) for result in self.results), default=0)
        lines = []
        for (status, check, name), results in groups.items():
            variants = _distinct((result.variant for result in results), ", ")
            notes = "" if status == "failed" else _distinct((r.detail for r in results), "; ")
            about = _distinct((variants, notes), ": ")
            lines.append(f"{status:8}  {check:11}  {name:{width}}  {about}".rstrip())
        for result in self.failures:
            title = _distinct((result.check, result.name, result.variant), " ")
            lines += ["", f"FAILED {title}", f"  {result.detail}"]
        counts = ", ".join(f"{count} {status}" for status, count in self.counts.items())
        nothing = "" if self.ok or self.failures else " Nothing was checked."
        return "\n".join([*lines, "", f"{self.platform}: {counts}.{nothing}"])


def _distinct(texts: Iterable[str], separator: str) -> str:
    return separator.join(dict.fromkeys(filter(None, texts)))
