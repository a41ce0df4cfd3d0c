"""The files that a command's flags ask it to write."""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from engine.plugin import EngineError

_DESCRIPTORS = ("/dev/stdout", "/dev/stderr", "/dev/fd/", "/proc/")
# A file that is mounted by itself, or whose folder is another's, can be written and not replaced.
_IN_PLACE_ONLY = (errno.EBUSY, errno.EXDEV, errno.EACCES, errno.EPERM, errno.EROFS)


def check_writable(file: Path) -> None:
    """Refuse, before any time is spent, what could not be written afterwards."""
    if os.path.isdir(file) or not os.path.isdir(file.parent):
        raise EngineError(f"Cannot write {file}. Name a file in a folder that exists.")
    if not os.access(file if os.path.exists(file) else file.parent, os.W_OK):
        raise EngineError(f"Cannot write {file}: permission denied. Name another file.")


def is_stream(file: Path) -> bool:
    """Whether it is a pipe, a device or an open descriptor, which can only be written through."""
    return str(file).startswith(_DESCRIPTORS) or (file.exists() and not file.is_file())


@contextmanager
def replacing(file: Path) -> Iterator[Path]:
    """A draft for the block to write. `file` stays as it is until the draft is whole."""
    if is_stream(file):
        yield file
        return
    target = file.resolve()
    beside = target.parent if os.access(target.parent, os.W_OK) else None
    with tempfile.TemporaryDirectory(prefix=".draft-", dir=beside) as folder:
        yield (draft := Path(folder, file.name))
        with draft.open("rb") as written:
            os.fsync(written.fileno())  # Or a crash of the machine could leave neither.
        if target.exists():
            shutil.copymode(target, draft)
        try:
            draft.replace(target)
        except OSError as error:
            if error.errno not in _IN_PLACE_ONLY:
                raise
            shutil.copyfile(draft, target)


@contextmanager
def writing(file: Path) -> Iterator[None]:
    """Name the file, if the block cannot write it."""
    try:
        yield
    except OSError as error:
        raise EngineError(f"Cannot write {file}: {error.strerror}. Name another file.") from None
