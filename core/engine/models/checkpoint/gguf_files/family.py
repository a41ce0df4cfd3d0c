"""How an architecture's GGUF files differ from its folders, and reading one as the other."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

from engine.models.checkpoint.gguf_files.config import ROPE_TENSORS, shared_config, unsupported
from engine.models.checkpoint.gguf_files.header import Entry, Header
from engine.models.checkpoint.safetensors_files import FLOAT_TYPES
from engine.models.formats.gguf_types import as_matrix
from engine.models.formats.mapped_file import Extent, MappedFile
from engine.models.formats.pieces import Piece
from engine.models.formats.source import Source, Storage

Name = str | tuple[str, Callable[..., Source]]
Names = Mapping[str, Name | list[Name]]
"""From GGUF's name for a module or a tensor to transformers', perhaps with a function of
`restoring`. That may join several, whose names are then separated by spaces. A name with `{}` in it
stands for each matrix of a stack. A list is of the tensors that were made into one."""

ENDS: Names = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_PLAIN_TYPES = FLOAT_TYPES | {"I32": "int32"}
_UNUSED = (".input_scale", ".k_scale", ".v_scale")  # For rounding activations and the KV cache.


@dataclass(frozen=True)
class GgufFamily:
    architecture: str
    model_type: str
    tensors: Names
    """Those of a layer."""
    config: Callable[[dict[str, Any], Header], dict[str, Any]] | None = None
    """Takes what `shared_config` gives, and returns the keys to add or change."""
    ends: Names = field(default_factory=lambda: ENDS)
    """The tensors outside the layers."""
    layers: str = "model.layers"
    with_experts: "GgufFamily | None" = None
    """The one that a file of this architecture belongs to if it has experts."""
    predicts: bool = False
    """Whether the model has a use for the first of the layers that predict further tokens."""

    def hf_config(self, header: Header) -> dict[str, Any]:
        """The config.json that the file was made from, as far as it matters."""
        check_formats(header)
        config = shared_config(header)
        # An embedder is a model without its head.
        name = self.architecture
        name = name.replace("ForCausalLM", "Model") if config["pooling_mode"] else name
        config |= {"architectures": [name], "model_type": self.model_type}
        return config | (self.config(config, header) if self.config else {})

    def sources(self, header: Header, config: Mapping[str, Any]) -> dict[str, Source]:
        """Under transformers' names. It refuses a tensor that it does not know."""
        layers, source = config["num_hidden_layers"], partial(_source, cache(MappedFile))
        predictors = range(layers, header.keys.count("block_count"))
        left = {
            name: entry
            for name, entry in header.entries.items()
            if not (name in ROPE_TENSORS or name.endswith(_UNUSED) or _layer(name) in predictors)
        }
        _attach_factors(left)
        scopes = [(f"blk.{i}.", f"{self.layers}.{i}.", self.tensors) for i in range(layers)]
        if self.predicts and f"blk.{layers}.nextn.eh_proj.weight" in header.entries:
            extra = {k: entry for k, entry in header.entries.items() if _layer(k) == layers}
            _attach_factors(extra)
            left |= extra
            own = {**self.tensors, **_predictor_names(self.ends)}
            scopes.append((f"blk.{layers}.", f"{self.layers}.{layers}.", own))
        found = {}
        for theirs, ours, names in [("", "", self.ends), *scopes]:
            for name, restore, entries in _take(left, theirs, names):
                if restore:
                    found[ours + name] = restore(config, *map(source, entries))
                elif "{}" in name:
                    each = enumerate(_matrices(*entries))
                    found |= {ours + name.format(i): source(matrix) for i, matrix in each}
                else:
                    found[ours + name] = source(*entries)
        if unknown := [name for name in left if _layer(name) not in predictors]:
            raise unsupported(f"the tensor {min(unknown)}")
        return found


def check_formats(header: Header) -> None:
    for name, entry in header.entries.items():
        if not (entry.format.unpack or entry.format.name in _PLAIN_TYPES):
            raise unsupported(f"{name} as {entry.format.name}", "a Q4_K_M or Q8_0 file")


def family_of(header: Header, families: Mapping[str, GgufFamily]) -> GgufFamily:
    if (family := families.get(header.architecture)) is None:
        listed = ", ".join(families)
        raise unsupported(f"the architecture {header.architecture!r}", f"a file of one of {listed}")
    return (
        family.with_experts if family.with_experts and header.keys.get("expert_count") else family
    )


def _predictor_names(ends: Names) -> Names:
    """Its own norms are stored as the model's last one is."""
    final = ends["output_norm"]
    norms = {"enorm": "enorm", "hnorm": "hnorm", "shared_head_norm": "shared_head.norm"}
    names: dict[str, Name] = {"nextn.eh_proj": "eh_proj"}
    for theirs, ours in norms.items():
        names[f"nextn.{theirs}"] = (ours, final[1]) if isinstance(final, tuple) else ours
    return names


def _layer(name: str) -> int:
    return int(found[1]) if (found := re.match(r"blk\.(\d{1,9})\.", name)) else -1


def _attach_factors(entries: dict[str, Entry]) -> None:
    """Move each NVFP4 matrix's `.scale` into its entry."""
    for name, entry in list(entries.items()):
        beside = name.removesuffix(".weight") + ".scale"
        if entry.format.name == "NVFP4" and (factors := entries.pop(beside, None)):
            if factors.format.name != "F32" or factors.shape != (math.prod(entry.shape[:-2]),):
                raise unsupported(f"{beside} as {factors.format.name} {list(factors.shape)}")
            entries[name] = replace(entry, factors=factors)


def _take(
    entries: dict[str, Entry], prefix: str, names: Names
) -> Iterator[tuple[str, Callable[..., Source] | None, list[Entry]]]:
    """Remove the entries that have these names."""
    for theirs, ours in names.items():
        for end in ("", ".weight", ".bias"):
            wanted = [prefix + each + end for each in theirs.split()]
            if all(each in entries for each in wanted):
                taken = list(map(entries.pop, wanted))
                for each in ours if isinstance(ours, list) else [ours]:
                    name, restore = (each, None) if isinstance(each, str) else each
                    yield name + end, restore, taken


def _matrices(stack: Entry) -> Iterator[Entry]:
    def part(whole: Entry, index: int) -> Entry:
        offset = whole.offset + index * whole.nbytes // count
        factors = whole.factors and part(whole.factors, index)
        return Entry(whole.path, offset, whole.format, whole.shape[1:] or (1,), factors)

    count, _, _ = stack.shape
    return (part(stack, index) for index in range(count))


def _source(files: Callable[..., MappedFile], entry: Entry) -> Source:
    format, shape = entry.format, entry.shape
    extent = Extent(files(entry.path), entry.offset, entry.nbytes)
    if dtype := _PLAIN_TYPES.get(format.name):
        read = partial(extent.view, dtype, shape)
        return Source(read, shape, dtype=format.name, extents=(extent,))

    def read_blocks() -> Piece:
        factors = _source(files, entry.factors).tensor() if entry.factors else None
        matrix = as_matrix(format, extent.view("uint8", (math.prod(shape[:-1]), -1)), factors)
        return matrix if len(shape) > 1 else matrix.unpack()[0]

    return Source(read_blocks, shape, Storage((format,)), (format.name,), format.name, (extent,))
