"""`engine run-batch`."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from engine.cli.batch_output import ResultFile, ResultStream, open_results
from engine.cli.output_files import check_writable, writing
from engine.cli.signals import uninterrupted
from engine.cli.terminal import log_to_stderr
from engine.discovery import Plugins
from engine.plugin import Config, EngineError
from engine.server.settings import ApiSettings

if TYPE_CHECKING:
    from engine.server.batch import Line
    from engine.server.errors import ApiError
    from engine.server.service import Service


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

    Each result is written as it finishes, and a rerun keeps those and does the rest. The exit
    status is 1 if any line fails.
    """
    from engine.api import AsyncLLM
    from engine.server.batch import check_lines, read_lines
    from engine.server.model_digest import model_digest
    from engine.server.service import Service

    texts = read_lines(input_file)
    check_writable(output_file)
    if output_file.is_file() and output_file.samefile(input_file):
        raise EngineError("-o is the input file, which would be lost. Choose another.")
    log_to_stderr()
    with AsyncLLM._from_config(config, plugins) as llm:
        service = Service(llm, config.model, api)
        lines = list(check_lines(texts, model_digest(service)))
        with writing(output_file), open_results(output_file, [n for n, _ in texts]) as results:
            failed = _answer(service, lines, _resume(results, lines, output_file), results)
            with uninterrupted():
                results.finish()
    summary = (
        f"{len(lines) - failed:,} answered, {failed:,} failed. The results are in {output_file}."
    )
    if failed:
        raise EngineError(f"{summary} A rerun tries the failed lines again, and keeps the others.")
    print(summary, file=sys.stderr)


def _resume(results: ResultFile | ResultStream, lines: list[Line], file: Path) -> set[int]:
    """The numbers of the lines that an earlier run has answered."""
    with uninterrupted():
        kept = results.resume({line.fingerprint: line.number for line in lines if line.fingerprint})
    if results.set_aside:
        print(
            f"{file} had lines that are not known to be this model's answers to these requests. "
            f"It has been saved as {results.set_aside}.",
            file=sys.stderr,
        )
    if kept:
        print(f"Keeping {len(kept):,} results that are in {file} already.", file=sys.stderr)
    return kept


def _answer(
    service: Service, lines: list[Line], kept: set[int], results: ResultFile | ResultStream
) -> int:
    """Answer the lines that were not kept, and count those that fail."""
    import asyncio

    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    from engine.server.batch import answer_lines
    from engine.server.guards.failures import reason_for_log

    console = Console(stderr=True)
    bar = Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=console,
        refresh_per_second=2,
        disable=not console.is_terminal,
    )
    done, failed = len(kept), 0

    def take(line: Line, result: bytes, error: ApiError | None) -> None:
        nonlocal done, failed
        results.add(line.number, result)
        done += 1
        if error is not None:
            failed += 1
            print(f"Line {line.number}: {reason_for_log(error, service)}", file=sys.stderr)
        bar.advance(task)
        if bar.disable and done * 10 // len(lines) > (done - 1) * 10 // len(lines):
            print(f"{done:,}/{len(lines):,} requests", file=sys.stderr)

    with bar:
        task = bar.add_task("Requests", total=len(lines), completed=done)
        asyncio.run(answer_lines(service, (x for x in lines if x.number not in kept), take))
    return failed
