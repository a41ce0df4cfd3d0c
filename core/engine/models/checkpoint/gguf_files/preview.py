"""A GGUF file on the hub, known from its header alone."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from engine.models.checkpoint.gguf_files.checkpoint import GgufCheckpoint
from engine.models.checkpoint.gguf_files.config import ROPE_TENSORS
from engine.models.checkpoint.gguf_files.header import (
    Header,
    IncompleteHeaderError,
    parse_header,
    read_header,
)
from engine.models.formats.source import damaged


@dataclass(frozen=True, eq=False)
class GgufPreview(GgufCheckpoint):
    """It says what the model is and whether it can be served. `folder` does not exist yet."""

    urls: tuple[str, ...] = ()
    """Of each of its files."""
    mmproj_url: str | None = None
    """Of `mmproj`, if that is on the hub too."""

    def _mmproj_header(self, path: Path) -> Header:
        on_hub = self.mmproj_url and path == self.mmproj
        return _fetch_header(path, str(self.mmproj_url)) if on_hub else read_header(path)

    def _read_headers(self) -> list[Header]:
        headers = map(_fetch_header, self.weight_files(), self.urls)
        # The config would have to read the values of RoPE's tensors.
        return [
            replace(each, entries={n: e for n, e in each.entries.items() if n not in ROPE_TENSORS})
            for each in headers
        ]


def _fetch_header(path: Path, url: str) -> Header:
    """The file is downloaded only until its header can be parsed."""
    from huggingface_hub import constants, get_hf_file_metadata, get_session, hf_raise_for_status
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    size, seconds = get_hf_file_metadata(url).size or 0, constants.HF_HUB_DOWNLOAD_TIMEOUT
    data, tried = bytearray(), 0
    with get_session().stream(
        "GET", url, headers=build_hf_headers(), follow_redirects=True, timeout=seconds
    ) as response:
        hf_raise_for_status(response)
        try:
            for chunk in response.iter_bytes():
                data += chunk
                if len(data) >= 2 * tried:
                    tried = len(data)
                    with suppress(IncompleteHeaderError):
                        return parse_header(path, bytes(data), size)
            return parse_header(path, bytes(data), size)
        except (ValueError, OverflowError, RecursionError) as error:
            raise damaged(path, error) from error
