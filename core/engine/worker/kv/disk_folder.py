"""The folder of prefix caches, which all of a user's servers share and keep within its bounds.

    prefixes/ledger                 its size, and the last hour's writes; also the writers' lock
    prefixes/KEY/entry.json         what the bits depend on, for people to read
    prefixes/KEY/PARENT/PAGE        see `disk_files`

Readers take no lock, since a page appears by one rename. Releases share the folder, and each lists,
trims and clears the others' entries, so the forms of these names may never change.
"""

import errno
import fcntl
import json
import os
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from engine.plugin.cache import cache_folder

_LEDGER_VERSION = 1
_FACTS = "entry.json"
_NAME = re.compile("[0-9a-f]{32,}")
_OVERHEAD = 4096  # Bytes that a page's folder takes.
_LEFT_FREE = 2 << 30  # Of the disk, or a twentieth if that is less.
_TRIM_TO = 0.9


def prefixes_folder() -> Path:
    return cache_folder("prefixes")


class OverBudgetError(Exception):
    """The hour's writes have been used up."""


class StoredPage(NamedTuple):
    used: float
    size: int
    path: str


@dataclass(frozen=True)
class Entry:
    """The pages of one worker of one model."""

    folder: Path

    def facts(self) -> dict[str, Any]:
        with suppress(OSError, ValueError, TypeError, RecursionError):
            if (file := self.folder / _FACTS).is_file():
                return dict(json.loads(file.read_bytes()))
        return {}

    def pages(self) -> Iterator[StoredPage]:
        for parent in _ours(self.folder, folders=True):
            for file in _ours(parent, folders=False):
                with suppress(OSError):
                    status = os.lstat(file)
                    yield StoredPage(status.st_mtime, status.st_size + _OVERHEAD, file)


def entries(root: Path) -> list[Entry]:
    return [Entry(Path(folder)) for folder in sorted(_ours(root, folders=True))]


def clear(root: Path) -> int:
    """Remove every entry, and say how many there were."""
    if found := entries(root):
        with _ledger(root) as ledger:
            for entry in entries(root):
                shutil.rmtree(entry.folder)
            (root / "partial").unlink(missing_ok=True)
            ledger.size = 0
            ledger.save()
    return len(found)


def check_private(root: Path) -> None:
    """Whoever may write here, and knows a prompt, can forge its pages."""
    status = root.stat()
    if status.st_uid != os.geteuid():
        raise PermissionError(errno.EACCES, "It belongs to another user")
    if status.st_mode & 0o077:
        root.chmod(0o700)


@dataclass(frozen=True)
class Writer:
    entry: Entry
    facts: dict[str, Any]
    most_bytes: int
    bytes_per_hour: int

    def write(self, path: Path, content: memoryview) -> None:
        """Store a page, in place of the least recently used ones if need be."""
        root, size = self.entry.folder.parent, len(content) + _OVERHEAD
        root.parent.mkdir(parents=True, exist_ok=True)
        root.mkdir(0o700, exist_ok=True)
        check_private(root)
        with _ledger(root) as ledger:
            if os.path.lexists(path):
                return
            if sum(ledger.written.values()) + size > self.bytes_per_hour:
                raise OverBudgetError
            disk = shutil.disk_usage(root)
            most = min(self.most_bytes, ledger.size + disk.free - min(_LEFT_FREE, disk.total // 20))
            if size > most:
                raise OSError(errno.ENOSPC, "The disk, or --disk-cache-bytes, leaves it no room")
            if ledger.size + size > most:
                ledger.size = _trim(root, int(most * _TRIM_TO) - size)
            ledger.add(size)  # First, so that a crash leaves it too large, which a trim mends.
            for folder in self.entry.folder, path.parent:
                folder.mkdir(0o700, exist_ok=True)
            if not (facts := self.entry.folder / _FACTS).exists():
                _publish(root, facts, json.dumps(self.facts, indent=1).encode())
            _publish(root, path, content)


class _Ledger:
    def __init__(self, root: Path, file: BinaryIO) -> None:
        self._file, self._minute = file, int(time.time() // 60)
        self.written: dict[int, int] = {}  # By the minute.
        try:
            found = json.loads(file.read(1 << 16))
            if found["version"] != _LEDGER_VERSION:
                raise ValueError
            self.size = max(int(found["size"]), 0)
            minutes = {int(minute): int(size) for minute, size in found["written"].items()}
            self.written = {m: size for m, size in minutes.items() if abs(self._minute - m) <= 60}
        except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
            self.size = sum(page.size for entry in entries(root) for page in entry.pages())

    def add(self, size: int) -> None:
        self.size += size
        self.written[self._minute] = self.written.get(self._minute, 0) + size
        self.save()

    def save(self) -> None:
        found = {"version": _LEDGER_VERSION, "size": self.size, "written": self.written}
        self._file.seek(0)
        self._file.write(json.dumps(found).encode())
        self._file.truncate()


@contextmanager
def _ledger(root: Path) -> Iterator[_Ledger]:
    with open(
        os.open(root / "ledger", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600), "r+b"
    ) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield _Ledger(root, file)


def _publish(root: Path, path: Path, content: bytes | memoryview) -> None:
    """With no fsync: a page that a power cut tears fails its seal."""
    (partial := root / "partial").unlink(missing_ok=True)
    try:
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(content)
        partial.rename(path)
    except OSError:
        partial.unlink(missing_ok=True)
        raise


def _trim(root: Path, most: int) -> int:
    """Remove the least recently used pages. Returns the size of the rest."""
    pages = sorted(page for entry in entries(root) for page in entry.pages())
    size = sum(page.size for page in pages)
    for page in pages:
        if size <= most:
            break
        size -= page.size
        with suppress(OSError):
            os.unlink(page.path)
    for entry in entries(root):
        for parent in _ours(entry.folder, folders=True):
            with suppress(OSError):
                os.rmdir(parent)  # Only if it is empty.
        if not _ours(entry.folder, folders=True):
            with suppress(OSError):
                (entry.folder / _FACTS).unlink(missing_ok=True)
                entry.folder.rmdir()
    return size


def _ours(folder: str | Path, folders: bool) -> list[str]:
    """What else lies there is left alone, and no link is followed."""
    with suppress(OSError), os.scandir(folder) as found:
        named = (each for each in found if _NAME.fullmatch(each.name))
        return [each.path for each in named if each.is_dir(follow_symlinks=False) == folders]
    return []
