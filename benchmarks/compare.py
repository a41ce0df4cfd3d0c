"""Our server, llama-server and OpenVINO GenAI, in turns, through one HTTP client."""

import argparse
import sys
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import ExitStack
from dataclasses import asdict, replace
from statistics import median
from typing import Any

import psutil

from benchmarks.harness import options
from benchmarks.harness.comparison import plot, table
from benchmarks.harness.corpus import Prompts
from benchmarks.harness.driver import ask, serve_ours
from benchmarks.harness.rival import child_process
from benchmarks.harness.rows import ROWS, rows_that_fit
from benchmarks.harness.tables import show
from benchmarks.peers import llama_cpp, openvino
from engine.discovery import build_config, load_plugins
from engine.models.hub.finding import find_checkpoint
from engine.models.registry import model_spec
from engine.plugin import Peaks
from engine_bench.launch import Server
from engine_bench.limit import find_capacity, measure_limit

_PEERS = {"llama": llama_cpp, "openvino": openvino}


def entrants(args: argparse.Namespace, width: str, row: str) -> Iterator[tuple[str, str]]:
    """The servers that run a row, each with the name of its settings."""
    yield "engine", "defaults"
    for name in args.peers:
        if width in _PEERS[name].FORMATS:
            candidates = _PEERS[name].variants(row)
            for variant in candidates if args.all_settings else candidates[:1]:
                yield name, variant


def start_servers(
    args: argparse.Namespace, width: str, prompts: Prompts, stack: ExitStack
) -> dict[tuple[str, str], Server]:
    """They all stay up, so that the turns are close in time. An idle one uses no CPU."""
    servers = {}
    for name, variant in dict.fromkeys(e for row in args.rows for e in entrants(args, width, row)):
        if name == "engine":
            server = stack.enter_context(serve_ours(options.settings(args, width)))
        else:
            server = stack.enter_context(_PEERS[name].serve(args.model, width, variant))
        ask(server, prompts.requests(2, 128, 8))
        servers[name, variant] = server
    return servers


def measure_width(
    args: argparse.Namespace, width: str, prompts: Prompts, child: Executor
) -> dict[str, Any]:
    config = build_config(load_plugins(), options.settings(args, width))
    capacity = child.submit(find_capacity, config).result()
    limits = [child.submit(measure_limit, config, capacity).result()]
    speeds: dict[str, dict[tuple[str, str], list[float]]] = {
        row: defaultdict(list) for row in args.rows
    }
    with ExitStack() as stack:
        servers = start_servers(args, width, prompts, stack)
        psutil.cpu_times_percent()
        for turn in range(args.rounds):
            for key in args.rows:
                row, order = ROWS[key], list(entrants(args, width, key))
                requests = prompts.requests(row.requests, row.prompt, row.reply)
                for entrant in order[turn % len(order) :] + order[: turn % len(order)]:
                    speeds[key][entrant].append(speed := row.speed(servers[entrant], requests))
                    line = f"{width} {key} {turn + 1}/{args.rounds}: {speed:8,.1f} tokens/s"
                    print(f"{line}  {entrant[0]} ({entrant[1]})", file=sys.stderr)
            limits.append(child.submit(measure_limit, config, capacity).result())
        stolen = psutil.cpu_times_percent().steal / 100
    if stolen > 0.01:
        print(f"Warning: the hypervisor took {stolen:.0%} of the CPU's time.", file=sys.stderr)

    # A machine can do what it has been seen to do once.
    peaks = Peaks(
        max(limit.peaks.read_bytes_per_second for limit in limits),
        max(limit.peaks.ops_per_second for limit in limits),
    )
    limit = replace(limits[0], peaks=peaks)
    rows: dict[str, dict[str, Any]] = {}
    for key, tried in speeds.items():
        rows[key] = {"limit": ROWS[key].top_speed(limit)}
        # Slowest first, so that each server's best settings are the ones kept.
        for (name, variant), rounds in sorted(tried.items(), key=lambda item: median(item[1])):
            rows[key][name] = {"median": median(rounds), "rounds": rounds, "settings": variant}
    return {"notes": dict(capacity.notes), "stolen": stolen, **asdict(limit), "rows": rows}


def main() -> None:
    parser = options.parser(__doc__, "bf16,int8,int4", rounds=3)
    parser.add_argument(
        "--rows", type=options.some_of(list(ROWS)), default=",".join(ROWS), help="cases"
    )
    parser.add_argument(
        "--peers",
        type=options.some_of(list(_PEERS), may_be_empty=True),
        default=",".join(_PEERS),
        help="or none",
    )
    parser.add_argument(
        "--all-settings",
        action="store_true",
        help="try each peer's other settings too, and keep the best in each row",
    )
    args = parser.parse_args()

    config = build_config(load_plugins(), options.settings(args, args.widths[0]))
    context = config.max_model_len or model_spec(find_checkpoint(config)).context
    args.rows = rows_that_fit(args.rows, context)
    prompts = Prompts(args.model)
    for name in args.peers:  # Nothing is compiled or converted once the timing has begun.
        for width in filter(_PEERS[name].FORMATS.__contains__, args.widths):
            _PEERS[name].prepare(args.model, width)
    with child_process() as child:
        widths = {width: measure_width(args, width, prompts, child) for width in args.widths}
    results = {
        "model": args.model,
        "rounds": args.rounds,
        "peers": {name: _PEERS[name].VERSION for name in args.peers},
        "widths": widths,
    }
    show(table(results))
    file = options.save(args, "compare", results)
    if args.output_dir != options.RESULTS:  # `benchmarks.report` makes those of the docs.
        file.with_suffix(".md").write_text(table(results).markdown() + "\n", encoding="utf-8")
        plot(results, file.with_suffix(".png"))


if __name__ == "__main__":
    options.run_main(main)
