"""What is kept under ENGINE_CACHE_DIR, and can be made again."""

import hashlib
import json
import logging
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

logger = logging.getLogger("engine")


def cache_folder(name: str) -> Path:
    """The folder of this name under ENGINE_CACHE_DIR, for what can be made again. It may not exist
    yet."""
    root = os.environ.get("ENGINE_CACHE_DIR", "").strip()
    root = root or os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "engine")
    return Path(os.path.expanduser(root), name).absolute()


class TuningFile:
    """Measurements that a later start can reuse, as JSON in `cache_folder("tuning")`."""

    def __init__(self, name: str, version: int, key: object) -> None:
        """`key`, a JSON value, holds all that the measurements depend on."""
        text = json.dumps(key)
        digest = hashlib.sha256(text.encode()).hexdigest()[:20]
        self._path = cache_folder("tuning") / f"{name}-{digest}.json"
        self._header = {"version": version, "key": json.loads(text)}
        self._warned = False

    def read(self) -> dict[str, Any]:
        """Its entries: none, if it is missing, damaged or of another version."""
        with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
            found = json.loads(self._path.read_bytes())
            entries = dict(found.pop("entries"))
            if found == self._header:
                return entries
        return {}

    def write(self, entries: Mapping[str, Any]) -> None:
        """Replace them all at once. A folder that cannot be written costs one warning."""
        draft = Path(f"{self._path}.{os.getpid()}")
        try:
            draft.parent.mkdir(parents=True, exist_ok=True)
            draft.write_text(json.dumps({**self._header, "entries": entries}, indent=1))
            draft.replace(self._path)
        except OSError as error:
            with suppress(OSError):
                draft.unlink()
            if not self._warned:
                logger.warning(
                    "Measurements cannot be stored in %s (%s), so the next start will measure "
                    "again. Set ENGINE_CACHE_DIR to a writable folder with room.",
                    draft.parent,
                    error.strerror,
                )
            self._warned = True
