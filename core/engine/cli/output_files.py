"""The files that a command's flags ask it to write."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from engine.plugin import EngineError


def check_writable(file: Path) -> None:
    """Refuse, before any time is spent, what could not be written afterwards."""
    if os.path.isdir(file) or not os.path.isdir(file.parent):
        raise EngineError(f"Cannot write {file}. Name a file in a folder that exists.")
    if not os.access(file if os.path.exists(file) else file.parent, os.W_OK):
        raise EngineError(f"Cannot write {file}: permission denied. Name another file.")


@contextmanager
def writing(file: Path) -> Iterator[None]:
    """Name the file, if the block cannot write it."""
    try:
        yield
    except OSError as error:
        raise EngineError(f"Cannot write {file}: {error.strerror}. Name another file.") from None
