"""Quantisation that is declared elsewhere than in config.json's quantization_config."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from engine.models.formats.quantization_config import Scheme, read_section
from engine.models.hf_config import HfConfig, read_json
from engine.plugin import EngineError


def _modelopt(file: HfConfig) -> Mapping[str, Any]:
    return {**(file.section("quantization") or file.values), "quant_method": "modelopt"}


def _auto_awq(file: HfConfig) -> Mapping[str, Any]:
    sizes = {"bits": file.get("w_bit"), "group_size": file.get("q_group_size")}
    return {"quant_method": "awq", **sizes, **file.values}


_AS_SECTION: dict[str, Callable[[HfConfig], Mapping[str, Any]]] = {
    "hf_quant_config.json": _modelopt,
    "quantize_config.json": lambda file: {"quant_method": "gptq", **file.values},
    "quant_config.json": _auto_awq,
    "quantization_config.json": lambda file: file.values,
    "quantization_map.json": lambda _: {"quant_method": "quanto"},
    "quanto_qmap.json": lambda _: {"quant_method": "quanto"},
    "quant_model_description.json": lambda _: {"quant_method": "msmodelslim"},
}
QUANTIZATION_FILES = tuple(_AS_SECTION)
"""To be fetched with config.json, so that a model can be refused before its weights are."""


def scheme_beside(folder: Path, values: Mapping[str, Any]) -> Scheme | None:
    """`values` are config.json's. None if nothing says that the weights are quantised."""
    for name, as_section in _AS_SECTION.items():
        if content := read_json(folder / name):
            where = f"The model's {name}"
            return read_section(HfConfig(as_section(HfConfig(content, where)), where), name)
    if isinstance(mlx := values.get("quantization"), dict) and "bits" in mlx:
        raise EngineError(
            "The model's config.json has MLX's quantization, which engine does not read. Use the "
            "unquantised model with --quantization int8 or int4."
        )
    return None
