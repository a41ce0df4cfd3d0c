"""Reading the words typed at the terminal, and writing to it."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from engine.discovery import Plugins

_CONTROLS = {
    code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160)) if chr(code) not in "\n\t"
}


def printable(text: str) -> str:
    """Spell out control characters, so that others' text cannot steer a terminal."""
    return text.replace("\r\n", "\n").translate(_CONTROLS)


def dashed(word: str) -> str:
    """Commands and flags may be typed with underscores."""
    return word.replace("_", "-")


def columns(rows: Sequence[Sequence[str]], indent: str = "  ") -> str:
    """Align rows of cells. Nothing is wrapped or cut, so it can be pasted and searched."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)) for row in rows)
    return "\n".join((indent + line).rstrip() for line in lines)


def log_to_stderr() -> None:
    """Show the engine's log, which holds the start-up lines, as plain lines."""
    import logging

    logger = logging.getLogger("engine")
    logger.setLevel(logging.INFO)
    if not logger.handlers:
        logger.addHandler(logging.StreamHandler())


@contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Keep what plugins and their native libraries print out of a command's own output."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        import ctypes

        ctypes.CDLL(None).fflush(None)  # C's own buffer.
        os.dup2(saved, 1)
        os.close(saved)


def flags_of(command: Any) -> dict[str, Any]:
    """A command's options, under each of their spellings."""
    spellings = ((flag, p) for p in command.params for flag in (*p.opts, *p.secondary_opts))
    return {flag: option for flag, option in spellings if flag.startswith("-")}


def installed_plugins() -> Plugins:
    """What they print while loading goes to stderr."""
    from engine.discovery import load_plugins

    with stdout_to_stderr():
        return load_plugins()
