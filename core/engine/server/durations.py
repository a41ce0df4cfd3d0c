"""How long a model stays loaded, as Ollama's users write it."""

import math
import re

_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_NUMBER = r"(?:[0-9]{1,20}(?:\.[0-9]{0,20})?|\.[0-9]{1,20})"
_PART = re.compile(rf"({_NUMBER})(ns|us|µs|ms|s|m|h)")
_DURATION = re.compile(rf"([-+]?)(?:({_NUMBER})|(?:{_PART.pattern}){{1,7}})")
_FOR_EVER = 1e9  # Seconds: 31 years.

EXAMPLES = "seconds or a duration such as 5m or 1h30m, with -1 for ever"


def keep_alive_seconds(given: object) -> float:
    """Infinite if it is negative. Raises `ValueError` for what is not a duration."""
    if isinstance(given, int | float) and not isinstance(given, bool):
        seconds = given
    elif isinstance(given, str) and (found := _DURATION.fullmatch("".join(given.lower().split()))):
        parts = [(found[2], "s")] if found[2] else _PART.findall(found[0])
        seconds = sum(float(found[1] + number) * _SECONDS[unit] for number, unit in parts)
    else:
        raise ValueError(given)
    return float(seconds) if 0 <= seconds < _FOR_EVER else math.inf
