"""The `engine` command. `app.py` lists the commands, and each has a module."""

import sys
from collections.abc import Sequence
from typing import NoReturn

from engine.cli.signals import end_cleanly_on_signals


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Run a command and exit. Without `arguments`, the process and its signals are ours."""
    if arguments is None:
        end_cleanly_on_signals()
        arguments = sys.argv[1:]
    from engine.cli.app import run  # Only now can Ctrl-C interrupt an import quietly.

    run(arguments)
