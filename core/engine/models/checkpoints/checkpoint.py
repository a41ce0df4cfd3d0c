"""A model's files, and the choice of the code that runs them. Imports no torch."""

from __future__ import annotations

from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from engine.models.checkpoints.quantization_config import Scheme, read_scheme
from engine.models.checkpoints.source import Source
from engine.models.decoder_families import added_family, decoder_spec, is_native
from engine.models.hf_config import HfConfig, read_json
from engine.models.pooling import pooling_spec
from engine.models.spec import ModelSpec
from engine.models.transformers_tier import transformers_spec
from engine.models.vision import vision_spec
from engine.plugin import Config, EngineError

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"


@dataclass(frozen=True)
class Checkpoint:
    """A folder in transformers' layout. It pickles as its two fields, and is read again."""

    folder: Path
    config: Config = Config("")
    """For the settings that choose the model's code."""

    def __reduce__(self) -> tuple[type, tuple[Path, Config]]:
        return type(self), (self.folder, self.config)

    def read_json(self, name: str) -> dict[str, Any]:
        """The object in one of its JSON files; empty if there is no such file."""
        return dict(read_json(self.folder / name))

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
        return self.read_json("config.json")

    @cached_property
    def spec(self) -> ModelSpec:
        """What config.json describes, on engine's own code or else on transformers'."""
        _ = self.scheme  # Weights that cannot be read are refused before they are fetched.
        values, wanted, added = self.hf_config, self.config.model_impl, self.config.model_families
        family = added_family(values, added)  # The name of a plugin's says nothing of its task.
        if not family and (spec := vision_spec(self) or pooling_spec(self)):
            return spec
        if wanted == "native" or (wanted == "auto" and is_native(values, added)):
            return decoder_spec(values, added)
        vouched = family is not None and family.like is None
        return transformers_spec(values, vouched or self.config.allow_unverified_model)

    @cached_property
    def scheme(self) -> Scheme | None:
        return read_scheme(self.hf_config)

    @property
    def vocab_size(self) -> int:
        return self.spec.vocab_size

    def tokenizer(self) -> Tokenizer:
        from tokenizers import Tokenizer

        path = self.folder / "tokenizer.json"
        if not path.exists() and not (path := self.folder / "vocab.txt").exists():
            raise EngineError(
                f"{self.folder} has no tokenizer.json. Save one there with transformers' "
                "`save_pretrained`, or use --skip-tokenizer-init and send token ids."
            )
        try:
            text = path.read_text(encoding="utf-8-sig")
            return Tokenizer.from_str(text if path.suffix == ".json" else self._word_piece(text))
        except Exception as error:  # The library raises nothing narrower.
            raise EngineError(
                f"{path} cannot be read ({error}). Mend the file, or download the model again."
            ) from error

    def _word_piece(self, lines: str) -> str:
        """The tokenizer.json that a BERT's vocab.txt stands for."""
        from tokenizers.implementations.bert_wordpiece import BertWordPieceTokenizer

        settings = self.read_json("tokenizer_config.json")
        made = BertWordPieceTokenizer(
            {word: token for token, word in enumerate(lines.rstrip("\n").split("\n"))},
            lowercase=settings.get("do_lower_case", True),
            strip_accents=settings.get("strip_accents"),
            handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
        )
        return str(made.to_str())

    def integer_bits(self, name: str, in_layer: bool) -> int | None:
        """4 or 8, if this matrix is expected to be kept as such integers. It needs no weights."""
        bits = self.scheme.bits if self.scheme and in_layer else None
        return bits if bits and name not in self._left_as_floats else None

    @cached_property
    def _left_as_floats(self) -> set[str]:
        """The tensors that a quantiser passed over, as far as the files are on disk."""
        from safetensors import SafetensorError, safe_open

        names = set()
        for path in self.weight_files():
            with suppress(OSError, SafetensorError), safe_open(path, "numpy") as file:
                for name in file.keys():  # noqa: SIM118
                    if file.get_slice(name).get_dtype() in ("F32", "F16", "BF16"):
                        names.add(self.spec.rename(name))
        return names

    def sources(self) -> AbstractContextManager[dict[str, Source]]:
        """Open the weights. Each is under the model's name for it."""
        from engine.models.checkpoints.safetensors_files import open_sources

        return open_sources(self.weight_files(), self.spec.rename, self.scheme)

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


def _is_file_name(name: object) -> bool:
    return isinstance(name, str) and Path(name).name == name
