"""Finding a GGUF file by a name such as owner/model:Q4_0."""

import re
from collections.abc import Iterable
from pathlib import Path

from engine.models.checkpoint.gguf_files.checkpoint import SPLIT, GgufCheckpoint
from engine.models.checkpoint.gguf_files.preview import GgufPreview
from engine.models.families.gguf import GGUF_FAMILIES
from engine.models.hub.downloading import download
from engine.models.registry import model_spec
from engine.plugin import Config, EngineError


def at_path(path: Path, config: Config) -> GgufCheckpoint:
    return GgufCheckpoint(path, config, families=GGUF_FAMILIES)


def in_folder(folder: Path, quant: str, config: Config) -> GgufCheckpoint:
    files = (str(path.relative_to(folder)) for path in (*folder.glob("*"), *folder.glob("*/*")))
    return at_path(folder / _choose(files, quant, str(folder)), config)


def on_hub(repo: str, quant: str, config: Config, weights: bool) -> GgufCheckpoint:
    """The network is used only if the files are not on disk. Without `weights`, only their headers
    are then read."""
    from huggingface_hub import errors, hf_hub_url, list_repo_files, snapshot_download

    revision = config.revision
    try:
        cached = snapshot_download(
            repo, revision=revision, allow_patterns=[], local_files_only=True
        )
        found = in_folder(Path(cached), quant, config)
        if all(file.exists() for file in found.weight_files()):
            return found
    except (errors.LocalEntryNotFoundError, EngineError):
        pass
    first = GgufCheckpoint(Path(_choose(list_repo_files(repo, revision=revision), quant, repo)))
    files = [file.as_posix() for file in first.weight_files()]
    if weights:
        return at_path(Path(download(repo, files, revision)[0]), config)
    snapshot = Path(snapshot_download(repo, revision=revision, allow_patterns=[]))
    urls = tuple(hf_hub_url(repo, file, revision=snapshot.name) for file in files)
    preview = GgufPreview(snapshot / files[0], config, families=GGUF_FAMILIES, urls=urls)
    model_spec(preview)  # Refuse an unsupported model.
    return preview


def _choose(files: Iterable[str], quant: str, where: str) -> str:
    """The file whose name ends in `quant`, or the first of a split model's."""
    models: dict[str, str] = {}
    for file in sorted(files):
        if file.lower().endswith(".gguf") and "mmproj" not in Path(file).name.lower():
            models.setdefault(SPLIT.sub(".gguf", file)[: -len(".gguf")], file)
    ending = re.compile(rf"(^|[-._/]){re.escape(quant)}$", re.IGNORECASE)
    if len(found := [file for stem, file in models.items() if ending.search(stem)]) != 1:
        listed = ", ".join(found or models.values()) or "none"
        raise EngineError(
            f"{where} has {len(found) or 'no'} GGUF files whose names end in {quant!r}. Put the "
            f"end of one's name, such as Q8_0, after the colon. It has: {listed:.500}."
        )
    return found[0]
