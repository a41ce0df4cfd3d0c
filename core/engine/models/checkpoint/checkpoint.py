"""A model's files. Imports no torch."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from engine.models.checkpoint.added_tokens import add_listed_tokens
from engine.models.checkpoint.safetensors_files import FLOAT_TYPES, read_sources
from engine.models.formats.quantization_config import Scheme, read_scheme
from engine.models.formats.quantization_files import scheme_beside
from engine.models.formats.source import Source, Storage
from engine.models.hf_config import HfConfig, read_json
from engine.plugin import Config, EngineError

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
TOKENIZER_FILES = ("tokenizer.json", "vocab.txt", "tiktoken.model", "tekken.json")
"""The first that a folder has is used."""


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """A folder in transformers' layout. It pickles as its fields, and is read again."""

    folder: Path
    config: Config = Config("")
    """For the settings that choose the model's code."""
    untied: bool = False
    """Overrules a config.json that ties the head to the embedding."""

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return type(self), tuple(getattr(self, field.name) for field in fields(self))

    def reopened(self) -> Checkpoint:
        """The same model, with the weights that its files hold now."""
        return self  # It keeps no file's header.

    def read_json(self, name: str) -> dict[str, Any]:
        """The object in one of its JSON files; empty if there is no such file."""
        content = dict(read_json(self.folder / name))
        if name == "tokenizer_config.json" and self.tokenizer_file().name == "tekken.json":
            return {"bos_token": "<s>", "eos_token": "</s>"} | content  # It need have no such file.
        return content

    def read_config(self, name: str) -> HfConfig:
        """The same, for checked reading."""
        return HfConfig(self.read_json(name), str(self.folder / name))

    @cached_property
    def hf_config(self) -> dict[str, Any]:
        if not (self.folder / "config.json").exists():
            if file := min(self.folder.glob("*.gguf"), default=None):
                raise EngineError(f"{self.folder} has no config.json. Give a file: {file}.")
            raise EngineError(
                f"{self.folder} has no config.json. Give a model in transformers' layout: "
                "config.json, tokenizer.json and safetensors weights."
            )
        values = self.read_json("config.json")
        return values | {"tie_word_embeddings": False} if self.untied else values

    @cached_property
    def scheme(self) -> Scheme | None:
        if scheme := read_scheme(self.hf_config):
            return scheme
        try:
            return scheme_beside(self.folder, self.hf_config)
        except EngineError:
            # A dequantised copy may have the original's files.
            if (stored := self.stored()) and all(s.dtype in FLOAT_TYPES for s in stored.values()):
                return None
            raise

    @property
    def notes(self) -> dict[str, str]:
        """What its files left to be chosen, by topic, for the start-up log."""
        return {}

    def stored_dtype(self) -> str | None:
        """That of most of the floating-point weights that are on disk."""
        counts = Counter[str]()
        for source in self.stored().values():
            if dtype := FLOAT_TYPES.get(source.dtype or ""):
                counts[dtype] += math.prod(source.shape or ())
        return max(counts, key=counts.__getitem__, default=None)

    def tokenizer_file(self) -> Path:
        """It does not exist if the folder has no tokenizer."""
        paths = [self.folder / name for name in TOKENIZER_FILES]
        return next(filter(Path.exists, paths), paths[0])

    def tokenizer(self) -> Tokenizer:
        from tokenizers import Tokenizer

        from engine.models.checkpoint.ranked_tokens import tekken, tiktoken

        if not (path := self.tokenizer_file()).exists():
            raise EngineError(
                f"{self.folder} has no tokenizer.json. Save one there with transformers' "
                "`save_pretrained`, or use --skip-tokenizer-init and send token ids."
            )
        readers = {"vocab.txt": _word_piece, "tiktoken.model": tiktoken, "tekken.json": tekken}
        settings = self.read_json("tokenizer_config.json")
        try:
            text = path.read_text(encoding="utf-8-sig")
            if path.name in readers:
                text = readers[path.name](text, settings)
            made = Tokenizer.from_str(text)
        except Exception as error:  # The library raises nothing narrower.
            why = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise EngineError(
                f"{path} cannot be read ({why}). Mend the file, or download the model again."
            ) from error
        try:
            add_listed_tokens(made, self.read_json)
        except (AttributeError, TypeError, ValueError) as error:
            raise EngineError(
                f"The tokens that tokenizer_config.json or added_tokens.json lists in "
                f"{self.folder} cannot be read ({error}). Mend it, or download the model again."
            ) from error
        return made

    def expected_storage(self, name: str, in_layer: bool) -> Storage:
        """How a matrix is stored, as far as the config tells."""
        format = self.scheme.expected(name) if self.scheme and in_layer else None
        return Storage((format,), transposed=None) if format else Storage()

    def stored(self) -> dict[str, Source]:
        """The tensors just as the files have them. Empty until all are on disk."""
        if self.config.load_format != "dummy":
            files = self.weight_files()
            with suppress(EngineError):  # Loading will say what is wrong.
                return read_sources(files)
        return {}

    def sources(self, rename: Callable[[str], str] = str) -> dict[str, Source]:
        """The model's tensors, each under what `rename` makes of its stored name."""
        sources = read_sources(self.weight_files(), rename)
        if not self.scheme:
            return sources
        from engine.models.formats.quantized_tensors import decoded

        return decoded(sources, self.scheme)

    def encoder_files(self) -> list[Path]:
        """Those that hold an image encoder apart from the other weights."""
        return []

    def weight_files(self) -> list[Path]:
        """Where its weights should be: one file, or the shards that the index names."""
        if (self.folder / _WEIGHTS).exists() or not (index := self.read_json(INDEX)):
            return [self.folder / _WEIGHTS]
        shards = index.get("weight_map")
        if not isinstance(shards, dict) or not all(map(_is_file_name, shards.values())):
            raise EngineError(
                f"{self.folder / INDEX} has no weight_map from tensors to files in its own "
                "folder. Download the model again."
            )
        return [self.folder / name for name in sorted(set(shards.values()))]


def _word_piece(lines: str, settings: Mapping[str, Any]) -> str:
    """The tokenizer.json that a BERT's vocab.txt stands for."""
    from tokenizers.implementations.bert_wordpiece import BertWordPieceTokenizer

    made = BertWordPieceTokenizer(
        {word: token for token, word in enumerate(lines.rstrip("\n").split("\n"))},
        lowercase=settings.get("do_lower_case", True),
        strip_accents=settings.get("strip_accents"),
        handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
    )
    return str(made.to_str())


def _is_file_name(name: object) -> bool:
    return isinstance(name, str) and Path(name).name == name
