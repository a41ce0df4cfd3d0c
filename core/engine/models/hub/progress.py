"""A download's progress where there is no terminal, for which the hub's client shows none."""

import io
import sys
from typing import Any

from huggingface_hub.utils.tqdm import tqdm

_SECONDS = 5.0  # Between lines.
_FORMAT = "{desc}: {percentage:.0f}% of {total_fmt}B, {rate_fmt}, {remaining} left"


class ProgressLines(tqdm):
    """A bar that writes whole lines, as a log needs. HF_HUB_DISABLE_PROGRESS_BARS silences it."""

    _shown = -1

    def __init__(self, *arguments: Any, **options: Any) -> None:
        options |= {"disable": False, "mininterval": _SECONDS, "miniters": 1, "position": 0}
        options |= {"bar_format": _FORMAT, "file": io.StringIO()}  # It gets the cursor's moves.
        options["desc"] = options["desc"].rpartition("/")[2]  # It may be the end of a URL.
        super().__init__(*arguments, **options)  # type: ignore[no-untyped-call]

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if self.n != self._shown:
            self._shown = self.n
            print(f"Downloading {self}", file=sys.stderr, flush=True)


class _Unseen(tqdm):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"disable": True})  # type: ignore[no-untyped-call]


def bar_class(small_files: bool = False) -> type[tqdm] | None:
    """For the client's `tqdm_class`. A log needs no lines for `small_files`."""
    if sys.stderr.isatty():
        return None
    return _Unseen if small_files else ProgressLines
