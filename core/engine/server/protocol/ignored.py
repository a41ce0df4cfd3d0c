"""Telling the log, once each, of the request fields that have no effect."""

import logging
import threading
from collections.abc import Collection
from difflib import get_close_matches

from engine.server.protocol.limits import MAX_IGNORED_NAMES

logger = logging.getLogger("engine.server")


class IgnoredNames:
    """Clients choose the names, so they are escaped and their number is bounded."""

    def __init__(self) -> None:
        self._seen: set[tuple[str, str]] = set()
        self._lock = threading.Lock()  # Large bodies are parsed off the loop.

    def note(self, kind: str, name: str, known: Collection[str] = ()) -> None:
        name = name[:64]
        with self._lock:
            if (kind, name) in self._seen or len(self._seen) >= MAX_IGNORED_NAMES:
                return
            self._seen.add((kind, name))
            is_last = len(self._seen) == MAX_IGNORED_NAMES
        nearest = get_close_matches(name.strip().lower(), known, n=1, cutoff=0.85)
        hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
        logger.warning("Ignoring the %s %a, which this server does not use.%s", kind, name, hint)
        if is_last:
            logger.warning("That makes %d ignored names. No more are logged.", MAX_IGNORED_NAMES)
