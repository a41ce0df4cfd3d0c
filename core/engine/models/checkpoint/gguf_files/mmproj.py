"""An `mmproj` file: the image encoder that goes with a GGUF model. Imports no torch."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any, NamedTuple, TypeVar

from engine.models.checkpoint.gguf_files.family import GgufFamily, check_formats
from engine.models.checkpoint.gguf_files.header import Header
from engine.models.formats.source import Source, damaged
from engine.plugin import EngineError

P = TypeVar("P", bound=PurePath)

# Sixteen bits hold what was trained, and float32 is only larger.
_FORMATS = (r"(?<!b)fp?16", "bf16", "q8_0", "fp?32")
_OTHER_MEDIA = ("a.", "mm.a.")


class Projection(NamedTuple):
    """What a file comes to."""

    config: dict[str, Any]
    """The keys that config.json gains."""
    processor: dict[str, Any]
    """preprocessor_config.json, but for the means and deviations."""
    tensors: GgufFamily


@dataclass(frozen=True)
class Projector:
    """One kind of file."""

    architectures: tuple[str, ...]
    """Those of the models that it may go with."""
    read: Callable[[Header, Header], Projection]
    """Takes the file's header, with "clip.vision." taken off its keys and "v." off its tensors'
    names, and the model's."""


@dataclass(frozen=True)
class Mmproj:
    path: Path
    title: str | None
    """Its name for the model that it was made from."""
    config: dict[str, Any]
    processor: dict[str, Any]
    sources: dict[str, Source]


def read_mmproj(
    path: Path, file: Header, model: Header, projectors: Mapping[str, Projector]
) -> Mmproj:
    """It refuses one that is not this model's."""
    keys = {re.sub(r"^clip\.(vision\.)?", "", key): value for key, value in file.metadata.items()}
    entries = {
        name.removeprefix("v."): entry
        for name, entry in file.entries.items()
        if not name.startswith(_OTHER_MEDIA)
    }
    header, kind = Header(keys, entries), str(keys.get("projector_type"))
    fix = "Give the mmproj file that was published with the model."
    if not keys.get("has_vision_encoder"):
        raise EngineError(f"{path} holds no image encoder. {fix}")
    if kind not in projectors:
        raise EngineError(
            f"{path} holds an image encoder of the type {kind!r:.40}, and engine implements only "
            f"{', '.join(projectors)}. Use another model for images."
        )
    width, own = keys.get("projection_dim"), model.keys.get("embedding_length")
    if model.architecture not in projectors[kind].architectures or width != own:
        raise EngineError(
            f"{path} is a {kind} encoder for a model of width {width!r:.20}, but this is a "
            f"{model.architecture} of width {own}. {fix}"
        )
    try:
        check_formats(header)
        config, processor, tensors = projectors[kind].read(header, model)
        sources = tensors.sources(header, config["vision_config"])
    except (ValueError, TypeError, LookupError, ArithmeticError) as error:
        raise damaged(path, f"its keys and tensors do not fit: {error}") from error
    processor |= {key: keys.get(key) for key in ("image_mean", "image_std")}
    return Mmproj(path, keys.get("general.name"), config, processor, sources)


def ranked(files: Iterable[P], model: PurePath) -> list[P]:
    """The mmproj files among these that lie in the model's folder or above it, the best first."""

    def rank(file: P) -> tuple[int, list[bool], str]:
        lacks = [not re.search(format, file.name, re.IGNORECASE) for format in _FORMATS]
        return -len(file.parts), lacks, file.name

    named = (file for file in files if re.search(r"(?i)mmproj.*\.gguf$", file.name))
    return sorted((file for file in named if file.parent in model.parents), key=rank)


def folders_of(model: Path) -> list[Path]:
    """Its own and, if it is in the hub's cache, its repository's."""
    in_hub = [folder for folder in model.parents if folder.parent.name == "snapshots"]
    return list(dict.fromkeys([model.parent, *in_hub[:1]]))


def beside(model: Path) -> list[Path]:
    return ranked((file for folder in folders_of(model) for file in folder.glob("*")), model)


def choose(
    paths: Iterable[Path], read: Callable[[Path], Mmproj], title: object
) -> tuple[Mmproj | None, str | None]:
    """The first that fits a model of this title, or else why none of them is taken."""
    fitting, refusals = list[Mmproj](), list[str]()
    for path in paths:
        try:
            fitting.append(read(path))
        except EngineError as error:  # A folder may hold many models, and text needs no encoder.
            refusals.append(str(error))
    if len({each.title for each in fitting}) > 1:
        names = " and ".join(each.path.name for each in fitting)
        refusals = [f"{names} all fit the model. Choose one with --mmproj."]
        fitting = [each for each in fitting if each.title == title]
    return (fitting[0], None) if fitting else (None, next(iter(refusals), None))
