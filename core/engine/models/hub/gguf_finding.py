"""Finding a GGUF file by a name such as owner/model:Q4_K_M."""

import logging
import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from engine.models.checkpoint.gguf_files.checkpoint import SPLIT, GgufCheckpoint
from engine.models.checkpoint.gguf_files.mmproj import folders_of, ranked
from engine.models.checkpoint.gguf_files.preview import GgufPreview
from engine.models.families.gguf import GGUF_FAMILIES
from engine.models.families.gguf.towers import PROJECTORS
from engine.models.families.vision import image_limit
from engine.models.hub.downloading import download, download_small_files
from engine.models.registry import model_spec
from engine.plugin import Config, EngineError

_TAG = re.compile(r"(?<![a-z\d])(UD-)?([IT]?Q\d|B?F\d|[MN][XV]FP4)\w*$", re.IGNORECASE)
# Image encoders, draft layers and calibration data lie beside the models, with the same tags.
_NO_MODEL = re.compile(r"mmproj|^mtp-|^imatrix", re.IGNORECASE)


def at_path(path: Path, config: Config) -> GgufCheckpoint:
    return GgufCheckpoint(path, config, **_kinds(path, config))


def _kinds(path: Path, config: Config) -> dict[str, Any]:
    """The fields of the checkpoint that is at this path."""
    if not image_limit(config):
        return {"families": GGUF_FAMILIES}
    named = None
    if name := (config.mmproj or "").strip():
        places = [Path(name).expanduser(), *(folder / name for folder in folders_of(path))]
        named = next((each for each in places if each.exists()), places[0])
    return {"families": GGUF_FAMILIES, "projectors": PROJECTORS, "mmproj": named}


def in_folder(folder: Path, tag: str, config: Config) -> GgufCheckpoint:
    return at_path(folder / choose_file(_files_in(folder), tag, str(folder)), config)


def tagged_files(folder: Path) -> dict[str, str]:
    """The first file of each model in a folder, by what to put after the colon."""
    models = _models(_files_in(folder))
    return dict(zip(_tags(list(models)), models.values(), strict=True))


def on_hub(
    repo: str, tag: str, config: Config, weights: bool, latest: bool = False
) -> GgufCheckpoint:
    """The network is used only if the files are not on disk, or for the `latest`. Without
    `weights`, only their headers are then read."""
    from huggingface_hub import list_repo_files

    cached, revision = None if latest else _cached(repo, tag, config), config.revision
    if cached and not _has_prefix(cached.folder.name, tag):
        return cached
    try:
        listed = list_repo_files(repo, revision=revision)
    except Exception:  # The client raises many kinds when the hub is out of reach.
        if cached:
            return cached
        raise
    first = GgufCheckpoint(Path(choose_file(listed, tag, repo)))
    if cached and cached.folder.name == first.folder.name:
        return cached
    files = [file.as_posix() for file in first.weight_files()]
    if absent := sorted(set(files) - set(listed)):
        raise EngineError(f"{repo} lacks {absent[0]}, a part of that model. Use another tag.")
    preview, encoders = None, _encoders(listed, Path(files[0]), config)[:1]
    if encoders or not weights:
        preview = _preview(repo, files, encoders, config)
    if preview and not weights:
        model_spec(preview)  # Refuse an unsupported model.
        return preview
    # The encoder comes first, so that a model that is on disk has it.
    encoders = encoders if preview and preview.mmproj_url else []
    return at_path(Path(download(repo, [*encoders, *files], revision)[len(encoders)]), config)


def _encoders(listed: list[str], model: Path, config: Config) -> list[str]:
    """The repository's mmproj files that are wanted, the best first."""
    if not image_limit(config):
        return []
    if not (name := (config.mmproj or "").strip()):
        return [file.as_posix() for file in ranked(map(Path, listed), model)]
    places = ((model.parent / name).as_posix(), name)
    return [] if Path(name).expanduser().exists() else [each for each in places if each in listed]


def _preview(repo: str, files: list[str], encoders: list[str], config: Config) -> GgufPreview:
    from huggingface_hub import hf_hub_url

    # This notes the commit in the cache. Every repository has that one small file.
    small = download_small_files(repo, [".gitattributes"], config.revision)
    path, url = small / files[0], partial(hf_hub_url, repo, revision=small.name)
    preview = GgufPreview(path, config, **_kinds(path, config), urls=tuple(map(url, files)))
    for encoder in encoders:
        both = replace(preview, mmproj=small / encoder, mmproj_url=url(encoder))
        try:
            model_spec(both)
            return both
        except EngineError as error:  # Text needs no encoder.
            if config.mmproj:
                raise
            model_spec(preview)
            logging.getLogger("engine").warning("The model will read no images. %s", error)
    return preview


def choose_file(files: Iterable[str], tag: str, where: str) -> str:
    """The model whose name ends in `tag`, or else whose folder is called so: its first file."""
    if not (models := _models(files)):
        raise EngineError(f"{where} has no model in a GGUF file. Leave out the colon and the tag.")
    ending = re.compile(rf"(^|[-._/]){re.escape(_stem(tag))}$", re.IGNORECASE)
    named = [stem for stem in models if tag and ending.search(stem)]
    in_folders = [stem for stem in models if tag and ending.search(stem.rpartition("/")[0])]
    found = [stem for stem in named if not _has_prefix(stem, tag)] or named or in_folders
    if len(found) == 1:
        return models[found[0]]
    tags = _tags(found or list(models))
    what = f"{len(found) or 'no'} GGUF models whose names end in {tag!r}" if tag else "GGUF files"
    example = "Q4_K_M" if "Q4_K_M" in tags else tags[0]
    raise EngineError(
        f"{where} has {what}. Name one, as in {where}:{example}. It has: {', '.join(tags):.1000}."
    )


def _files_in(folder: Path) -> list[str]:
    return [str(path.relative_to(folder)) for path in folder.rglob("*.[gG][gG][uU][fF]")]


def _models(files: Iterable[str]) -> dict[str, str]:
    """Each one's first file, by its stem."""
    models: dict[str, str] = {}
    for file in sorted(files):
        if file.lower().endswith(".gguf") and not _NO_MODEL.search(Path(file).name):
            models.setdefault(_stem(file), file)
    return models


def _cached(repo: str, tag: str, config: Config) -> GgufCheckpoint | None:
    from huggingface_hub import errors, snapshot_download

    with suppress(errors.LocalEntryNotFoundError, EngineError):
        folder = snapshot_download(
            repo, revision=config.revision, allow_patterns=[], local_files_only=True
        )
        found = in_folder(Path(folder), tag, config)
        if all(file.exists() for file in (*found.weight_files(), found.mmproj) if file):
            return found
    return None


def _stem(file: str) -> str:
    return re.sub(r"(?i)\.gguf$", "", SPLIT.sub("", file))


def _has_prefix(file: str, tag: str) -> bool:
    """Unsloth's UD-Q4_K_M answers to Q4_K_M only where no plain Q4_K_M lies beside it."""
    return _stem(file).lower().endswith(f"ud-{tag.lower()}")


def _tags(stems: list[str]) -> list[str]:
    """What to put after the colon for each: its tag, or its whole name if others have that tag."""
    tags = [found[0] if (found := _TAG.search(stem)) else stem for stem in stems]
    counts = Counter(tag.lower() for tag in tags)
    return [tag if counts[tag.lower()] == 1 else s for tag, s in zip(tags, stems, strict=True)]
