"""Settings and source code as text for a cache's key: the compile cache's, or the disk cache's."""

import hashlib
import re
import time
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import psutil

_ADDRESS = re.compile(r" at 0x[0-9a-f]+")


def stable(text: str) -> str:
    """Without the addresses of objects, which differ in every process."""
    return _ADDRESS.sub("", text)


def settings_that_matter(settings: Any, prefix: str) -> Iterator[tuple[str, str]]:
    for field in fields(settings):
        name, value = f"{prefix}.{field.name}", getattr(settings, field.name)
        if is_dataclass(value):
            yield from settings_that_matter(value, name)
        elif field.metadata.get("affects_code", True):
            yield name, stable(str(value))


@cache  # A file that changes later is not what this process runs.
def source_digest(module: ModuleType | None, patterns: tuple[str, ...] = ("*.py",)) -> str:
    digest, started = hashlib.sha256(), psutil.Process().create_time()
    files = {
        str(file.relative_to(folder)): file
        for folder in getattr(module, "__path__", ())
        for pattern in patterns
        for file in Path(folder).rglob(pattern)
    }
    if not files and (single := getattr(module, "__file__", None)):
        files = {"": Path(single)}
    for name, file in sorted(files.items()):
        if file.is_file():
            digest.update(hashlib.sha256(file.read_bytes()).digest() + name.encode())
            # It may have been imported before that change, so no other process may share the code.
            if started < file.stat().st_mtime <= time.time():
                digest.update(str(started).encode())
    return digest.hexdigest()[:20]
