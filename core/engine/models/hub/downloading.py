"""Downloading files with the hub's own client."""

import fcntl
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path


def download(repo: str, files: Sequence[str], revision: str | None) -> list[str]:
    """Their paths in the hub's cache. It raises the errors of the hub's client.

    One at a time and on this thread, since Ctrl-C cannot stop the threads of `snapshot_download`.
    The hub's Xet storage sends each file over many connections.
    """
    from huggingface_hub import hf_hub_download

    from engine.models.hub.progress import bar_class

    remove_abandoned_parts(repo)
    return [hf_hub_download(repo, x, revision=revision, tqdm_class=bar_class()) for x in files]


def download_small_files(repo: str, patterns: list[str], revision: str | None) -> Path:
    """The folder of the commit, which this also notes in the cache."""
    from huggingface_hub import snapshot_download

    from engine.models.hub.progress import bar_class

    bar = bar_class(small_files=True)
    return Path(snapshot_download(repo, revision=revision, allow_patterns=patterns, tqdm_class=bar))


def remove_abandoned_parts(repo: str) -> None:
    """The client never resumes or removes what a killed download left, which may fill the disk."""
    from huggingface_hub import constants
    from huggingface_hub.file_download import repo_folder_name

    cache, folder = Path(constants.HF_HUB_CACHE), repo_folder_name(repo_id=repo, repo_type="model")
    for part in (cache / folder / "blobs").glob("*.incomplete"):
        # The client holds this lock while it writes.
        lock = cache / ".locks" / folder / f"{part.name.partition('.')[0]}.lock"
        with suppress(OSError), lock.open("rb") if lock.exists() else part.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            part.unlink()
