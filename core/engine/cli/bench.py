"""`engine bench`. What measures is imported late, so that help and completion are quick."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from engine.cli.flags import OptionalModel
from engine.cli.output_files import check_writable, replacing, writing
from engine.cli.signals import uninterrupted
from engine.cli.terminal import columns, printable
from engine.discovery import Plugins, given_settings
from engine.plugin import Config, EngineError
from engine_bench.options import Amount, Batches, Launches, Load, Loads, Output, Target, Workload
from engine_bench.workloads import Requests

if TYPE_CHECKING:
    from engine_bench.runs import Run


def latency(
    config: Config, plugins: Plugins, workload: Workload, batches: Batches, output: Output
) -> None:
    """Time one batch after another, without HTTP."""
    from engine_bench.in_process import measure_latency

    _check(output)
    requests = Requests(workload, config.seed)
    run = measure_latency(config, plugins, requests, batches)
    _report("latency", config, output, [run], {"workload": requests.to_json(), **asdict(batches)})


def throughput(
    config: Config, plugins: Plugins, workload: Workload, amount: Amount, output: Output
) -> None:
    """Time many requests given at once, without HTTP."""
    from engine_bench.in_process import measure_throughput

    _check(output)
    requests = Requests(workload, config.seed)
    count = amount.num_prompts or requests.default_count(None)
    run = measure_throughput(config, plugins, requests, count)
    _report("throughput", config, output, [run], {"workload": requests.to_json()})


def serve(
    config: OptionalModel,
    target: Target,
    workload: Workload,
    amount: Amount,
    load: Load,
    output: Output,
) -> None:
    """Put a server under load: any at --base-url, or ours, started with MODEL."""
    from engine_bench.serving import describe_load, measure_server

    _check(output)
    requests = Requests(workload, config.seed)
    runs = list(measure_server(config, target, requests, amount.num_prompts, [load]))
    _report("serve", config, output, runs, describe_load(target, requests))


def sweep(
    config: OptionalModel,
    target: Target,
    workload: Workload,
    amount: Amount,
    asked: Loads,
    output: Output,
    plugins: Plugins,
) -> None:
    """Repeat `serve` over loads and engine settings, and find the Pareto front."""
    from engine_bench.serving import describe_load, measure_server
    from engine_bench.sweep import plan_sweep

    if asked.vary and target.base_url:
        raise EngineError("--vary starts a server for each value, so it cannot have --base-url.")
    _check(output)
    requests = Requests(workload, config.seed)
    variants, loads = plan_sweep(plugins, config, asked)
    runs: list[Run] = []
    try:
        for varied, variant in variants:
            for run in measure_server(variant, target, requests, amount.num_prompts, loads):
                runs.append(replace(run, varied=varied))
                print(f"Run {len(runs)} of {len(variants) * len(loads)} done", file=sys.stderr)
    finally:  # What was measured before a failure or Ctrl-C is kept.
        if runs:
            with uninterrupted():
                _report("sweep", config, output, runs, describe_load(target, requests))


def startup(config: Config, launches: Launches, output: Output) -> None:
    """Time `engine serve` from launch to first token, cold and warm."""
    from engine_bench import tables
    from engine_bench.startup import measure_startup

    _check(output)
    timed = list(measure_startup(config, launches))
    print(columns(tables.startup(timed), indent=""))
    _save("startup", config, output, {"launches": list(map(asdict, timed))}, timed)


def _check(output: Output) -> None:
    for file in filter(None, (output.output_json, output.plot)):
        check_writable(file)
    if output.plot and output.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise EngineError("--plot must name a .png, .svg or .pdf file.")
    if output.plot and not find_spec("matplotlib"):
        raise EngineError("--plot needs matplotlib. Run `pip install matplotlib`.")


def _report(
    name: str, config: Config, output: Output, runs: Sequence[Run], details: Mapping[str, object]
) -> None:
    from engine_bench import tables

    documents = [run.to_json() for run in runs]
    if name == "sweep":
        print(printable(columns(tables.sweep(runs), indent="")) + "\n\nTimes are in milliseconds.")
        for document, best in zip(documents, tables.front(runs), strict=True):
            document["pareto"] = best
    else:
        print(columns(tables.totals(runs[0]), indent=""), end="\n\n")
        print(columns(tables.latencies(runs[0]), indent=""))
    _save(name, config, output, {**details, "runs": documents}, runs)
    if errors := [timing.error for run in runs for timing in run.timings if timing.error]:
        raise EngineError(f"{len(errors):,} of the requests failed, the first with: {errors[0]}")


def _save(
    name: str, config: Config, output: Output, body: Mapping[str, object], drawn: Sequence[Any]
) -> None:
    from engine_bench.results import write_results

    if file := output.output_json:
        with uninterrupted(), writing(file), replacing(file) as draft:
            write_results(draft, name, {"settings": given_settings(config), **body})
    if file := output.plot:
        from engine_bench.plots import PLOTS

        with uninterrupted(), writing(file), replacing(file) as draft:
            PLOTS[name](draft, config.model or str(body["base_url"]), drawn)
