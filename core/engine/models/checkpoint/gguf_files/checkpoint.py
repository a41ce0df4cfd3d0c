"""A GGUF file in the guise of a folder in transformers' layout. Imports no torch."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from engine.models.checkpoint.checkpoint import Checkpoint
from engine.models.checkpoint.gguf_files import layout, sampling, vocabulary
from engine.models.checkpoint.gguf_files.header import Entry, read_header
from engine.models.formats.source import Coding, Source, damaged
from engine.plugin import EngineError

if TYPE_CHECKING:
    from tokenizers import Tokenizer

SPLIT = re.compile(r"-\d{5}-of-(\d{5})(\.gguf)$", re.IGNORECASE)
_EXACT = {"Q8_0": 8, "Q4_0": 4}
_VOCABULARY = ("model.embed_tokens.weight", "lm_head.weight")


@dataclass(frozen=True, eq=False)
class GgufCheckpoint(Checkpoint):
    """`folder` is the file itself, or any one of a split model's files."""

    families: Mapping[str, layout.GgufFamily] = field(default_factory=dict)
    """The architectures that it may have."""

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return type(self), (self.folder, self.config, self.untied, self.families)

    @property
    def _family(self) -> layout.GgufFamily:
        return layout.family_of(self._header[0], self.families)

    def weight_files(self) -> list[Path]:
        name = self.folder.name
        if not (split := SPLIT.search(name)) or not int(split[1]):
            return [self.folder]
        stem, end = name[: split.start()], f"of-{split[1]}{split[2]}"
        return [self.folder.with_name(f"{stem}-{i + 1:05}-{end}") for i in range(int(split[1]))]

    @cached_property
    def _header(self) -> tuple[dict[str, Any], dict[str, Entry]]:
        headers = [read_header(path) for path in self.weight_files()]
        metadata = headers[0][0]
        if (count := metadata.get("split.count") or 1) != len(headers):
            raise EngineError(
                f"{self.folder} is one of {count} files of a model. Keep them in one folder under "
                "their own names, which end like -00001-of-00002.gguf."
            )
        return metadata, {name: entry for _, own in headers for name, entry in own.items()}

    @cached_property
    def _entries(self) -> dict[str, Entry]:
        return layout.renamed(self._family, self._header[1])

    @cached_property
    def hf_config(self) -> dict[str, Any]:
        return layout.hf_config(self._family, *self._header)

    def read_json(self, name: str) -> dict[str, Any]:
        metadata = self._header[0]
        if name == "tokenizer_config.json":
            return vocabulary.tokenizer_config(metadata)
        if name == "tokenizer.json":
            with suppress(EngineError):  # It may have none that engine can build.
                return dict(json.loads(self.tokenizer().to_str()))
        if name == "generation_config.json":
            return sampling.generation_config(metadata)
        return self.hf_config if name == "config.json" else {}

    @cached_property
    def scheme(self) -> None:
        """Each tensor says what it is."""

    @property
    def notes(self) -> dict[str, str]:
        notes = {"sampling": sampling.describe(self._header[0])}
        if unread := layout.unread_rope_keys(self._header[0]):
            notes["RoPE"] = f"the file's {', '.join(unread)} has no effect, as in llama.cpp"
        return notes

    def tokenizer(self) -> Tokenizer:
        try:
            return vocabulary.build_tokenizer(self._header[0])
        except EngineError:
            raise
        except Exception as error:  # The library raises nothing narrower.
            raise damaged(self.folder, f"its tokenizer cannot be built: {error}") from error

    def integer_bits(self, name: str, in_layer: bool) -> int | None:
        kind = self._entries[name].type.name if name in self._entries else "F32"
        return _EXACT.get(kind)

    def coding(self, name: str, in_layer: bool) -> Coding | None:
        known = name in self._entries and self.config.load_format != "dummy"
        return self._entries[name].coding if known else None

    def fine_kind(self, name: str) -> str | None:
        kind = self._entries[name].type.name if name in self._entries else "F16"
        return kind if name in _VOCABULARY and kind not in ("F16", "BF16", *_EXACT) else None

    def stored(self) -> dict[str, tuple[str, tuple[int, ...]]]:
        return {name: (entry.type.name, entry.shape) for name, entry in self._entries.items()}

    @contextmanager
    def sources(self, rename: Callable[[str], str] = str) -> Iterator[dict[str, Source]]:
        from engine.models.checkpoint.gguf_files.weights import source

        config, paired = self.hf_config, {}
        if self._family.pairs_neighbours:
            paired = {
                "q_proj": config["num_attention_heads"],
                "k_proj": config["num_key_value_heads"],
            }
        yield {
            rename(name): source(entry, paired.get(name.rpartition(".")[0][-6:]))
            for name, entry in self._entries.items()
        }
