"""The flags, settings and result files that the benchmarks share."""

import argparse
import os
import signal
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from benchmarks.harness.cache import model_label
from engine.plugin import EngineError
from engine_bench.results import write_results

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGER_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
ROOT = Path(__file__).parents[2]
RESULTS = ROOT / "benchmarks/results"
PLAIN: Mapping[str, object] = {"platform": "cpu", "speculative_config": {"method": "none"}}
"""On the CPU, as the peers are. Speculation would flatter replies that repeat themselves."""
WIDTHS: Mapping[str, Mapping[str, object]] = {
    "fp32": {"dtype": "float32"},
    "bf16": {"dtype": "bfloat16"},
    "int8": {"quantization": "int8"},
    "int4": {"quantization": "int4"},
}


def parser(description: str | None, widths: str, rounds: int = 0) -> argparse.ArgumentParser:
    """For a benchmark of any model, at the widths of our `--quantization`."""
    flags = common_parser(description, rounds)
    flags.add_argument("--model", default=MODEL, help="a hub name or a folder")
    known = [name for name in WIDTHS if name != "fp32" or name in widths]  # Few peers have it.
    flags.add_argument("--widths", type=some_of(known), default=widths, help="of weights")
    return flags


def common_parser(description: str | None, rounds: int = 0) -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser(
        description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    if rounds:
        flags.add_argument("--rounds", type=positive, default=rounds, help="of each measurement")
    flags.add_argument(
        "--set",
        type=_setting,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="one more setting for our engine, such as cpu_isa=avx2",
    )
    flags.add_argument(
        "--output-dir", type=_folder, default=ROOT / "build/benchmarks", help="for the results"
    )
    flags.add_argument(
        "--save",
        dest="output_dir",
        action="store_const",
        const=RESULTS,
        default=argparse.SUPPRESS,
        help="write them into benchmarks/results, from which the docs are made",
    )
    return flags


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def some_of(known: Sequence[str], *, may_be_empty: bool = False) -> Callable[[str], list[str]]:
    """Parse a comma-separated choice."""

    def parse(text: str) -> list[str]:
        names = [name.strip().lower() for name in text.split(",")]
        if may_be_empty and names in ([""], ["none"]):
            return []
        spellings = {name.lower(): name for name in known}
        if unknown := [name for name in names if name not in spellings]:
            raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(known)}")
        return [spellings[name] for name in dict.fromkeys(names)]

    return parse


def _setting(text: str) -> tuple[str, object]:
    try:
        name, value = text.split("=", 1)
        return name.strip().replace("-", "_"), yaml.safe_load(value)
    except (ValueError, yaml.YAMLError):
        raise argparse.ArgumentTypeError("must look like cpu_isa=avx2") from None


def _folder(text: str) -> Path:
    """Made at once, so that no run is lost to a folder that cannot be."""
    try:
        Path(text).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise argparse.ArgumentTypeError(f"cannot make that folder: {error.strerror}") from None
    return Path(text)


def settings(args: argparse.Namespace, width: str) -> dict[str, Any]:
    return {"model": args.model, **PLAIN, **WIDTHS[width], **dict(args.set)}


def save(
    args: argparse.Namespace, name: str, body: Mapping[str, object], model: str | None = None
) -> Path:
    model = model or args.model
    folder: Path = args.output_dir
    folder.mkdir(parents=True, exist_ok=True)
    file = folder / f"{name}-{model_label(model)}.json"
    write_results(file, name, {"model": model, "settings": dict(args.set), **body})
    print(f"Wrote {file}", file=sys.stderr)
    return file


def run_main(main: Callable[[], None]) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the servers are ended.
    os.environ["ENGINE_DISK_CACHE"] = "false"  # No run finds an earlier one's prompts.
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
    except EngineError as error:
        sys.exit(f"Error: {error}")
