"""The output of `engine run-batch`, which is also its record of what is done."""

import errno
import fcntl
import json
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from io import FileIO
from itertools import count
from pathlib import Path

from engine.cli.output_files import is_stream, replacing
from engine.plugin import EngineError

_Span = tuple[int, int]  # Where a result is in the file: its offset and its length.
_RESULT_START = b'{"version":1,"id":"batch_req_'
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)  # As on some network file systems.


class ResultFile:
    """Each result is appended as it comes, and `finish` puts them in order. Results are known by
    the number of their request's line."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file = _locked(path)
        self._spans: dict[int, _Span] = {}
        self.set_aside: Path | None = None
        """A copy of what the file held, if that was more than this batch's results."""

    def resume(self, numbers: dict[str, int]) -> set[int]:
        """Keep the answers that have one of these fingerprints, and give their numbers."""
        offset, foreign, line = 0, False, b"\n"
        with self._path.open("rb") as lines:
            for line in lines:
                fingerprint = _fingerprint(line)
                if fingerprint in numbers and numbers[fingerprint] not in self._spans:
                    self._spans[numbers[fingerprint]] = offset, len(line)
                elif not _is_worthless(line):
                    foreign = True
                offset += len(line)
        if foreign:
            self.set_aside = _unused_name(self._path)
            with replacing(self.set_aside) as draft:
                shutil.copy(self._path, draft)
        if offset != sum(length for _, length in self._spans.values()) or line[-1:] != b"\n":
            self._rewrite()
        return set(self._spans)

    def add(self, number: int, result: bytes) -> None:
        offset = self._file.seek(0, os.SEEK_END)
        _write_all(self._file, result)
        self._spans[number] = offset, len(result)

    def finish(self) -> None:
        if list(self._spans) != sorted(self._spans):
            self._rewrite()

    def close(self) -> None:
        self._file.close()

    def _rewrite(self) -> None:
        """Leave the file with the known results alone, in order."""
        spans = {}
        with replacing(self._path) as draft, draft.open("wb") as out:
            for number, (offset, length) in sorted(self._spans.items()):
                line = os.pread(self._file.fileno(), length, offset).rstrip() + b"\n"
                spans[number] = out.tell(), len(line)
                out.write(line)
        self._file.close()
        self._file, self._spans = _locked(self._path), spans


class ResultStream:
    """A pipe or a terminal. Nothing can be read back or moved, so each result waits its turn."""

    set_aside = None

    def __init__(self, path: Path, order: Sequence[int]) -> None:
        # Opened again, a redirected output would have two offsets, and the log would overwrite it.
        self._file = FileIO(os.dup(1) if path == Path("/dev/stdout") else path, "ab")
        self._order = list(reversed(order))
        self._waiting: dict[int, bytes] = {}

    def resume(self, numbers: dict[str, int]) -> set[int]:
        return set()

    def add(self, number: int, result: bytes) -> None:
        self._waiting[number] = result
        while self._order and self._order[-1] in self._waiting:
            _write_all(self._file, self._waiting.pop(self._order.pop()))

    def finish(self) -> None:
        """Every result has had its turn."""

    def close(self) -> None:
        with self._file:  # After Ctrl-C, what was finished is kept.
            for number in sorted(self._waiting):
                _write_all(self._file, self._waiting[number])


@contextmanager
def open_results(path: Path, numbers: Iterable[int]) -> Iterator[ResultFile | ResultStream]:
    with closing(ResultStream(path, list(numbers)) if is_stream(path) else ResultFile(path)) as out:
        yield out


def _locked(path: Path) -> FileIO:
    file = FileIO(path, "a+")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            file.close()
            raise EngineError(
                f"Another run is writing {path}. Let it end, or name another file with -o."
            ) from None
    return file


def _write_all(file: FileIO, data: bytes) -> None:
    while data:
        data = data[file.write(data) :]


def _result(line: bytes) -> dict[str, object] | None:
    try:
        result = json.loads(line)
    except ValueError:
        return None
    has_shape = isinstance(result, dict) and {"custom_id", "response", "error"} <= result.keys()
    return result if has_shape else None


def _succeeded(result: dict[str, object]) -> bool:
    return isinstance(response := result["response"], dict) and response.get("status_code") == 200


def _fingerprint(line: bytes) -> str:
    """That of a line which holds an answer, else nothing."""
    result = _result(line)
    return str(result.get("fingerprint")) if result and _succeeded(result) else ""


def _is_worthless(line: bytes) -> bool:
    """Whether it is blank, a failure, or a result whose writing was cut short."""
    if result := _result(line):
        return not _succeeded(result)
    torn = not line.endswith(b"\n") and _RESULT_START.startswith(line[: len(_RESULT_START)])
    return torn or not line.strip()


def _unused_name(path: Path) -> Path:
    names = (path.with_name(f"{path.name}.old{number}") for number in count(1))
    return next(name for name in names if not os.path.lexists(name))
