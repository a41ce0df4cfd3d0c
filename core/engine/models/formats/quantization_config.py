"""The quantization_config of a published checkpoint. Imports no torch."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from engine.models.formats.block_formats import (
    GROUP,
    INT4,
    INT8,
    MXFP4,
    NVFP4,
    BlockFormat,
    fp8_format,
)
from engine.models.hf_config import HfConfig
from engine.plugin import EngineError

_METHODS = ("fp8", "gptq", "awq", "compressed-tensors", "mxfp4", "modelopt")
_MODELOPT = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "NVFP4", "W4A16_NVFP4")
_FP4 = {"nvfp4-pack-quantized": NVFP4, "mxfp4-pack-quantized": MXFP4}
_COMPRESSED = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "dense"),
    *_FP4,
)
_SKIP_LISTS = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules")
_TEXT_MODEL = re.compile(r"^(model\.)?language_model\.(model\.)?")  # within a multimodal one


@dataclass(frozen=True)
class Scheme:
    """What the tensors' own names, types and shapes do not tell."""

    name: Literal["FP8", "GPTQ", "AWQ", "compressed-tensors", "MXFP4", "NVFP4"]
    blocks: tuple[tuple[int, int], ...] = ()
    """The [outputs, inputs] that may share a scale, besides a whole row, column or matrix."""
    zero_offset: int = 0
    """To be added to a stored zero point."""
    bits: int | None = None
    """4 or 8, if its layers are expected to keep their integers on a device that has such."""
    widths: tuple[int, ...] = ()
    """The bits that compressed-tensors' numbers may have."""
    kv_scales: bool = True
    """Whether any scales that it stores for the KV cache are meant for fp8."""
    floats: BlockFormat | None = None
    """What its layers are expected to have, if they are FP8 or FP4."""
    experts: BlockFormat | None = None
    """The same for routed experts, if they differ."""
    skipped: tuple[re.Pattern[str], ...] = ()
    """These match the start of the name of a module that the quantiser passed over."""
    by_module: Mapping[str, BlockFormat | None] = field(default_factory=dict, hash=False)
    """If it mixes formats: those of the modules that it quantised, and of all within them.
    Any other has `floats`."""

    @property
    def integers(self) -> BlockFormat | None:
        return {4: INT4, 8: INT8}.get(self.bits or 0)

    def expected(self, name: str) -> BlockFormat | None:
        """The format of one of a layer's matrices, as far as config.json tells."""
        module = name.removesuffix(".weight")
        if self.name == "MXFP4" and ".experts." not in name:
            return None
        if self.experts and ".experts." in name:
            return self.experts
        if self.by_module:
            parts = _unprefixed(module).split(".")
            around = (".".join(parts[:end]) for end in range(len(parts), 0, -1))
            listed = (self.by_module[each] for each in around if each in self.by_module)
            return next(listed, self.floats)
        skipped = any(each.match(module) for each in self.skipped)
        return None if skipped else self.floats or self.integers

    def block_of(
        self, shape: tuple[int, int], grid: tuple[int, ...], *more: tuple[int, int]
    ) -> tuple[int, int] | None:
        """The [outputs, inputs] that share a scale, if a matrix has this grid of them."""
        (outputs, inputs), known = shape, (*self.blocks, shape, (1, shape[1]), *more)
        return next(((h, w) for h, w in known if (-(-outputs // h), -(-inputs // w)) == grid), None)


def read_scheme(values: Mapping[str, Any]) -> Scheme | None:
    """From a config.json. None if the weights are not quantised."""
    whole = HfConfig(values)
    section = (
        whole.section("quantization_config")
        or whole.section("compression_config")  # compressed-tensors' first name for it
        or whole.nested("text_config").section("quantization_config")
    )
    if not section:
        return None
    scheme = read_section(HfConfig(section), "quantization_config")
    experts = HfConfig(section).text("expert_dtype") or whole.text("expert_dtype")
    return replace(scheme, experts=MXFP4) if scheme.name == "FP8" and experts == "fp4" else scheme


def read_section(config: HfConfig, where: str) -> Scheme:
    """`where` is what an error calls it."""
    try:
        return replace(_weights(config), kv_scales=_has_fp8_kv(config), skipped=_skipped(config))
    except _UnreadableError as error:
        what, value, known = error.args
        raise EngineError(
            f"The model's {where} has the {what} {value!r}, but engine reads only "
            f"{', '.join(known)}. Use the unquantised model with --quantization int8 or int4."
        ) from None


class _UnreadableError(Exception):
    """Its arguments are a setting, its value, and the values that can be read."""


def _weights(config: HfConfig) -> Scheme:
    if (config.text("quant_algo") or "").upper() == "MIXED_PRECISION":
        return _mixed_modelopt(config)
    modelopt = config.has("quant_algo")  # Its older versions name no method.
    match (config.text("quant_method") or "modelopt" * modelopt).lower():
        case "fp8" | "fbgemm_fp8":
            return _fp8(_block(config, "weight_block_size"))
        case "mxfp4":
            return Scheme("MXFP4", floats=MXFP4)
        case "gptq":
            config.require("is_marlin_format", False)
            layout = config.text("checkpoint_format") or config.text("format") or "gptq"
            _allow("GPTQ layout", layout.lower(), ("gptq", "gptq_v2"))
            size, bits = _group_size(config), config.count("bits")
            shuffled = size and config.flag("desc_act", False) and not config.get("static_groups")
            kept = None if shuffled else _kept_bits(bits, size, config.flag("sym", True))
            return Scheme("GPTQ", ((1, size),) if size else (), int(layout.lower() == "gptq"), kept)
        case "awq":
            for key in ("version", "format"):  # transformers 5 writes the latter.
                _allow("AWQ version", (config.text(key) or "gemm").lower(), ("gemm",))
            _allow("AWQ width", f"{config.count('bits', 4)} bits", ("4 bits",))
            size = _group_size(config)
            return Scheme("AWQ", ((1, size),) if size else (), bits=_kept_bits(4, size, False))
        case "compressed-tensors":
            return _compressed_tensors(config)
        case "modelopt":
            return _modelopt(config)
        case method:
            raise _UnreadableError("quant_method", method, _METHODS)


def _modelopt(config: HfConfig) -> Scheme:
    # With no algorithm, only the KV cache was calibrated.
    algorithm = (config.text("quant_algo") or "FP8").upper()
    _allow("ModelOpt quant_algo", algorithm, _MODELOPT)
    if algorithm.endswith("NVFP4"):
        _allow("NVFP4 group_size", str(_group_size(config) or 16), ("16",))
        return Scheme("NVFP4", floats=NVFP4)
    size = _group_size(config) or 128
    return _fp8(((size, size),) if algorithm == "FP8_PB_WO" else ())


def _mixed_modelopt(config: HfConfig) -> Scheme:
    """Each module has an algorithm of its own. A tensor's type tells FP4 from FP8."""
    listed = config.nested("quantized_layers")
    schemes = {_unprefixed(name): _modelopt(listed.nested(name)) for name in listed.values}
    if not schemes:
        config.refuse("quantized_layers", "MIXED_PRECISION needs each module's quant_algo there")
    before = _block(config, "weight_block_size")  # If it was made from an FP8 model.
    blocks = {*before, *(block for scheme in schemes.values() for block in scheme.blocks)}
    formats = {name: scheme.floats for name, scheme in schemes.items()}
    others = _fp8(before).floats if before else None
    return Scheme("NVFP4", tuple(sorted(blocks)), floats=others, by_module=formats)


def _unprefixed(module: str) -> str:
    return _TEXT_MODEL.sub("", module).removeprefix("model.")


def _fp8(blocks: tuple[tuple[int, int], ...]) -> Scheme:
    return Scheme("FP8", blocks, floats=fp8_format(blocks[0][1] if blocks else None))


def _skipped(config: HfConfig) -> tuple[re.Pattern[str], ...]:
    """A list holds regular expressions after "re:", or else parts of names, with wildcards."""
    patterns, names = [], []
    for key in _SKIP_LISTS:
        listed = config.get(key)
        for entry in map(str, listed if isinstance(listed, list) else ()):
            if not entry.startswith("re:"):
                within = _TEXT_MODEL.sub("", entry) or entry
                names.append(re.escape(within).replace(r"\*", ".*"))
                continue
            try:
                patterns.append(re.compile(entry.removeprefix("re:")))
            except re.error as error:
                config.refuse(key, f"{entry} is not a regular expression ({error})")
    if names:
        patterns.append(re.compile(rf"(.*\.)?({'|'.join(names)})(\.|$)"))
    return tuple(patterns)


def _has_fp8_kv(config: HfConfig) -> bool:
    declared = config.get("kv_cache_quant_algo") or config.get("kv_cache_scheme") or "FP8"
    if isinstance(declared, dict):
        return declared.get("type") == "float" and declared.get("num_bits", 8) == 8
    return str(declared).upper() == "FP8"


def _compressed_tensors(config: HfConfig) -> Scheme:
    _allow(
        "sparsity format", config.nested("sparsity_config").text("format") or "dense", ("dense",)
    )
    if config.section("transform_config"):
        config.refuse("transform_config", "engine does not rotate activations")
    groups, widths, kept = config.nested("config_groups"), [], set()
    blocks: list[tuple[int, int]] = []
    formats: list[BlockFormat | None] = []
    for group in map(groups.nested, groups.values):
        layout = group.text("format") or config.text("format") or "dense"
        _allow("format", layout, _COMPRESSED)
        if (weights := group.nested("weights")).values:
            size, bits = _group_size(weights), weights.count("num_bits", 8)
            own = (*_block(weights, "block_structure"), *([(1, size)] if size else []))
            blocks += own
            fp8 = layout != "dense" and weights.text("type") == "float" and bits == 8
            formats.append(_fp8(own).floats if fp8 else _FP4.get(layout))
            widths.append(bits)
            shuffled = weights.get("actorder") in ("group", "dynamic", True)
            plain = layout != "dense" and weights.text("type") != "float" and not shuffled
            held = bits if layout == "pack-quantized" else 8
            kept.add(_kept_bits(held, size, weights.flag("symmetric", True)) if plain else None)
    common = kept.pop() if len(kept) == 1 else None
    # Of several, the narrowest: an estimate that is too high refuses a model that fits.
    floats = min(filter(None, formats), key=lambda each: each.bits, default=None)
    return Scheme(
        "compressed-tensors", tuple(blocks), bits=common, widths=tuple(widths), floats=floats
    )


def _kept_bits(bits: int, group_size: int | None, symmetric: bool) -> int | None:
    if (group_size or GROUP) % GROUP or not (bits <= 4 or symmetric):
        return None
    return 4 if bits <= 4 else 8


def _group_size(config: HfConfig) -> int | None:
    return None if config.get("group_size") in (None, -1) else config.count("group_size")


def _block(config: HfConfig, key: str) -> tuple[tuple[int, int], ...]:
    match config.get(key):
        case None:
            return ()
        case [int(outputs), int(inputs)] if min(outputs, inputs) > 0:
            return ((outputs, inputs),)
    config.refuse(key, "it must be two whole numbers above 0")


def _allow(what: str, value: str, known: tuple[str, ...]) -> None:
    if value not in known:
        raise _UnreadableError(what, value, known)
