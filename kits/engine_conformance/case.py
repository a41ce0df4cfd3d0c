"""One line of the report: a function that returns if it passes, and raises otherwise."""

import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass

from engine.plugin import EngineError
from engine_conformance.report import Result, Status


class NotPassed(Exception):
    status: Status


class Failed(NotPassed):
    status = "failed"


class Declined(NotPassed):
    status = "declined"


class NotRun(NotPassed):
    status = "not run"


@dataclass(frozen=True)
class Case:
    name: str
    variant: str
    function: Callable[[], str | None]
    """May return a note for the report."""

    def run(self, check: str) -> Result:
        start = time.perf_counter()
        status: Status
        try:
            status, detail = "passed", self.function() or ""
        except NotPassed as outcome:
            status, detail = outcome.status, str(outcome)
        except Exception as error:
            status, detail = "failed", explain(error)
        seconds = round(time.perf_counter() - start, 3)
        return Result(check, self.name, self.variant, status, detail, seconds)


def known_case(name: str, variant: str, outcome: Exception) -> Case:
    """A case whose outcome is known without running anything."""

    def conclude() -> None:
        raise outcome

    return Case(name, variant, conclude)


def explain(error: Exception) -> str:
    if isinstance(error, NotPassed | EngineError):
        return str(error)
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"raised {type(error).__name__}: {error} ({frame.filename}:{frame.lineno})"


def expect(condition: object, complaint: str) -> None:
    if not condition:
        raise Failed(complaint)
