"""The grid that `sweep` walks: engine settings by loads."""

import math
from collections.abc import Iterator
from itertools import product

from engine.discovery import (
    Plugins,
    build_config,
    check_settings,
    engine_settings,
    given_settings,
    settings_of,
)
from engine.plugin import Config, EngineError
from engine_bench.options import Load, Loads

MAX_RUNS = 1000


def plan_sweep(
    plugins: Plugins, config: Config, asked: Loads
) -> tuple[list[tuple[dict[str, object], Config]], list[Load]]:
    """Each variant's settings and config, and the loads to put on it. All are checked first."""
    concurrencies = asked.max_concurrency or ("none" if asked.request_rate else "1,2,4,8,16")
    axes = {"max_concurrency": _values(concurrencies), "request_rate": _values(asked.request_rate)}
    varied: dict[str, list[str]] = {}
    for text in asked.vary:
        name, _, values = text.partition("=")
        name = name.strip().lower().lstrip("-").replace("-", "_")
        if not values.strip() or name in varied:
            raise EngineError(f"--vary has {text!r}. Give each setting once, as NAME=VALUE,VALUE.")
        varied[name] = _values(values)
    if math.prod(map(len, (*axes.values(), *varied.values()))) > MAX_RUNS:
        raise EngineError(f"The sweep has over {MAX_RUNS:,} runs. Give fewer values.")

    loads = [Load(**check_settings(settings_of(Load), point)) for point in _grid(axes)]
    variants = []
    for point in _grid(varied):
        changed = check_settings(engine_settings(plugins), point)
        settings = given_settings(config) | changed
        variants.append((changed, build_config(plugins, settings) if changed else config))
    return variants, loads


def _values(text: str | None) -> list[str]:
    return [value.strip() for value in (text or "").split(",") if value.strip()] or ["none"]


def _grid(axes: dict[str, list[str]]) -> Iterator[dict[str, str]]:
    return (dict(zip(axes, values, strict=True)) for values in product(*axes.values()))
