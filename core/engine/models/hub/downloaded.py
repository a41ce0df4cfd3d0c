"""The models that are on disk in the hub's cache. Nothing here uses the network."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from engine.models.checkpoint.checkpoint import Checkpoint
from engine.models.hub.finding import cached_checkpoint
from engine.models.registry import model_spec
from engine.plugin import Config, EngineError


def cached_models() -> dict[str, Path]:
    """What may be a model, by the name that finds it: a folder, or a GGUF file. It reads no file
    but the one that names each repository's commit."""
    from huggingface_hub import constants

    from engine.models.hub.gguf_finding import tagged_files

    found = {}
    for repository in sorted(Path(constants.HF_HUB_CACHE).glob("models--*")):
        name = repository.name.removeprefix("models--").replace("--", "/")
        with suppress(OSError, ValueError):
            folder = repository / "snapshots" / (repository / "refs/main").read_text().strip()
            if (folder / "config.json").exists():
                found[name] = folder
            # A GGUF file stays under the commit that it came with, when another is pulled later.
            for each in (*sorted(folder.parent.iterdir(), key=os.path.getmtime), folder):
                found |= {f"{name}:{tag}": each / file for tag, file in tagged_files(each).items()}
    return found


def servable(name: str, path: Path, config: Config) -> Checkpoint | None:
    """One of `cached_models`, if all of it is there and `config` can serve it."""
    from engine.models.hub.gguf_finding import at_path

    config = replace(config, model=name)
    with suppress(EngineError, OSError):
        found = cached_checkpoint(name, config) if path.is_dir() else at_path(path, config)
        if found and all(file.exists() for file in found.weight_files()):
            model_spec(found)
            return found
    return None


def downloaded_models(config: Config) -> Iterator[tuple[str, Checkpoint]]:
    for name, path in cached_models().items():
        if checkpoint := servable(name, path, config):
            yield name, checkpoint
