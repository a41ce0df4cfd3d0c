"""`engine run-batch`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from engine.cli.output_files import check_writable, writing
from engine.cli.terminal import log_to_stderr, printable
from engine.discovery import Plugins
from engine.plugin import Config, EngineError
from engine.server.settings import ApiSettings

_ERRORS_SHOWN = 10


def run_batch(
    config: Config,
    api: ApiSettings,
    plugins: Plugins,
    input_file: Annotated[
        Path, typer.Option("--input-file", "-i", metavar="FILE", help="The requests, in JSONL.")
    ],
    output_file: Annotated[
        Path, typer.Option("--output-file", "-o", metavar="FILE", help="Where the results go.")
    ],
) -> None:
    """Answer an OpenAI batch file. Results keep its order, and a bad line fails alone.

    The exit status is 1 if every line fails. After Ctrl-C, the finished results are kept.
    """
    import asyncio

    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    from engine.frontend import AsyncLLM
    from engine.server.batch import answer_lines, read_lines
    from engine.server.service import Service

    lines = read_lines(input_file)
    check_writable(output_file)
    if output_file.is_file() and output_file.samefile(input_file):
        raise EngineError("-o is the input file, which would be lost. Choose another.")
    console = Console(stderr=True)
    bar = Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=console,
        refresh_per_second=2,
        disable=not console.is_terminal,
    )
    done = failed = 0

    def report(number: int, error: str | None) -> None:
        nonlocal done, failed
        done, failed = done + 1, failed + (error is not None)
        if error is not None and failed <= _ERRORS_SHOWN:
            print(f"Line {number}: {printable(error)}", file=sys.stderr)
        bar.advance(task)
        if bar.disable and done * 10 // len(lines) > (done - 1) * 10 // len(lines):
            print(f"{done:,}/{len(lines):,} requests", file=sys.stderr)

    log_to_stderr()
    # Opened last, so that earlier results survive a model that fails to load.
    with (
        AsyncLLM._from_config(config, plugins) as llm,
        bar,
        writing(output_file),
        output_file.open("wb") as out,
    ):
        task = bar.add_task("Requests", total=len(lines))
        asyncio.run(answer_lines(Service(llm, config.model, api), lines, out, report))
    summary = f"{done - failed:,} answered, {failed:,} failed. The results are in {output_file}."
    if failed == done:
        raise EngineError(summary)
    print(summary, file=sys.stderr)
