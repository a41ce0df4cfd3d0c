"""Our server and llama-server on the same GGUF files of real layer widths, through one client."""

import argparse
import sys
from collections import defaultdict
from concurrent.futures import Executor
from contextlib import AbstractContextManager, ExitStack
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.harness import options, shapes
from benchmarks.harness.corpus import Prompts
from benchmarks.harness.driver import ask, serve_ours
from benchmarks.harness.real_size_tables import ROWS, footprint_table, speed_table
from benchmarks.harness.rival import child_process
from benchmarks.harness.tables import show
from benchmarks.peers import llama_cpp
from engine.discovery import build_config, load_plugins
from engine.executor import measure_peaks
from engine.plugin import Peaks
from engine_bench.launch import Server
from engine_bench.limit import Limit

_OURS = "engine"
_LLAMA_SETTINGS = ("--repack", "--no-repack")
# Its cache is shared out between slots when it starts, so the long row has a server of its own.
_SHORT_SLOTS, _LONG_SLOT = "-np 8 -c 6144", "-np 1 -c 4352"
_OUTRUN = 0.75  # Settings with less than this of llama-server's best speed skip later rounds.


@dataclass
class Entrant:
    server: Server
    start_seconds: float
    """From its launch to its first token."""
    speeds: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))


def start(stack: ExitStack, launching: AbstractContextManager[Server], prompts: Prompts) -> Entrant:
    """It stays up, so that turns are close in time. An idle server uses no CPU."""
    server = stack.enter_context(launching)
    [first] = ask(server, prompts.requests(1, 1, 1))
    ask(server, prompts.requests(1, 16, 4))
    return Entrant(server, first.end - server.launched)


def run_row(key: str, entrants: dict[str, Entrant], prompts: Prompts, rounds: int) -> int:
    """Returns the tokens of KV that it leaves in our server's cache."""
    row, names = ROWS[key], list(entrants)
    requests = prompts.requests(row.requests, row.prompt, row.reply)
    repeats = key == "long"  # Its later rounds find the prompt cached.
    for turn in range(rounds):
        if turn and not repeats:
            requests = prompts.requests(row.requests, row.prompt, row.reply)
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            speed = row.speed(entrants[name].server, requests, may_share=repeats)
            entrants[name].speeds[key].append(speed)
            print(f"  {key} {turn + 1}/{rounds}: {speed:8,.1f} tokens/s  {name}", file=sys.stderr)
        theirs = {name: max(entrants[name].speeds[key]) for name in names if name != _OURS}
        names = [n for n in names if n == _OURS or theirs[n] >= _OUTRUN * max(theirs.values())]
    return row.requests * (row.prompt + row.reply) * (1 if repeats else rounds)


def measure_file(args: argparse.Namespace, file: Path, prompts: Prompts) -> dict[str, Any]:
    file.read_bytes()  # So that every server starts from the page cache.
    results: dict[str, Any] = {"rows": {}, "kv_tokens": 0}
    with ExitStack() as stack:
        ours = start(stack, serve_ours(our_settings(args, file)), prompts)
        short = [key for key in args.rows if key != "long"]
        for slots, keys in (_SHORT_SLOTS, short), (_LONG_SLOT, set(args.rows) & {"long"}):
            if not keys:
                continue
            settings = args.llama_settings
            if settings and "decode" in results["rows"]:  # The long prompt takes it minutes.
                settings = [results["rows"]["decode"]["llama"]["settings"]]
            with ExitStack() as peers:
                theirs = {
                    each: start(peers, llama_cpp.serve_file(file, f"{slots} {each}"), prompts)
                    for each in settings
                }
                for key in keys:
                    entrants = {_OURS: ours, **theirs}
                    results["kv_tokens"] += run_row(key, entrants, prompts, args.rounds)
                    results["rows"][key] = _speeds(key, entrants)
                if theirs:
                    results.setdefault("llama", _footprint(*theirs.values()))
        return results | {"ours": _footprint(ours)}


