"""The folder of compiled code. Imports no torch.

An entry is a folder that appears by one rename. It names no path of its own, so it can be moved.

Releases share the folder. Each uses only its own entries, as the version and engine's source are in
the key, but lists and clears them all. So two things may never change: the form of an entry's name,
and the key "version" in its entry.json.
"""

import fcntl
import hashlib
import json
import logging
import os
import re
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from engine.plugin import cache

VERSION = 1
_FACTS, _CODE, _DUMP = "entry.json", "code.zip", "graph.txt"
# An entry's name, or that of its lock or of a start's unfinished copy.
_OURS = re.compile(r"\.?([a-z]+-rank\d+-[0-9a-f]{20})(\.lock|\.partial-[0-9a-f]{32})?")

logger = logging.getLogger("engine")

Factors = Mapping[str, str]
"""All that an entry's code depends on. "part" and "rank" are always there."""


def cache_folder() -> Path:
    return cache.cache_folder("compile")


class DamagedError(Exception):
    """Says what is wrong with an entry."""


@dataclass(frozen=True)
class CacheEntry:
    folder: Path

    @classmethod
    def of(cls, root: Path, factors: Factors) -> "CacheEntry":
        key = _checksum(json.dumps([VERSION, factors], sort_keys=True).encode())
        return cls(root / f"{factors['part']}-rank{factors['rank']}-{key[:20]}")

    def exists(self) -> bool:
        return os.path.lexists(self.folder)

    def factors(self) -> Factors:
        return self._facts()[0]

    def read(self) -> bytes:
        factors, checksum = self._facts()
        if self != CacheEntry.of(self.folder.parent, factors):
            raise DamagedError("its factors do not match its name")
        if _checksum(code := self._file(_CODE)) != checksum:
            raise DamagedError(f"{_CODE} fails its checksum")
        return code

    def publish(self, factors: Factors, code: bytes, dump: str) -> None:
        """Store it, in place of any that is there. The caller holds the lock."""
        facts = {"version": VERSION, "sha256": _checksum(code), "factors": factors}
        files = {_CODE: code, _DUMP: dump.encode(), _FACTS: json.dumps(facts, indent=2).encode()}
        root, name = self.folder.parent, self.folder.name
        self._remove_partials()
        (partial := root / f".{name}.partial-{uuid.uuid4().hex}").mkdir(parents=True)
        try:
            for file, content in files.items():
                (partial / file).write_bytes(content)
            _remove(self.folder)
            partial.rename(self.folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)

    def remove(self) -> bool:
        """With its lock and its remains, unless a start is building it. True if it was there."""
        with self.lock(wait=False) as busy:
            if busy:
                return False
            existed = self.exists()
            self._remove_partials()
            _remove(self.folder)
            _remove(self._lock_file)
        return existed

    @contextmanager
    def lock(self, wait: bool = True) -> Iterator[bool]:
        """Spares processes the same work. The system frees it if its holder dies.

        Nothing but time depends on it, so a folder that cannot be locked goes without. Gives
        whether another process had it.
        """
        with ExitStack() as stack:
            busy = False
            with suppress(OSError):
                self.folder.parent.mkdir(parents=True, exist_ok=True)
                file = stack.enter_context(self._lock_file.open("a"))
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    busy = True
                if busy and wait:
                    logger.info("compile: waiting for another process that builds the same code")
                    fcntl.flock(file, fcntl.LOCK_EX)
            yield busy

    @property
    def _lock_file(self) -> Path:
        return self.folder.with_name(f".{self.folder.name}.lock")

    def _remove_partials(self) -> None:
        for abandoned in self.folder.parent.glob(f".{self.folder.name}.partial-*"):
            _remove(abandoned)

    def _facts(self) -> tuple[Factors, str]:
        try:
            facts = json.loads(self._file(_FACTS))
            if (version := facts["version"]) != VERSION:
                raise DamagedError(f"another release wrote it (version {version}, not {VERSION})")
            factors = {"part": "", "rank": ""} | {k: str(v) for k, v in facts["factors"].items()}
            return factors, facts["sha256"]
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise DamagedError(f"{_FACTS} is not as engine wrote it") from error

    def _file(self, name: str) -> bytes:
        try:
            return (self.folder / name).read_bytes()
        except OSError as error:
            raise DamagedError(f"{name} cannot be read: {error.strerror}") from error


def entries(root: Path) -> list[CacheEntry]:
    return [entry for entry in _begun(root) if entry.exists()]


def clear(root: Path) -> int:
    """Remove the entries, and nothing that engine did not write. Returns their number."""
    return sum(entry.remove() for entry in _begun(root))


def _begun(root: Path) -> list[CacheEntry]:
    """The entries, and those of which there is only a lock or an unfinished copy."""
    try:
        names = {found[1] for name in os.listdir(root) if (found := _OURS.fullmatch(name))}
    except OSError:
        return []
    return [CacheEntry(root / name) for name in sorted(names)]


def why_missed(root: Path, factors: Factors) -> str:
    """How the nearest entry differs."""
    candidates = []
    for entry in entries(root):
        with suppress(DamagedError):
            old = entry.factors()
            if names := [name for name in {**factors, **old} if old.get(name) != factors.get(name)]:
                candidates.append((old["part"] != factors["part"], len(names), names, old))
    if not candidates:
        return "the cache has no other usable entry"
    *_, names, old = min(candidates, key=lambda candidate: candidate[:2])
    changes = [f"{n} ({_change(old.get(n, 'unset'), factors.get(n, 'unset'))})" for n in names]
    more = f", and {len(changes) - 4} more" if len(changes) > 4 else ""
    return f"the nearest entry differs in {', '.join(changes[:4])}{more}"


def _change(old: str, new: str) -> str:
    """Of long values, only the words that differ."""
    if max(len(old), len(new)) > 60:
        both = set(old.split()) & set(new.split())
        old, new = (" ".join(w for w in each.split() if w not in both) for each in (old, new))
    return f"{old or 'nothing':.100}, now {new or 'nothing':.100}"


def _checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
