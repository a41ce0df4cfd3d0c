"""A GGUF file in the guise of a folder in transformers' layout. Imports no torch."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from engine.models.checkpoint.checkpoint import Checkpoint
from engine.models.checkpoint.gguf_files import sampling, vocabulary
from engine.models.checkpoint.gguf_files.config import unread_rope_keys
from engine.models.checkpoint.gguf_files.family import GgufFamily, family_of
from engine.models.checkpoint.gguf_files.header import Header, read_header
from engine.models.checkpoint.gguf_files.mmproj import (
    Mmproj,
    Projector,
    beside,
    choose,
    read_mmproj,
)
from engine.models.formats.source import Source, damaged
from engine.plugin import EngineError

if TYPE_CHECKING:
    from tokenizers import Tokenizer

SPLIT = re.compile(r"-\d{5}-of-(\d{5})(\.gguf)$", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class GgufCheckpoint(Checkpoint):
    """`folder` is the file itself, or any one of a split model's files."""

    families: Mapping[str, GgufFamily] = field(default_factory=dict)
    """The architectures that it may have."""
    projectors: Mapping[str, Projector] = field(default_factory=dict)
    """The kinds of mmproj file that it may have. Empty: it is to read text alone."""
    mmproj: Path | None = None
    """The one to use. None: any that lies beside it and fits."""

    def reopened(self) -> Checkpoint:
        fresh = replace(self)
        ours, theirs = self.hf_config, fresh.hf_config
        if changed := sorted(key for key in ours | theirs if ours.get(key) != theirs.get(key)):
            raise EngineError(
                f"{self.folder} is now a model with another {changed[0]}. Put the old file back, "
                "or start the engine again."
            )
        return fresh

    def encoder_files(self) -> list[Path]:
        return [self.encoder.path] if self.encoder else []

    def weight_files(self) -> list[Path]:
        name = self.folder.name
        if not (split := SPLIT.search(name)) or not int(split[1]):
            return [self.folder]
        stem, end = name[: split.start()], f"of-{split[1]}{split[2]}"
        return [self.folder.with_name(f"{stem}-{i + 1:05}-{end}") for i in range(int(split[1]))]

    @cached_property
    def hf_config(self) -> dict[str, Any]:
        with self._interpreting():
            config = family_of(self._header, self.families).hf_config(self._header)
        return config | (self.encoder.config if self.encoder else {})

    @property
    def encoder(self) -> Mmproj | None:
        return self._found_encoder[0]

    @cached_property
    def _found_encoder(self) -> tuple[Mmproj | None, str | None]:
        """Or else why none of the files beside it is one."""

        def read(path: Path) -> Mmproj:
            return read_mmproj(path, self._mmproj_header(path), self._header, self.projectors)

        if self.mmproj:
            return read(self.mmproj), None
        kinds = (kind.architectures for kind in self.projectors.values())
        paths = beside(self.folder) if any(self._header.architecture in k for k in kinds) else []
        return choose(paths, read, self._header.metadata.get("general.name"))

    def _mmproj_header(self, path: Path) -> Header:
        return read_header(path)

    def read_json(self, name: str) -> dict[str, Any]:
        metadata = self._header.metadata
        if name == "tokenizer_config.json":
            return vocabulary.tokenizer_config(metadata)
        if name == "tokenizer.json":
            with suppress(EngineError):  # It may have none that engine can build.
                return dict(json.loads(self.tokenizer().to_str()))
        if name == "generation_config.json":
            return sampling.generation_config(metadata)
        if name == "preprocessor_config.json" and self.encoder:
            return self.encoder.processor
        return self.hf_config if name == "config.json" else {}

    @cached_property
    def scheme(self) -> None:
        """Each tensor says what it is."""

    @property
    def notes(self) -> dict[str, str]:
        notes = {"sampling": sampling.describe(self._header.metadata)}
        if unread := unread_rope_keys(self._header, self.hf_config):
            notes["RoPE"] = f"the file's {', '.join(unread)} has no effect, as in llama.cpp"
        encoder, refusal = self._found_encoder
        if encoder or refusal:
            notes["images"] = f"encoded by {encoder.path}" if encoder else f"none. {refusal}"
        return notes

    def tokenizer(self) -> Tokenizer:
        try:
            return vocabulary.build_tokenizer(self._header.metadata)
        except EngineError:
            raise
        except Exception as error:  # The library raises nothing narrower.
            raise damaged(self.folder, f"its tokenizer cannot be built: {error}") from error

    def stored(self) -> dict[str, Source]:
        return {} if self.config.load_format == "dummy" else self._sources

    def sources(self, rename: Callable[[str], str] = str) -> dict[str, Source]:
        return {rename(name): source for name, source in self._sources.items()}

    @cached_property
    def _sources(self) -> dict[str, Source]:
        with self._interpreting():
            own = family_of(self._header, self.families).sources(self._header, self.hf_config)
        return own | (self.encoder.sources if self.encoder else {})

    @cached_property
    def _header(self) -> Header:
        headers = self._read_headers()
        metadata = headers[0].metadata
        if (count := metadata.get("split.count") or 1) != len(headers):
            raise EngineError(
                f"{self.folder} is one of {count} files of a model. Keep them in one folder under "
                "their own names, which end like -00001-of-00002.gguf."
            )
        entries = {name: entry for each in headers for name, entry in each.entries.items()}
        return Header(metadata, entries)

    def _read_headers(self) -> list[Header]:
        return list(map(read_header, self.weight_files()))

    @contextmanager
    def _interpreting(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, TypeError, LookupError, ArithmeticError) as error:
            raise damaged(self.folder, f"its keys and tensors do not fit: {error}") from error
