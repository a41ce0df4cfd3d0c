"""Downloading large files from the hub, several at once, in a way that Ctrl-C can end.

The hub's client uses threads for that, which nothing can stop. So it runs in a child process,
which also outlives a `kill -9` of its parent for long enough to clean up.
"""

import fcntl
import glob
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn


def download(repo: str, files: Sequence[str], revision: str | None) -> list[str]:
    """Their paths in the hub's cache. It raises the errors of the hub's client."""
    from huggingface_hub import constants, hf_hub_download

    with leaving_no_parts(repo):
        if files and not constants.HF_HUB_OFFLINE:
            settings = {"HF_ENDPOINT": constants.ENDPOINT, "HF_HUB_CACHE": constants.HF_HUB_CACHE}
            child = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, repo, revision or "", *files],
                env=os.environ | settings | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                stdin=subprocess.PIPE,
                process_group=0,  # It is ended through its input, which works after kill -9 too.
            )
            try:
                child.wait()
            finally:
                child.communicate()
        # Whatever the child failed at is tried again here, where an error can be reported.
        return [hf_hub_download(repo, file, revision=revision) for file in files]


@contextmanager
def leaving_no_parts(repo: str) -> Iterator[None]:
    """Remove the parts of files that no download is writing: first those of earlier ones, which
    may have filled the disk, and at the end those of this one."""
    _remove_parts(repo)
    try:
        yield
    finally:
        _remove_parts(repo)


def _remove_parts(repo: str) -> None:
    from huggingface_hub import constants
    from huggingface_hub.file_download import repo_folder_name

    cache, folder = Path(constants.HF_HUB_CACHE), repo_folder_name(repo_id=repo, repo_type="model")
    for part in (cache / folder / "blobs").glob("*.incomplete"):
        # The client holds this lock while it writes.
        lock = cache / ".locks" / folder / f"{part.name.partition('.')[0]}.lock"
        with suppress(OSError), lock.open("rb") if lock.exists() else part.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            part.unlink()


def _abandon(*_: object) -> NoReturn:
    """End at once. The client never resumes a part of a file, so none is left."""
    try:
        import psutil

        for file in psutil.Process().open_files():
            if file.path.endswith(".incomplete"):
                with suppress(OSError):
                    os.unlink(file.path)
    finally:
        os._exit(1)


def _main(repo: str, revision: str, *files: str) -> None:
    signal.signal(signal.SIGTERM, _abandon)
    threading.Thread(target=lambda: _abandon(os.read(0, 1)), daemon=True).start()
    from huggingface_hub import hf_hub_download, snapshot_download

    with suppress(Exception):
        if len(files) == 1:
            hf_hub_download(repo, files[0], revision=revision or None)
        else:
            patterns = list(map(glob.escape, files))
            snapshot_download(repo, revision=revision or None, allow_patterns=patterns)


if __name__ == "__main__":
    _main(*sys.argv[1:])
