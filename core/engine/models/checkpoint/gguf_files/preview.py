"""A GGUF file on the hub, known from its header alone."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from engine.models.checkpoint.gguf_files.checkpoint import GgufCheckpoint
from engine.models.checkpoint.gguf_files.header import Entry, parse_header
from engine.models.formats.source import damaged


@dataclass(frozen=True, eq=False)
class GgufPreview(GgufCheckpoint):
    """It says what the model is and whether it can be served. `folder` does not exist yet."""

    urls: tuple[str, ...] = ()
    """Of each of its files."""

    @cached_property
    def _header(self) -> tuple[dict[str, Any], dict[str, Entry]]:
        headers = list(map(_fetch_header, self.weight_files(), self.urls))
        entries = {name: entry for _, own in headers for name, entry in own.items()}
        entries.pop("rope_freqs.weight", None)  # The config would have to read its values.
        return headers[0][0], entries


class _Arriving:
    """A file that is downloaded only as far as it is read."""

    def __init__(self, chunks: Iterator[bytes], size: int) -> None:
        self._chunks = chunks
        self._size = size
        self._data = bytearray()

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, span: slice, /) -> bytes:
        while len(self._data) < span.stop:
            if (chunk := next(self._chunks, None)) is None:
                raise ValueError("it ends in its header")
            self._data += chunk
        return bytes(self._data[span])


def _fetch_header(path: Path, url: str) -> tuple[dict[str, Any], dict[str, Entry]]:
    from huggingface_hub import constants, get_hf_file_metadata, get_session, hf_raise_for_status
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    size, seconds = get_hf_file_metadata(url).size or 0, constants.HF_HUB_DOWNLOAD_TIMEOUT
    with get_session().stream(
        "GET", url, headers=build_hf_headers(), follow_redirects=True, timeout=seconds
    ) as response:
        hf_raise_for_status(response)
        try:
            return parse_header(path, _Arriving(response.iter_bytes(), size))
        except (ValueError, OverflowError, RecursionError) as error:
            raise damaged(path, error) from error