def _speeds(key: str, entrants: dict[str, Entrant]) -> dict[str, Any]:
    """Ours, and llama-server's with its best settings."""
    speeds: dict[str, Any] = {}
    for name, entrant in sorted(entrants.items(), key=lambda item: median(item[1].speeds[key])):
        rounds = entrant.speeds[key]
        found = {"median": median(rounds), "rounds": rounds}
        speeds |= {_OURS: found} if name == _OURS else {"llama": found | {"settings": name}}
    return speeds


def _footprint(*entrants: Entrant) -> dict[str, float]:
    return {
        "start_seconds": min(each.start_seconds for each in entrants),
        "peak_bytes": min(each.server.peak_memory() or 0 for each in entrants),
    }


def our_settings(args: argparse.Namespace, file: Path) -> dict[str, Any]:
    return {"model": str(file), **options.PLAIN, **dict(args.set)}


def integer_peaks(settings: dict[str, Any], child: Executor) -> list[Peaks]:
    configs = [
        build_config(load_plugins(), settings | {"quantization": q}) for q in ("int8", "int4")
    ]
    return list(child.map(measure_peaks, configs))


def parse_flags() -> argparse.Namespace:
    parser = options.common_parser(__doc__, rounds=1)
    for flag, known in ("shapes", shapes.SHAPES), ("formats", shapes.FORMATS), ("rows", ROWS):
        choice = options.some_of(list(known))
        parser.add_argument(f"--{flag}", type=choice, default=",".join(known), help="some of these")
    parser.add_argument("--layers", type=options.positive, help="in place of each shape's own")
    parser.add_argument(
        "--llama-settings",
        type=lambda text: [] if text == "none" else text.split(","),
        default=",".join(_LLAMA_SETTINGS),
        help="llama-server's flags to try, of which the best in each cell is kept; or none",
    )
    parser.set_defaults(formats=None)
    return parser.parse_args()


def chosen_files(args: argparse.Namespace) -> list[tuple[str, str]]:
    """Formats differ only in the matmuls, so by default the further shapes take just one."""
    return [
        (shape, format)
        for shape in args.shapes
        for format in args.formats or (shapes.FORMATS if shape in ("dense", "moe") else ["Q4_K_M"])
    ]


def main() -> None:
    args = parse_flags()
    files = {key: shapes.cached_file(*key, args.layers) for key in chosen_files(args)}
    prompts, measured = Prompts(shapes.TOKENIZER), []
    seen: list[Peaks] = []
    with child_process() as child:
        for (shape, format), file in files.items():
            print(file.name, file=sys.stderr)
            seen = seen or integer_peaks(our_settings(args, file), child)
            results = measure_file(args, file, prompts)
            seen += integer_peaks(our_settings(args, file), child)
            # A machine can do what it has been seen to do once.
            read = max(each.read_bytes_per_second for each in seen)
            peaks = Peaks(read, max(each.ops_per_second for each in seen))
            layers = args.layers or shapes.SHAPES[shape].layers
            for key, row in results["rows"].items():
                costs = shapes.costs(shapes.SHAPES[shape], format, layers, ROWS[key].requests)
                row["limit"] = ROWS[key].top_speed(Limit(peaks, costs))
            results |= {"shape": shape, "format": format, "layers": layers, "rounds": args.rounds}
            kv_bytes = shapes.cache_bytes(shapes.SHAPES[shape], layers)
            results |= {"file_bytes": file.stat().st_size, "kv_bytes": kv_bytes}
            results |= {"peaks": asdict(peaks), "peers": {"llama": llama_cpp.VERSION}}
            options.save(args, "real_sizes", results, model=file.stem)
            measured.append(results)
    show(speed_table(measured), footprint_table(measured))
    print(f"Peaks: {read / 1e9:,.1f} GB/s read, {peaks.ops_per_second / 1e9:,.0f} integer GOP/s")


if __name__ == "__main__":
    options.run_main(main)
