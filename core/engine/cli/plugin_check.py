"""`engine plugin check`."""

import faulthandler
import json
import sys
from dataclasses import asdict
from typing import Annotated

import typer

from engine.cli.flags import JsonFlag, PlatformOptions
from engine.cli.terminal import printable, stdout_to_stderr
from engine_conformance import CheckSettings, Result, check_platform


def plugin_check(
    platform: Annotated[str, typer.Argument(metavar="PLATFORM", help="See `engine doctor`.")],
    settings: CheckSettings,
    options: PlatformOptions,
    as_json: JsonFlag = False,
) -> None:
    """Check a platform against the reference, offline, on tiny random models.

    The exit status is 1 if anything fails.
    """
    faulthandler.enable(sys.__stderr__ or sys.stderr)  # A kernel that crashes is at least named.
    with stdout_to_stderr():
        report = check_platform(platform, on_result=_progress, **asdict(settings), **options)
    if sys.stderr.isatty():
        print("\r\x1b[K", end="", file=sys.stderr, flush=True)
    print(json.dumps(report.to_json(), indent=2) if as_json else printable(report.to_text()))
    if not report.ok:
        raise typer.Exit(1)


def _progress(result: Result) -> None:
    if sys.stderr.isatty():
        done = printable(f"{result.check}: {result.name} {result.variant}")
        print(f"\r\x1b[K{done[:70]}", end="", file=sys.stderr, flush=True)
